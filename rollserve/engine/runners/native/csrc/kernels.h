/* The kernels that each instruction set provides.
 *
 * Every kernel adds up each output in one fixed order, whatever else is in the call. So a token's logits are the same,
 * bit for bit, alone or in any batch, however its prompt was cut into chunks, and on any number of threads. */
#pragma once

#include "change.h"

enum {
    BLOCK = 16,             /* tokens in a KV block, which is a whole number of vectors on any processor */
    SPAN_BLOCKS = STRIP / BLOCK, /* blocks that attention reads at a time */
    MAX_TILE_ROWS = 6,      /* rows of a register tile; attention is fastest with a multiple of this */
    MAX_PRODUCT_ROWS = 144, /* rows of one product task */
    MAX_QUERY_ROWS = 48,    /* (token, head) pairs of one attention task */
    MAX_HEAD_DIM = 256,
};

/* GROUP activations of one row, as an integer product reads them.
 *
 * Without a dot-product instruction, bytes multiply fastest if their sums stay in 16 bits. So a group has four octets,
 * each of the even or of the odd pairs in one half of it. On such a processor the scale also bounds an octet's
 * Euclidean length, so that its dot product with the matrix's longest octet fits. Typical octets are that short
 * anyway, so this costs almost no precision. */
typedef struct {
    int8_t values[GROUP];
    /* -LEVEL_BIAS * sum(values), for each half and then for the whole. Where sums have 16 bits, a half's word holds
     * one for each of its octets. */
    int32_t corrections[3];
    float scale;
    float negated_total; /* -scale * sum(values), which a matrix's offsets multiply */
} QuantizedGroup;

/* How a product is written. With GATE, a strip holds STRIP / 2 gates and then the values that they multiply. With
 * TIMES, the output holds the gates already. */
typedef enum { STORE, ADD, ACTIVATE, GATE, TIMES } Epilogue;

/* architecture.py has the same list. */
typedef enum { SILU, GELU_TANH, GELU, RELU } Activation;

typedef struct {
    const Matrix *matrix;
    const float *input; /* [row][input_stride]; with BFLOAT16 activations, each element is a pair */
    size_t input_stride;
    const QuantizedGroup *quantized; /* [input / GROUP][num_rows]; read in place of `input` with INTEGER activations */
    size_t num_rows;
    float *output; /* [row][output_stride] */
    size_t output_stride;
    Epilogue epilogue;
    float cap; /* Unless it is 0, each sum x becomes cap * tanh(x / cap). */
    Activation activation;
    const Run *runs; /* the rows that an adapter changes, in order */
    int num_runs;
    const float *floats; /* the input before it was reordered or narrowed, for weights that an adapter replaces */
    size_t float_stride;
} Product;

/* The part of a product that one thread computes at a time. */
typedef struct {
    int strip, first_row, num_rows;
    const char *next; /* the weights that the thread reads after these, which are fetched meanwhile */
} Part;

/* A block of one key/value head holds its keys and then its values:
 *   FLOAT32, FLOAT16  [head_dim][BLOCK] and [BLOCK][head_dim]
 *   BFLOAT16          [head_dim / 2][BLOCK][2] and [BLOCK / 2][head_dim][2]
 *   INTEGER           like FLOAT32, followed by a float scale for each key and then for each value */
static inline size_t head_bytes(Type type, int head_dim) {
    return 2 * BLOCK * (head_dim * type_bytes(type) + (type == INTEGER ? sizeof(float) : 0));
}

/* One token's key and value for one head, on their way into the cache. */
typedef struct {
    const float *key, *value;
    char *block; /* this head's part of it */
    Type type;
    int slot, head_dim;
    bool is_last; /* No token follows it yet. */
} CacheEntry;

/* Query rows of one sequence. Row r of the batch is head r % heads_per_token of its token r / heads_per_token. */
typedef struct Queries {
    int first_row, num_rows;
    int position_offset; /* from a token's place in the batch to its place in the sequence */
    const int32_t *block_table;
    const struct Queries *next; /* those of another sequence, which may have the same blocks at first; or NULL */
    int length;                 /* of the sequence */
} Queries;

/* One key/value head in one layer. */
typedef struct {
    const float *queries; /* [token][query_stride], at this KV head's first query head */
    size_t query_stride;
    float *output; /* [token][output_stride], likewise */
    size_t output_stride;
    const char *cache; /* this head in block 0 */
    size_t block_stride;
    Type cache_type;
    bool in_bfloat16; /* Queries and weights are rounded to the cache's type, which must be BFLOAT16. */
    int heads_per_token, head_dim;
    int window; /* a token sees this many tokens, itself included */
    float scale, cap; /* of the scores; the cap is as in Product */
    const int32_t *visible_ends; /* for each token of the batch, or NULL if none sees beyond itself */
    bool is_bidirectional;       /* A token also sees a window of the tokens that follow it. */
    const float *bias; /* Added to a score, by the key's position minus the query's. It may be NULL. */
} Attention;

typedef struct {
    const char *name;
    bool (*is_supported)(void);
    bool (*has_bfloat16)(void); /* Without it, neither activations nor attention may be in BFLOAT16. */
    void (*multiply)(const Product *product, Part part);
    /* `input` begins at row 0. The weights at `next` are fetched meanwhile. */
    void (*shrink)(const Run *run, int split, const float *input, size_t input_stride, const char *next);
    void (*read_row)(const Matrix *matrix, int output, float *weights);
    void (*quantize_strip)(const Matrix *source, const Matrix *target, int strip);
    void (*attend)(const Attention *attention, const Queries *list); /* of at most MAX_QUERY_ROWS in all */
    void (*write_cache)(const CacheEntry *entry);
    void (*quantize)(const float *input, const Matrix *matrix, QuantizedGroup *output, size_t output_stride);
    void (*round_to_pairs)(const float *input, float *output, int size);
    void (*rms_norm)(const float *input, const float *weight, float *output, int size, float epsilon);
    /* `weight` has the gains, and then the biases. `size` is a multiple of BLOCK. */
    void (*layer_norm)(const float *input, const float *weight, float *output, int size, float epsilon);
} Kernels;

/* An older compiler builds the kernels without bfloat16 instructions. */
#if defined(__clang__) ? __clang_major__ >= 16 : __GNUC__ >= 10
#define COMPILER_HAS_BFLOAT16 1
#else
#define COMPILER_HAS_BFLOAT16 0
#endif

extern const Kernels avx512_vnni_kernels, avx512_kernels, avx2_kernels, neon_kernels, portable_kernels;

/* Best first. */
#if defined(__x86_64__)
#define ALL_KERNELS &avx512_vnni_kernels, &avx512_kernels, &avx2_kernels, &portable_kernels
#elif defined(__aarch64__)
#define ALL_KERNELS &neon_kernels, &portable_kernels
#else
#define ALL_KERNELS &portable_kernels
#endif

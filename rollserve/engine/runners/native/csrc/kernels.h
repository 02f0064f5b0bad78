/* The kernels that each instruction set provides, and their memory layouts.
 *
 * Every kernel adds up each output in one fixed order, whatever else is in the call. So a token's logits are the same,
 * bit for bit, alone or in any batch, however its prompt was cut into chunks, and on any number of threads. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

enum {
    PANEL = 16,                   /* outputs whose weights lie side by side */
    STRIP_PANELS = 4,
    STRIP = STRIP_PANELS * PANEL, /* outputs that one task computes */
    GROUP = 32,                   /* inputs that share an int8 scale */
    BLOCK = PANEL,                /* tokens in a KV block, so that a block's keys are a panel */
    MAX_PRODUCT_ROWS = 144,       /* rows of one product task */
    MAX_QUERY_ROWS = 48,          /* (token, head) pairs of one attention task */
    MAX_HEAD_DIM = 256,
};

/* A panel's layout, by format; packing.py writes them.
 *   FLOAT32, FLOAT16  [input][output]
 *   BFLOAT16          [input / 2][output][2], so that a shift and a mask widen a 32-bit lane into two floats
 *   INT8              [input / 4][output][4] of weight + 128, then bfloat16 scales [input / GROUP][output] */
typedef enum { FLOAT32, FLOAT16, BFLOAT16, INT8, NUM_FORMATS } Format;

typedef struct {
    Format format;
    int num_outputs; /* stored padded with zeros to whole strips */
    int num_inputs;  /* a multiple of 2 * GROUP, which keeps every panel aligned to a cache line */
    const char *panels;
    const float *bias; /* padded like the outputs, or NULL */
} Matrix;

static inline size_t panel_bytes(const Matrix *matrix) {
    static const size_t group_bytes[] = {4 * GROUP, 2 * GROUP, 2 * GROUP, GROUP + 2};
    return group_bytes[matrix->format] * PANEL * (size_t)(matrix->num_inputs / GROUP);
}

/* Without a dot-product instruction, bytes multiply fastest if their sums stay in 16 bits. So a group has four
 * octets, each of the even or of the odd pairs in one half of it, and scales are chosen to bound an octet's Euclidean
 * length: to OCTET_LENGTH for activations, and to 204 for weights (packing.py). Even after rounding, the dot product
 * of two octets is then within 16 bits. Typical octets are that short anyway, so this costs almost no precision. */
enum { QUADS = GROUP / 4, OCTET_LENGTH = 158 };

/* GROUP activations of one row, as an int8 product reads them. */
typedef struct {
    int8_t values[GROUP];
    uint32_t octet_offsets[2]; /* for each half, `offset` of its two octets, modulo 2^16 */
    int32_t offset;            /* -128 * sum(values): undoes the 128 added to each weight */
    float scale;
} QuantizedGroup;

/* How a product is written. A gated strip holds STRIP / 2 gates and then the values that they multiply. */
typedef enum { STORE, ADD, GATE_SILU, GATE_GELU_TANH } Epilogue;

typedef struct {
    const Matrix *matrix;
    const float *input; /* [row][input_stride] */
    size_t input_stride;
    const QuantizedGroup *quantized; /* [input / GROUP][num_rows]; read in place of `input` by an INT8 matrix */
    size_t num_rows;
    float *output; /* [row][output_stride] */
    size_t output_stride;
    Epilogue epilogue;
} Product;

/* One key/value head of one sequence. Query row r is head r % heads_per_token of token r / heads_per_token. */
typedef struct {
    const float *queries; /* [token][query_stride], at this KV head's first query head */
    size_t query_stride;
    float *output; /* [token][output_stride], likewise */
    size_t output_stride;
    const float *cache; /* this head in block 0: keys [head_dim][BLOCK], then values [BLOCK][head_dim] */
    size_t block_stride;
    const int32_t *block_table;
    int first_position, heads_per_token, head_dim;
    int window; /* a token sees this many tokens, itself included */
} Attention;

typedef struct {
    const char *name;
    bool (*is_supported)(void);
    void (*multiply)(const Product *product, int strip, int first_row, int num_rows);
    void (*attend)(const Attention *attention, int first_row, int num_rows);
    void (*quantize)(const float *input, QuantizedGroup *output, size_t output_stride, int num_groups);
    void (*rms_norm)(const float *input, const float *weight, float *output, int size, float epsilon);
} Kernels;

extern const Kernels avx512_vnni_kernels, avx512_kernels, avx2_kernels, neon_kernels, portable_kernels;

/* Best first. */
#if defined(__x86_64__)
#define ALL_KERNELS &avx512_vnni_kernels, &avx512_kernels, &avx2_kernels, &portable_kernels
#elif defined(__aarch64__)
#define ALL_KERNELS &neon_kernels, &portable_kernels
#else
#define ALL_KERNELS &portable_kernels
#endif

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float float_from_half(uint16_t half) {
    int exponent = half >> 10 & 31, fraction = half & 1023;
    float magnitude = exponent == 0 ? (float)fraction * 0x1p-24f
                                    : float_from_bits((exponent == 31 ? 255u : exponent + 112u) << 23 | fraction << 13);
    return half >> 15 ? -magnitude : magnitude;
}

/* The register tile that products and attention share: a few rows of inputs times a few vectors of columns. */

enum { MAX_TILE_VECTORS = 8 };

/* The widest tile that fits the registers and a strip. */
#define TILE_VECTORS(rows) MIN(STRIP / LANES, (rows) <= REGISTERS / 16 ? 8 : (rows) == 2 || REGISTERS == 32 ? 4 : 2)

/* Calls function(rows, ...) with `rows` a constant, so that its loops unroll and its sums stay in registers. */
#define WITH_CONSTANT_ROWS(function, rows, ...)    \
    switch (rows) {                                \
        case 1: function(1, __VA_ARGS__); break;   \
        case 2: function(2, __VA_ARGS__); break;   \
        case 3: function(3, __VA_ARGS__); break;   \
        case 4: function(4, __VA_ARGS__); break;   \
        case 5: function(5, __VA_ARGS__); break;   \
        default: function(6, __VA_ARGS__); break;  \
    }

#define FOR_TILE(r, rows, v, vectors) UNROLL for (int r = 0; r < (rows); r++) UNROLL for (int v = 0; v < (vectors); v++)

typedef vf Tile[MAX_TILE_ROWS][MAX_TILE_VECTORS];

/* Where tile `index` starts when `num_rows` rows are shared evenly among `num_tiles`. */
INLINE int tile_start(int index, int num_tiles, int num_rows) { return index * num_rows / num_tiles; }

typedef float StripRow[STRIP];

/* What a tile's columns hold. A Type is widened to floats. PAIRS are bfloat16 that meet inputs of the same kind. */
typedef int Operand;
enum { PAIRS = NUM_TYPES };

/* Calls function(operand, ...) with `operand` a constant. */
#define WITH_CONSTANT_OPERAND(function, operand, ...)           \
    switch (operand) {                                          \
        case FLOAT32: function(FLOAT32, __VA_ARGS__); break;    \
        case FLOAT16: function(FLOAT16, __VA_ARGS__); break;    \
        case BFLOAT16: function(BFLOAT16, __VA_ARGS__); break;  \
        case INTEGER: function(INTEGER, __VA_ARGS__); break;    \
        default: if (BFLOAT16_DOT) function(PAIRS, __VA_ARGS__); \
    }

/* A lane holds two steps along the depth if the columns are bfloat16, and otherwise one. */
INLINE int lane_depth(Operand operand) { return operand == BFLOAT16 || operand == PAIRS ? 2 : 1; }
INLINE size_t lane_bytes(Operand operand) { return lane_depth(operand) == 2 ? 4 : type_bytes(operand); }
/* The 32-bit inputs that one lane meets. */
INLINE int lane_inputs(Operand operand) { return operand == BFLOAT16 ? 2 : 1; }

/* A tile leaves no register for this mask, so it is read from memory each time. */
INLINE vi high_halves(void) {
    static const volatile _Alignas(LINE) int32_t in_memory[LANES] = {[0 ... LANES - 1] = -65536};
    return *(const volatile vi *)in_memory;
}

/* `half` chooses one of a BFLOAT16 pair. */
INLINE vf load_lanes(Operand operand, const void *source, int half) {
    switch (operand) {
        case FLOAT16: return load_float16(source);
        case BFLOAT16: return half ? (vf)((vi)load(source) & high_halves()) : (vf)((vu)load(source) << 16);
        case INTEGER: return to_floats(load_bytes(source));
        default: return load(source);
    }
}

/* sums[r][v] += input[r * stride] * columns[v] */
INLINE void accumulate(int rows, int vectors, Operand operand, Tile sums, const float *input, size_t stride,
                       const vf *columns) {
    FOR_TILE(r, rows, v, vectors) {
        const vf x = splat(input[r * stride]);
        sums[r][v] = operand == PAIRS ? dot_pairs(x, columns[v], sums[r][v]) : multiply_add(x, columns[v], sums[r][v]);
    }
}

/* Keeps the compiler from loading for the next step early, which pushes sums out of the registers. */
#define FINISH_STEP(pointer) __asm__("" : "+r"(pointer))

INLINE void prefetch_to_l1(const void *base, size_t offset) { __builtin_prefetch((void *)((uintptr_t)base + offset)); }

INLINE void prefetch_to_l2(const void *base, size_t offset) {
    __builtin_prefetch((void *)((uintptr_t)base + offset), 0, 2);
}

/* Fetches what lies ahead of `bytes` bytes at `at`, in a stream that continues at `next` once it reaches `end`. A busy
 * processor drops prefetches, above all in a long burst, so each line is asked for at two or three distances. */
INLINE void prefetch_ahead(const char *at, size_t bytes, const char *end, const char *next) {
    static const int distances[] = {8192, 3072, 5632};
    const int count = bytes < 16 * LINE ? 2 : 3;
    const char *beyond = (const char *)((uintptr_t)next - (end - at));
    UNROLL for (size_t i = 0; i < bytes; i += LINE)
        UNROLL for (int d = 0; d < count; d++) prefetch_to_l1(end - at > distances[d] ? at : beyond, distances[d] + i);
}

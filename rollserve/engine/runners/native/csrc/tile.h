/* The register tile that products and attention share: a few rows of inputs times a few vectors of columns. */

enum { MAX_TILE_ROWS = 6, MAX_TILE_VECTORS = 8, PANEL_VECTORS = PANEL / LANES };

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

/* sums[r][v] += input[r * stride] * columns[v] */
INLINE void accumulate(int rows, int vectors, Tile sums, const float *input, size_t stride, const vf *columns) {
    FOR_TILE(r, rows, v, vectors) sums[r][v] = multiply_add(splat(input[r * stride]), columns[v], sums[r][v]);
}

INLINE void prefetch_to_l1(const void *base, size_t offset) { __builtin_prefetch((void *)((uintptr_t)base + offset)); }

INLINE void prefetch_to_l2(const void *base, size_t offset) {
    __builtin_prefetch((void *)((uintptr_t)base + offset), 0, 2);
}

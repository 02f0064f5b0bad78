/* Rows of activations times one strip of a packed matrix. */

enum {
    LINE = 64,
    NEAR_BYTES = 512, /* how far ahead of the arithmetic a panel is fetched */
    DEPTH = 2048,     /* inputs per pass over the rows, so that a pass's weights stay in the L2 cache */
    INT8_TILE_ROWS = 48, /* A tile's sums then fit the L1 cache. */
};

typedef float StripRow[STRIP];

/* One pass over a strip. With many rows the arithmetic takes longer than the reading, so each tile also fetches its
 * share of the next pass: from `far` bytes into each panel, advancing `far_step` bytes a turn. */
typedef struct {
    const char *panels;
    size_t panel_bytes, far, far_step;
    int depth;
} Pass;

/* The weights of input `half` of a pair, for LANES outputs. */
INLINE vf load_weights(Format format, const char *pair, int half, int lane, vu high_half) {
    if (format == FLOAT32) return load(pair + 4 * (half * PANEL + lane));
    if (format == FLOAT16) return load_float16(pair + 2 * (half * PANEL + lane));
    vu both = (vu)load(pair + 4 * lane);
    return (vf)(half ? both & high_half : both << 16);
}

INLINE void float_tile(int rows, Format format, const Pass *pass, const float *input, size_t stride, StripRow *out) {
    const int vectors = TILE_VECTORS(rows), pair_bytes = format == FLOAT32 ? 2 * LINE : LINE;
    const size_t panel_stride = pass->panel_bytes, far_step = pass->far_step;
    const volatile vu high_half = (vu)splat_int(-65536); /* in memory, since a tile leaves no register for it */
    for (int column = 0; column < STRIP; column += vectors * LANES) {
        const char *pair = pass->panels + column / PANEL * panel_stride, *far = pair + pass->far;
        Tile sums;
        FOR_TILE(r, rows, v, vectors) sums[r][v] = load(&out[r][column + v * LANES]);
        for (const float *x = input, *end = input + pass->depth; x < end; x += 2, pair += pair_bytes, far += far_step) {
            UNROLL for (int p = 0; p < CEIL_DIV(vectors, PANEL_VECTORS); p++) {
                prefetch_to_l1(pair, p * panel_stride + NEAR_BYTES);
                if (format == FLOAT32) prefetch_to_l1(pair, p * panel_stride + NEAR_BYTES + LINE);
                if (rows > 2) prefetch_to_l2(far, p * panel_stride);
            }
            UNROLL for (int half = 0; half < 2; half++) {
                vf weights[MAX_TILE_VECTORS];
                const vu mask = half && format == BFLOAT16 ? high_half : (vu){0};
                UNROLL for (int v = 0; v < vectors; v++) {
                    int lane = (vectors < PANEL_VECTORS ? column % PANEL : 0) + v % PANEL_VECTORS * LANES;
                    weights[v] = load_weights(format, pair + v / PANEL_VECTORS * panel_stride, half, lane, mask);
                }
                accumulate(rows, vectors, sums, x + half, stride, weights);
                /* Keeps the compiler from loading for both halves at once, which pushes sums out of the registers. */
                __asm__("" : "+r"(pair), "+r"(x));
            }
        }
        FOR_TILE(r, rows, v, vectors) store(&out[r][column + v * LANES], sums[r][v]);
    }
}

INLINE void multiply_floats(Format format, const Product *product, int strip, int first_row, int num_rows,
                            StripRow *out) {
    const Matrix *matrix = product->matrix;
    const size_t bytes = panel_bytes(matrix), input_bytes = PANEL * (format == FLOAT32 ? 4 : 2);
    const size_t stride = product->input_stride;
    const int num_tiles = CEIL_DIV(num_rows, MAX_TILE_ROWS);
    for (int k = 0; k < matrix->num_inputs; k += DEPTH) {
        Pass pass = {
            .panels = matrix->panels + strip * STRIP_PANELS * bytes + k * input_bytes,
            .panel_bytes = bytes,
            .far_step = CEIL_DIV(2 * input_bytes, num_tiles),
            .depth = MIN(DEPTH, matrix->num_inputs - k),
        };
        size_t next = k + DEPTH < matrix->num_inputs ? DEPTH * input_bytes : STRIP_PANELS * bytes - k * input_bytes;
        for (int t = 0; t < num_tiles; t++) {
            int row = tile_start(t, num_tiles, num_rows), rows = tile_start(t + 1, num_tiles, num_rows) - row;
            pass.far = next + pass.depth * input_bytes * t / num_tiles;
            const float *input = product->input + (first_row + row) * stride + k;
            WITH_CONSTANT_ROWS(float_tile, rows, format, &pass, input, stride, out + row)
        }
    }
}

INLINE void add_scaled(float *sums, vi dots, vf scales) {
    store(sums, multiply_add(__builtin_convertvector(dots, vf), scales, load(sums)));
}

/* A group's weights stay in registers while the rows go by. */
INLINE void int8_tile(const Product *product, int strip, int first_row, int num_rows, StripRow *out) {
    enum { GROUP_BYTES = GROUP * PANEL };
    const Matrix *matrix = product->matrix;
    const size_t bytes = panel_bytes(matrix), num_groups = matrix->num_inputs / GROUP;
    const char *panels = matrix->panels + strip * STRIP_PANELS * bytes;
    const QuantizedGroup *inputs = product->quantized + first_row;
    for (size_t g = 0; g < num_groups; g++, inputs += product->num_rows) {
        /* Prefetch two groups ahead, continuing in the same panel of the next strip. */
        const size_t ahead = g + 2 < num_groups ? (g + 2) * GROUP_BYTES
                                                : STRIP_PANELS * bytes + (g + 2 - num_groups) * GROUP_BYTES;
        for (int column = 0; column < STRIP; column += LANES) {
            const char *panel = panels + column / PANEL * bytes;
            const char *quads = panel + g * GROUP_BYTES + 4 * (column % PANEL);
            const char *scale = panel + num_groups * GROUP_BYTES + 2 * (g * PANEL + column % PANEL);
            vi weights[QUADS];
            UNROLL for (int q = 0; q < QUADS; q++) weights[q] = (vi)load(quads + q * LINE);
            UNROLL for (int q = 0; q < QUADS / PANEL_VECTORS; q++) /* this vector's share of that group */
                prefetch_to_l1(panel, ahead + (column % PANEL * QUADS / PANEL + q) * LINE);
            vf scales = load_bfloat16(scale);
            prefetch_to_l2(scale, STRIP_PANELS * bytes);
            /* A row's integer work overlaps the previous row's float work, to hide their latency. */
            vi dots = dot_group(weights, inputs);
            _Pragma("GCC unroll 2") for (int r = 1; r < num_rows; r++) {
                vi next = dot_group(weights, inputs + r);
                add_scaled(&out[r - 1][column], dots, scales * inputs[r - 1].scale);
                dots = next;
            }
            add_scaled(&out[num_rows - 1][column], dots, scales * inputs[num_rows - 1].scale);
        }
    }
}

static void multiply_int8(const Product *product, int strip, int first_row, int num_rows, StripRow *out) {
    const int num_tiles = CEIL_DIV(num_rows, INT8_TILE_ROWS);
    for (int t = 0; t < num_tiles; t++) {
        int row = tile_start(t, num_tiles, num_rows), rows = tile_start(t + 1, num_tiles, num_rows) - row;
        int8_tile(product, strip, first_row + row, rows, out + row);
    }
}

INLINE vf activate(Epilogue epilogue, vf x) {
    if (epilogue == GATE_SILU) return x * sigmoid(x);
    const float twice_root_2_over_pi = (float)(M_2_SQRTPI * M_SQRT2); /* (1 + tanh u) / 2 is sigmoid(2u) */
    return x * sigmoid(twice_root_2_over_pi * (x + 0.044715f * x * x * x));
}

static void finish_row(const Product *product, int strip, const float *sums, float *output) {
    if (product->epilogue == STORE || product->epilogue == ADD) {
        int count = MIN(STRIP, product->matrix->num_outputs - strip * STRIP);
        float *restrict target = output + strip * STRIP;
        for (int i = 0; i < count; i++) target[i] = product->epilogue == ADD ? target[i] + sums[i] : sums[i];
        return;
    }
    for (int i = 0; i < STRIP / 2; i += LANES)
        store(output + strip * STRIP / 2 + i, activate(product->epilogue, load(sums + i)) * load(sums + STRIP / 2 + i));
}

static void multiply(const Product *product, int strip, int first_row, int num_rows) {
    _Alignas(LINE) StripRow sums[MAX_PRODUCT_ROWS];
    const float *bias = product->matrix->bias;
    for (int r = 0; r < num_rows; r++)
        for (int i = 0; i < STRIP; i += LANES) store(&sums[r][i], bias ? load(bias + strip * STRIP + i) : splat(0));
    switch (product->matrix->format) {
        case FLOAT32: multiply_floats(FLOAT32, product, strip, first_row, num_rows, sums); break;
        case FLOAT16: multiply_floats(FLOAT16, product, strip, first_row, num_rows, sums); break;
        case BFLOAT16: multiply_floats(BFLOAT16, product, strip, first_row, num_rows, sums); break;
        default: multiply_int8(product, strip, first_row, num_rows, sums); break;
    }
    for (int r = 0; r < num_rows; r++)
        finish_row(product, strip, sums[r], product->output + (first_row + r) * product->output_stride);
}

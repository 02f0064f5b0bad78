/* Products of integer weights with int8 activations. A group's levels stay in registers while the rows go by, so
 * unpacking them is paid once for all rows. */

enum {
    HELD_VECTORS = REGISTERS / 16,                /* how many vectors of outputs have their levels in registers */
    STEP_ROWS = BYTE_SUMS == OCTETS ? 2 : 6,      /* rows that are interleaved, to hide the dot products' latency */
    INTEGER_TILE_ROWS = 72,                       /* A tile's sums then fit the L1 cache. */
    FEW_ROWS = 8,                                 /* Up to these, reading the weights takes longer than multiplying. */
};

typedef struct {
    vu quads[HELD_VECTORS][QUADS];
    const GroupFactors *factors;
    int column;
    bool has_offsets;
} HeldGroup;

/* Adds the products of a group, or of the half of it that begins at `first_quad`, to `rows` rows of sums. */
INLINE void add_products(int rows, int first_quad, int num_quads, const HeldGroup *held, const QuantizedGroup *inputs,
                         StripRow *out) {
    const int run = BYTE_SUMS == OCTETS ? QUADS / 2 : num_quads; /* the quads that one sum may take */
    vi dots[STEP_ROWS][HELD_VECTORS] = {0}, sums[STEP_ROWS][HELD_VECTORS];
    UNROLL for (int first = first_quad; first < first_quad + num_quads; first += run) {
        FOR_TILE(r, rows, v, HELD_VECTORS)
            sums[r][v] = splat_int(BYTE_SUMS == EXACT ? 0 : inputs[r].corrections[run == QUADS ? 2 : first / run]);
        UNROLL for (int i = 0; i < run; i++) FOR_TILE(r, rows, v, HELD_VECTORS)
            sums[r][v] = dot_quad(sums[r][v], held->quads[v][first + i], inputs + r, first + i);
        FOR_TILE(r, rows, v, HELD_VECTORS) dots[r][v] += BYTE_SUMS == OCTETS ? add_octets(sums[r][v]) : sums[r][v];
    }
    FOR_TILE(r, rows, v, HELD_VECTORS) {
        const int column = held->column + v * LANES;
        const vf scale = load(held->factors->scales[first_quad > 0] + column) * inputs[r].scale;
        vf sum = multiply_add(to_floats(dots[r][v]), scale, load(&out[r][column]));
        if (held->has_offsets && !first_quad)
            sum = multiply_add(load(held->factors->offsets + column), splat(inputs[r].negated_total), sum);
        store(&out[r][column], sum);
    }
}

INLINE void add_rows(int first_quad, int num_quads, const HeldGroup *held, const QuantizedGroup *inputs, int num_rows,
                     StripRow *out) {
    int r = 0;
    for (; r + STEP_ROWS <= num_rows; r += STEP_ROWS)
        add_products(STEP_ROWS, first_quad, num_quads, held, inputs + r, out + r);
    for (; STEP_ROWS > 2 && r + 2 <= num_rows; r += 2)
        add_products(2, first_quad, num_quads, held, inputs + r, out + r);
    for (; r < num_rows; r++) add_products(1, first_quad, num_quads, held, inputs + r, out + r);
}

INLINE void integer_tile(int bits, const Product *product, Part part, StripRow *out) {
    Matrix matrix = *product->matrix; /* a copy, which no store can alias */
    matrix.bits = bits;
    const bool has_halves = has_half_scales(&matrix);
    const QuantizedGroup *inputs = product->quantized + part.first_row;
    const size_t input_stride = product->num_rows;
    GroupFactors factors;
    for (int k = 0; k < matrix.num_inputs; k += GROUP, inputs += input_stride) {
        load_factors(&matrix, has_halves, part.strip, k, &factors);
        for (int column = 0; column < STRIP; column += HELD_VECTORS * LANES) {
            HeldGroup held;
            held.factors = &factors, held.column = column, held.has_offsets = false;
            const char *slices = weights_at(&matrix, part.strip, k) + 4 * column;
            FOR_TILE(v, HELD_VECTORS, q, QUADS)
                held.quads[v][q] = load_levels(bits, &matrix, slices + 4 * v * LANES, q);
            if (part.num_rows <= FEW_ROWS) prefetch_codes(bits, &matrix, part, k, column, HELD_VECTORS * LANES);
            else prefetch_next_strip(bits, &matrix, part, k, column, HELD_VECTORS * LANES);
            if (has_halves) {
                held.has_offsets = matrix.offset.values;
                add_rows(0, QUADS / 2, &held, inputs, part.num_rows, out);
                add_rows(QUADS / 2, QUADS / 2, &held, inputs, part.num_rows, out);
            } else if (matrix.offset.values) {
                held.has_offsets = true;
                add_rows(0, QUADS, &held, inputs, part.num_rows, out);
            } else {
                add_rows(0, QUADS, &held, inputs, part.num_rows, out);
            }
        }
    }
}

static void multiply_integers(const Product *product, Part part, StripRow *out) {
    const int num_steps = CEIL_DIV(part.num_rows, STEP_ROWS), num_tiles = CEIL_DIV(part.num_rows, INTEGER_TILE_ROWS);
    for (int t = 0; t < num_tiles; t++) {
        const int row = tile_start(t, num_tiles, num_steps) * STEP_ROWS;
        const int end = MIN(part.num_rows, tile_start(t + 1, num_tiles, num_steps) * STEP_ROWS);
        const Part tile = {part.strip, part.first_row + row, end - row, part.next};
        WITH_CONSTANT_BITS(integer_tile, product->matrix->bits, product, tile, out + row)
    }
}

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

/* Codes of 8 bits need no unpacking, so they can be read again for each few rows. If a strip is four vectors wide, a
 * tile of that whole width then takes fewer loads than integer_tile() does. The sums have the same bits. */
INLINE bool suits_wide_tiles(const Matrix *matrix, int num_rows) {
    const bool is_plain = matrix->bits == 8 && !matrix->offset.values && !has_half_scales(matrix);
    return STRIP == 4 * LANES && BYTE_SUMS == BIASED && is_plain && num_rows > FEW_ROWS;
}

INLINE void wide_group(int rows, const char *slices, const float *scales, const QuantizedGroup *inputs, StripRow *out) {
    enum { VECTORS = STRIP / LANES };
    vi sums[MAX_TILE_ROWS][VECTORS];
    FOR_TILE(r, rows, v, VECTORS) sums[r][v] = splat_int(inputs[r].corrections[2]);
    UNROLL for (int q = 0; q < QUADS; q++) {
        vu levels[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) levels[v] = (vu)load(slices + q * CODE_SLICE + 4 * v * LANES);
        FOR_TILE(r, rows, v, VECTORS) sums[r][v] = dot_quad(sums[r][v], levels[v], inputs + r, q);
        FINISH_STEP(slices);
        FINISH_STEP(inputs);
    }
    FOR_TILE(r, rows, v, VECTORS) {
        const vf scale = load(scales + v * LANES) * inputs[r].scale;
        store(&out[r][v * LANES], multiply_add(to_floats(sums[r][v]), scale, load(&out[r][v * LANES])));
    }
}

/* Takes the inputs in passes whose codes fit the L1 cache. Each tile fetches the next one's activations, and its share
 * of the next pass's codes. */
static void multiply_wide(const Product *product, Part part, StripRow *out) {
    enum { PASS_GROUPS = 12, GROUP_BYTES = GROUP * STRIP };
    const Matrix *matrix = product->matrix;
    const int num_tiles = CEIL_DIV(part.num_rows, MAX_TILE_ROWS), num_groups = matrix->num_inputs / GROUP;
    const int far_bytes = CEIL_DIV(GROUP_BYTES / LINE, num_tiles) * LINE;
    _Alignas(LINE) StripRow scales[PASS_GROUPS];
    for (int first = 0; first < num_groups; first += PASS_GROUPS) {
        const int count = MIN(PASS_GROUPS, num_groups - first);
        for (int g = 0; g < count; g++) load_factor(matrix, &matrix->scale, part.strip, (first + g) * GROUP, scales[g]);
        const char *slices = weights_at(matrix, part.strip, first * GROUP);
        const char *next = first + count < num_groups ? slices + count * GROUP_BYTES : part.next;
        for (int t = 0; t < num_tiles; t++) {
            const int row = tile_start(t, num_tiles, part.num_rows);
            const int rows = tile_start(t + 1, num_tiles, part.num_rows) - row;
            const QuantizedGroup *inputs = product->quantized + first * product->num_rows + part.first_row + row;
            for (int g = 0; g < count; g++) {
                const QuantizedGroup *group = inputs + g * product->num_rows;
                for (int i = 0; i < far_bytes; i += LINE) prefetch_to_l2(next, (t * count + g) * far_bytes + i);
                UNROLL for (size_t i = 0; i < MAX_TILE_ROWS * sizeof *group; i += LINE)
                    prefetch_to_l1(group, MAX_TILE_ROWS * sizeof *group + i);
                WITH_CONSTANT_ROWS(wide_group, rows, slices + g * GROUP_BYTES, scales[g], group, out + row)
            }
        }
    }
}

static void multiply_integers(const Product *product, Part part, StripRow *out) {
    if (suits_wide_tiles(product->matrix, part.num_rows)) {
        multiply_wide(product, part, out);
        return;
    }
    const int num_steps = CEIL_DIV(part.num_rows, STEP_ROWS), num_tiles = CEIL_DIV(part.num_rows, INTEGER_TILE_ROWS);
    for (int t = 0; t < num_tiles; t++) {
        const int row = tile_start(t, num_tiles, num_steps) * STEP_ROWS;
        const int end = MIN(part.num_rows, tile_start(t + 1, num_tiles, num_steps) * STEP_ROWS);
        const Part tile = {part.strip, part.first_row + row, end - row, part.next};
        WITH_CONSTANT_BITS(integer_tile, product->matrix->bits, product, tile, out + row)
    }
}

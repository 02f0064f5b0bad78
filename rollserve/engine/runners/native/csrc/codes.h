/* Reads the weights of any matrix into registers. matrix.h describes the layouts. */

/* One group's biased levels for LANES outputs, a quad in each vector. `slices` points at their lanes of its first. */
INLINE void load_levels(int bits, const Matrix *matrix, const char *slices, vu quads[QUADS]) {
    const uint32_t each_byte = 0x01010101;
    const int high_bits = bits - 4;
    UNROLL for (int q = 0; q < QUADS; q++) {
        if (bits == 8) {
            quads[q] = (vu)load(slices + q * CODE_SLICE);
            continue;
        }
        const vu low = (vu)load(slices + q / 2 * CODE_SLICE) >> q % 2 * 4 & 15 * each_byte;
        if (bits == 4) {
            quads[q] = look_up(matrix->levels, low);
            continue;
        }
        const vu rest = (vu)load(slices + (QUADS / 2 + q * high_bits / 8) * CODE_SLICE);
        const int shift = q * high_bits % 8 - 4;
        const vu high = (shift < 0 ? rest << -shift : rest >> shift) & (((1 << high_bits) - 1) << 4) * each_byte;
        quads[q] = (low | high) + (LEVEL_BIAS - matrix->zero_code) * each_byte;
    }
}

/* Calls function(bits, ...) with `bits` a constant. */
#define WITH_CONSTANT_BITS(function, bits, ...)   \
    switch (bits) {                               \
        case 4: function(4, __VA_ARGS__); break;  \
        case 5: function(5, __VA_ARGS__); break;  \
        case 6: function(6, __VA_ARGS__); break;  \
        default: function(8, __VA_ARGS__); break; \
    }

/* A strip's factors at this input. Those of later inputs are fetched meanwhile. */
INLINE void load_factor(const Matrix *matrix, const Factor *factor, int strip, int input, StripRow out) {
    const size_t size = type_bytes(factor->type), ahead = 16 * STRIP;
    const char *values = factor->values + factor_index(matrix, factor->shift, strip, input) * size;
    for (size_t i = 0; i < STRIP * size; i += LINE) prefetch_to_l1(values, ahead * size + i);
    UNROLL for (int i = 0; i < STRIP; i += LANES)
        store(out + i, factor->type == BFLOAT16  ? load_bfloat16(values + 2 * i)
                       : factor->type == FLOAT16 ? load_float16(values + 2 * i)
                                                 : load(values + 4 * i));
    if (!factor->multipliers) return;
    const int8_t *multipliers = factor->multipliers + factor_index(matrix, factor->multiplier_shift, strip, input);
    prefetch_to_l1(multipliers, ahead);
    UNROLL for (int i = 0; i < STRIP; i += LANES)
        store(out + i, load(out + i) * to_floats(load_bytes(multipliers + i)));
}

typedef struct {
    _Alignas(LINE) StripRow scales[2], offsets; /* The second half of a group may have scales of its own. */
} GroupFactors;

INLINE void load_factors(const Matrix *matrix, bool has_halves, int strip, int input, GroupFactors *factors) {
    for (int h = 0; h <= has_halves; h++)
        load_factor(matrix, &matrix->scale, strip, input + h * GROUP / 2, factors->scales[h]);
    if (matrix->offset.values) load_factor(matrix, &matrix->offset, strip, input, factors->offsets);
}

/* Fetches the share of the codes ahead that falls to `columns` columns of a group. */
INLINE void prefetch_codes(int bits, const Matrix *matrix, Part part, int input, int column, int columns) {
    const char *at = weights_at(matrix, part.strip, input) + 4 * bits * column;
    prefetch_ahead(at, 4 * bits * columns, weights_at(matrix, part.strip + 1, 0), part.next);
}

INLINE void widen_codes(int bits, const Matrix *matrix, Part part, int input, StripRow out[GROUP]) {
    const bool has_halves = has_half_scales(matrix);
    GroupFactors factors;
    load_factors(matrix, has_halves, part.strip, input, &factors);
    for (int column = 0; column < STRIP; column += LANES) {
        const vf offset = matrix->offset.values ? -load(factors.offsets + column) : splat(0);
        vu quads[QUADS];
        load_levels(bits, matrix, weights_at(matrix, part.strip, input) + 4 * column, quads);
        prefetch_codes(bits, matrix, part, input, column, LANES);
        UNROLL for (int q = 0; q < QUADS; q++) {
            const vf scale = load(factors.scales[has_halves && q >= QUADS / 2] + column);
            const vu levels = quads[q] ^ LEVEL_BIAS * 0x01010101u;
            UNROLL for (int i = 0; i < 4; i++) {
                const vf level = to_floats((vi)(levels << (24 - 8 * i)) >> 24);
                store(&out[4 * q + i][column], multiply_add(level, scale, offset));
            }
        }
    }
}

static void widen_float_levels(const Matrix *matrix, Part part, int input, StripRow out[GROUP]) {
    const bool has_halves = has_half_scales(matrix);
    const char *slices = weights_at(matrix, part.strip, input);
    float levels[16]; /* a copy, which no store can alias */
    memcpy(levels, matrix->float_levels, sizeof levels);
    GroupFactors factors;
    load_factors(matrix, has_halves, part.strip, input, &factors);
    for (int column = 0; column < STRIP; column += LANES) {
        prefetch_codes(4, matrix, part, input, column, LANES);
        UNROLL for (int q = 0; q < QUADS; q++) {
            const vf scale = load(factors.scales[has_halves && q >= QUADS / 2] + column);
            const vu codes = (vu)load(slices + q / 2 * CODE_SLICE + 4 * column);
            UNROLL for (int i = 0; i < 4; i++)
                store(&out[4 * q + i][column], look_up_floats(levels, codes >> (8 * i + q % 2 * 4)) * scale);
        }
    }
}

static void widen_float8(const Matrix *matrix, Part part, int input, StripRow out[GROUP]) {
    const bool has_halves = has_half_scales(matrix);
    const char *slices = weights_at(matrix, part.strip, input);
    GroupFactors factors;
    load_factors(matrix, has_halves, part.strip, input, &factors);
    for (int column = 0; column < STRIP; column += LANES) {
        prefetch_codes(8, matrix, part, input, column, LANES);
        const vf scales[] = {load(factors.scales[0] + column) * FLOAT8_FACTOR,
                             load(factors.scales[has_halves] + column) * FLOAT8_FACTOR};
        UNROLL for (int i = 0; i < GROUP; i++)
            store(&out[i][column], load_float8(slices + i * STRIP + column) * scales[i >= GROUP / 2]);
    }
}

/* One group of a strip as floats. */
static void widen_group(const Matrix *matrix, Part part, int input, StripRow out[GROUP]) {
    if (matrix->type == FLOAT8 || matrix->float_levels) {
        (matrix->float_levels ? widen_float_levels : widen_float8)(matrix, part, input, out);
        return;
    }
    if (matrix->type == INTEGER) {
        WITH_CONSTANT_BITS(widen_codes, matrix->bits, matrix, part, input, out)
        return;
    }
    const Operand type = matrix->type;
    const char *slices = weights_at(matrix, part.strip, input);
    for (int i = 0; i < GROUP; i++)
        for (int column = 0; column < STRIP; column += LANES) {
            const size_t lane = i / lane_depth(type) * STRIP + column;
            store(&out[i][column], load_lanes(type, slices + lane * lane_bytes(type), i % 2));
        }
}

/* One output's weights, as an embedding is read. Floats are picked out, and codes are widened with their strip. */
static void read_row(const Matrix *matrix, int output, float *weights) {
    const int strip = output / STRIP, lane = output % STRIP;
    const void *slices = weights_at(matrix, strip, 0);
    const uint16_t *halves = slices;
    _Alignas(LINE) StripRow group[GROUP];
    for (size_t i = 0; i < (size_t)matrix->num_inputs; i++) switch (matrix->type) {
        case FLOAT32: weights[i] = ((const float *)slices)[i * STRIP + lane]; break;
        case FLOAT16: weights[i] = float_from_half(halves[i * STRIP + lane]); break;
        case BFLOAT16: weights[i] = float_from_bits((uint32_t)halves[(i / 2 * STRIP + lane) * 2 + i % 2] << 16); break;
        default:
            if (i % GROUP == 0) widen_group(matrix, (Part){.strip = strip, .next = slices}, i, group);
            weights[i] = group[i % GROUP][lane];
    }
}

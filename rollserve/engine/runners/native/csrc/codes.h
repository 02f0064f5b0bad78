/* Reads the weights of any matrix into registers. matrix.h describes the layouts. */

/* One quad's biased levels for LANES outputs. `slices` points at their lanes of the group's first slice. */
INLINE vu load_levels(int bits, const Matrix *matrix, const char *slices, unsigned q) {
    const uint32_t each_byte = 0x01010101;
    const int high_bits = bits - 4;
    if (bits == 8) return (vu)load(slices + q * CODE_SLICE);
    const vu low = (vu)load(slices + q / 2 * CODE_SLICE) >> q % 2 * 4 & 15 * each_byte;
    if (bits == 4) return look_up(matrix->levels, low);
    const vu rest = (vu)load(slices + (QUADS / 2 + q * high_bits / 8) * CODE_SLICE);
    const int shift = (int)(q * high_bits % 8) - 4;
    const vu high = (shift < 0 ? rest << -shift : rest >> shift) & (((1 << high_bits) - 1) << 4) * each_byte;
    return (low | high) + (LEVEL_BIAS - matrix->zero_code) * each_byte;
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

/* The same for many rows, which leave memory enough time to bring the whole of the next strip. */
INLINE void prefetch_next_strip(int bits, const Matrix *matrix, Part part, int input, int column, int columns) {
    const char *at = weights_at(matrix, part.strip, input) + 4 * bits * column;
    const char *ahead = part.next + (at - weights_at(matrix, part.strip, 0));
    UNROLL for (int i = 0; i < 4 * bits * columns; i += LINE) prefetch_to_l2(ahead, i);
}

/* How a matrix with scales is turned into floats: by its bits, if its levels are integers, or else by one of these. */
typedef int Coding;
enum { FLOAT_LEVELS = 1, FLOAT8_LEVELS = 2 };

/* Calls function(coding, ...) with the matrix's coding as a constant. */
#define WITH_CONSTANT_CODING(function, matrix, ...)                        \
    if ((matrix)->type == FLOAT8) function(FLOAT8_LEVELS, __VA_ARGS__);    \
    else if ((matrix)->float_levels) function(FLOAT_LEVELS, __VA_ARGS__);  \
    else WITH_CONSTANT_BITS(function, (matrix)->bits, __VA_ARGS__)

INLINE int bits_of(Coding coding) { return coding == FLOAT_LEVELS ? 4 : coding == FLOAT8_LEVELS ? 8 : coding; }

/* Turns one group of a strip after another into floats. */
typedef struct {
    GroupFactors factors; /* Both halves have scales, and those are adjusted to what widen_quad() makes of a level. */
    Matrix matrix;        /* a copy, whose table of levels is not biased */
} Widener;

INLINE void begin_widening(const Matrix *matrix, Widener *widener) {
    widener->matrix = *matrix;
    for (int i = 0; i < 16; i++) widener->matrix.levels[i] -= LEVEL_BIAS;
    memset(widener->factors.offsets, 0, sizeof widener->factors.offsets);
}

INLINE void load_group(Coding coding, int strip, int input, Widener *widener) {
    const bool has_halves = has_half_scales(&widener->matrix);
    const float adjustment = coding == FLOAT8_LEVELS ? FLOAT8_FACTOR : coding == FLOAT_LEVELS ? 1 : 0x1p-24f;
    StripRow *scales = widener->factors.scales;
    load_factors(&widener->matrix, has_halves, strip, input, &widener->factors);
    UNROLL for (int i = 0; i < STRIP; i += LANES) {
        const vf first = load(scales[0] + i), second = load(scales[has_halves] + i);
        store(scales[0] + i, first * adjustment), store(scales[1] + i, second * adjustment);
    }
}

/* The weights of LANES outputs for the four inputs of quad `q`. An integer level is converted in a lane's top byte. */
INLINE void widen_quad(Coding coding, const Widener *widener, const char *slices, unsigned q, int column, vf out[4]) {
    const vf scale = load(widener->factors.scales[q / (QUADS / 2)] + column);
    const char *lanes = slices + 4 * column;
    if (coding == FLOAT8_LEVELS) {
        UNROLL for (int i = 0; i < 4; i++) out[i] = load_float8(slices + (4 * q + i) * STRIP + column) * scale;
    } else if (coding == FLOAT_LEVELS) {
        const vu codes = (vu)load(lanes + q / 2 * CODE_SLICE);
        UNROLL for (int i = 0; i < 4; i++)
            out[i] = look_up_floats(widener->matrix.float_levels, codes >> (8 * i + q % 2 * 4)) * scale;
    } else {
        const uint32_t biases = coding == 4 ? 0 : LEVEL_BIAS * 0x01010101u;
        const vu levels = load_levels(coding, &widener->matrix, lanes, q) ^ biases;
        const vf offset = load(widener->factors.offsets + column);
        UNROLL for (int i = 0; i < 4; i++)
            out[i] = multiply_add(to_floats((vi)(levels << (24 - 8 * i) & 0xff000000)), scale, -offset);
    }
}

INLINE void widen_codes(Coding coding, const Matrix *matrix, Part part, int input, StripRow out[restrict GROUP]) {
    const char *slices = weights_at(matrix, part.strip, input);
    Widener widener;
    begin_widening(matrix, &widener);
    load_group(coding, part.strip, input, &widener);
    for (int column = 0; column < STRIP; column += LANES) {
        prefetch_codes(bits_of(coding), matrix, part, input, column, LANES);
        UNROLL for (int q = 0; q < QUADS; q++) {
            vf weights[4];
            widen_quad(coding, &widener, slices, q, column, weights);
            UNROLL for (int i = 0; i < 4; i++) store(&out[4 * q + i][column], weights[i]);
        }
    }
}

/* One group of a strip as floats. */
static void widen_group(const Matrix *matrix, Part part, int input, StripRow out[GROUP]) {
    if (has_scales(matrix)) {
        WITH_CONSTANT_CODING(widen_codes, matrix, matrix, part, input, out)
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

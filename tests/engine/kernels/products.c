/* Products, embeddings and the quantizer, in every weight format. */
#include "check.h"

static const float TABLE[16] = {0, 0.3f, 66.7f, 99, 33.3f, 50, 16.7f, 25, -0.f, -0.5f, -6, -9, -30, -5, -1, -2};

static const Matrix FORMATS[] = {
    {.type = FLOAT32, .bits = 32},
    {.type = FLOAT16, .bits = 16},
    {.type = BFLOAT16, .bits = 16},
    /* What the quantizer writes. */
    {.type = INTEGER, .bits = 8, .scale = {.type = BFLOAT16, .shift = 5}, .longest_octet = 205.5f},
    {.type = INTEGER, .bits = 6, .scale = {.type = BFLOAT16, .shift = 5}, .longest_octet = 91, .zero_code = 32},
    {.type = INTEGER, .bits = 4, .scale = {.type = BFLOAT16, .shift = 5}, .longest_octet = 204},
    /* Scales by channel; by group, with offsets; and by block, with multipliers for each group or half of one. */
    {.type = INTEGER, .bits = 8, .scale = {.type = FLOAT32, .shift = 30}, .longest_octet = 363},
    {.type = INTEGER, .bits = 4, .scale = {.type = FLOAT16, .shift = 7}, .offset = {.type = FLOAT32, .shift = 7},
     .longest_octet = 204},
    {.type = INTEGER, .bits = 5, .scale = {.type = FLOAT16, .shift = 8, .multiplier_shift = 5},
     .offset = {.type = FLOAT16, .shift = 8, .multiplier_shift = 5}, .longest_octet = 88},
    {.type = INTEGER, .bits = 6, .scale = {.type = FLOAT16, .shift = 8, .multiplier_shift = 4}, .longest_octet = 91,
     .zero_code = 32},
    /* Levels that are floats. */
    {.type = INTEGER, .bits = 4, .scale = {.type = FLOAT32, .shift = 6}, .float_levels = TABLE},
    {.type = FLOAT8, .bits = 8, .scale = {.type = FLOAT32, .shift = 7}},
};
enum { FIRST_QUANTIZED = 3, NUM_QUANTIZED = 3 };

static const int LEVELS[16] = {-72, -59, -46, -36, -28, -20, -13, -6, 0, 7, 13, 20, 28, 37, 47, 60};

/* Floats of either sign, whose magnitude is below 2^exponent. */
static void *random_numbers(Type type, size_t count, int exponent) {
    void *numbers = malloc(count * type_bytes(type));
    for (size_t i = 0; i < count; i++) {
        if (type == FLOAT32) ((float *)numbers)[i] = (float)ldexp(uniform(), exponent);
        if (type == FLOAT16)
            ((uint16_t *)numbers)[i] = (rand() & 0x8000) | (((15 + exponent) << 10) - 1 - rand() % 3072);
        if (type == BFLOAT16)
            ((uint16_t *)numbers)[i] = (rand() & 0x8000) | (((127 + exponent) << 7) - 1 - rand() % 384);
    }
    return numbers;
}

static void fill_factor(const Matrix *m, Factor *factor, int exponent) {
    if (!factor->shift) return;
    factor->values = random_numbers(factor->type, factor_index(m, factor->shift, num_strips(m), 0), exponent);
    if (!factor->multiplier_shift) return;
    const size_t count = factor_index(m, factor->multiplier_shift, num_strips(m), 0);
    int8_t *multipliers = malloc(count);
    for (size_t i = 0; i < count; i++) multipliers[i] = (int8_t)(rand() % 9 - 4);
    factor->multipliers = multipliers;
}

/* Random weights. The first output's codes are as large as the format allows. */
static Matrix random_matrix(Matrix m, int num_outputs, int num_inputs) {
    m.num_outputs = num_outputs, m.num_inputs = num_inputs;
    const size_t bytes = num_strips(&m) * strip_bytes(&m);
    m.bias = random_floats(num_strips(&m) * STRIP);
    if (!has_scales(&m)) return m.strips = random_numbers(m.type, bytes * 8 / m.bits, 0), m;
    const int most = MIN(127, (int)(m.longest_octet / sqrt(8)));
    uint8_t *codes = malloc(bytes);
    for (size_t i = 0; i < bytes; i++) {
        const bool is_first = i % CODE_SLICE < 4;
        if (m.type == FLOAT8) codes[i] = (rand() & 128) | rand() % 127; /* any but NaN */
        else if (m.bits == 8) codes[i] = LEVEL_BIAS + (is_first ? most : rand() % (2 * most + 1) - most);
        else codes[i] = is_first ? 0 : rand();
    }
    for (int i = 0; i < 16; i++) m.levels[i] = LEVELS[i] + LEVEL_BIAS;
    fill_factor(&m, &m.scale, m.type == FLOAT8 ? -9 : -7), fill_factor(&m, &m.offset, -3);
    m.strips = (char *)codes;
    return m;
}

static void free_matrix(Matrix m) {
    const void *parts[] = {m.strips, m.bias, m.scale.values, m.scale.multipliers, m.offset.values,
                           m.offset.multipliers};
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) free((void *)parts[i]);
}

static double factor_at(const Matrix *m, const Factor *factor, int output, int input) {
    if (!factor->values) return 0;
    const int strip = output / STRIP, lane = output % STRIP;
    const double value = read_number(factor->type, factor->values, factor_index(m, factor->shift, strip, input) + lane);
    if (!factor->multipliers) return value;
    return value * factor->multipliers[factor_index(m, factor->multiplier_shift, strip, input) + lane];
}

static double weight_at(const Matrix *m, int output, int input) {
    const char *strip = m->strips + output / STRIP * strip_bytes(m);
    const int lane = output % STRIP, quad = input % GROUP / 4, high_bits = m->bits - 4;
    if (m->type == BFLOAT16) return read_number(BFLOAT16, strip, (input / 2 * STRIP + lane) * 2 + input % 2);
    if (m->type == FLOAT8) {
        const int byte = (uint8_t)strip[input * STRIP + lane], exponent = byte >> 3 & 15;
        const double magnitude = ldexp((byte & 7) + (exponent ? 8 : 0), MAX(exponent, 1) - 10);
        return (byte & 128 ? -magnitude : magnitude) * factor_at(m, &m->scale, output, input);
    }
    if (m->type != INTEGER) return read_number(m->type, strip, input * STRIP + lane);
    const uint8_t *bytes = (const uint8_t *)strip + input / GROUP * m->bits * CODE_SLICE + 4 * lane + input % 4;
    int code = m->bits == 8 ? bytes[quad * CODE_SLICE] : bytes[quad / 2 * CODE_SLICE] >> quad % 2 * 4 & 15;
    if (m->bits == 5 || m->bits == 6)
        code |= (bytes[(4 + quad * high_bits / 8) * CODE_SLICE] >> quad * high_bits % 8 & ((1 << high_bits) - 1)) << 4;
    const int zero_code = m->bits == 8 ? LEVEL_BIAS : m->zero_code;
    const double level = m->float_levels ? m->float_levels[code] : m->bits == 4 ? LEVELS[code] : code - zero_code;
    return level * factor_at(m, &m->scale, output, input) - factor_at(m, &m->offset, output, input);
}

/* Replaces the activations with what was made of them, which must be within half a level. */
static QuantizedGroup *quantize_rows(const Matrix *m, float *input, int num_rows) {
    QuantizedGroup *groups = malloc(num_rows * m->num_inputs / GROUP * sizeof *groups);
    for (int r = 0; r < num_rows; r++) {
        float *row = input + r * m->num_inputs;
        kernels->quantize(row, m, groups + r, num_rows);
        for (int i = 0; i < m->num_inputs; i++) {
            const QuantizedGroup *group = &groups[i / GROUP * num_rows + r];
            const float value = group->values[i % GROUP] * group->scale;
            expect("quantize", value, row[i], MIN(0.501 * group->scale, m->longest_octet > 300 ? 0.02 : 0.01));
            row[i] = value;
        }
    }
    return groups;
}

/* Likewise for bfloat16. */
static float *pair_rows(float *input, int count) {
    float *pairs = malloc(count * sizeof(uint16_t));
    kernels->round_to_pairs(input, pairs, count);
    for (int i = 0; i < count; i++)
        expect("round_to_pairs", read_number(BFLOAT16, pairs, i), input[i] = rounded(input[i], 8), 0);
    return pairs;
}

enum { NUM_EPILOGUES = TIMES + 1 };
#define EARLIER_OUTPUT 0.75f

static double activated(Activation activation, double x) {
    switch (activation) {
        case SILU: return x / (1 + exp(-x));
        case GELU_TANH: return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
        case GELU: return x / 2 * erfc(-x * M_SQRT1_2);
        default: return fmax(x, 0);
    }
}

static double finished(const Product *product, const double *sums, int output) {
    const double sum = sums[output], cap = product->cap;
    if (product->epilogue <= ADD) return (cap ? cap * tanh(sum / cap) : sum) + product->epilogue * EARLIER_OUTPUT;
    if (product->epilogue == ACTIVATE) return activated(product->activation, sum);
    if (product->epilogue == TIMES) return activated(product->activation, EARLIER_OUTPUT) * sum;
    const double *gate = &sums[output / (STRIP / 2) * STRIP + output % (STRIP / 2)];
    return activated(product->activation, *gate) * gate[STRIP / 2];
}

static void check_product(Matrix format, Epilogue epilogue, int num_rows, int num_outputs, int num_inputs) {
    if (epilogue == TIMES) num_outputs = CEIL_DIV(num_outputs, STRIP / 2) * (STRIP / 2);
    const Matrix m = random_matrix(format, num_outputs, num_inputs);
    const int padded = num_strips(&m) * STRIP, width = epilogue == GATE ? padded / 2 : num_outputs;
    const float cap = epilogue == STORE && num_rows < 10 ? 2 : 0;
    float *input = random_floats(num_rows * num_inputs), *output = malloc(num_rows * width * sizeof(float));
    for (int i = 0; i < num_rows * width; i++) output[i] = EARLIER_OUTPUT;
    for (int i = 0; i < GROUP; i++) input[i] = 1, input[GROUP + i] = i % 8 < 2; /* the worst for sums in 16 bits */
    QuantizedGroup *quantized = m.activations == INTEGER ? quantize_rows(&m, input, num_rows) : NULL;
    float *pairs = m.activations == BFLOAT16 ? pair_rows(input, num_rows * num_inputs) : NULL;
    double (*sums)[padded] = calloc(num_rows, sizeof *sums);
    for (int o = 0; o < (epilogue == GATE ? padded : num_outputs); o++)
        for (int i = 0; i < num_inputs; i++) {
            const double weight = pairs ? rounded((float)weight_at(&m, o, i), 8) : weight_at(&m, o, i);
            for (int r = 0; r < num_rows; r++) sums[r][o] += weight * input[r * num_inputs + i] + (i ? 0 : m.bias[o]);
        }

    static int num_products; /* The activations take turns. */
    const Product product = {&m, pairs ? pairs : input, num_inputs / (pairs ? 2 : 1), quantized, num_rows, output,
                             width, epilogue, cap, num_products++ % (RELU + 1)};
    for (int strip = 0; strip < num_strips(&m); strip++)
        kernels->multiply(&product, (Part){strip, 0, num_rows, m.strips});
    for (int r = 0; r < num_rows; r++)
        for (int o = 0; o < width; o++)
            expect("multiply", output[r * width + o], finished(&product, sums[r], o),
                   (epilogue == GATE ? 4e-6 : 2e-7) * num_inputs);
    free_matrix(m), free(input), free(output), free(quantized), free(pairs), free(sums);
}

static void check_embedding(Matrix format) {
    const Matrix m = random_matrix(format, 70, 320);
    float row[320];
    for (int output = 0; output < m.num_outputs; output += 23) {
        kernels->read_row(&m, output, row);
        for (int i = 0; i < m.num_inputs; i++) expect("read_row", row[i], weight_at(&m, output, i), 2e-7);
    }
    free_matrix(m);
}

/* The error must be no more than rounding to evenly spaced levels makes, and no octet may be too long. */
static void check_quantizer(Matrix from, Matrix to) {
    const Matrix source = random_matrix(from, 128, 64), target = random_matrix(to, 128, 64);
    for (int strip = 0; strip < num_strips(&source); strip++) kernels->quantize_strip(&source, &target, strip);
    double squares = 0;
    for (int o = 0; o < source.num_outputs; o++) {
        double octets[8] = {0};
        for (int i = 0; i < source.num_inputs; i++) {
            squares += pow(weight_at(&target, o, i) - weight_at(&source, o, i), 2);
            octets[i / 16 * 2 + i / 2 % 2] +=
                pow(weight_at(&target, o, i) / factor_at(&target, &target.scale, o, i), 2);
        }
        for (int i = 0; i < 8; i++) expect("an octet's length", sqrt(octets[i]), 0, target.longest_octet);
    }
    const double step = 1. / MIN((1 << (to.bits - 1)) - 1, 100);
    expect("quantize_strip", sqrt(squares / 128 / 64), 0, step / sqrt(12));
    free_matrix(source), free_matrix(target);
}

void check_products(void) {
    for (const Matrix *f = FORMATS; f < FORMATS + sizeof FORMATS / sizeof *FORMATS; f++) {
        check_embedding(*f);
        for (Matrix format = *f; format.activations <= INTEGER; format.activations++) {
            const Type type = format.activations;
            if (type == FLOAT16 || (type != FLOAT32 && type != f->type && !has_scales(f))) continue;
            if (type == INTEGER && (f->type == FLOAT8 || f->float_levels)) continue;
            if (type == BFLOAT16 && !kernels->has_bfloat16()) continue;
            const int most_rows = has_scales(f) ? 6 : 13; /* enough for every shape of tile */
            for (int rows = 1; rows <= most_rows; rows++)
                check_product(format, rows % NUM_EPILOGUES, rows, 17 * rows, 64 * (1 + rows % 3));
            check_product(format, STORE, MAX_PRODUCT_ROWS, 1, 64);
            check_product(format, ADD, has_scales(f) ? 3 : 19, 65, has_scales(f) ? 576 : 2112);
        }
    }
    for (int i = 0; i < NUM_QUANTIZED; i++) check_quantizer(FORMATS[i], FORMATS[FIRST_QUANTIZED + i]);
}

/* Enough rows for wide tiles, and enough inputs for two passes. */
void check_wide_products(void) {
    for (const Matrix *f = FORMATS; f < FORMATS + sizeof FORMATS / sizeof *FORMATS; f++) {
        Matrix format = *f;
        format.activations = INTEGER;
        if (f->type == INTEGER && !f->float_levels) check_product(format, ADD, 17, 65, 448);
    }
}

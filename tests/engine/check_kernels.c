/* Compares every kernel of every instruction set with plain float64 loops, at awkward sizes. It needs no Python, so it
 * can run under sanitizers and under an emulator. Buffers are exactly as large as the layouts say. */
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

static const Kernels *kernels;

static double uniform(void) { return 2.0 * rand() / RAND_MAX - 1; }

static float *random_floats(size_t count) {
    float *floats = malloc(count * sizeof(float));
    for (size_t i = 0; i < count; i++) floats[i] = (float)uniform();
    return floats;
}

static void expect(const char *what, double actual, double expected, double tolerance) {
    if (fabs(actual - expected) <= tolerance) return;
    printf("%s, %s: got %g and expected %g\n", kernels->name, what, actual, expected);
    exit(1);
}

/* Writes a random weight into a matrix, and returns its value. Those of output 0 are as large as int8 ones may be. */
static double set_weight(const Matrix *m, int output, int input) {
    void *panel = (char *)m->panels + output / PANEL * panel_bytes(m);
    uint16_t *halves = panel, sign = (uint16_t)(rand() & 0x8000);
    const int lane = output % PANEL, level = output ? rand() % 145 - 72 : 72, g = input / GROUP;
    switch (m->format) {
        case FLOAT32: return ((float *)panel)[input * PANEL + lane] = (float)uniform();
        case FLOAT16: return float_from_half(halves[input * PANEL + lane] = sign | rand() % 0x3c00);
        case BFLOAT16:
            sign |= 0x3e00 + rand() % 0x180;
            return float_from_bits((uint32_t)(halves[(input / 2 * PANEL + lane) * 2 + input % 2] = sign) << 16);
        default:
            ((uint8_t *)panel)[(input / 4 * PANEL + lane) * 4 + input % 4] = (uint8_t)(level + 128);
            uint32_t scale = halves[(m->num_inputs / 2 + g) * PANEL + lane] = (uint16_t)(0x3c00 + (g + output) % 99);
            return level * (double)float_from_bits(scale << 16);
    }
}

/* Replaces the activations with what was made of them, which must be within half a level. */
static QuantizedGroup *quantize_rows(float *input, int num_rows, int num_inputs) {
    QuantizedGroup *groups = malloc(num_rows * num_inputs / GROUP * sizeof *groups);
    for (int r = 0; r < num_rows; r++) {
        float *row = input + r * num_inputs;
        kernels->quantize(row, groups + r, num_rows, num_inputs / GROUP);
        for (int i = 0; i < num_inputs; i++) {
            const QuantizedGroup *group = &groups[i / GROUP * num_rows + r];
            float rounded = group->values[i % GROUP] * group->scale;
            expect("quantize", rounded, row[i], MIN(0.501 * group->scale, 0.01));
            row[i] = rounded;
        }
    }
    return groups;
}

static void check_product(Format format, Epilogue epilogue, int num_rows, int num_outputs, int num_inputs) {
    const int padded = CEIL_DIV(num_outputs, STRIP) * STRIP, width = epilogue > ADD ? padded / 2 : num_outputs;
    Matrix matrix = {format, num_outputs, num_inputs, NULL, random_floats(padded)};
    matrix.panels = malloc(padded / PANEL * panel_bytes(&matrix));
    float *input = random_floats(num_rows * num_inputs), *output = malloc(num_rows * width * sizeof(float));
    for (int i = 0; i < num_rows * width; i++) output[i] = 3;
    for (int i = 0; i < GROUP; i++) input[i] = 1, input[GROUP + i] = i % 8 < 2; /* the worst for sums in 16 bits */
    QuantizedGroup *quantized = format == INT8 ? quantize_rows(input, num_rows, num_inputs) : NULL;
    double (*sums)[padded] = calloc(num_rows, sizeof *sums);
    for (int o = 0; o < padded; o++)
        for (int i = 0; i < num_inputs; i++) {
            double weight = set_weight(&matrix, o, i);
            for (int r = 0; r < num_rows; r++) sums[r][o] += weight * input[r * num_inputs + i] + (i ? 0 : matrix.bias[o]);
        }

    Product product = {&matrix, input, num_inputs, quantized, num_rows, output, width, epilogue};
    for (int strip = 0; strip < padded / STRIP; strip++) kernels->multiply(&product, strip, 0, num_rows);
    for (int r = 0; r < num_rows; r++)
        for (int o = 0; o < width; o++) {
            const double *gate = &sums[r][epilogue > ADD ? o / (STRIP / 2) * STRIP + o % (STRIP / 2) : o], x = *gate;
            double expected = epilogue == STORE       ? x
                              : epilogue == ADD       ? x + 3
                              : epilogue == GATE_SILU ? x / (1 + exp(-x))
                                                      : x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
            expected *= epilogue > ADD ? gate[STRIP / 2] : 1;
            expect("multiply", output[r * width + o], expected, (epilogue > ADD ? 4e-6 : 2e-7) * num_inputs);
        }
    free((void *)matrix.bias), free((void *)matrix.panels), free(input), free(output), free(quantized), free(sums);
}

static void check_attention(int first_position, int num_tokens, int heads, int dim, int window) {
    const int num_blocks = CEIL_DIV(first_position + num_tokens, BLOCK), block_floats = 2 * BLOCK * dim;
    float *queries = random_floats(num_tokens * heads * dim), *output = random_floats(num_tokens * heads * dim);
    float *cache = random_floats(num_blocks * block_floats);
    int32_t table[num_blocks];
    for (int b = 0; b < num_blocks; b++) table[b] = num_blocks - 1 - b;
    Attention a = {queries, heads * dim, output, heads * dim, cache, block_floats, table, first_position, heads, dim, window};
    for (int row = 0; row < num_tokens * heads; row += MAX_QUERY_ROWS)
        kernels->attend(&a, row, MIN(MAX_QUERY_ROWS, num_tokens * heads - row));

    for (int row = 0; row < num_tokens * heads; row++) {
        double total = 0, mixed[MAX_HEAD_DIM] = {0};
        for (int end = first_position + row / heads + 1, t = MAX(0, end - window); t < end; t++) {
            const float *block = cache + table[t / BLOCK] * block_floats;
            double score = 0;
            for (int d = 0; d < dim; d++) score += (double)queries[row * dim + d] * block[d * BLOCK + t % BLOCK];
            total += score = exp(score / sqrt(dim));
            for (int d = 0; d < dim; d++) mixed[d] += score * block[(BLOCK + t % BLOCK) * dim + d];
        }
        for (int d = 0; d < dim; d++) expect("attend", output[row * dim + d], mixed[d] / total, 2e-6);
    }
    free(queries), free(output), free(cache);
}

static void check_norm(int size) {
    float *input = calloc(CEIL_DIV(size, PANEL) * PANEL, sizeof(float)), *weight = random_floats(size), output[size];
    double squares = 0;
    for (int i = 0; i < size; i++) input[i] = (float)uniform(), squares += (double)input[i] * input[i];
    kernels->rms_norm(input, weight, output, size, 0.01f);
    for (int i = 0; i < size; i++) expect("rms_norm", output[i], input[i] * weight[i] / sqrt(squares / size + 0.01), 2e-6);
    free(input), free(weight);
}

int main(void) {
    const Kernels *all[] = {ALL_KERNELS};
    for (size_t k = 0; k < sizeof all / sizeof *all; k++) {
        if (!(kernels = all[k])->is_supported()) continue;
        for (Format format = 0; format < NUM_FORMATS; format++) {
            for (int rows = 1; rows <= 13; rows++) check_product(format, rows % 4, rows, 17 * rows, 64 * (1 + rows % 3));
            check_product(format, STORE, MAX_PRODUCT_ROWS, 1, 64);
            check_product(format, ADD, 7, 65, 2112);
        }
        for (int i = 1; i <= 12; i++) check_attention(13 * (i - 1), i, 1 + i % 5, 16 * (1 + i * i % 7), i % 3 ? 999 : 3 * i);
        check_attention(63, 70, 1, MAX_HEAD_DIM, 64);
        for (int size = 1; size < 99; size += 7) check_norm(size);
        puts(kernels->name);
    }
}

/* Prints the name of each instruction set that passes, with "+bf16" if its bfloat16 kernels ran too. */
#include "check.h"

const Kernels *kernels;

static void check_norm(int size) {
    float *input = calloc(CEIL_DIV(size, BLOCK) * BLOCK, sizeof(float)), *weight = random_floats(size), output[size];
    double squares = 0;
    for (int i = 0; i < size; i++) input[i] = (float)uniform(), squares += (double)input[i] * input[i];
    kernels->rms_norm(input, weight, output, size, 0.01f);
    for (int i = 0; i < size; i++)
        expect("rms_norm", output[i], input[i] * weight[i] / sqrt(squares / size + 0.01), 2e-6);
    free(input), free(weight);
}

static void check_layer_norm(int size) {
    float *input = calloc(size, sizeof(float)), *weight = random_floats(2 * size), output[size];
    double mean = 0, variance = 0;
    for (int i = 0; i < size; i++) input[i] = (float)uniform() + 0.5f, mean += (double)input[i] / size;
    for (int i = 0; i < size; i++) variance += (input[i] - mean) * (input[i] - mean) / size;
    kernels->layer_norm(input, weight, output, size, 0.01f);
    for (int i = 0; i < size; i++)
        expect("layer_norm", output[i], (input[i] - mean) / sqrt(variance + 0.01) * weight[i] + weight[size + i], 2e-6);
    free(input), free(weight);
}

int main(void) {
    const Kernels *all[] = {ALL_KERNELS};
    for (size_t k = 0; k < sizeof all / sizeof *all; k++) {
        if (!(kernels = all[k])->is_supported()) continue;
        check_products();
        check_attention();
        for (int size = 1; size < 99; size += 7) check_norm(size);
        printf("%s%s\n", kernels->name, kernels->has_bfloat16() ? "+bf16" : "");
    }
    for (size_t k = 0; k < sizeof all / sizeof *all; k++) {
        if (!(kernels = all[k])->is_supported()) continue;
        check_wide_products();
        for (int size = BLOCK; size < 99; size += BLOCK) check_layer_norm(size);
    }
}

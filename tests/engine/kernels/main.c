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

int main(void) {
    const Kernels *all[] = {ALL_KERNELS};
    for (size_t k = 0; k < sizeof all / sizeof *all; k++) {
        if (!(kernels = all[k])->is_supported()) continue;
        check_products();
        check_attention();
        for (int size = 1; size < 99; size += 7) check_norm(size);
        printf("%s%s\n", kernels->name, kernels->has_bfloat16() ? "+bf16" : "");
    }
}

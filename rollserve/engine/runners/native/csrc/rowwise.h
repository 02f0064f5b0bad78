/* Kernels that work on one row of activations. */

/* Reads `input` in whole vectors: past `size` it must hold zeros. */
static void rms_norm(const float *input, const float *weight, float *output, int size, float epsilon) {
    vf squares = splat(0);
    for (int i = 0; i < size; i += LANES) squares = multiply_add(load(input + i), load(input + i), squares);
    float scale = 1 / sqrtf(sum_of_lanes(squares) / (float)size + epsilon);
    for (int i = 0; i < size; i++) output[i] = input[i] * scale * weight[i];
}

/* The scale brings each value, and also the sum of each pair of neighbours, within 127. A pair's two products with
 * weights of up to 255 then fit 16 bits, even after rounding, so dot_bytes() needs no juggling of signs. That costs a
 * fraction of a bit; halving the range, the usual cure, costs a whole one. Reads one float past the last group. */
static void quantize(const float *input, QuantizedGroup *output, int num_groups) {
    vi is_even;
    for (int lane = 0; lane < LANES; lane++) is_even[lane] = lane % 2 - 1;
    for (; num_groups--; input += GROUP, output++) {
        vf largest = splat(0x1p-100f), total = splat(0);
        UNROLL for (int i = 0; i < GROUP; i += LANES) {
            vf x = load(input + i), pair = x + blend(is_even, load(input + i + 1), splat(0));
            largest = maximum(largest, maximum(absolute(x), absolute(pair)));
        }
        output->scale = max_of_lanes(largest) / 127;
        float reciprocal = 1 / output->scale;
        UNROLL for (int i = 0; i < GROUP; i += LANES) {
            vf rounded = load(input + i) * reciprocal + ROUNDER;
            store_bytes(output->values + i, (vi)rounded);
            total += rounded - ROUNDER;
        }
        float sum = sum_of_lanes(total);
        if (isnan(sum)) output->scale = sum, sum = 0; /* hand an overflow on to the logits, where it is reported */
        output->offset = -128 * (int32_t)sum;
    }
}

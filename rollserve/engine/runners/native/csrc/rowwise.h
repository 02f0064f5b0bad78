/* Kernels that work on one row of activations. */

/* Reads `input` in whole vectors: past `size` it must hold zeros. */
static void rms_norm(const float *input, const float *weight, float *output, int size, float epsilon) {
    vf squares = splat(0);
    for (int i = 0; i < size; i += LANES) squares = multiply_add(load(input + i), load(input + i), squares);
    float scale = 1 / sqrtf(sum_of_lanes(squares) / (float)size + epsilon);
    for (int i = 0; i < size; i++) output[i] = input[i] * scale * weight[i];
}

INLINE vf swap_neighbours(vf v) {
    typedef uint64_t Pairs __attribute__((vector_size(sizeof v)));
    return (vf)((Pairs)v << 32 | (Pairs)v >> 32);
}

/* The scale keeps each value and each pair's sum within 127, so that a pair's products with weights of up to 255
 * fit 16 bits. It also keeps each octet within OCTET_LENGTH. */
static void quantize(const float *input, QuantizedGroup *output, size_t output_stride, int num_groups) {
    enum { HALF = GROUP / 2 };
    vi is_even_pair;
    for (int lane = 0; lane < LANES; lane++) is_even_pair[lane] = lane / 2 % 2 - 1;
    for (; num_groups--; input += GROUP, output += output_stride) {
        vf largest = splat(0x1p-60f), squares[2] = {0}, totals[2] = {0};
        UNROLL for (int i = 0; i < GROUP; i += LANES) {
            vf x = load(input + i);
            largest = maximum(largest, maximum(absolute(x), absolute(x + swap_neighbours(x))));
            squares[i / HALF] += x * x;
        }
        float longest = 0, all = 0;
        UNROLL for (int h = 0; h < 2; h++) {
            float even = sum_of_lanes(blend(is_even_pair, squares[h], splat(0))), both = sum_of_lanes(squares[h]);
            longest = MAX(longest, MAX(even, both - even));
            all += both;
        }
        const float scale = MAX(max_of_lanes(largest) / 127, sqrtf(longest) / OCTET_LENGTH), reciprocal = 1 / scale;
        if (!isfinite(all)) { /* hand an overflow on to the logits, where it is reported */
            *output = (QuantizedGroup){.scale = NAN};
            continue;
        }
        UNROLL for (int i = 0; i < GROUP; i += LANES) {
            vf rounded = load(input + i) * reciprocal + ROUNDER;
            store_bytes(output->values + i, (vi)rounded);
            totals[i / HALF] += rounded - ROUNDER;
        }
        output->scale = scale;
        output->offset = 0;
        UNROLL for (int h = 0; h < 2; h++) {
            int32_t even = -128 * (int32_t)sum_of_lanes(blend(is_even_pair, totals[h], splat(0)));
            int32_t both = -128 * (int32_t)sum_of_lanes(totals[h]);
            output->octet_offsets[h] = (uint16_t)even | (uint32_t)(both - even) << 16;
            output->offset += both;
        }
    }
}

/* Kernels that work on one row of activations. */

/* Reads `input` in whole vectors: past `size` it must hold zeros. */
static void rms_norm(const float *input, const float *weight, float *output, int size, float epsilon) {
    vf squares = splat(0);
    for (int i = 0; i < size; i += LANES) squares = multiply_add(load(input + i), load(input + i), squares);
    float scale = 1 / sqrtf(sum_of_lanes(squares) / (float)size + epsilon);
    for (int i = 0; i < size; i++) output[i] = input[i] * scale * weight[i];
}

/* `size` is a multiple of LANES. */
static void layer_norm(const float *input, const float *weight, float *output, int size, float epsilon) {
    vf total = splat(0), squares = splat(0);
    for (int i = 0; i < size; i += LANES) total += load(input + i);
    const float mean = sum_of_lanes(total) / (float)size;
    for (int i = 0; i < size; i += LANES)
        squares = multiply_add(load(input + i) - mean, load(input + i) - mean, squares);
    const float scale = 1 / sqrtf(sum_of_lanes(squares) / (float)size + epsilon);
    for (int i = 0; i < size; i += LANES)
        store(output + i, multiply_add((load(input + i) - mean) * scale, load(weight + i), load(weight + size + i)));
}

INLINE vf swap_neighbours(vf v) {
    typedef uint64_t Pairs __attribute__((vector_size(sizeof v)));
    return (vf)((Pairs)v << 32 | (Pairs)v >> 32);
}

/* The smallest scale at which a group's sums fit 16 bits: each pair's sum stays within 127, since it meets biased
 * levels of up to 255, and each octet within `most_length`. */
INLINE float octet_scale(const float *input, vi is_even_pair, float most_length) {
    vf largest = splat(0), squares[2] = {0};
    UNROLL for (int i = 0; i < GROUP; i += LANES) {
        vf x = load(input + i);
        largest = maximum(largest, absolute(x + swap_neighbours(x)));
        squares[i / (GROUP / 2)] += x * x;
    }
    float longest = 0;
    UNROLL for (int h = 0; h < 2; h++) {
        float even = sum_of_lanes(blend(is_even_pair, squares[h], splat(0)));
        longest = MAX(longest, MAX(even, sum_of_lanes(squares[h]) - even));
    }
    return MAX(max_of_lanes(largest) / 127, sqrtf(longest) / most_length);
}

/* `scale` is that of the group at `input`. */
INLINE void quantize_group(const float *input, float scale, bool needs_halves, vi is_even_pair,
                           QuantizedGroup *output) {
    vf totals[2] = {0};
    const float reciprocal = 1 / scale;
    UNROLL for (int i = 0; i < GROUP; i += LANES) {
        vf rounded = load(input + i) * reciprocal + ROUNDER;
        store_bytes(output->values + i, (vi)rounded);
        totals[i / (GROUP / 2)] += rounded - ROUNDER;
    }
    const float total = sum_of_lanes(totals[0] + totals[1]);
    if (!isfinite(total * scale)) {
        *output = (QuantizedGroup){.scale = NAN};
        return;
    }
    output->scale = scale;
    output->negated_total = -total * scale;
    output->corrections[2] = -LEVEL_BIAS * (int32_t)total;
    for (int h = 0; needs_halves && h < 2; h++) {
        int32_t even = -LEVEL_BIAS * (int32_t)sum_of_lanes(blend(is_even_pair, totals[h], splat(0)));
        int32_t both = -LEVEL_BIAS * (int32_t)sum_of_lanes(totals[h]);
        const int32_t octets = (int32_t)((uint16_t)even | (uint32_t)(both - even) << 16);
        output->corrections[h] = BYTE_SUMS == OCTETS ? octets : both;
    }
}

/* Quantizes a row for `matrix`. A value that is not finite makes its group's scale NaN, and so reaches the logits.
 * The scales of several groups are found first, which lets the processor overlap their long chains of operations. */
static void quantize(const float *input, const Matrix *matrix, QuantizedGroup *output, size_t output_stride) {
    enum { GROUPS_AT_ONCE = 16 };
    const float most_length = INT16_MAX / matrix->longest_octet - 1.5f; /* Rounding adds up to sqrt(8) / 2. */
    const bool needs_halves = BYTE_SUMS == OCTETS || has_half_scales(matrix);
    vi is_even_pair;
    for (int lane = 0; lane < LANES; lane++) is_even_pair[lane] = lane / 2 % 2 - 1;
    for (int left = matrix->num_inputs / GROUP; left > 0; left -= GROUPS_AT_ONCE) {
        const int count = MIN(left, GROUPS_AT_ONCE);
        float scales[GROUPS_AT_ONCE];
        for (int g = 0; g < count; g++) {
            const float *group = input + g * GROUP;
            vf largest = splat(0x1p-60f);
            UNROLL for (int i = 0; i < GROUP; i += LANES) largest = maximum(largest, absolute(load(group + i)));
            scales[g] = max_of_lanes(largest) * (1.f / 127);
            if (BYTE_SUMS == OCTETS) scales[g] = fmaxf(scales[g], octet_scale(group, is_even_pair, most_length));
        }
        for (int g = 0; g < count; g++, input += GROUP, output += output_stride)
            quantize_group(input, scales[g], needs_halves, is_even_pair, output);
    }
}

/* `size` is a multiple of GROUP. */
static void round_to_pairs(const float *input, float *output, int size) {
    for (int i = 0; i < size; i += 2 * LANES) store(output + i / 2, to_pairs(load(input + i), load(input + i + LANES)));
}

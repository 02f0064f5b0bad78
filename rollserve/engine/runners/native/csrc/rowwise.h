/* Kernels that work on one row of activations. */

/* Reads `input` in whole vectors: past `size` it must hold zeros. */
static void rms_norm(const float *input, const float *weight, float *output, int size, float epsilon) {
    vf squares = splat(0);
    for (int i = 0; i < size; i += LANES) squares = multiply_add(load(input + i), load(input + i), squares);
    float scale = 1 / sqrtf(sum_of_lanes(squares) / (float)size + epsilon);
    for (int i = 0; i < size; i++) output[i] = input[i] * scale * weight[i];
}

/* The scale brings within 127 each value and the sum of each pair, whose two products with weights of up to 255 then
 * fit 16 bits; and it brings each octet within its length. Lanes hold groups here, so no step crosses lanes. */
static void quantize(const float *input, QuantizedGroup *output, size_t output_stride, int num_groups) {
    for (int first = 0; first < num_groups; first += LANES) {
        const int count = MIN(LANES, num_groups - first);
        vf x[GROUP] = {0};
        for (int g = 0; g < count; g++)
            UNROLL for (int i = 0; i < GROUP; i++) x[i][g] = input[(first + g) * GROUP + i];

        vf largest = splat(0x1p-60f), squares[4] = {0};
        UNROLL for (int i = 0; i < GROUP; i += 2) {
            vf each = maximum(absolute(x[i]), absolute(x[i + 1]));
            largest = maximum(largest, maximum(each, absolute(x[i] + x[i + 1])));
            squares[octet_of(i)] += x[i] * x[i] + x[i + 1] * x[i + 1];
        }
        vf longest = maximum(maximum(squares[0], squares[1]), maximum(squares[2], squares[3]));
        for (int g = 0; g < LANES; g++) longest[g] = sqrtf(longest[g]);
        vf scale = maximum(largest / 127, longest / (float)OCTET_LENGTH), reciprocal = 1 / scale;
        scale += (squares[0] + squares[1] + squares[2] + squares[3]) * 0; /* an overflow goes on to the logits as NaN */

        vu quads[QUADS] = {0}, offsets[4] = {0};
        UNROLL for (int i = 0; i < GROUP; i++) {
            vu level = (vu)(x[i] * reciprocal + ROUNDER) - (vu)splat(ROUNDER);
            quads[i / 4] |= (level & 255) << 8 * (i % 4);
            offsets[octet_of(i)] -= level << 7;
        }
        vu halves[2] = {(offsets[0] & 0xffff) | offsets[1] << 16, (offsets[2] & 0xffff) | offsets[3] << 16};
        vi offset = (vi)(offsets[0] + offsets[1] + offsets[2] + offsets[3]);
        for (int g = 0; g < count; g++) {
            QuantizedGroup *group = output + (first + g) * output_stride;
            UNROLL for (int q = 0; q < QUADS; q++) memcpy(group->values + 4 * q, &(uint32_t){quads[q][g]}, 4);
            group->octet_offsets[0] = halves[0][g], group->octet_offsets[1] = halves[1][g];
            group->offset = offset[g], group->scale = scale[g];
        }
    }
}

/* Quantizes float weights as they are loaded. Each group of each output gets one bfloat16 scale. Every lane works on
 * an output of its own. */

typedef vf Group[GROUP];

/* The nearest level to x. `codes` gets its code. */
INLINE vf nearest_level(int bits, const Matrix *matrix, vf x, vi *codes) {
    if (bits > 4) {
        const float half = (float)(1 << (bits - 1));
        const vf level = -maximum(-maximum(x, splat(-half)), splat(1 - half)) + ROUNDER - ROUNDER;
        *codes = __builtin_convertvector(level + half, vi);
        return level;
    }
    *codes = splat_int(0);
    UNROLL for (int i = 1; i < 16; i++) *codes -= x > (matrix->levels[i - 1] + matrix->levels[i]) * 0.5f - LEVEL_BIAS;
    return to_floats((vi)(look_up(matrix->levels, (vu)*codes) & 255) - LEVEL_BIAS);
}

/* With 8 bits the scale is the smallest that fits both the largest weight and the longest octet, rounded upwards. */
INLINE vf covering_scale(const Matrix *matrix, const Group weights) {
    vf largest = splat(0x1p-100f), squares[4] = {0}, longest = splat(0);
    for (int i = 0; i < GROUP; i++) {
        largest = maximum(largest, absolute(weights[i]));
        squares[i / (GROUP / 2) * 2 + i / 2 % 2] += weights[i] * weights[i];
    }
    for (int i = 0; i < 4; i++) longest = maximum(longest, squares[i]);
    for (int lane = 0; lane < LANES; lane++) longest[lane] = sqrtf(longest[lane]);
    const vf scale = maximum(largest / 127, longest / (matrix->longest_octet - 1.5f)); /* Rounding lengthens it. */
    return (vf)round_to_bfloat16(scale * (1 + 0x1p-8f));
}

/* With fewer bits, several scales are tried that put the largest weight near the lowest level. The one whose levels
 * fit best is then corrected by least squares. */
INLINE vf fitted_scale(int bits, const Matrix *matrix, const Group weights) {
    static const float stretches[] = {0.88f, 0.92f, 0.96f, 1, 1.04f, 1.08f, 1.12f};
    const float lowest = bits == 4 ? matrix->levels[0] - LEVEL_BIAS : -(1 << (bits - 1));
    vf peak = splat(0x1p-100f), best_gain = splat(0);
    for (int i = 0; i < GROUP; i++) peak = blend(absolute(weights[i]) > absolute(peak), weights[i], peak);
    vf best = peak / lowest;
    for (size_t s = 0; s < sizeof stretches / sizeof *stretches; s++) {
        const vf reciprocal = lowest * stretches[s] / peak;
        vf cross = splat(0), squares = splat(0x1p-20f);
        for (int i = 0; i < GROUP; i++) {
            vi codes;
            const vf level = nearest_level(bits, matrix, weights[i] * reciprocal, &codes);
            cross = multiply_add(level, weights[i], cross);
            squares = multiply_add(level, level, squares);
        }
        const vf scale = cross / squares, gain = scale * cross;
        best = blend(gain > best_gain, scale, best);
        best_gain = maximum(gain, best_gain);
    }
    return (vf)round_to_bfloat16(best);
}

/* The inverse of load_levels(). */
INLINE void store_codes(int bits, const vu quads[QUADS], char *slices) {
    vu packed[QUADS] = {0};
    for (int q = 0; q < QUADS; q++) {
        if (bits == 8) packed[q] = quads[q];
        if (bits < 8) packed[q / 2] |= (quads[q] & 0x0f0f0f0f) << q % 2 * 4;
        if (bits == 5 || bits == 6)
            packed[QUADS / 2 + q * (bits - 4) / 8] |= (quads[q] >> 4 & 0x0f0f0f0f) << q * (bits - 4) % 8;
    }
    for (int i = 0; i < bits; i++) store(slices + i * CODE_SLICE, (vf)packed[i]);
}

INLINE void quantize_groups(int bits, const Matrix *source, const Matrix *matrix, int strip) {
    const Matrix target = *matrix; /* a copy, which no store can alias */
    _Alignas(LINE) StripRow slices[GROUP];
    for (int k = 0; k < target.num_inputs; k += GROUP) {
        widen_group(source, (Part){.strip = strip, .next = source->strips}, k, slices);
        uint16_t *scales = (uint16_t *)target.scale.values + factor_index(&target, target.scale.shift, strip, k);
        for (int column = 0; column < STRIP; column += LANES) {
            Group weights;
            vf overflow = splat(0);
            for (int i = 0; i < GROUP; i++) {
                weights[i] = load(&slices[i][column]);
                overflow += weights[i] * 0.f; /* NaN if a weight is not finite */
            }
            const vf scale = bits == 8 ? covering_scale(&target, weights) : fitted_scale(bits, &target, weights);
            const vf reciprocal = 1 / scale, stored = scale + overflow;
            vu quads[QUADS] = {0};
            for (int i = 0; i < GROUP; i++) {
                vi codes;
                nearest_level(bits, &target, blend(overflow == 0.f, weights[i] * reciprocal, splat(0)), &codes);
                quads[i / 4] |= (vu)codes << i % 4 * 8;
            }
            store_codes(bits, quads, (char *)weights_at(&target, strip, k) + 4 * column);
            for (int lane = 0; lane < LANES; lane++) scales[column + lane] = (uint16_t)(((vu)stored)[lane] >> 16);
        }
    }
}

static void quantize_strip(const Matrix *source, const Matrix *target, int strip) {
    WITH_CONSTANT_BITS(quantize_groups, target->bits, source, target, strip)
}

/* Rows of activations times one strip of a packed matrix. */

INLINE vf activate(Epilogue epilogue, vf x) {
    if (epilogue == GATE_SILU || epilogue == TIMES_SILU) return x * sigmoid(x);
    const float twice_root_2_over_pi = (float)(M_2_SQRTPI * M_SQRT2); /* (1 + tanh u) / 2 is sigmoid(2u) */
    return x * sigmoid(twice_root_2_over_pi * (x + 0.044715f * x * x * x));
}

INLINE void finish_row(const Product *product, int strip, float *sums, float *output) {
    const Epilogue epilogue = product->epilogue;
    const int count = MIN(STRIP, product->matrix->num_outputs - strip * STRIP);
    for (int i = 0; product->cap && i < STRIP; i += LANES) store(sums + i, soft_cap(load(sums + i), product->cap));
    if (epilogue == GATE_SILU || epilogue == GATE_GELU) {
        for (int i = 0; i < STRIP / 2; i += LANES)
            store(output + strip * STRIP / 2 + i, activate(epilogue, load(sums + i)) * load(sums + STRIP / 2 + i));
        return;
    }
    float *restrict target = output + strip * STRIP;
    if (epilogue == TIMES_SILU || epilogue == TIMES_GELU) { /* Such a matrix has whole vectors of outputs. */
        for (int i = 0; i < count; i += LANES) store(target + i, activate(epilogue, load(target + i)) * load(sums + i));
        return;
    }
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        store(target + i, epilogue == ADD ? load(target + i) + load(sums + i) : load(sums + i));
    for (; i < count; i++) target[i] = epilogue == ADD ? target[i] + sums[i] : sums[i];
}

static void multiply(const Product *product, Part part) {
    const int strip = part.strip, num_rows = part.num_rows;
    _Alignas(LINE) StripRow sums[MAX_PRODUCT_ROWS];
    const float *bias = product->matrix->bias;
    for (int r = 0; r < num_rows; r++)
        for (int i = 0; i < STRIP; i += LANES) store(&sums[r][i], bias ? load(bias + strip * STRIP + i) : splat(0));
    if (product->matrix->activations == INTEGER) multiply_integers(product, part, sums);
    else if (has_scales(product->matrix)) multiply_widened(product, part, sums);
    else multiply_floats(product, part, sums);
    for (int r = 0; r < num_rows; r++)
        finish_row(product, strip, sums[r], product->output + (part.first_row + r) * product->output_stride);
}

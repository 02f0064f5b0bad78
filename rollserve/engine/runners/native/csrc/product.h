/* Rows of activations times one strip of a packed matrix. */

/* x times the normal distribution's share below x, to within 1e-7 or one unit in the last place. The polynomial is
 * fitted to the binary logarithm of the share beyond |x|, which is negligible from 6 on. */
INLINE vf gelu(vf x) {
    static const float factors[] = {2.9040699e-5f, -7.3230709e-4f, 7.9537313e-3f, -5.3205024e-2f,
                                    -0.45893490f,  -1.1511450f,    -0.99999911f};
    const vf distance = blend(absolute(x) > 6.f, splat(6), absolute(x));
    const vf tail = power_of_two(polynomial(distance, factors, 6), 1, FLOAT32_DEGREE);
    return multiply_add(-distance, tail, maximum(x, splat(0)));
}

INLINE vf activate(Activation activation, vf x) {
    const float twice_root_2_over_pi = (float)(M_2_SQRTPI * M_SQRT2); /* (1 + tanh u) / 2 is sigmoid(2u) */
    switch (activation) {
        case SILU: return x * sigmoid(x);
        case GELU_TANH: return x * sigmoid(twice_root_2_over_pi * (x + 0.044715f * x * x * x));
        case GELU: return gelu(x);
        default: return blend(x < 0.f, splat(0), x);
    }
}

INLINE void finish_row(const Product *product, int strip, float *sums, float *output) {
    const Epilogue epilogue = product->epilogue;
    const Activation activation = product->activation;
    const int count = MIN(STRIP, product->matrix->num_outputs - strip * STRIP);
    for (int i = 0; product->cap && i < STRIP; i += LANES) store(sums + i, soft_cap(load(sums + i), product->cap));
    if (epilogue == GATE) {
        for (int i = 0; i < STRIP / 2; i += LANES)
            store(output + strip * STRIP / 2 + i, activate(activation, load(sums + i)) * load(sums + STRIP / 2 + i));
        return;
    }
    float *restrict target = output + strip * STRIP;
    if (epilogue == TIMES) { /* Such a matrix has whole vectors of outputs. */
        for (int i = 0; i < count; i += LANES)
            store(target + i, activate(activation, load(target + i)) * load(sums + i));
        return;
    }
    if (epilogue == ACTIVATE)
        UNROLL for (int i = 0; i < STRIP; i += LANES) store(sums + i, activate(activation, load(sums + i)));
    if (count < STRIP) {
        for (int i = 0; i < count; i++) target[i] = epilogue == ADD ? target[i] + sums[i] : sums[i];
        return;
    }
    UNROLL for (int i = 0; i < STRIP; i += LANES)
        store(target + i, epilogue == ADD ? load(target + i) + load(sums + i) : load(sums + i));
}

INLINE void begin_sums(const Matrix *matrix, Part part, StripRow *sums) {
    const float *bias = matrix->bias ? matrix->bias + part.strip * STRIP : NULL;
    for (int r = 0; r < part.num_rows; r++)
        for (int i = 0; i < STRIP; i += LANES) store(&sums[r][i], bias ? load(bias + i) : splat(0));
}

/* The rows that a part and a run have in common. Their number may be negative. */
INLINE Part within(Part part, const Run *run) {
    const int first = MAX(part.first_row, run->first_row);
    const int end = MIN(part.first_row + part.num_rows, run->first_row + run->num_rows);
    return (Part){part.strip, first, end - first, part.next};
}

static bool needs_own_weights(const Product *product, Part part) {
    int num_replaced = 0;
    for (const Run *run = product->runs; run < product->runs + product->num_runs; run++)
        if (run->change->replacement.strips) num_replaced += MAX(0, within(part, run).num_rows);
    return num_replaced < part.num_rows;
}

static void apply_change(const Product *product, const Run *run, Part part, bool is_fetched, StripRow *sums) {
    const Change *change = run->change;
    if (change->replacement.strips) {
        const Product replaced = {&change->replacement, product->floats, product->float_stride};
        part.next = weights_at(&change->replacement, part.strip + 1, 0);
        begin_sums(product->matrix, part, sums);
        multiply_floats(&replaced, part, NULL, sums);
    }
    if (change->rank) expand(run, part, is_fetched, sums);
    for (int r = 0; (change->gain || change->shift) && r < part.num_rows; r++)
        for (int i = 0, output = part.strip * STRIP; i < STRIP; i += LANES, output += LANES) {
            const vf gained = load(&sums[r][i]) * (change->gain ? load(change->gain + output) : splat(1));
            store(&sums[r][i], change->shift ? gained + load(change->shift + output) : gained);
        }
}

static void multiply(const Product *product, Part part) {
    _Alignas(LINE) StripRow sums[MAX_PRODUCT_ROWS];
    Unfetched unfetched = {product->runs, product->runs + product->num_runs, part.strip};
    if (!product->num_runs || needs_own_weights(product, part)) {
        begin_sums(product->matrix, part, sums);
        if (product->matrix->activations == INTEGER) multiply_integers(product, part, sums);
        else if (has_scales(product->matrix)) multiply_widened(product, part, sums);
        else multiply_floats(product, part, &unfetched, sums);
    }
    for (const Run *run = product->runs; run < unfetched.end; run++) {
        const Part rows = within(part, run);
        if (rows.num_rows <= 0) continue;
        apply_change(product, run, rows, run < unfetched.run, sums + rows.first_row - part.first_row);
    }
    for (int r = 0; r < part.num_rows; r++)
        finish_row(product, part.strip, sums[r], product->output + (part.first_row + r) * product->output_stride);
}

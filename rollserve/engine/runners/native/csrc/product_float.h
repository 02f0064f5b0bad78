/* Products with float32 or bfloat16 activations. */

enum {
    DEPTH = 2048,              /* inputs per pass over the rows, so that a pass's weights stay in the L2 cache */
    SHALLOW_DEPTH = 128,       /* the same for the L1 cache */
    WIDENED_DEPTH = 2 * GROUP, /* the same for codes that were widened into the L1 cache */
    NEAR_BYTES = 2048,         /* how far ahead a tile that skips columns fetches from the L2 cache */
};

/* One pass over a strip. If it takes several tiles, the arithmetic takes longer than the reading. Each tile then also
 * fetches its share of the next pass: from `far` on, and `far_step` bytes for each slice. */
typedef struct {
    const char *begin, *end, *next;
    uintptr_t far;
    size_t far_step;
    Unfetched *adapters; /* Each tile also fetches some of these. It may be NULL. */
} Pass;

INLINE void float_tile(int rows, Operand operand, const Pass *pass, const float *input, size_t stride, StripRow *out) {
    const int vectors = TILE_VECTORS(rows), width = vectors * LANES;
    const size_t lane = lane_bytes(operand), far_step = CEIL_DIV(pass->far_step, STRIP / width);
    const char *end = pass->end, *next = pass->next;
    const bool is_shared = width < STRIP || (rows > 2 && far_step); /* Other tiles read the same slices. */
    uintptr_t far = pass->far;
    for (int column = 0; column < STRIP; column += width) {
        Tile sums;
        FOR_TILE(r, rows, v, vectors) sums[r][v] = load(&out[r][column + v * LANES]);
        const float *x = input;
        uintptr_t adapter = next_to_fetch(pass->adapters, (end - pass->begin) / (STRIP * lane));
        const size_t adapter_step = adapter ? pass->adapters->step : 0;
        for (const char *slice = pass->begin; slice < end; slice += STRIP * lane, far += far_step) {
            const char *lanes = slice + column * lane;
            if (!is_shared) prefetch_ahead(lanes, width * lane, end, next);
            if (width < STRIP)
                UNROLL for (size_t i = 0; i < width * lane; i += LINE) prefetch_to_l1(lanes, NEAR_BYTES + i);
            if (is_shared) prefetch_to_l2((const void *)far, 0);
            if (is_shared && 2 * width >= STRIP) prefetch_to_l2((const void *)far, LINE);
            if (is_shared && adapter) prefetch_to_l2((const void *)adapter, 0), adapter += adapter_step;
            UNROLL for (int half = 0; half < lane_inputs(operand); half++, x++) {
                vf weights[MAX_TILE_VECTORS];
                UNROLL for (int v = 0; v < vectors; v++)
                    weights[v] = load_lanes(operand, lanes + v * LANES * lane, half);
                accumulate(rows, vectors, operand, sums, x, stride, weights);
                FINISH_STEP(lanes);
                FINISH_STEP(x);
            }
        }
        FOR_TILE(r, rows, v, vectors) store(&out[r][column + v * LANES], sums[r][v]);
    }
}

INLINE bool is_read_once(int num_rows) { return num_rows <= MAX_TILE_ROWS && TILE_VECTORS(num_rows) * LANES == STRIP; }

INLINE void float_tiles(Operand operand, Pass pass, const float *input, size_t stride, int num_rows, StripRow *out) {
    if (operand == INTEGER) return;
    const int num_tiles = CEIL_DIV(num_rows, MAX_TILE_ROWS);
    pass.far_step = is_read_once(num_rows) ? 0 : CEIL_DIV(STRIP * lane_bytes(operand), num_tiles);
    for (int t = 0; t < num_tiles; t++) {
        int row = tile_start(t, num_tiles, num_rows), rows = tile_start(t + 1, num_tiles, num_rows) - row;
        pass.far = (uintptr_t)pass.next + (pass.end - pass.begin) * t / num_tiles;
        WITH_CONSTANT_ROWS(float_tile, rows, operand, &pass, input + row * stride, stride, out + row)
    }
}

/* Adds the products of a pass's weights, which begin at input `first`, to the part's rows. */
static void float_pass(Operand operand, Pass pass, const Product *product, Part part, int first, StripRow *out) {
    const size_t stride = product->input_stride;
    const float *input = product->input + part.first_row * stride + (operand == PAIRS ? first / 2 : first);
    WITH_CONSTANT_OPERAND(float_tiles, operand, pass, input, stride, part.num_rows, out)
}

/* Shallow passes are faster for a few tiles, which still wait for memory. Faster arithmetic waits with more tiles. */
INLINE int depth_for(Operand operand, int num_rows) {
    const int few_tiles = 1 + (LANES == 16) + (operand == PAIRS);
    return !is_read_once(num_rows) && num_rows <= few_tiles * MAX_TILE_ROWS ? SHALLOW_DEPTH : DEPTH;
}

/* Sets the slowest pace at which a strip's tiles fetch all of its adapters' weights, since a faster one makes them
 * wait. Returns the depth at which a tile fetches about one run's. */
static int pace_fetching(const Product *product, Operand operand, int num_rows, Unfetched *adapters) {
    const size_t num_tiles = CEIL_DIV(num_rows, MAX_TILE_ROWS) * STRIP / (TILE_VECTORS(MAX_TILE_ROWS) * LANES);
    const size_t num_slices = num_tiles * product->matrix->num_inputs / lane_depth(operand);
    size_t bytes = 0;
    for (int i = 0; i < product->num_runs; i++) bytes += expand_strip_bytes(product->runs[i].change);
    for (adapters->step = 8; adapters->step < LINE && adapters->step * num_slices < bytes;) adapters->step *= 2;
    const size_t depth = bytes / product->num_runs / adapters->step * lane_depth(operand);
    return (int)MIN(MAX(depth / SHALLOW_DEPTH, 1) * SHALLOW_DEPTH, DEPTH);
}

static void multiply_floats(const Product *product, Part part, Unfetched *adapters, StripRow *out) {
    const Matrix *matrix = product->matrix;
    const Operand operand = matrix->activations == BFLOAT16 ? PAIRS : (Operand)matrix->type;
    int depth = depth_for(operand, part.num_rows);
    if (!product->num_runs || part.num_rows <= MAX_TILE_ROWS) adapters = NULL; /* One tile waits for memory anyway. */
    if (adapters) {
        const int paced = pace_fetching(product, operand, part.num_rows, adapters);
        depth = MIN(depth, paced);
    }
    for (int k = 0; k < matrix->num_inputs; k += depth) {
        const char *end = weights_at(matrix, part.strip, MIN(k + depth, matrix->num_inputs));
        const char *next = k + depth < matrix->num_inputs ? end : part.next;
        const Pass pass = {weights_at(matrix, part.strip, k), end, next, .adapters = adapters};
        float_pass(operand, pass, product, part, k, out);
    }
}

/* Adds the products of one or two rows, for which the weights go from the codes straight into registers. */
INLINE void coded_tile(int rows, Coding coding, const Product *product, Part part, StripRow *out) {
    const Matrix *matrix = product->matrix;
    const int vectors = 4, width = vectors * LANES;
    const size_t stride = product->input_stride;
    Widener storage, *widener = &storage;
    begin_widening(matrix, widener);
    for (int k = 0; k < matrix->num_inputs; k += GROUP) {
        const char *slices = weights_at(matrix, part.strip, k);
        load_group(coding, part.strip, k, widener);
        for (int column = 0; column < STRIP; column += width) {
            const float *x = product->input + part.first_row * stride + k;
            Tile sums;
            FOR_TILE(r, rows, v, vectors) sums[r][v] = load(&out[r][column + v * LANES]);
            for (unsigned pair = 0; pair < QUADS / 2; pair++) UNROLL for (int odd = 0; odd < 2; odd++) {
                if (!odd) prefetch_codes(bits_of(coding), matrix, part, k, column + pair * LANES, LANES);
                UNROLL for (int v = 0; v < vectors; v++) {
                    vf weights[4];
                    widen_quad(coding, widener, slices, 2 * pair + odd, column + v * LANES, weights);
                    FOR_TILE(i, 4, r, rows) sums[r][v] = multiply_add(splat(x[r * stride + i]), weights[i], sums[r][v]);
                }
                x += 4;
                FINISH_STEP(widener);
            }
            FOR_TILE(r, rows, v, vectors) store(&out[r][column + v * LANES], sums[r][v]);
        }
    }
}

INLINE void multiply_coded(Coding coding, const Product *product, Part part, StripRow *out) {
    if (part.num_rows == 1) coded_tile(1, coding, product, part, out);
    else coded_tile(2, coding, product, part, out);
}

/* Many rows share the work of widening the weights into the L1 cache. Either way, each sum has the same bits. */
static void multiply_widened(const Product *product, Part part, StripRow *out) {
    const Matrix *matrix = product->matrix;
    const bool in_pairs = matrix->activations == BFLOAT16;
    if (!in_pairs && part.num_rows <= 2) {
        WITH_CONSTANT_CODING(multiply_coded, matrix, product, part, out)
        return;
    }
    _Alignas(LINE) StripRow slices[WIDENED_DEPTH];
    const Pass pass = {(char *)slices, (char *)(slices + WIDENED_DEPTH / (in_pairs ? 2 : 1)), (char *)slices};
    for (int k = 0; k < matrix->num_inputs; k += WIDENED_DEPTH) {
        for (int i = 0; i < WIDENED_DEPTH; i += GROUP) widen_group(matrix, part, k + i, slices + i);
        for (int i = 0; in_pairs && i < WIDENED_DEPTH; i += 2)
            for (int column = 0; column < STRIP; column += LANES) {
                const vu even = round_to_bfloat16(load(&slices[i][column]));
                store(&slices[i / 2][column], (vf)(even >> 16 | round_to_bfloat16(load(&slices[i + 1][column]))));
            }
        float_pass(in_pairs ? PAIRS : FLOAT32, pass, product, part, k, out);
    }
}

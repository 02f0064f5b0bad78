/* The two thin products of an adapter. Both are made of panels. */

/* Adds input[rows][depth] times weights[depth][PANEL] to the output. */
typedef struct {
    const char *weights, *ahead; /* As many bytes are fetched from `ahead` as are read from `weights`. */
    int depth;
    const float *input;
    float *output;
    size_t input_stride, output_stride;
} Panel;

INLINE vf load_floats(Type type, const char *weights, size_t index) {
    const char *at = weights + index * type_bytes(type);
    return type == FLOAT16 ? load_float16(at) : type == BFLOAT16 ? load_bfloat16(at) : load(at);
}

INLINE void panel_tile(int rows, Type type, const Panel *panel, int first_row) {
    const int vectors = PANEL / LANES;
    const size_t bytes = type_bytes(type), input_stride = panel->input_stride;
    const float *input = panel->input + first_row * input_stride;
    float *output = panel->output + first_row * panel->output_stride;
    const char *weights = panel->weights, *ahead = panel->ahead;
    Tile sums;
    FOR_TILE(r, rows, v, vectors) sums[r][v] = load(output + r * panel->output_stride + v * LANES);
    for (size_t k = 0, depth = panel->depth; k < depth; k++) {
        vf columns[MAX_TILE_VECTORS];
        prefetch_to_l2(ahead, k * PANEL * bytes);
        UNROLL for (int v = 0; v < vectors; v++) columns[v] = load_floats(type, weights, k * PANEL + v * LANES);
        accumulate(rows, vectors, FLOAT32, sums, input + k, input_stride, columns);
    }
    FOR_TILE(r, rows, v, vectors) store(output + r * panel->output_stride + v * LANES, sums[r][v]);
}

static void multiply_panel(Type type, const Panel *panel, int num_rows) {
    for (int row = 0; row < num_rows; row += MAX_TILE_ROWS) {
        const int rows = MIN(MAX_TILE_ROWS, num_rows - row);
        if (type == FLOAT16) WITH_CONSTANT_ROWS(panel_tile, rows, FLOAT16, panel, row)
        else if (type == BFLOAT16) WITH_CONSTANT_ROWS(panel_tile, rows, BFLOAT16, panel, row)
        else WITH_CONSTANT_ROWS(panel_tile, rows, FLOAT32, panel, row)
    }
}

static void shrink(const Run *run, int split, const float *input, size_t input_stride, const char *next) {
    const Change *change = run->change;
    const size_t stride = (size_t)SPLITS * change->num_shrunk;
    float *output = run->shrunk + split * change->num_shrunk;
    for (int r = 0; r < run->num_rows; r++) memset(output + r * stride, 0, change->num_shrunk * sizeof(float));
    input += run->first_row * input_stride + split * change->split_inputs;
    for (int column = 0; column < change->num_shrunk; column += PANEL) {
        const size_t offset = (size_t)column * change->split_inputs * type_bytes(change->type);
        const char *weights = change->shrink + split * split_bytes(change) + offset;
        const char *ahead = (const char *)((uintptr_t)next + offset);
        const Panel panel = {weights, ahead, change->split_inputs, input, output + column, input_stride, stride};
        multiply_panel(change->type, &panel, run->num_rows);
    }
}

/* A lone row takes all of a strip's panels together, since one panel's sums would wait for each other. */
INLINE void expand_row(Type type, const Change *change, const Panel *strip) {
    enum { VECTORS = STRIP / LANES };
    const size_t rank = change->rank, bytes = STRIP * type_bytes(type);
    vf sums[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) sums[v] = load(strip->output + v * LANES);
    for (size_t k = 0; k < rank; k++) {
        UNROLL for (size_t i = 0; i < bytes; i += LINE) prefetch_to_l2(strip->ahead, k * bytes + i);
        const vf halves[] = {splat(strip->input[k]), splat(strip->input[change->second_half + k])};
        UNROLL for (int v = 0; v < VECTORS; v++) {
            const size_t index = (v * LANES / PANEL * rank + k) * PANEL + v * LANES % PANEL;
            sums[v] = multiply_add(halves[v >= VECTORS / 2], load_floats(type, strip->weights, index), sums[v]);
        }
    }
    UNROLL for (int v = 0; v < VECTORS; v++) store(strip->output + v * LANES, sums[v]);
}

/* `part` lies within the run. Unless the product fetches the run's weights, the next strip's are fetched here. */
static void expand(const Run *run, Part part, bool is_fetched, StripRow *sums) {
    const Change *change = run->change;
    const size_t stride = (size_t)SPLITS * change->num_shrunk, bytes = expand_strip_bytes(change);
    const char *weights = change->expand + part.strip * bytes;
    const float *shrunk = run->shrunk + (part.first_row - run->first_row) * stride;
    const Panel strip = {weights, weights + (is_fetched ? 0 : bytes), change->rank, shrunk, *sums, stride, STRIP};
    if (part.num_rows == 1) {
        if (change->type == FLOAT16) expand_row(FLOAT16, change, &strip);
        else if (change->type == BFLOAT16) expand_row(BFLOAT16, change, &strip);
        else expand_row(FLOAT32, change, &strip);
        return;
    }
    for (int column = 0; column < STRIP; column += PANEL) {
        Panel panel = strip;
        panel.weights += bytes * column / STRIP;
        panel.ahead = (const char *)((uintptr_t)strip.ahead + bytes * column / STRIP);
        panel.input += column < STRIP / 2 ? 0 : change->second_half;
        panel.output += column;
        multiply_panel(change->type, &panel, part.num_rows);
    }
}

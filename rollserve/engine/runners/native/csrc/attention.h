/* Causal attention over paged keys and values, a span of tokens at a time with a running softmax. The query rows of
 * a task share each span while it is in the L1 cache. Spans start at fixed positions, and a token that a row may not
 * see adds exactly zero, so a row's result does not depend on which rows it came with. */

enum { SPAN_BLOCKS = STRIP_PANELS, SPAN = SPAN_BLOCKS * BLOCK };

typedef struct {
    const float *keys[SPAN_BLOCKS]; /* each block's values follow its keys */
    const float *next_keys[SPAN_BLOCKS];
    int begin, end; /* the tokens of this span that some row sees */
    int head_dim;
} Span;

typedef struct {
    vf total; /* of e^(score - max), lane by lane */
    float max;
    int begin, end; /* the positions this row sees */
} Softmax;

INLINE void score_tile(int rows, const Span *span, const float *queries, StripRow *scores) {
    const int vectors = TILE_VECTORS(rows), head_dim = span->head_dim;
    for (int token = 0; token < span->end; token += vectors * LANES) {
        Tile sums;
        FOR_TILE(r, rows, v, vectors) sums[r][v] = splat(0);
        for (int d = 0; d < head_dim; d++) {
            vf keys[MAX_TILE_VECTORS];
            UNROLL for (int v = 0; v < vectors; v++) {
                const float *key = span->keys[(token + v * LANES) / BLOCK] + d * BLOCK + (token + v * LANES) % BLOCK;
                keys[v] = load(key);
                if (v % PANEL_VECTORS == 0) prefetch_to_l2(key, sizeof(float) * head_dim * BLOCK); /* the values */
            }
            accumulate(rows, vectors, sums, queries + d, head_dim, keys);
        }
        FOR_TILE(r, rows, v, vectors) store(&scores[r][token + v * LANES], sums[r][v]);
    }
}

/* Turns one row's scores into weights, and rescales what it has summed so far if its maximum grows. */
INLINE void weigh(Softmax *softmax, int span_start, float *scores, float *sums, int head_dim) {
    for (int t = 0; t < MIN(SPAN, softmax->begin - span_start); t++) scores[t] = -INFINITY;
    for (int t = MAX(0, softmax->end - span_start); t < SPAN; t++) scores[t] = -INFINITY;
    vf highest = load(scores);
    UNROLL for (int t = LANES; t < SPAN; t += LANES) highest = maximum(highest, load(scores + t));
    float max = max_of_lanes(highest);
    if (max > softmax->max) {
        vf shrink = exp_nonpositive(splat(softmax->max - max));
        for (int d = 0; d < head_dim; d += LANES) store(sums + d, load(sums + d) * shrink);
        softmax->total *= shrink;
        softmax->max = max;
    }
    UNROLL for (int t = 0; t < SPAN; t += LANES) {
        vf weights = exp_nonpositive(load(scores + t) - softmax->max);
        store(scores + t, weights);
        softmax->total += weights;
    }
}

INLINE void mix_columns(int rows, int vectors, const Span *span, int d, const StripRow *weights, float *out) {
    const int head_dim = span->head_dim;
    Tile sums;
    FOR_TILE(r, rows, v, vectors) sums[r][v] = load(out + r * head_dim + d + v * LANES);
    for (int t = span->begin; t < span->end;) {
        const float *value = span->keys[t / BLOCK] + (BLOCK + t % BLOCK) * head_dim + d;
        const float *next_key = span->next_keys[t / BLOCK] + t % BLOCK * head_dim + d;
        for (int end = MIN(span->end, (t / BLOCK + 1) * BLOCK); t < end; t++, value += head_dim, next_key += head_dim) {
            vf values[MAX_TILE_VECTORS];
            UNROLL for (int v = 0; v < vectors; v++) {
                values[v] = load(value + v * LANES);
                if (v % PANEL_VECTORS == 0) prefetch_to_l2(next_key, sizeof(vf) * v);
            }
            accumulate(rows, vectors, sums, (const float *)weights + t, SPAN, values);
        }
    }
    FOR_TILE(r, rows, v, vectors) store(out + r * head_dim + d + v * LANES, sums[r][v]);
}

INLINE void mix_tile(int rows, const Span *span, const StripRow *weights, float *out) {
    const int vectors = TILE_VECTORS(rows);
    int d = 0;
    for (; d + vectors * LANES <= span->head_dim; d += vectors * LANES) mix_columns(rows, vectors, span, d, weights, out);
    for (; d < span->head_dim; d += LANES) mix_columns(rows, 1, span, d, weights, out);
}

INLINE int positions_seen(const Attention *a, int row) { return a->first_position + row / a->heads_per_token + 1; }

static void attend(const Attention *a, int first_row, int num_rows) {
    const int head_dim = a->head_dim, num_tiles = CEIL_DIV(num_rows, MAX_TILE_ROWS);
    _Alignas(LINE) float queries[MAX_QUERY_ROWS * MAX_HEAD_DIM], sums[MAX_QUERY_ROWS * MAX_HEAD_DIM];
    _Alignas(LINE) StripRow scores[MAX_QUERY_ROWS];
    Softmax softmax[MAX_QUERY_ROWS];

    const float scale = 1 / sqrtf((float)head_dim);
    for (int r = 0; r < num_rows; r++) {
        int token = (first_row + r) / a->heads_per_token, head = (first_row + r) % a->heads_per_token;
        const float *query = a->queries + token * a->query_stride + head * head_dim;
        for (int d = 0; d < head_dim; d += LANES) {
            store(queries + r * head_dim + d, load(query + d) * scale);
            store(sums + r * head_dim + d, splat(0));
        }
        int end = positions_seen(a, first_row + r);
        softmax[r] = (Softmax){.total = splat(0), .max = -0x1p126f, .begin = MAX(0, end - a->window), .end = end};
    }

    const int begin = MAX(0, positions_seen(a, first_row) - a->window), end = positions_seen(a, first_row + num_rows - 1);
    for (int start = begin / SPAN * SPAN; start < end; start += SPAN) {
        Span span = {.begin = MAX(0, begin - start), .end = MIN(SPAN, end - start), .head_dim = head_dim};
        for (int b = 0; b < SPAN_BLOCKS; b++) { /* past the last block, repeat it: those scores are masked */
            int block = start / BLOCK + b, last = (end - 1) / BLOCK;
            span.keys[b] = a->cache + a->block_table[MIN(block, last)] * a->block_stride;
            span.next_keys[b] = a->cache + a->block_table[MIN(block + SPAN_BLOCKS, last)] * a->block_stride;
        }
        for (int t = 0; t < num_tiles; t++) {
            int row = tile_start(t, num_tiles, num_rows), rows = tile_start(t + 1, num_tiles, num_rows) - row;
            WITH_CONSTANT_ROWS(score_tile, rows, &span, queries + row * head_dim, scores + row)
        }
        for (int r = 0; r < num_rows; r++) weigh(&softmax[r], start, scores[r], sums + r * head_dim, head_dim);
        for (int t = 0; t < num_tiles; t++) {
            int row = tile_start(t, num_tiles, num_rows), rows = tile_start(t + 1, num_tiles, num_rows) - row;
            WITH_CONSTANT_ROWS(mix_tile, rows, &span, scores + row, sums + row * head_dim)
        }
    }

    for (int r = 0; r < num_rows; r++) {
        int token = (first_row + r) / a->heads_per_token, head = (first_row + r) % a->heads_per_token;
        float *output = a->output + token * a->output_stride + head * head_dim;
        float reciprocal = 1 / sum_of_lanes(softmax[r].total);
        for (int d = 0; d < head_dim; d += LANES) store(output + d, load(sums + r * head_dim + d) * reciprocal);
    }
}

/* Attention over paged keys and values, a span of tokens at a time with a running softmax. The query rows of a
 * task share each span while it is in the L1 cache, even across sequences if those have a common prefix. Spans start
 * at fixed positions, and a token that a row may not see adds exactly zero, so a row's result does not depend on which
 * rows it came with. */

enum { SPAN = STRIP };

typedef struct {
    const char *blocks[SPAN_BLOCKS], *next_blocks[SPAN_BLOCKS];
    size_t values_offset; /* from a block's keys to its values, and from those to any scales */
    int start;            /* the position of its first token */
    int begin, end;       /* the tokens of this span that some row sees */
    int head_dim;
    float cap;
} Span;

typedef struct {
    vf total; /* of e^(score - max), lane by lane */
    float max;
    int begin, end;    /* the positions this row sees */
    const float *bias; /* by the key's position, or NULL */
} Softmax;

/* If it `fetches`, it asks for the next span's keys while it reads these. mix_columns() does so for the values. */
INLINE void score_columns(int rows, int vectors, Operand operand, const Span *span, bool fetches, const float *queries,
                          StripRow *scores) {
    const int num_blocks = CEIL_DIV(vectors * LANES, BLOCK), head_dim = span->head_dim;
    const size_t bytes = lane_bytes(operand), end = span->values_offset;
    for (int token = 0; token < span->end; token += vectors * LANES) {
        const char *blocks[SPAN_BLOCKS];
        const int first_block = vectors * LANES == SPAN ? 0 : token / BLOCK;
        UNROLL for (int b = 0; b < num_blocks; b++) blocks[b] = span->blocks[first_block + b] + token % BLOCK * bytes;
        Tile sums;
        FOR_TILE(r, rows, v, vectors) sums[r][v] = splat(0);
        const float *x = queries;
        for (size_t line = 0; line < end; line += BLOCK * bytes) {
            if (fetches)
                UNROLL for (int b = 0; b < num_blocks; b++) prefetch_to_l2(span->next_blocks[first_block + b], line);
            UNROLL for (int half = 0; half < lane_inputs(operand); half++, x++) {
                vf keys[MAX_TILE_VECTORS];
                UNROLL for (int v = 0; v < vectors; v++)
                    keys[v] = load_lanes(operand, blocks[v * LANES / BLOCK] + line + v * LANES % BLOCK * bytes, half);
                accumulate(rows, vectors, operand, sums, x, head_dim, keys);
                FINISH_STEP(line);
            }
        }
        FOR_TILE(r, rows, v, vectors) store(&scores[r][token + v * LANES], sums[r][v]);
    }
}

/* Whether no row sees the span's second half, as with a short text or at the end of any. */
INLINE bool is_half_empty(const Span *span) { return span->end <= SPAN / 2; }

INLINE void score_tile(int rows, Operand operand, const Span *span, bool fetches, const float *queries,
                       StripRow *scores) {
    const int vectors = TILE_VECTORS(rows);
    const bool is_too_wide = vectors * LANES == SPAN && is_half_empty(span);
    if (is_too_wide) score_columns(rows, vectors / 2, operand, span, false, queries, scores);
    else score_columns(rows, vectors, operand, span, fetches, queries, scores);
}

/* The scales of an INTEGER cache's keys or values, from this token of the span on. */
INLINE vf load_scales(const Span *span, int token, bool of_values) {
    const float *scales = (const float *)(span->blocks[token / BLOCK] + 2 * span->values_offset);
    return load(scales + of_values * BLOCK + token % BLOCK);
}

/* Turns one row's scores into weights, and rescales what it has summed so far if its maximum grows. */
INLINE void weigh(int width, Operand operand, const Span *span, Softmax *softmax, float *scores, float *sums) {
    const int first = softmax->begin - span->start, end = softmax->end - span->start, vectors = width / LANES;
    const bool sees_all = first <= 0 && end >= width;
    vi tokens;
    for (int lane = 0; lane < LANES; lane++) tokens[lane] = lane;
    vf values[SPAN / LANES], highest = splat(-INFINITY);
    UNROLL for (int v = 0; v < vectors; v++) {
        values[v] = load(scores + v * LANES);
        if (operand == INTEGER) values[v] *= load_scales(span, v * LANES, false);
        if (span->cap) values[v] = soft_cap(values[v], span->cap);
        if (softmax->bias) values[v] += load(softmax->bias + span->start + v * LANES);
        const vi is_seen = (tokens >= first - v * LANES) & (tokens < end - v * LANES);
        if (!sees_all) values[v] = blend(is_seen, values[v], splat(-INFINITY));
        highest = v ? maximum(highest, values[v]) : values[v];
    }
    if (any(highest > softmax->max)) {
        const float max = max_of_lanes(highest);
        const vf shrink = exp_nonpositive(splat(softmax->max - max), FLOAT32_DEGREE);
        for (int d = 0; d < span->head_dim; d += LANES) store(sums + d, load(sums + d) * shrink);
        softmax->total *= shrink;
        softmax->max = max;
    }
    const int degree = operand == PAIRS ? BFLOAT16_DEGREE : FLOAT32_DEGREE;
    vf total = softmax->total;
    UNROLL for (int v = 0; v < vectors; v++) {
        total += values[v] = exp_nonpositive(values[v] - softmax->max, degree);
        if (operand == INTEGER) values[v] *= load_scales(span, v * LANES, true);
    }
    softmax->total = total;
    UNROLL for (int v = 0; v < vectors; v++) {
        if (operand != PAIRS) store(scores + v * LANES, values[v]);
        else if (v % 2) store(scores + v / 2 * LANES, to_pairs(values[v - 1], values[v]));
    }
}

INLINE void mix_columns(int rows, int vectors, Operand operand, const Span *span, bool fetches, int d,
                        const StripRow *weights, float *out) {
    const int head_dim = span->head_dim, depth = lane_depth(operand), per_block = BLOCK / depth;
    const size_t bytes = lane_bytes(operand), stride = head_dim * bytes;
    Tile sums;
    FOR_TILE(r, rows, v, vectors) sums[r][v] = load(out + r * head_dim + d + v * LANES);
    for (int t = span->begin / depth, last = CEIL_DIV(span->end, depth); t < last;) { /* tokens, or pairs of them */
        const size_t offset = span->values_offset + t % per_block * stride + d * bytes;
        const char *value = span->blocks[t / per_block] + offset, *next = span->next_blocks[t / per_block] + offset;
        for (int end = MIN(last, (t / per_block + 1) * per_block); t < end; t++, value += stride, next += stride) {
            if (fetches) UNROLL for (size_t i = 0; i < vectors * LANES * bytes; i += LINE) prefetch_to_l2(next, i);
            UNROLL for (int half = 0; half < lane_inputs(operand); half++) {
                const float *x = (const float *)weights + t * lane_inputs(operand) + half;
                vf values[MAX_TILE_VECTORS];
                UNROLL for (int v = 0; v < vectors; v++)
                    values[v] = load_lanes(operand, value + v * LANES * bytes, half);
                accumulate(rows, vectors, operand, sums, x, SPAN, values);
                FINISH_STEP(value);
            }
        }
    }
    FOR_TILE(r, rows, v, vectors) store(out + r * head_dim + d + v * LANES, sums[r][v]);
}

INLINE void mix_tile(int rows, Operand operand, const Span *span, bool fetches, const StripRow *weights, float *out) {
    const int vectors = TILE_VECTORS(rows);
    int d = 0;
    for (; d + vectors * LANES <= span->head_dim; d += vectors * LANES)
        mix_columns(rows, vectors, operand, span, fetches, d, weights, out);
    for (; vectors > 2 && d + 2 * LANES <= span->head_dim; d += 2 * LANES)
        mix_columns(rows, 2, operand, span, fetches, d, weights, out);
    for (; d < span->head_dim; d += LANES) mix_columns(rows, 1, operand, span, fetches, d, weights, out);
}

typedef struct {
    _Alignas(LINE) float queries[MAX_QUERY_ROWS * MAX_HEAD_DIM + LANES], sums[MAX_QUERY_ROWS * MAX_HEAD_DIM];
    Softmax softmax[MAX_QUERY_ROWS];
} QueryRows;

/* Fetches one of `count` equal shares of the next span. */
INLINE void prefetch_share(const Span *span, int index, int count) {
    const unsigned lines = 2 * span->values_offset / LINE;
    for (unsigned line = lines * index / count, end = lines * (index + 1) / count; line < end; line++)
        UNROLL for (int b = 0; b < SPAN_BLOCKS; b++) prefetch_to_l2(span->next_blocks[b], line * LINE);
}

/* Few rows wait for memory, so their innermost loops fetch the next span. Many rows each fetch a share of it. */
INLINE void attend_to_span(Operand operand, const Span *span, QueryRows *q, int first, int count) {
    const int num_tiles = CEIL_DIV(count, MAX_TILE_ROWS), head_dim = span->head_dim;
    const bool are_few = num_tiles <= 2;
    _Alignas(LINE) StripRow scores[MAX_TILE_ROWS];
    for (int t = 0; t < num_tiles; t++) {
        const int row = first + tile_start(t, num_tiles, count);
        const int rows = first + tile_start(t + 1, num_tiles, count) - row;
        float *sums = q->sums + row * head_dim;
        WITH_CONSTANT_ROWS(score_tile, rows, operand, span, are_few && t == 0, q->queries + row * head_dim, scores)
        for (int r = 0; r < rows; r++) {
            if (!are_few && span->next_blocks[0] != span->blocks[SPAN_BLOCKS - 1])
                prefetch_share(span, row - first + r, count);
            Softmax *softmax = &q->softmax[row + r];
            if (is_half_empty(span)) weigh(SPAN / 2, operand, span, softmax, scores[r], sums + r * head_dim);
            else weigh(SPAN, operand, span, softmax, scores[r], sums + r * head_dim);
        }
        WITH_CONSTANT_ROWS(mix_tile, rows, operand, span, are_few && t == num_tiles - 1, scores, sums)
    }
}

/* The positions that some of a sequence's rows see. */
typedef struct {
    int begin, end;
} Seen;

INLINE Seen seen_by(const Attention *a, const Queries *sequence, int first_row, int num_rows) {
    const int first_end = sequence->position_offset + first_row / a->heads_per_token + 1;
    const int last = (first_row + num_rows - 1) / a->heads_per_token;
    int last_end = a->visible_ends ? a->visible_ends[last] : sequence->position_offset + last + 1;
    if (a->is_bidirectional) last_end += MIN(a->window - 1, sequence->length - last_end);
    return (Seen){MAX(0, first_end - a->window), last_end};
}

INLINE void begin_row(const Attention *a, const Queries *sequence, int row, QueryRows *q, int r) {
    const int head_dim = a->head_dim;
    const Seen seen = seen_by(a, sequence, row, 1);
    const float *query = a->queries + row / a->heads_per_token * a->query_stride + row % a->heads_per_token * head_dim;
    float *scaled = q->queries + r * head_dim;
    for (int d = 0; d < head_dim; d += LANES) {
        store(scaled + d, load(query + d) * a->scale);
        store(q->sums + r * head_dim + d, splat(0));
    }
    for (int d = 0; a->in_bfloat16 && d < head_dim; d += 2 * LANES)
        store(scaled + d / 2, to_pairs(load(scaled + d), load(scaled + d + LANES)));
    const float *bias = a->bias ? a->bias - (sequence->position_offset + row / a->heads_per_token) : NULL;
    q->softmax[r] = (Softmax){splat(0), -0x1p126f, seen.begin, seen.end, bias};
}

INLINE void finish_query(const Attention *a, int row, const QueryRows *q, int r) {
    float *output = a->output + row / a->heads_per_token * a->output_stride + row % a->heads_per_token * a->head_dim;
    const float reciprocal = 1 / sum_of_lanes(q->softmax[r].total);
    for (int d = 0; d < a->head_dim; d += LANES) store(output + d, load(q->sums + r * a->head_dim + d) * reciprocal);
}

/* Past a sequence's last block that block is repeated, and those scores are masked. */
INLINE Span span_of(const Attention *a, const Queries *sequence, Seen seen, int start) {
    Span span = {.start = start, .begin = MAX(0, seen.begin - start), .end = MIN(SPAN, seen.end - start)};
    span.head_dim = a->head_dim, span.cap = a->cap;
    span.values_offset = BLOCK * a->head_dim * type_bytes(a->cache_type);
    for (int b = 0, last = (seen.end - 1) / BLOCK; b < SPAN_BLOCKS; b++) {
        const int block = start / BLOCK + b;
        span.blocks[b] = a->cache + sequence->block_table[MIN(block, last)] * a->block_stride;
        span.next_blocks[b] = a->cache + sequence->block_table[MIN(block + SPAN_BLOCKS, last)] * a->block_stride;
    }
    return span;
}

static void attend_rows(const Attention *a, const Span *span, QueryRows *q, int first, int count) {
    for (int b = 0; a->cache_type == INTEGER && b < SPAN_BLOCKS; b++)
        for (int i = 0; i < 2; i++) prefetch_to_l2(span->next_blocks[b], 2 * span->values_offset + i * LINE);
    WITH_CONSTANT_OPERAND(attend_to_span, a->in_bfloat16 ? PAIRS : (Operand)a->cache_type, span, q, first, count)
}

/* Neighbours in the list that have the same blocks at `start` are computed together. */
INLINE void attend_at(const Attention *a, const Queries *list, const Seen *seen, int start, QueryRows *q) {
    Span shared = {0};
    int first = 0, count = 0;
    for (int row = 0; list; row += list->num_rows, list = list->next, seen++) {
        if (seen->end <= start || seen->begin >= start + SPAN) continue;
        const Span span = span_of(a, list, *seen, start);
        if (count && first + count == row && !memcmp(span.blocks, shared.blocks, sizeof span.blocks)) {
            shared.begin = MIN(shared.begin, span.begin), shared.end = MAX(shared.end, span.end);
            count += list->num_rows;
            continue;
        }
        if (count) attend_rows(a, &shared, q, first, count);
        shared = span, first = row, count = list->num_rows;
    }
    if (count) attend_rows(a, &shared, q, first, count);
}

static void attend(const Attention *a, const Queries *list) {
    Seen seen[MAX_QUERY_ROWS], all = {INT32_MAX, 0};
    int i = 0, r = 0;
    for (const Queries *s = list; s; s = s->next, i++) {
        seen[i] = seen_by(a, s, s->first_row, s->num_rows);
        all = (Seen){MIN(all.begin, seen[i].begin), MAX(all.end, seen[i].end)};
    }
    const Span first = span_of(a, list, seen[0], seen[0].begin / SPAN * SPAN);
    for (int b = 0; b < CEIL_DIV(first.end, BLOCK); b++)
        for (size_t at = 0; at < head_bytes(a->cache_type, a->head_dim); at += LINE)
            prefetch_to_l2(first.blocks[b], at);

    QueryRows q;
    for (const Queries *s = list; s; s = s->next)
        for (int row = 0; row < s->num_rows; row++) begin_row(a, s, s->first_row + row, &q, r++);
    for (int start = all.begin / SPAN * SPAN; start < all.end; start += SPAN) attend_at(a, list, seen, start, &q);
    r = 0;
    for (const Queries *s = list; s; s = s->next)
        for (int row = 0; row < s->num_rows; row++) finish_query(a, s->first_row + row, &q, r++);
}

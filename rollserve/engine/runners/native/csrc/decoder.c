#include "decoder.h"

#include <stdlib.h>

enum {
    ROWS_PER_TASK = 4,
    ROW_SLACK = 16, /* keeps rows off each other's cache sets */
};

typedef struct {
    float *data; /* zero wherever nothing has been written, as the padded inputs of a product must be */
    size_t stride;
} Rows;

typedef struct {
    const Chunk *chunk;
    int position;
} Token;

/* What one task of attention computes for each KV head. */
typedef struct {
    const Queries *list;
    int num_rows;
    int prefix; /* the block that ends the first span of all its sequences, or -1 */
} QueryGroup;

/* Matrices that take the same input, and whose outputs lie side by side. */
typedef struct {
    const Matrix *first;
    int count;
} Matrices;

typedef struct Step Step;
typedef void (*RowFunction)(const Step *step, int row);

struct Step {
    const Decoder *decoder;
    const Batch *batch;
    Token *tokens;
    Queries *queries;
    QueryGroup *groups;
    QuantizedGroup *quantized;
    Rows hidden, normed, pairs, qkv, attended, gated, rotation;
    int num_queries, num_groups;
    /* The phase under way. */
    int layer, num_rows;
    RowFunction row_function;
    Rows input;
    const float *norm;
    Matrices current, upcoming;
    Product products[3];
};

static float *row_of(Rows rows, int row) { return rows.data + row * rows.stride; }

static void row_task(const void *context, int index) {
    const Step *step = context;
    int end = MIN(step->num_rows, (index + 1) * ROWS_PER_TASK);
    for (int row = index * ROWS_PER_TASK; row < end; row++) step->row_function(step, row);
}

static void for_each_row(Step *step, RowFunction function) {
    step->row_function = function;
    pool_run(step->decoder->pool, row_task, step, CEIL_DIV(step->num_rows, ROWS_PER_TASK));
}

static void embed_row(const Step *step, int row) {
    const Decoder *d = step->decoder;
    float *hidden = row_of(step->hidden, row), *rotation = row_of(step->rotation, row);
    d->kernels->read_row(&d->embedding, step->batch->token_ids[row], hidden);
    for (int i = 0; i < d->embedding.num_inputs; i++)
        hidden[i] = i < d->hidden_size ? hidden[i] * d->embedding_scale : 0;
    for (int i = 0; i < d->num_frequencies; i++) {
        float angle = (float)step->tokens[row].position * d->frequencies[i];
        rotation[i] = cosf(angle) * d->rotary_scale;
        rotation[d->num_frequencies + i] = sinf(angle) * d->rotary_scale;
    }
}

/* Normalizes a row of input if there is a norm, and gives it the type that the products want. */
static void prepare_row(const Step *step, int row) {
    const Decoder *d = step->decoder;
    const Matrix *matrix = step->current.first;
    float *input = row_of(step->norm ? step->normed : step->input, row);
    if (step->norm) d->kernels->rms_norm(row_of(step->input, row), step->norm, input, d->hidden_size, d->epsilon);
    if (matrix->activations == INTEGER) d->kernels->quantize(input, matrix, step->quantized + row, step->num_rows);
    if (matrix->activations == BFLOAT16)
        d->kernels->round_to_pairs(input, row_of(step->pairs, row), matrix->num_inputs);
}

static int strips_of(Matrices matrices) {
    int count = 0;
    for (int i = 0; i < matrices.count; i++) count += num_strips(matrices.first + i);
    return count;
}

/* Turns a strip's number among all the matrices into its number within one, and returns which that is. */
static int locate(Matrices matrices, int *strip) {
    int index = 0;
    while (*strip >= num_strips(matrices.first + index)) *strip -= num_strips(matrices.first + index++);
    return index;
}

static int num_bands(const Step *step) { return CEIL_DIV(step->num_rows, MAX_PRODUCT_ROWS); }

/* The weights that the thread of this task reads next, unless it steals another's task. */
static const char *weights_after(const Step *step, int index) {
    const int bands = num_bands(step), count = bands * strips_of(step->current);
    const int successor = pool_successor(step->decoder->pool, index, count, bands * strips_of(step->upcoming));
    const Matrices matrices = successor < 0 ? step->current : step->upcoming;
    int strip = (successor < 0 ? index + 1 : successor) % strips_of(matrices);
    const Matrix *matrix = matrices.first + locate(matrices, &strip);
    return weights_at(matrix, strip, 0);
}

static void product_task(const void *context, int index) {
    const Step *step = context;
    const int strips = strips_of(step->current), band_rows = CEIL_DIV(step->num_rows, num_bands(step));
    const int first = index / strips * band_rows;
    Part part = {index % strips, first, MIN(band_rows, step->num_rows - first), weights_after(step, index)};
    const Product *product = step->products + locate(step->current, &part.strip);
    step->decoder->kernels->multiply(product, part);
}

static bool share_input(const Matrix *a, const Matrix *b) {
    if (a->activations != b->activations) return false;
    return a->activations != INTEGER ||
           (a->longest_octet == b->longest_octet && has_half_scales(a) == has_half_scales(b));
}

/* Multiplies the input, normalized if there is a norm, with `matrices[0]`. `matrices[1]` come next. */
static void multiply(Step *step, Rows input, const float *norm, const Matrices *matrices, Epilogue epilogue,
                     Rows output) {
    const Matrix *end = matrices->first + matrices->count;
    step->input = input, step->norm = norm;
    for (const Matrix *m = matrices->first; m < end;) {
        const Rows prepared = m->activations == BFLOAT16 ? step->pairs : norm ? step->normed : input;
        Matrices *current = &step->current;
        for (*current = (Matrices){m, 0}; m < end && share_input(current->first, m); output.data += m++->num_outputs)
            step->products[current->count++] = (Product){
                m, prepared.data, prepared.stride, step->quantized, step->num_rows,
                output.data, output.stride, epilogue,
            };
        step->upcoming = m < end ? (Matrices){m, (int)(end - m)} : matrices[1];
        if (norm || current->first->activations != FLOAT32) for_each_row(step, prepare_row);
        pool_run(step->decoder->pool, product_task, step, num_bands(step) * strips_of(*current));
    }
}

static char *head_cache(const Step *step, int kv_head) {
    const Decoder *d = step->decoder;
    return step->batch->cache + (step->layer * d->num_kv_heads + kv_head) * head_bytes(d->cache_type, d->head_dim);
}

static void rotate(float *restrict head, const float *restrict rotation, int half) {
    for (int i = 0; i < half; i++) {
        float a = head[i], b = head[half + i], cosine = rotation[i], sine = rotation[half + i];
        head[i] = a * cosine - b * sine;
        head[half + i] = b * cosine + a * sine;
    }
}

/* Gives a token's queries and keys their position, and puts its keys and values in the cache. */
static void place_row(const Step *step, int row) {
    const Decoder *d = step->decoder;
    const Layer *layer = &d->layers[step->layer];
    const int dim = d->head_dim;
    float *heads = row_of(step->qkv, row);
    for (int h = 0; h < d->num_heads + d->num_kv_heads; h++) {
        const float *norm = h < d->num_heads ? layer->query_norm : layer->key_norm;
        if (norm) d->kernels->rms_norm(heads + h * dim, norm, heads + h * dim, dim, d->epsilon);
        rotate(heads + h * dim, row_of(step->rotation, row), d->num_frequencies);
    }
    const Token token = step->tokens[row];
    const int block = step->batch->block_tables[token.chunk->table_offset + token.position / BLOCK];
    for (int h = 0; h < d->num_kv_heads; h++) {
        const CacheEntry entry = {
            .key = heads + (d->num_heads + h) * dim,
            .value = heads + (d->num_heads + d->num_kv_heads + h) * dim,
            .block = head_cache(step, h) + block * block_bytes(d),
            .type = d->cache_type,
            .slot = token.position % BLOCK,
            .head_dim = dim,
            .is_last = token.position + 1 == token.chunk->first_position + token.chunk->num_tokens,
        };
        d->kernels->write_cache(&entry);
    }
}

/* Consecutive tasks have the same KV head, so that a prefix which sequences share is read from one core's cache. */
static void attention_task(const void *context, int index) {
    const Step *step = context;
    const Decoder *d = step->decoder;
    const int kv_head = index / step->num_groups, heads_per_token = d->num_heads / d->num_kv_heads;
    const int column = kv_head * heads_per_token * d->head_dim;
    Attention attention = {
        .queries = step->qkv.data + column,
        .query_stride = step->qkv.stride,
        .output = step->attended.data + column,
        .output_stride = step->attended.stride,
        .cache = head_cache(step, kv_head),
        .block_stride = block_bytes(d),
        .cache_type = d->cache_type,
        .in_bfloat16 = d->attends_in_bfloat16,
        .heads_per_token = heads_per_token,
        .head_dim = d->head_dim,
        .window = d->layers[step->layer].window,
    };
    d->kernels->attend(&attention, step->groups[index % step->num_groups].list);
}

/* The most query rows of one task, such that a prompt's tasks are shared evenly among the threads. */
static int group_capacity(const Decoder *d, int num_rows) {
    int count = CEIL_DIV(num_rows, MAX_QUERY_ROWS);
    while (count * d->num_kv_heads % pool_size(d->pool)) count++;
    return CEIL_DIV(num_rows, count * MAX_TILE_ROWS) * MAX_TILE_ROWS;
}

/* Sequences with a common prefix join one group while it has room, so that the prefix is read once for all. */
static void add_to_group(Step *step, Queries *queries, int prefix, int capacity) {
    QueryGroup *group = step->groups, *end = group + step->num_groups;
    while (group < end && (prefix < 0 || group->prefix != prefix || group->num_rows + queries->num_rows > capacity))
        group++;
    if (group == end) step->groups[step->num_groups++] = (QueryGroup){.prefix = prefix};
    queries->next = group->list;
    group->list = queries;
    group->num_rows += queries->num_rows;
}

static void index_batch(Step *step) {
    const Batch *batch = step->batch;
    const int heads_per_token = step->decoder->num_heads / step->decoder->num_kv_heads;
    const int capacity = group_capacity(step->decoder, batch->num_tokens * heads_per_token);
    for (int c = 0, token = 0; c < batch->num_chunks; c++) {
        const Chunk *chunk = &batch->chunks[c];
        const int32_t *table = batch->block_tables + chunk->table_offset;
        const int prefix = chunk->first_position >= SPAN_BLOCKS * BLOCK ? table[SPAN_BLOCKS - 1] : -1;
        const int end = (token + chunk->num_tokens) * heads_per_token;
        for (int row = token * heads_per_token; row < end; row += capacity) {
            Queries *queries = &step->queries[step->num_queries++];
            *queries = (Queries){row, MIN(capacity, end - row), chunk->first_position - token, table, NULL};
            add_to_group(step, queries, prefix, capacity);
        }
        for (int t = 0; t < chunk->num_tokens; t++) step->tokens[token++] = (Token){chunk, chunk->first_position + t};
    }
}

/* Moves the rows whose logits are wanted to the front. */
static void keep_logit_rows(const Step *step, Rows rows) {
    for (int c = 0, kept = 0, end = 0; c < step->batch->num_chunks; c++) {
        const Chunk *chunk = &step->batch->chunks[c];
        end += chunk->num_tokens;
        size_t bytes = chunk->num_logits * rows.stride * sizeof(float);
        memmove(row_of(rows, kept), row_of(rows, end - chunk->num_logits), bytes);
        kept += chunk->num_logits;
    }
}

static void run(Step *step) {
    const Decoder *d = step->decoder;
    const Matrices head[] = {{&d->head, 1}, {d->layers->qkv, 3}};
    step->num_rows = step->batch->num_tokens;
    index_batch(step);
    for_each_row(step, embed_row);
    for (step->layer = 0; step->layer < d->num_layers; step->layer++) {
        const Layer *layer = &d->layers[step->layer];
        const bool is_last = step->layer == d->num_layers - 1;
        const Matrices matrices[] = {
            {layer->qkv, 3}, {&layer->attention_output, 1}, {&layer->gate_up, 1}, {&layer->down, 1},
            is_last ? head[0] : (Matrices){layer[1].qkv, 3},
        };
        multiply(step, step->hidden, layer->attention_norm, matrices, STORE, step->qkv);
        for_each_row(step, place_row);
        pool_run(d->pool, attention_task, step, step->num_groups * d->num_kv_heads);
        if (is_last) { /* Rows without logits are done once their KV is cached. */
            keep_logit_rows(step, step->hidden);
            keep_logit_rows(step, step->attended);
            step->num_rows = step->batch->num_logits;
        }
        multiply(step, step->attended, NULL, matrices + 1, ADD, step->hidden);
        multiply(step, step->hidden, layer->mlp_norm, matrices + 2, d->gate, step->gated);
        multiply(step, step->gated, NULL, matrices + 3, ADD, step->hidden);
    }
    multiply(step, step->hidden, d->final_norm, head, STORE, (Rows){step->batch->logits, d->vocab_size});
}

typedef struct {
    uintptr_t base;
    size_t used;
} Arena;

static void *take(Arena *arena, size_t bytes) {
    void *start = (void *)(arena->base + arena->used);
    arena->used += CEIL_DIV(bytes, LINE) * LINE;
    return start;
}

static Rows take_rows(Arena *arena, size_t num_rows, size_t width) {
    size_t stride = width + ROW_SLACK;
    return (Rows){take(arena, num_rows * stride * sizeof(float)), stride};
}

/* Lays working memory for `n` rows out from `base`, and returns its size. */
static size_t lay_out(Step *step, void *base, size_t n) {
    const Decoder *d = step->decoder;
    const Layer *layer = d->layers;
    const size_t widest = MAX(layer->qkv->num_inputs, MAX(layer->attention_output.num_inputs, layer->down.num_inputs));
    const size_t most_queries = n * CEIL_DIV(d->num_heads / d->num_kv_heads, MAX_TILE_ROWS);
    Arena arena = {(uintptr_t)base, 0};
    step->tokens = take(&arena, n * sizeof(Token));
    step->queries = take(&arena, most_queries * sizeof(Queries));
    step->groups = take(&arena, most_queries * sizeof(QueryGroup));
    step->quantized = take(&arena, n * widest / GROUP * sizeof(QuantizedGroup));
    step->hidden = take_rows(&arena, n, layer->qkv->num_inputs);
    step->normed = take_rows(&arena, n, layer->qkv->num_inputs);
    step->pairs = take_rows(&arena, n, widest / 2);
    step->qkv = take_rows(&arena, n, (size_t)(d->num_heads + 2 * d->num_kv_heads) * d->head_dim);
    step->attended = take_rows(&arena, n, layer->attention_output.num_inputs);
    step->gated = take_rows(&arena, n, layer->down.num_inputs);
    step->rotation = take_rows(&arena, n, 2 * d->num_frequencies);
    return arena.used;
}

bool decoder_forward(Decoder *decoder, const Batch *batch) {
    Step step = {.decoder = decoder, .batch = batch};
    Workspace *workspace = &decoder->workspace;
    if (batch->num_tokens > workspace->num_rows) {
        const size_t bytes = lay_out(&step, NULL, batch->num_tokens);
        void *memory = aligned_alloc(LINE, bytes);
        if (!memory) return false;
        free(workspace->memory);
        *workspace = (Workspace){memset(memory, 0, bytes), batch->num_tokens};
    }
    pool_wake(decoder->pool);
    lay_out(&step, workspace->memory, workspace->num_rows);
    run(&step);
    pool_rest(decoder->pool);
    return true;
}

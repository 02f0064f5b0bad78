#include <stdlib.h>

#include "step.h"

enum { ROW_SLACK = 16 }; /* keeps rows off each other's cache sets */

static const float *media_vector(const Step *step, int row, int layer) {
    const Media *media = &step->batch->media;
    if (!media->vector_indices || media->vector_indices[row] < 0) return NULL;
    return media->vectors + ((size_t)media->vector_indices[row] * media->depth + layer) * step->decoder->hidden_size;
}

static void add_media_row(const Step *step, int row) {
    const float *vector = media_vector(step, row, step->layer);
    float *hidden = row_of(step->hidden, row);
    for (int i = 0; vector && i < step->decoder->hidden_size; i++) hidden[i] += vector[i];
}

static void embed_row(const Step *step, int row) {
    const Decoder *d = step->decoder;
    float *hidden = row_of(step->hidden, row), *rotation = row_of(step->rotation, row);
    embed_token(d, step->adapters[row], step->batch->token_ids[row], hidden);
    for (int i = 0; i < d->embedding.num_inputs; i++)
        hidden[i] = i < d->hidden_size ? hidden[i] * d->embedding_scale : 0;
    const Media *media = &step->batch->media;
    const float *vector = media_vector(step, row, 0);
    if (vector) memcpy(hidden, vector, d->hidden_size * sizeof(float));
    const int half = d->num_frequencies;
    const int32_t *positions = media->rotary_positions ? media->rotary_positions + (size_t)row * half : NULL;
    for (int r = 0; r < d->num_rotaries; r++, rotation += 2 * half)
        for (int i = 0; i < half; i++) {
            float angle = (float)(positions ? positions[i] : step->tokens[row].position) * d->frequencies[r * half + i];
            rotation[i] = cosf(angle) * d->rotary_scales[r];
            rotation[half + i] = sinf(angle) * d->rotary_scales[r];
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

static void normalize_heads(const Decoder *d, float *heads, int num_heads, const float *norm) {
    const int size = num_heads * d->head_dim, width = d->norms_across_heads ? size : d->head_dim;
    for (int i = 0; norm && i < size; i += width) d->kernels->rms_norm(heads + i, norm, heads + i, width, d->epsilon);
}

/* Gives a token's queries and keys their position, and puts its keys and values in the cache. */
static void place_row(const Step *step, int row) {
    const Decoder *d = step->decoder;
    const Layer *layer = &d->layers[step->layer];
    const int dim = d->head_dim, half = d->num_frequencies;
    float *heads = row_of(step->qkv, row);
    normalize_heads(d, heads, d->num_heads, norm_for(step, row, layer->query_norm));
    normalize_heads(d, heads + d->num_heads * dim, d->num_kv_heads, norm_for(step, row, layer->key_norm));
    for (int h = 0; layer->rotary >= 0 && h < d->num_heads + d->num_kv_heads; h++)
        rotate(heads + h * dim, row_of(step->rotation, row) + layer->rotary * 2 * half, half);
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
        .visible_ends = step->batch->media.visible_ends,
        .window = d->layers[step->layer].window,
        .scale = d->attention_scale,
        .cap = d->attention_cap,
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
        for (int t = 0; t < chunk->num_tokens; t++, token++) {
            step->tokens[token] = (Token){chunk, chunk->first_position + t};
            step->adapters[token] = batch->adapters ? batch->adapters[c] : NULL;
        }
    }
}

/* Moves the rows whose logits are wanted to the front. */
static void keep_logit_rows(const Step *step, void *rows, size_t row_bytes) {
    for (int c = 0, kept = 0, end = 0; c < step->batch->num_chunks; c++) {
        const int count = step->batch->chunks[c].num_logits;
        end += step->batch->chunks[c].num_tokens;
        memmove((char *)rows + kept * row_bytes, (char *)rows + (end - count) * row_bytes, count * row_bytes);
        kept += count;
    }
}

static void add_branch_row(const Step *step, int row) {
    const Decoder *d = step->decoder;
    float *branch = row_of(step->branch, row), *hidden = row_of(step->hidden, row);
    const float *norm = norm_for(step, row, step->branch_norm);
    if (norm) d->kernels->rms_norm(branch, norm, branch, d->hidden_size, d->epsilon);
    for (int i = 0; i < d->hidden_size; i++) hidden[i] += branch[i] * d->residual_scale;
}

/* Attention and the MLP are branches off the hidden rows. One that is normalized or scaled has rows of its own, and
 * any other adds its last product straight to the hidden rows. */
typedef struct {
    Epilogue epilogue;
    Rows output;
} Branch;

static Branch begin_branch(Step *step, const float *norm) {
    step->branch_norm = norm;
    return norm || step->decoder->residual_scale != 1 ? (Branch){STORE, step->branch} : (Branch){ADD, step->hidden};
}

static void end_branch(Step *step, Branch branch) {
    if (branch.epilogue == STORE) for_each_row(step, add_branch_row);
}

static void run_layer(Step *step) {
    const Decoder *d = step->decoder;
    const Layer *layer = &d->layers[step->layer];
    const bool is_last = step->layer == d->num_layers - 1;
    const Matrices qkv = {layer->qkv, 3}, output = {&layer->attention_output, 1};
    const Matrices mlp = {layer->is_routed ? &layer->router : layer->gates, 1};
    if (step->layer > 0 && step->layer < step->batch->media.depth) for_each_row(step, add_media_row);
    apply_linear(step, (Linear){step->hidden, layer->attention_norm, qkv, output, STORE, step->qkv});
    for_each_row(step, place_row);
    pool_run(d->pool, attention_task, step, step->num_groups * d->num_kv_heads);
    if (is_last) { /* Rows without logits are done once their KV is cached. */
        keep_logit_rows(step, step->hidden.data, step->hidden.stride * sizeof(float));
        keep_logit_rows(step, step->attended.data, step->attended.stride * sizeof(float));
        keep_logit_rows(step, step->adapters, sizeof(Adapter *));
        step->num_rows = step->batch->num_logits;
    }
    Branch branch = begin_branch(step, layer->post_attention_norm);
    apply_linear(step, (Linear){step->attended, NULL, output, mlp, branch.epilogue, branch.output});
    end_branch(step, branch);

    branch = begin_branch(step, layer->post_mlp_norm);
    apply_mlp(step, branch.epilogue, branch.output, is_last ? (Matrices){&d->head, 1} : (Matrices){layer[1].qkv, 3});
    end_branch(step, branch);
}

static void run(Step *step) {
    const Decoder *d = step->decoder;
    const Matrices head = {&d->head, 1}, first = {d->layers->qkv, 3};
    const Rows logits = {step->batch->logits, d->vocab_size};
    step->num_rows = step->batch->num_tokens;
    index_batch(step);
    for_each_row(step, embed_row);
    for (step->layer = 0; step->layer < d->num_layers; step->layer++) run_layer(step);
    apply_linear(step, (Linear){step->hidden, d->final_norm, head, first, STORE, logits, d->logit_cap});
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
    size_t stride = padded_inputs(width) + ROW_SLACK;
    return (Rows){take(arena, num_rows * stride * sizeof(float)), stride};
}

static Routing take_routing(Arena *arena, const Decoder *d, size_t num_tokens) {
    const size_t n = num_tokens * d->experts_per_token;
    Routing routing;
    routing.choices = take(arena, n * sizeof(Choice));
    routing.tokens = take(arena, n * sizeof(int));
    routing.experts = take(arena, n * sizeof(int));
    routing.adapters = take(arena, n * sizeof(Adapter *));
    routing.ends = take(arena, d->num_experts * sizeof(int));
    routing.scores = take_rows(arena, num_tokens, d->num_experts);
    routing.input = take_rows(arena, n, d->hidden_size);
    routing.gated = take_rows(arena, n, d->expert_size);
    routing.output = take_rows(arena, n, d->hidden_size);
    return routing;
}

/* Lays the working memory out, and returns its size. */
static size_t lay_out(Step *step, Workspace workspace) {
    const Decoder *d = step->decoder;
    const size_t n = workspace.num_rows, most_runs = n * MAX(3, d->experts_per_token);
    const size_t queries = (size_t)d->num_heads * d->head_dim, most_rows = n * MAX(1, d->experts_per_token);
    const size_t widest = padded_inputs(MAX(MAX((size_t)d->hidden_size, queries),
                                            (size_t)MAX(d->intermediate_size, d->expert_size)));
    const size_t most_queries = n * CEIL_DIV(d->num_heads / d->num_kv_heads, MAX_TILE_ROWS);
    Arena arena = {(uintptr_t)workspace.memory, 0};
    step->tokens = take(&arena, n * sizeof(Token));
    step->adapters = take(&arena, n * sizeof(Adapter *));
    step->runs = take(&arena, most_runs * sizeof(Run));
    step->shrunk = take(&arena, most_runs * SPLITS * workspace.most_shrunk * sizeof(float));
    step->queries = take(&arena, most_queries * sizeof(Queries));
    step->groups = take(&arena, most_queries * sizeof(QueryGroup));
    step->jobs = take(&arena, MAX(3, d->num_experts) * sizeof(Job));
    step->hidden = take_rows(&arena, n, d->hidden_size);
    step->rotation = take_rows(&arena, n, 2 * d->num_frequencies * d->num_rotaries);
    step->qkv = take_rows(&arena, n, queries + 2 * (size_t)d->num_kv_heads * d->head_dim);
    step->attended = take_rows(&arena, n, queries);
    step->gated = take_rows(&arena, n, d->intermediate_size);
    step->branch = take_rows(&arena, n, d->hidden_size);
    step->routing = take_routing(&arena, d, n);
    step->normed = take_rows(&arena, n, d->hidden_size);
    step->reordered = take_rows(&arena, most_rows, widest);
    step->pairs = take_rows(&arena, most_rows, widest / 2);
    step->quantized = take(&arena, most_rows * widest / GROUP * sizeof(QuantizedGroup));
    return arena.used;
}

bool decoder_forward(Decoder *decoder, const Batch *batch) {
    Step step = {.decoder = decoder, .batch = batch};
    Workspace *workspace = &decoder->workspace;
    Workspace needed = {NULL, MAX(workspace->num_rows, batch->num_tokens), workspace->most_shrunk};
    for (int c = 0; batch->adapters && c < batch->num_chunks; c++)
        if (batch->adapters[c]) needed.most_shrunk = MAX(needed.most_shrunk, batch->adapters[c]->most_shrunk);
    if (needed.num_rows > workspace->num_rows || needed.most_shrunk > workspace->most_shrunk) {
        const size_t bytes = lay_out(&step, needed);
        if (!(needed.memory = aligned_alloc(LINE, bytes))) return false;
        memset(needed.memory, 0, bytes);
        free(workspace->memory);
        *workspace = needed;
    }
    pool_wake(decoder->pool);
    lay_out(&step, *workspace);
    run(&step);
    pool_rest(decoder->pool);
    return true;
}

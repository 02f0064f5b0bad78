#include <stdlib.h>

#include "step.h"

enum { ROW_SLACK = 16 }; /* keeps rows off each other's cache sets */

static const float *media_vector(const Step *step, int row, int layer) {
    const Media *media = &step->batch->media;
    if (!media->vector_indices || media->vector_indices[row] < 0) return NULL;
    return media->vectors + ((size_t)media->vector_indices[row] * media->depth + layer) * step->network->hidden_size;
}

static void add_media_row(const Step *step, int row) {
    const float *vector = media_vector(step, row, step->layer);
    float *hidden = row_of(step->hidden, row);
    for (int i = 0; vector && i < step->network->hidden_size; i++) hidden[i] += vector[i];
}

static void embed_row(const Step *step, int row) {
    const Network *net = step->network;
    float *hidden = row_of(step->hidden, row), *rotation = row_of(step->rotation, row);
    const Media *media = &step->batch->media;
    const float *vector = media_vector(step, row, 0);
    if (vector) {
        memcpy(hidden, vector, net->hidden_size * sizeof(float));
    } else {
        embed_token(net, step->adapters[row], step->batch->token_ids[row], hidden);
        for (int i = 0; i < net->embedding.num_inputs; i++)
            hidden[i] = i < net->hidden_size ? hidden[i] * net->embedding_scale : 0;
    }
    if (net->embedding_norm) normalize(net, hidden, net->embedding_norm, hidden);
    const int half = net->num_frequencies;
    const int32_t *positions = media->rotary_positions ? media->rotary_positions + (size_t)row * half : NULL;
    for (int r = 0; r < net->num_rotaries; r++, rotation += 2 * half)
        for (int i = 0; i < half; i++) {
            const int position = positions ? positions[i] : step->tokens[row].position;
            const float angle = (float)position * net->frequencies[r * half + i];
            rotation[i] = cosf(angle) * net->rotary_scales[r];
            rotation[half + i] = sinf(angle) * net->rotary_scales[r];
        }
}

static char *head_cache(const Step *step, int kv_head) {
    const Network *net = step->network;
    const int index = (net->generates ? step->layer * net->num_kv_heads : 0) + kv_head;
    return step->batch->cache + index * head_bytes(net->cache_type, net->head_dim);
}

static void rotate(float *restrict head, const float *restrict rotation, int half) {
    for (int i = 0; i < half; i++) {
        float a = head[i], b = head[half + i], cosine = rotation[i], sine = rotation[half + i];
        head[i] = a * cosine - b * sine;
        head[half + i] = b * cosine + a * sine;
    }
}

static void normalize_heads(const Network *net, float *heads, int num_heads, const float *norm) {
    const int size = num_heads * net->head_dim, width = net->norms_across_heads ? size : net->head_dim;
    for (int i = 0; norm && i < size; i += width)
        net->kernels->rms_norm(heads + i, norm, heads + i, width, net->epsilon);
}

/* Gives a token's queries and keys their position, and puts its keys and values in the cache. */
static void place_row(const Step *step, int row) {
    const Network *net = step->network;
    const Layer *layer = &net->layers[step->layer];
    const int dim = net->head_dim, half = net->num_frequencies;
    float *heads = row_of(step->qkv, row);
    normalize_heads(net, heads, net->num_heads, norm_for(step, row, layer->query_norm));
    normalize_heads(net, heads + net->num_heads * dim, net->num_kv_heads, norm_for(step, row, layer->key_norm));
    for (int h = 0; layer->rotary >= 0 && h < net->num_heads + net->num_kv_heads; h++)
        rotate(heads + h * dim, row_of(step->rotation, row) + layer->rotary * 2 * half, half);
    const Token token = step->tokens[row];
    const int block = step->batch->block_tables[token.chunk->table_offset + token.position / BLOCK];
    for (int h = 0; h < net->num_kv_heads; h++) {
        const CacheEntry entry = {
            .key = heads + (net->num_heads + h) * dim,
            .value = heads + (net->num_heads + net->num_kv_heads + h) * dim,
            .block = head_cache(step, h) + block * block_bytes(net),
            .type = net->cache_type,
            .slot = token.position % BLOCK,
            .head_dim = dim,
            .is_last = token.position + 1 == token.chunk->first_position + token.chunk->num_tokens,
        };
        net->kernels->write_cache(&entry);
    }
}

/* Consecutive tasks have the same KV head, so that a prefix which sequences share is read from one core's cache. */
static void attention_task(const void *context, int index) {
    const Step *step = context;
    const Network *net = step->network;
    const int kv_head = index / step->num_groups, heads_per_token = net->num_heads / net->num_kv_heads;
    const int column = kv_head * heads_per_token * net->head_dim;
    Attention attention = {
        .queries = step->qkv.data + column,
        .query_stride = step->qkv.stride,
        .output = step->attended.data + column,
        .output_stride = step->attended.stride,
        .cache = head_cache(step, kv_head),
        .block_stride = block_bytes(net),
        .cache_type = net->cache_type,
        .in_bfloat16 = net->attends_in_bfloat16,
        .heads_per_token = heads_per_token,
        .head_dim = net->head_dim,
        .visible_ends = step->batch->media.visible_ends,
        .window = net->layers[step->layer].window,
        .scale = net->attention_scale,
        .cap = net->attention_cap,
        .is_bidirectional = net->is_bidirectional,
    };
    if (net->position_bias) attention.bias = net->position_bias + kv_head * (2 * net->bias_reach + 1) + net->bias_reach;
    net->kernels->attend(&attention, step->groups[index % step->num_groups].list);
}

/* The most query rows of one task, such that a prompt's tasks are shared evenly among the threads. */
static int group_capacity(const Network *net, int num_rows) {
    int count = CEIL_DIV(num_rows, MAX_QUERY_ROWS);
    while (count * net->num_kv_heads % pool_size(net->pool)) count++;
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
    const int heads_per_token = step->network->num_heads / step->network->num_kv_heads;
    const int capacity = group_capacity(step->network, batch->num_tokens * heads_per_token);
    for (int c = 0, token = 0; c < batch->num_chunks; c++) {
        const Chunk *chunk = &batch->chunks[c];
        const int32_t *table = batch->block_tables + chunk->table_offset;
        const int prefix = chunk->first_position >= SPAN_BLOCKS * BLOCK ? table[SPAN_BLOCKS - 1] : -1;
        const int end = (token + chunk->num_tokens) * heads_per_token;
        const int length = chunk->first_position + chunk->num_tokens;
        for (int row = token * heads_per_token; row < end; row += capacity) {
            Queries *queries = &step->queries[step->num_queries++];
            *queries = (Queries){row, MIN(capacity, end - row), chunk->first_position - token, table, NULL, length};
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
    for (int c = 0, kept = 0, start = 0; c < step->batch->num_chunks; start += step->batch->chunks[c++].num_tokens) {
        const int count = step->batch->chunks[c].num_logits;
        const int first = start + (step->network->is_bidirectional ? 0 : step->batch->chunks[c].num_tokens - count);
        memmove((char *)rows + kept * row_bytes, (char *)rows + first * row_bytes, count * row_bytes);
        kept += count;
    }
}

static void add_branch_row(const Step *step, int row) {
    const Network *net = step->network;
    float *branch = row_of(step->branch, row), *hidden = row_of(step->hidden, row);
    const float *norm = norm_for(step, row, step->branch_norm);
    if (norm) normalize(net, branch, norm, branch);
    for (int i = 0; i < net->hidden_size; i++) hidden[i] += branch[i] * net->residual_scale;
}

/* Attention and the MLP are branches off the hidden rows. One that is normalized or scaled has rows of its own, and
 * any other adds its last product straight to the hidden rows. */
typedef struct {
    Epilogue epilogue;
    Rows output;
} Branch;

static Branch begin_branch(Step *step, const float *norm) {
    step->branch_norm = norm;
    return norm || step->network->residual_scale != 1 ? (Branch){STORE, step->branch} : (Branch){ADD, step->hidden};
}

static void end_branch(Step *step, Branch branch) {
    if (branch.epilogue == STORE) for_each_row(step, add_branch_row);
}

static void run_layer(Step *step) {
    const Network *net = step->network;
    const Layer *layer = &net->layers[step->layer];
    const bool is_last = step->layer == net->num_layers - 1;
    const Matrices qkv = {layer->qkv, 3}, output = {&layer->attention_output, 1};
    const Matrices mlp = {layer->is_routed ? &layer->router : layer->gates, 1};
    if (step->layer > 0 && step->layer < step->batch->media.depth) for_each_row(step, add_media_row);
    apply_linear(step, (Linear){step->hidden, layer->attention_norm, qkv, output, STORE, step->qkv});
    for_each_row(step, place_row);
    pool_run(net->pool, attention_task, step, step->num_groups * net->num_kv_heads);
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
    const Matrices head = {&net->head, 1}, next = {is_last ? net->layers->qkv : layer[1].qkv, 3};
    apply_mlp(step, branch.epilogue, branch.output, is_last && net->generates ? head : next);
    end_branch(step, branch);
}

static void write_state_row(const Step *step, int row) {
    const Network *net = step->network;
    normalize(net, row_of(step->hidden, row), net->final_norm, step->batch->logits + (size_t)row * net->hidden_size);
}

static void run(Step *step) {
    const Network *net = step->network;
    const Matrices head = {&net->head, 1}, first = {net->layers->qkv, 3};
    const Rows logits = {step->batch->logits, net->vocab_size};
    step->num_rows = step->batch->num_tokens;
    index_batch(step);
    for_each_row(step, embed_row);
    for (step->layer = 0; step->layer < net->num_layers; step->layer++) run_layer(step);
    if (!net->generates) for_each_row(step, write_state_row);
    else apply_linear(step, (Linear){step->hidden, net->final_norm, head, first, STORE, logits, net->logit_cap});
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

static Routing take_routing(Arena *arena, const Network *net, size_t num_tokens) {
    const size_t n = num_tokens * net->experts_per_token;
    Routing routing;
    routing.choices = take(arena, n * sizeof(Choice));
    routing.tokens = take(arena, n * sizeof(int));
    routing.experts = take(arena, n * sizeof(int));
    routing.adapters = take(arena, n * sizeof(Adapter *));
    routing.ends = take(arena, net->num_experts * sizeof(int));
    routing.scores = take_rows(arena, num_tokens, net->num_experts);
    routing.input = take_rows(arena, n, net->hidden_size);
    routing.gated = take_rows(arena, n, net->expert_size);
    routing.output = take_rows(arena, n, net->hidden_size);
    return routing;
}

/* Lays the working memory out, and returns its size. */
static size_t lay_out(Step *step, Workspace workspace) {
    const Network *net = step->network;
    const size_t n = workspace.num_rows, most_runs = n * MAX(3, net->experts_per_token);
    const size_t queries = (size_t)net->num_heads * net->head_dim, most_rows = n * MAX(1, net->experts_per_token);
    const size_t widest = padded_inputs(MAX(MAX((size_t)net->hidden_size, queries),
                                            (size_t)MAX(net->intermediate_size, net->expert_size)));
    const size_t most_queries = n * CEIL_DIV(net->num_heads / net->num_kv_heads, MAX_TILE_ROWS);
    Arena arena = {(uintptr_t)workspace.memory, 0};
    step->tokens = take(&arena, n * sizeof(Token));
    step->adapters = take(&arena, n * sizeof(Adapter *));
    step->runs = take(&arena, most_runs * sizeof(Run));
    step->shrunk = take(&arena, most_runs * SPLITS * workspace.most_shrunk * sizeof(float));
    step->queries = take(&arena, most_queries * sizeof(Queries));
    step->groups = take(&arena, most_queries * sizeof(QueryGroup));
    step->jobs = take(&arena, MAX(3, net->num_experts) * sizeof(Job));
    step->hidden = take_rows(&arena, n, net->hidden_size);
    step->rotation = take_rows(&arena, n, 2 * net->num_frequencies * net->num_rotaries);
    step->qkv = take_rows(&arena, n, queries + 2 * (size_t)net->num_kv_heads * net->head_dim);
    step->attended = take_rows(&arena, n, queries);
    step->gated = take_rows(&arena, n, net->intermediate_size);
    step->branch = take_rows(&arena, n, net->hidden_size);
    step->routing = take_routing(&arena, net, n);
    step->normed = net->norms_in_place ? step->hidden : take_rows(&arena, n, net->hidden_size);
    step->reordered = take_rows(&arena, most_rows, widest);
    step->pairs = take_rows(&arena, most_rows, widest / 2);
    step->quantized = take(&arena, most_rows * widest / GROUP * sizeof(QuantizedGroup));
    return arena.used;
}

bool network_forward(Network *network, const Batch *batch) {
    Step step = {.network = network, .batch = batch};
    Workspace *workspace = &network->workspace;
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
    pool_wake(network->pool);
    lay_out(&step, *workspace);
    run(&step);
    pool_rest(network->pool);
    return true;
}

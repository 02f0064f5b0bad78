#include "decoder.h"

#include <stdlib.h>

enum {
    ALIGNMENT = 64,
    ROWS_PER_TASK = 8,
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

/* The query rows of one attention task; the chunk's tokens start at row `chunk_row` of the batch. */
typedef struct {
    const Chunk *chunk;
    int chunk_row, first, count;
} Queries;

typedef struct Step Step;
typedef void (*RowFunction)(const Step *step, int row);

struct Step {
    const Decoder *decoder;
    const Batch *batch;
    Token *tokens;
    Queries *queries;
    QuantizedGroup *quantized;
    Rows hidden, normed, qkv, attended, gated, rotation;
    int num_queries;
    /* The phase under way. */
    int layer, num_rows;
    RowFunction row_function;
    const float *norm;
    Product product;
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

static float weight_at(const Matrix *matrix, int output, int input) {
    const void *panel = matrix->panels + output / PANEL * panel_bytes(matrix);
    const uint16_t *halves = panel;
    const int lane = output % PANEL;
    switch (matrix->format) {
        case FLOAT32: return ((const float *)panel)[input * PANEL + lane];
        case FLOAT16: return float_from_half(halves[input * PANEL + lane]);
        case BFLOAT16: return float_from_bits((uint32_t)halves[(input / 2 * PANEL + lane) * 2 + input % 2] << 16);
        default: {
            int weight = ((const uint8_t *)panel)[(input / 4 * PANEL + lane) * 4 + input % 4] - 128;
            uint32_t scale = halves[(matrix->num_inputs / 2 + input / GROUP) * PANEL + lane];
            return (float)weight * float_from_bits(scale << 16);
        }
    }
}

static void embed_row(const Step *step, int row) {
    const Decoder *d = step->decoder;
    float *hidden = row_of(step->hidden, row), *rotation = row_of(step->rotation, row);
    for (int i = 0; i < d->hidden_size; i++)
        hidden[i] = weight_at(&d->embedding, step->batch->token_ids[row], i) * d->embedding_scale;
    for (int i = 0; i < d->num_frequencies; i++) {
        float angle = (float)step->tokens[row].position * d->frequencies[i];
        rotation[i] = cosf(angle) * d->rotary_scale;
        rotation[d->num_frequencies + i] = sinf(angle) * d->rotary_scale;
    }
}

static void norm_row(const Step *step, int row) {
    const Decoder *d = step->decoder;
    d->kernels->rms_norm(row_of(step->hidden, row), step->norm, row_of(step->normed, row), d->hidden_size, d->epsilon);
}

static void normalize(Step *step, const float *weight) {
    step->norm = weight;
    for_each_row(step, norm_row);
}

static void quantize_row(const Step *step, int row) {
    const Product *product = &step->product;
    const float *input = product->input + row * product->input_stride;
    step->decoder->kernels->quantize(input, step->quantized + row, step->num_rows, product->matrix->num_inputs / GROUP);
}

static void product_task(const void *context, int index) {
    const Step *step = context;
    int num_strips = CEIL_DIV(step->product.matrix->num_outputs, STRIP);
    int band = index / num_strips, num_bands = CEIL_DIV(step->num_rows, MAX_PRODUCT_ROWS);
    int band_rows = CEIL_DIV(step->num_rows, num_bands), first = band * band_rows;
    step->decoder->kernels->multiply(&step->product, index % num_strips, first, MIN(band_rows, step->num_rows - first));
}

static void multiply(Step *step, const Matrix *matrix, Rows input, Epilogue epilogue, Rows output) {
    step->product = (Product){
        matrix, input.data, input.stride, step->quantized, step->num_rows, output.data, output.stride, epilogue,
    };
    if (matrix->format == INT8) for_each_row(step, quantize_row);
    int num_tasks = CEIL_DIV(matrix->num_outputs, STRIP) * CEIL_DIV(step->num_rows, MAX_PRODUCT_ROWS);
    pool_run(step->decoder->pool, product_task, step, num_tasks);
}

static float *head_cache(const Step *step, int kv_head) {
    const Decoder *d = step->decoder;
    return step->batch->cache + (step->layer * d->num_kv_heads + kv_head) * head_floats(d);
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
    const int slot = token.position % BLOCK;
    for (int h = 0; h < d->num_kv_heads; h++) {
        const float *key = heads + (d->num_heads + h) * dim, *value = key + d->num_kv_heads * dim;
        float *cache = head_cache(step, h) + block * block_floats(d);
        for (int i = 0; i < dim; i++) cache[i * BLOCK + slot] = key[i];
        memcpy(cache + (BLOCK + slot) * dim, value, dim * sizeof(float));
    }
}

/* Consecutive tasks have the same KV head, so that a prefix which sequences share is read from one core's cache. */
static void attention_task(const void *context, int index) {
    const Step *step = context;
    const Decoder *d = step->decoder;
    const Queries *queries = &step->queries[index % step->num_queries];
    const int kv_head = index / step->num_queries, heads_per_token = d->num_heads / d->num_kv_heads;
    const int column = kv_head * heads_per_token * d->head_dim;
    Attention attention = {
        .queries = row_of(step->qkv, queries->chunk_row) + column,
        .query_stride = step->qkv.stride,
        .output = row_of(step->attended, queries->chunk_row) + column,
        .output_stride = step->attended.stride,
        .cache = head_cache(step, kv_head),
        .block_stride = block_floats(d),
        .block_table = step->batch->block_tables + queries->chunk->table_offset,
        .first_position = queries->chunk->first_position,
        .heads_per_token = heads_per_token,
        .head_dim = d->head_dim,
        .window = d->layers[step->layer].window,
    };
    d->kernels->attend(&attention, queries->first, queries->count);
}

static void index_batch(Step *step) {
    const int heads_per_token = step->decoder->num_heads / step->decoder->num_kv_heads;
    for (int c = 0, row = 0; c < step->batch->num_chunks; c++) {
        const Chunk *chunk = &step->batch->chunks[c];
        for (int first = 0, end = chunk->num_tokens * heads_per_token; first < end; first += MAX_QUERY_ROWS)
            step->queries[step->num_queries++] = (Queries){chunk, row, first, MIN(MAX_QUERY_ROWS, end - first)};
        for (int t = 0; t < chunk->num_tokens; t++) step->tokens[row++] = (Token){chunk, chunk->first_position + t};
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
    step->num_rows = step->batch->num_tokens;
    index_batch(step);
    for_each_row(step, embed_row);
    for (step->layer = 0; step->layer < d->num_layers; step->layer++) {
        const Layer *layer = &d->layers[step->layer];
        normalize(step, layer->attention_norm);
        multiply(step, &layer->qkv, step->normed, STORE, step->qkv);
        for_each_row(step, place_row);
        pool_run(d->pool, attention_task, step, step->num_queries * d->num_kv_heads);
        if (step->layer == d->num_layers - 1) { /* Rows without logits are done once their KV is cached. */
            keep_logit_rows(step, step->hidden);
            keep_logit_rows(step, step->attended);
            step->num_rows = step->batch->num_logits;
        }
        multiply(step, &layer->attention_output, step->attended, ADD, step->hidden);
        normalize(step, layer->mlp_norm);
        multiply(step, &layer->gate_up, step->normed, d->gate, step->gated);
        multiply(step, &layer->down, step->gated, ADD, step->hidden);
    }
    normalize(step, d->final_norm);
    multiply(step, &d->head, step->normed, STORE, (Rows){step->batch->logits, d->head.num_outputs});
}

typedef struct {
    uintptr_t base;
    size_t used;
} Arena;

static void *take(Arena *arena, size_t bytes) {
    void *start = (void *)(arena->base + arena->used);
    arena->used += CEIL_DIV(bytes, ALIGNMENT) * ALIGNMENT;
    return start;
}

static Rows take_rows(Arena *arena, size_t num_rows, size_t width) {
    size_t stride = width + ROW_SLACK;
    return (Rows){take(arena, num_rows * stride * sizeof(float)), stride};
}

/* Lays the step's working memory out from `base`, and returns its size. */
static size_t lay_out(Step *step, void *base) {
    const Decoder *d = step->decoder;
    const Layer *layer = d->layers;
    const size_t n = step->batch->num_tokens;
    const size_t widest = MAX(layer->qkv.num_inputs, MAX(layer->attention_output.num_inputs, layer->down.num_inputs));
    Arena arena = {(uintptr_t)base, 0};
    step->tokens = take(&arena, n * sizeof(Token));
    step->queries = take(&arena, n * CEIL_DIV(d->num_heads / d->num_kv_heads, MAX_QUERY_ROWS) * sizeof(Queries));
    step->quantized = take(&arena, n * widest / GROUP * sizeof(QuantizedGroup));
    step->hidden = take_rows(&arena, n, layer->qkv.num_inputs);
    step->normed = take_rows(&arena, n, layer->qkv.num_inputs);
    step->qkv = take_rows(&arena, n, layer->qkv.num_outputs);
    step->attended = take_rows(&arena, n, layer->attention_output.num_inputs);
    step->gated = take_rows(&arena, n, layer->down.num_inputs);
    step->rotation = take_rows(&arena, n, 2 * d->num_frequencies);
    return arena.used;
}

bool decoder_forward(const Decoder *decoder, const Batch *batch) {
    Step step = {.decoder = decoder, .batch = batch};
    size_t bytes = lay_out(&step, NULL);
    void *memory = aligned_alloc(ALIGNMENT, bytes);
    if (!memory) return false;
    pool_wake(decoder->pool);
    lay_out(&step, memset(memory, 0, bytes));
    run(&step);
    pool_rest(decoder->pool);
    free(memory);
    return true;
}

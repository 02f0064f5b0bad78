/* A Llama-shaped decoder's forward pass over a batch of chunks from many sequences. */
#pragma once

#include "kernels.h"
#include "pool.h"

typedef struct {
    const float *attention_norm, *mlp_norm;
    const float *query_norm, *key_norm; /* over each head; both or neither */
    Matrix qkv[3], attention_output, gate_up, down;
    int window;
} Layer;

/* The working memory of the largest step so far. */
typedef struct {
    void *memory;
    int num_rows;
} Workspace;

typedef struct {
    int vocab_size, hidden_size, intermediate_size, num_heads, num_kv_heads, head_dim, num_layers, num_frequencies;
    float epsilon, embedding_scale, rotary_scale;
    Epilogue gate;
    const float *frequencies; /* rotary; element i of a head turns together with element i + num_frequencies */
    const float *final_norm;
    Matrix embedding, head; /* the same memory when tied */
    Layer *layers;
    Type cache_type;
    bool attends_in_bfloat16;
    Workspace workspace;
    const Kernels *kernels;
    Pool *pool;
} Decoder;

/* Consecutive tokens of one sequence. Logits are wanted for the last `num_logits` of them. */
typedef struct {
    int32_t first_position, num_tokens, num_logits;
    int32_t table_offset; /* of its block table in Batch.block_tables */
} Chunk;

typedef struct {
    const Chunk *chunks;
    const int32_t *token_ids, *block_tables;
    int num_chunks, num_tokens, num_logits;
    char *cache;   /* [block][layer][KV head] */
    float *logits; /* [num_logits][vocabulary] */
} Batch;

static inline size_t block_bytes(const Decoder *d) {
    return head_bytes(d->cache_type, d->head_dim) * d->num_kv_heads * d->num_layers;
}

/* Writes the batch's keys, values and logits. Returns false if memory ran out. In each layer all keys and values are
 * written before any is read, so a chunk may attend to blocks that another chunk of the same batch fills. */
bool decoder_forward(Decoder *decoder, const Batch *batch);

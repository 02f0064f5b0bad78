/* A Llama-shaped decoder's forward pass over a batch of chunks from many sequences. */
#pragma once

#include "kernels.h"
#include "pool.h"

typedef struct {
    const float *attention_norm, *mlp_norm;
    const float *query_norm, *key_norm; /* over each head; both or neither */
    Matrix qkv, attention_output, gate_up, down;
    int window;
} Layer;

typedef struct {
    int hidden_size, num_heads, num_kv_heads, head_dim, num_layers, num_frequencies;
    float epsilon, embedding_scale, rotary_scale;
    Epilogue gate;
    const float *frequencies; /* rotary; element i of a head turns together with element i + num_frequencies */
    const float *final_norm;
    Matrix embedding, head; /* the same memory when tied */
    Layer *layers;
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
    float *cache;  /* [block][layer][KV head][keys, values] */
    float *logits; /* [num_logits][vocabulary] */
} Batch;

static inline size_t head_floats(const Decoder *d) { return 2 * (size_t)BLOCK * d->head_dim; }
static inline size_t block_floats(const Decoder *d) { return head_floats(d) * d->num_kv_heads * d->num_layers; }

/* Writes the batch's keys, values and logits. Returns false if memory ran out. In each layer all keys and values are
 * written before any is read, so a chunk may attend to blocks that another chunk of the same batch fills. */
bool decoder_forward(const Decoder *decoder, const Batch *batch);

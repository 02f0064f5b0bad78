/* A Llama-shaped decoder's forward pass over a batch of chunks from many sequences. */
#pragma once

#include "kernels.h"
#include "pool.h"

/* A layer may lack any of its norms, except that a router needs `mlp_norm`. */
typedef struct {
    const float *attention_norm, *mlp_norm;           /* of a branch's input */
    const float *post_attention_norm, *post_mlp_norm; /* of its output */
    const float *query_norm, *key_norm;
    Matrix qkv[3], attention_output, router;
    /* One of each for every expert, or else just one. Without `ups`, each gate's matrix holds its up's as well. */
    Matrix *gates, *ups, *downs;
    int num_mlps;
    bool is_routed;
    int window;
    int rotary; /* which of the decoder's tables of frequencies applies; -1 for none */
} Layer;

/* A token's embedding becomes gain * (its row + shrunk[token] times expand). */
typedef struct {
    int rank;
    const float *shrunk, *expand; /* [vocabulary][rank] and [rank][hidden] */
    const float *gain;            /* or NULL */
    Matrix replacement;           /* as in Change */
} EmbeddingChange;

typedef struct {
    const void *base;
    const float *replacement;
} NormChange;

typedef struct {
    EmbeddingChange embedding;
    Change *changes;
    const Change **by_slot; /* for each of the decoder's matrices, its change or NULL */
    int most_shrunk;        /* of any change */
    NormChange *norms;
    int num_norms;
} Adapter;

/* The working memory of the largest step so far. */
typedef struct {
    void *memory;
    int num_rows, most_shrunk;
} Workspace;

typedef struct {
    int vocab_size, hidden_size, intermediate_size, num_heads, num_kv_heads, head_dim, num_layers;
    int num_experts, experts_per_token, expert_size;
    bool renormalizes_experts; /* The softmax is over the chosen experts alone. */
    bool norms_across_heads;   /* Otherwise each head of the queries and keys is normalized on its own. */
    bool gelu;
    float epsilon, embedding_scale, attention_scale, residual_scale;
    float attention_cap, logit_cap; /* 0 for none */
    /* [num_rotaries][num_frequencies]. Element i of a head turns together with element i + num_frequencies. */
    const float *frequencies, *rotary_scales;
    int num_rotaries, num_frequencies;
    const float *final_norm;
    Matrix embedding, head; /* the same memory when tied */
    Layer *layers;
    Matrix **matrices; /* all but the embedding, by slot */
    int num_matrices;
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

/* What images and sounds change in a step. Each array may be NULL. */
typedef struct {
    const int32_t *vector_indices;   /* [token]: which vectors it has, or -1 */
    const float *vectors;            /* [index][depth][hidden_size] */
    const int32_t *rotary_positions; /* [token][num_frequencies] */
    const int32_t *visible_ends;     /* [token]: the end of the positions that it sees, within its chunk */
    int depth; /* A token's first vector replaces its embedding, and each other one adds to that layer's input. */
} Media;

typedef struct {
    Media media;
    const Chunk *chunks;
    const Adapter *const *adapters; /* for each chunk, its adapter or NULL; or NULL */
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

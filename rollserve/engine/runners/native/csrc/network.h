/* A transformer's forward pass over a batch of chunks from many sequences. It is a decoder like Llama, or an encoder
 * like BERT. */
#pragma once

#include "kernels.h"
#include "pool.h"

/* A layer may lack any of its norms, except that a router needs `mlp_norm`. */
typedef struct {
    const float *attention_norm, *mlp_norm;           /* of a branch's input */
    const float *post_attention_norm, *post_mlp_norm; /* of its output */
    const float *query_norm, *key_norm;
    Matrix qkv[3], attention_output, router;
    /* One of each for every expert, or else just one. Without `ups`, each gate's matrix holds its up's as well. An MLP
     * that is not gated has only `gates` and `downs`. */
    Matrix *gates, *ups, *downs;
    int num_mlps;
    bool is_routed;
    int window;
    int rotary; /* which of the network's tables of frequencies applies; -1 for none */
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
    const Change **by_slot; /* for each of the network's matrices, its change or NULL */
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
    bool has_layer_norms;      /* in place of RMS norms */
    bool norms_in_place;       /* A branch adds to its normalized input, and not to what that was made from. */
    bool is_bidirectional;
    bool is_gated;
    Activation activation;
    float epsilon, embedding_scale, attention_scale, residual_scale;
    float attention_cap, logit_cap; /* 0 for none */
    /* [num_rotaries][num_frequencies]. Element i of a head turns together with element i + num_frequencies. */
    const float *frequencies, *rotary_scales;
    int num_rotaries, num_frequencies;
    /* [head][2 * bias_reach + 1]: what a score gains, by the key's position minus the query's. It may be NULL. */
    const float *position_bias;
    int bias_reach;
    const float *embedding_norm; /* or NULL */
    const float *final_norm;
    bool generates;         /* Otherwise it has no embedding and no head: it takes vectors, and gives hidden states. */
    Matrix embedding, head; /* the same memory when tied */
    Layer *layers;
    Matrix **matrices; /* all but the embedding, by slot */
    int num_matrices;
    Type cache_type;
    bool attends_in_bfloat16;
    Workspace workspace;
    const Kernels *kernels;
    Pool *pool;
} Network;

/* Consecutive tokens of one sequence. Results are wanted for `num_logits` of them. Those are the last ones, unless
 * attention is bidirectional. */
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
    char *cache;   /* [block][layer][KV head]. If the network does not generate, all layers use the same place. */
    float *logits; /* [num_logits][vocabulary], or [num_logits][hidden_size] if the network does not generate */
} Batch;

static inline size_t block_bytes(const Network *net) {
    return head_bytes(net->cache_type, net->head_dim) * net->num_kv_heads * (net->generates ? net->num_layers : 1);
}

static inline size_t output_size(const Network *net) { return net->generates ? net->vocab_size : net->hidden_size; }

/* Writes the batch's keys, values and logits. Returns false if memory ran out. In each layer all keys and values are
 * written before any is read, so a chunk may attend to blocks that another chunk of the same batch fills. */
bool network_forward(Network *network, const Batch *batch);

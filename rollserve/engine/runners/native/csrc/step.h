/* One forward pass: its working memory, and the parts that network.c puts together. */
#pragma once

#include "network.h"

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

typedef struct {
    const Matrix *first;
    int count;
} Matrices;

/* Multiplies `input`, normalized if there is a norm. The start of `upcoming` is fetched meanwhile. */
typedef struct {
    Rows input;
    const float *norm;
    Matrices matrices, upcoming;
    Epilogue epilogue;
    Rows output;
    float cap; /* as in Product */
} Linear;

/* One matrix's share of a Linear. */
typedef struct {
    Product product;
    int first_row, num_rows, first_task;
} Job;

/* One of the experts that a token goes to. */
typedef struct {
    int expert, row; /* The row is among those that are sorted by expert. */
    float weight;
} Choice;

/* A row for each choice of each token, sorted by expert. */
typedef struct {
    Choice *choices;          /* [token][experts_per_token] */
    int *tokens, *experts;    /* of each row */
    const Adapter **adapters; /* likewise */
    int *ends;                /* of each expert's rows */
    Rows scores;              /* the router's, for each token */
    Rows input, gated, output;
} Routing;

typedef struct Step Step;
typedef void (*RowFunction)(const Step *step, int row);

struct Step {
    const Network *network;
    const Batch *batch;
    Token *tokens;
    const Adapter **adapters; /* of each row, or NULL for a row without one */
    Queries *queries;
    QueryGroup *groups;
    int num_queries, num_groups;
    Rows hidden, rotation, qkv, attended, gated, branch;
    Routing routing;
    /* The forms that the input of a product may take. */
    Rows normed, reordered, pairs;
    QuantizedGroup *quantized;
    /* The phase under way. */
    int layer, num_rows;
    RowFunction row_function;
    const float *branch_norm;
    Linear linear;
    const int *row_matrices; /* which of the Linear's matrices each row meets; NULL if all rows meet them all */
    Job *jobs;
    int num_jobs, num_tasks;
    Run *runs;
    float *shrunk; /* of all the runs */
    int num_runs;
    size_t num_shrunk;
};

static inline float *row_of(Rows rows, int row) { return rows.data + row * rows.stride; }

/* The input of the Linear under way, in the model's own order. */
static inline Rows float_input(const Step *step) { return step->linear.norm ? step->normed : step->linear.input; }

static inline void normalize(const Network *net, const float *input, const float *norm, float *output) {
    const Kernels *k = net->kernels;
    (net->has_layer_norms ? k->layer_norm : k->rms_norm)(input, norm, output, net->hidden_size, net->epsilon);
}

/* adapt.c */
void embed_token(const Network *network, const Adapter *adapter, int token, float *hidden);
/* Returns `norm`, or what the row's adapter has in its place. */
const float *norm_for(const Step *step, int row, const float *norm);
/* Gives a product the runs among these rows. */
void add_runs(Step *step, Product *product, int first_row, int num_rows);
/* Prepares all the runs for their products. */
void shrink_runs(Step *step);

/* linear.c */
void for_each_row(Step *step, RowFunction function);
/* Every row meets every matrix, and the matrices' outputs lie side by side. */
void apply_linear(Step *step, Linear linear);
/* There is a matrix for each expert, which meets only the rows that were routed to it. */
void apply_experts(Step *step, Linear linear);

/* mlp.c */
/* Computes the layer's MLP of the hidden rows. `epilogue` says whether the result replaces `output` or is added. */
void apply_mlp(Step *step, Epilogue epilogue, Rows output, Matrices upcoming);

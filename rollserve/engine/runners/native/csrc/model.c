#include "model.h"

enum { MAX_ROTARIES = 2, MAX_EXPERTS = 1 << 12 };

static bool read_attention(Fields f, Decoder *d) {
    return read_int(f, "num_heads", 1, MAX_SIZE / MAX_HEAD_DIM, &d->num_heads) &&
           read_int(f, "num_kv_heads", 1, d->num_heads, &d->num_kv_heads) &&
           require(d->num_heads % d->num_kv_heads == 0, "the same number of heads for each KV head") &&
           read_int(f, "head_dim", BLOCK, MAX_HEAD_DIM, &d->head_dim) &&
           require(d->head_dim % BLOCK == 0, "a head size that is a multiple of 16") &&
           read_flag(f, "norms_across_heads", &d->norms_across_heads) &&
           read_float(f, "attention_scale", &d->attention_scale) && read_float(f, "attention_cap", &d->attention_cap) &&
           read_int(f, "num_rotaries", 1, MAX_ROTARIES, &d->num_rotaries) &&
           read_int(f, "num_frequencies", 0, d->head_dim / 2, &d->num_frequencies) &&
           read_floats(f, "frequencies", d->num_rotaries * d->num_frequencies, &d->frequencies) &&
           read_floats(f, "rotary_scales", d->num_rotaries, &d->rotary_scales);
}

static bool read_experts(Fields f, Decoder *d) {
    return read_int(f, "num_experts", 0, MAX_EXPERTS, &d->num_experts) &&
           read_int(f, "experts_per_token", d->num_experts > 0, d->num_experts, &d->experts_per_token) &&
           read_int(f, "expert_size", d->num_experts > 0, MAX_SIZE, &d->expert_size) &&
           read_flag(f, "renormalizes_experts", &d->renormalizes_experts);
}

bool read_architecture(Fields f, Decoder *d) {
    return read_int(f, "vocab_size", 1, MAX_SIZE, &d->vocab_size) &&
           read_int(f, "hidden_size", 1, MAX_SIZE, &d->hidden_size) &&
           read_int(f, "intermediate_size", 0, MAX_SIZE, &d->intermediate_size) && read_flag(f, "gelu", &d->gelu) &&
           read_float(f, "epsilon", &d->epsilon) && read_float(f, "embedding_scale", &d->embedding_scale) &&
           read_float(f, "residual_scale", &d->residual_scale) && read_float(f, "logit_cap", &d->logit_cap) &&
           read_attention(f, d) && read_experts(f, d);
}

bool read_arithmetic(Fields f, Decoder *d) {
    return read_type(f, "cache", INTEGER, &d->cache_type) &&
           read_flag(f, "attends_in_bfloat16", &d->attends_in_bfloat16) &&
           require(!d->attends_in_bfloat16 || (d->cache_type == BFLOAT16 && d->kernels->has_bfloat16()),
                   "a bfloat16 cache and instructions for attention in bfloat16");
}

static bool read_one(Fields parent, const char *name, const Decoder *d, int num_outputs, int num_inputs, Matrix *m) {
    Fields f;
    return read_fields(parent, name, &f) && read_shaped(f, d->kernels, num_outputs, num_inputs, m);
}

/* Reads a list of `count` matrices of one shape. */
static bool read_many(Fields parent, const char *name, const Decoder *d, int count, int num_outputs, int num_inputs,
                      Matrix **matrices) {
    Fields list;
    int length;
    if (!(read_list(parent, name, &list, &length) && require(length == count, "a matrix for each expert")))
        return false;
    if (!(*matrices = PyMem_Calloc(count, sizeof(Matrix)))) return PyErr_NoMemory() != NULL;
    for (int i = 0; i < count; i++)
        if (!read_shaped(item_of(list, i), d->kernels, num_outputs, num_inputs, *matrices + i)) return false;
    return true;
}

static bool read_mlp(Fields f, const Decoder *d, Layer *layer) {
    Fields router, ups;
    int num_ups;
    if (!(read_fields(f, "router", &router) && read_list(f, "ups", &ups, &num_ups))) return false;
    layer->is_routed = router.object != Py_None;
    const int count = layer->num_mlps = layer->is_routed ? d->num_experts : 1, hidden = d->hidden_size;
    const int inner = layer->is_routed ? d->expert_size : d->intermediate_size;
    const int padded = CEIL_DIV(inner, STRIP / 2) * (STRIP / 2);
    if (layer->is_routed && !(read_shaped(router, d->kernels, count, hidden, &layer->router) &&
                              require(layer->mlp_norm, "a norm before a router")))
        return false;
    return read_many(f, "gates", d, count, num_ups ? padded : 2 * padded, hidden, &layer->gates) &&
           (!num_ups || read_many(f, "ups", d, count, padded, hidden, &layer->ups)) &&
           read_many(f, "downs", d, count, hidden, inner, &layer->downs);
}

static bool read_layer(Fields f, const Decoder *d, Layer *layer) {
    const int hidden = d->hidden_size, queries = d->num_heads * d->head_dim, keys = d->num_kv_heads * d->head_dim;
    return read_int(f, "window", 1, INT32_MAX, &layer->window) &&
           read_int(f, "rotary", -1, d->num_rotaries - 1, &layer->rotary) &&
           read_optional_floats(f, "attention_norm", hidden, &layer->attention_norm) &&
           read_optional_floats(f, "post_attention_norm", hidden, &layer->post_attention_norm) &&
           read_optional_floats(f, "mlp_norm", hidden, &layer->mlp_norm) &&
           read_optional_floats(f, "post_mlp_norm", hidden, &layer->post_mlp_norm) &&
           read_optional_floats(f, "query_norm", d->norms_across_heads ? queries : d->head_dim, &layer->query_norm) &&
           read_optional_floats(f, "key_norm", d->norms_across_heads ? keys : d->head_dim, &layer->key_norm) &&
           read_one(f, "query", d, queries, hidden, &layer->qkv[0]) &&
           read_one(f, "key", d, keys, hidden, &layer->qkv[1]) &&
           read_one(f, "value", d, keys, hidden, &layer->qkv[2]) &&
           read_one(f, "attention_output", d, hidden, queries, &layer->attention_output) && read_mlp(f, d, layer);
}

static void give_slots(Decoder *d, Matrix *matrices, int count) {
    for (int i = 0; matrices && i < count; i++) {
        matrices[i].slot = d->num_matrices;
        d->matrices[d->num_matrices++] = &matrices[i];
    }
}

/* An adapter finds its change to a matrix by that matrix's slot. */
static bool list_matrices(Decoder *d) {
    const size_t most_in_a_layer = 5 + 3 * MAX(1, d->num_experts);
    if (!(d->matrices = PyMem_Calloc(1 + d->num_layers * most_in_a_layer, sizeof(Matrix *))))
        return PyErr_NoMemory() != NULL;
    for (Layer *layer = d->layers; layer < d->layers + d->num_layers; layer++) {
        give_slots(d, layer->qkv, 3);
        give_slots(d, &layer->attention_output, 1);
        give_slots(d, &layer->router, layer->is_routed);
        give_slots(d, layer->gates, layer->num_mlps);
        give_slots(d, layer->ups, layer->num_mlps);
        give_slots(d, layer->downs, layer->num_mlps);
    }
    give_slots(d, &d->head, 1);
    return true;
}

bool read_weights(Fields f, Decoder *d) {
    Fields layers;
    if (!(read_one(f, "embedding", d, d->vocab_size, d->hidden_size, &d->embedding) &&
          require(!d->embedding.order, "an embedding in the model's own order") &&
          read_one(f, "head", d, d->vocab_size, d->hidden_size, &d->head) &&
          read_floats(f, "final_norm", d->hidden_size, &d->final_norm) &&
          read_list(f, "layers", &layers, &d->num_layers) && require(d->num_layers > 0, "a layer")))
        return false;
    if (!(d->layers = PyMem_Calloc(d->num_layers, sizeof(Layer)))) return PyErr_NoMemory() != NULL;
    for (int i = 0; i < d->num_layers; i++)
        if (!read_layer(item_of(layers, i), d, &d->layers[i])) return false;
    return list_matrices(d);
}

void free_weights(Decoder *d) {
    for (int i = 0; d->layers && i < d->num_layers; i++) {
        PyMem_Free(d->layers[i].gates);
        PyMem_Free(d->layers[i].ups);
        PyMem_Free(d->layers[i].downs);
    }
    PyMem_Free(d->layers);
    PyMem_Free(d->matrices);
}

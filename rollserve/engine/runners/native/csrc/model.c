#include "model.h"

enum { MAX_ROTARIES = 2, MAX_EXPERTS = 1 << 12 };

static bool read_attention(Fields f, Network *net) {
    return read_int(f, "num_heads", 1, MAX_SIZE / MAX_HEAD_DIM, &net->num_heads) &&
           read_int(f, "num_kv_heads", 1, net->num_heads, &net->num_kv_heads) &&
           require(net->num_heads % net->num_kv_heads == 0, "the same number of heads for each KV head") &&
           read_int(f, "head_dim", BLOCK, MAX_HEAD_DIM, &net->head_dim) &&
           require(net->head_dim % BLOCK == 0, "a head size that is a multiple of 16") &&
           read_flag(f, "norms_across_heads", &net->norms_across_heads) &&
           read_float(f, "attention_scale", &net->attention_scale) &&
           read_float(f, "attention_cap", &net->attention_cap) &&
           read_int(f, "num_rotaries", 0, MAX_ROTARIES, &net->num_rotaries) &&
           read_int(f, "num_frequencies", 0, net->head_dim / 2, &net->num_frequencies) &&
           read_floats(f, "frequencies", net->num_rotaries * net->num_frequencies, &net->frequencies) &&
           read_floats(f, "rotary_scales", net->num_rotaries, &net->rotary_scales);
}

static bool read_experts(Fields f, Network *net) {
    return read_int(f, "num_experts", 0, MAX_EXPERTS, &net->num_experts) &&
           read_int(f, "experts_per_token", net->num_experts > 0, net->num_experts, &net->experts_per_token) &&
           read_int(f, "expert_size", net->num_experts > 0, MAX_SIZE, &net->expert_size) &&
           read_flag(f, "renormalizes_experts", &net->renormalizes_experts);
}

static bool read_design(Fields f, Network *net) {
    int activation = 0;
    const bool ok = read_int(f, "activation", 0, RELU, &activation) && read_flag(f, "is_gated", &net->is_gated) &&
                    read_flag(f, "is_bidirectional", &net->is_bidirectional) &&
                    read_flag(f, "norms_in_place", &net->norms_in_place) &&
                    read_flag(f, "has_layer_norms", &net->has_layer_norms) &&
                    require(!net->has_layer_norms || net->hidden_size % BLOCK == 0, "whole vectors in a layer norm");
    net->activation = (Activation)activation;
    return ok;
}

bool read_architecture(Fields f, Network *net) {
    return read_int(f, "vocab_size", 1, MAX_SIZE, &net->vocab_size) &&
           read_int(f, "hidden_size", 1, MAX_SIZE, &net->hidden_size) &&
           read_int(f, "intermediate_size", 0, MAX_SIZE, &net->intermediate_size) && read_design(f, net) &&
           read_float(f, "epsilon", &net->epsilon) && read_float(f, "embedding_scale", &net->embedding_scale) &&
           read_float(f, "residual_scale", &net->residual_scale) && read_float(f, "logit_cap", &net->logit_cap) &&
           read_attention(f, net) && read_experts(f, net);
}

bool read_arithmetic(Fields f, Network *net) {
    return read_type(f, "cache", INTEGER, &net->cache_type) &&
           read_flag(f, "attends_in_bfloat16", &net->attends_in_bfloat16) &&
           require(!net->attends_in_bfloat16 || (net->cache_type == BFLOAT16 && net->kernels->has_bfloat16()),
                   "a bfloat16 cache and instructions for attention in bfloat16");
}

static bool read_one(Fields parent, const char *name, const Network *net, int num_outputs, int num_inputs, Matrix *m) {
    Fields f;
    return read_fields(parent, name, &f) && read_shaped(f, net->kernels, num_outputs, num_inputs, m);
}

/* Reads a list of `count` matrices of one shape. */
static bool read_many(Fields parent, const char *name, const Network *net, int count, int num_outputs, int num_inputs,
                      Matrix **matrices) {
    Fields list;
    int length;
    if (!(read_list(parent, name, &list, &length) && require(length == count, "a matrix for each expert")))
        return false;
    if (!(*matrices = PyMem_Calloc(count, sizeof(Matrix)))) return PyErr_NoMemory() != NULL;
    for (int i = 0; i < count; i++)
        if (!read_shaped(item_of(list, i), net->kernels, num_outputs, num_inputs, *matrices + i)) return false;
    return true;
}

static bool read_mlp(Fields f, const Network *net, Layer *layer) {
    Fields router, ups;
    int num_ups;
    if (!(read_fields(f, "router", &router) && read_list(f, "ups", &ups, &num_ups))) return false;
    layer->is_routed = router.object != Py_None;
    const int count = layer->num_mlps = layer->is_routed ? net->num_experts : 1, hidden = net->hidden_size;
    const int inner = layer->is_routed ? net->expert_size : net->intermediate_size;
    const int padded = CEIL_DIV(inner, STRIP / 2) * (STRIP / 2);
    if (layer->is_routed && !(read_shaped(router, net->kernels, count, hidden, &layer->router) &&
                              require(layer->mlp_norm, "a norm before a router")))
        return false;
    return require(!num_ups || (net->is_gated && !net->norms_in_place), "an MLP that can have separate ups") &&
           read_many(f, "gates", net, count, num_ups ? padded : net->is_gated ? 2 * padded : inner, hidden,
                     &layer->gates) &&
           (!num_ups || read_many(f, "ups", net, count, padded, hidden, &layer->ups)) &&
           read_many(f, "downs", net, count, hidden, inner, &layer->downs);
}

static size_t norm_size(const Network *net) { return (size_t)net->hidden_size * (1 + net->has_layer_norms); }

static bool read_layer(Fields f, const Network *net, Layer *layer) {
    const int hidden = net->hidden_size;
    const int queries = net->num_heads * net->head_dim, keys = net->num_kv_heads * net->head_dim;
    return read_int(f, "window", 1, INT32_MAX, &layer->window) &&
           read_int(f, "rotary", -1, net->num_rotaries - 1, &layer->rotary) &&
           read_optional_floats(f, "attention_norm", norm_size(net), &layer->attention_norm) &&
           read_optional_floats(f, "post_attention_norm", norm_size(net), &layer->post_attention_norm) &&
           read_optional_floats(f, "mlp_norm", norm_size(net), &layer->mlp_norm) &&
           read_optional_floats(f, "post_mlp_norm", norm_size(net), &layer->post_mlp_norm) &&
           read_optional_floats(f, "query_norm", net->norms_across_heads ? queries : net->head_dim,
                                &layer->query_norm) &&
           read_optional_floats(f, "key_norm", net->norms_across_heads ? keys : net->head_dim, &layer->key_norm) &&
           read_one(f, "query", net, queries, hidden, &layer->qkv[0]) &&
           read_one(f, "key", net, keys, hidden, &layer->qkv[1]) &&
           read_one(f, "value", net, keys, hidden, &layer->qkv[2]) &&
           read_one(f, "attention_output", net, hidden, queries, &layer->attention_output) && read_mlp(f, net, layer);
}

static void give_slots(Network *net, Matrix *matrices, int count) {
    for (int i = 0; matrices && i < count; i++) {
        matrices[i].slot = net->num_matrices;
        net->matrices[net->num_matrices++] = &matrices[i];
    }
}

/* An adapter finds its change to a matrix by that matrix's slot. */
static bool list_matrices(Network *net) {
    const size_t most_in_a_layer = 5 + 3 * MAX(1, net->num_experts);
    if (!(net->matrices = PyMem_Calloc(1 + net->num_layers * most_in_a_layer, sizeof(Matrix *))))
        return PyErr_NoMemory() != NULL;
    for (Layer *layer = net->layers; layer < net->layers + net->num_layers; layer++) {
        give_slots(net, layer->qkv, 3);
        give_slots(net, &layer->attention_output, 1);
        give_slots(net, &layer->router, layer->is_routed);
        give_slots(net, layer->gates, layer->num_mlps);
        give_slots(net, layer->ups, layer->num_mlps);
        give_slots(net, layer->downs, layer->num_mlps);
    }
    give_slots(net, &net->head, net->generates);
    return true;
}

static bool read_vocabulary(Fields f, Network *net) {
    Fields head;
    if (!read_fields(f, "head", &head)) return false;
    net->generates = head.object != Py_None;
    return !net->generates || (read_shaped(head, net->kernels, net->vocab_size, net->hidden_size, &net->head) &&
                               read_one(f, "embedding", net, net->vocab_size, net->hidden_size, &net->embedding) &&
                               require(!net->embedding.order, "an embedding in the model's own order"));
}

static bool read_position_bias(Fields f, Network *net) {
    return read_int(f, "bias_reach", 0, MAX_SIZE / net->num_heads, &net->bias_reach) &&
           read_optional_floats(f, "position_bias", net->num_heads * (2 * net->bias_reach + 1), &net->position_bias) &&
           require(!net->position_bias || net->num_heads == net->num_kv_heads, "a KV head for each biased head");
}

bool read_weights(Fields f, Network *net) {
    Fields layers;
    if (!(read_vocabulary(f, net) && read_position_bias(f, net) &&
          read_optional_floats(f, "embedding_norm", norm_size(net), &net->embedding_norm) &&
          read_floats(f, "final_norm", norm_size(net), &net->final_norm) &&
          read_list(f, "layers", &layers, &net->num_layers) && require(net->num_layers > 0, "a layer")))
        return false;
    if (!(net->layers = PyMem_Calloc(net->num_layers, sizeof(Layer)))) return PyErr_NoMemory() != NULL;
    for (int i = 0; i < net->num_layers; i++)
        if (!read_layer(item_of(layers, i), net, &net->layers[i])) return false;
    return list_matrices(net);
}

void free_weights(Network *net) {
    for (int i = 0; net->layers && i < net->num_layers; i++) {
        PyMem_Free(net->layers[i].gates);
        PyMem_Free(net->layers[i].ups);
        PyMem_Free(net->layers[i].downs);
    }
    PyMem_Free(net->layers);
    PyMem_Free(net->matrices);
}

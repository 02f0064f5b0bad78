#include "adapter.h"

enum { MAX_RANK = 1 << 16 };

static bool read_replacement(Fields parent, const Network *net, const Matrix *base, Matrix *m) {
    Fields f;
    if (!read_fields(parent, "replacement", &f)) return false;
    return f.object == Py_None ||
           (read_shaped(f, net->kernels, base->num_outputs, base->num_inputs, m) &&
            require(m->activations == FLOAT32 && !has_scales(m) && !m->order, "floats to replace weights with"));
}

static bool read_embedding(Fields parent, const Network *net, EmbeddingChange *e) {
    Fields f;
    return read_fields(parent, "embedding", &f) && read_int(f, "rank", 0, MAX_RANK, &e->rank) &&
           (!e->rank || (read_floats(f, "shrunk", (size_t)net->vocab_size * e->rank, &e->shrunk) &&
                         read_floats(f, "expand", (size_t)e->rank * net->hidden_size, &e->expand))) &&
           read_optional_floats(f, "gain", net->hidden_size, &e->gain) &&
           read_replacement(f, net, &net->embedding, &e->replacement);
}

/* A matrix is known by the address of its weights. */
static const Matrix *find_base(Fields parent, const Network *net) {
    Fields f;
    const void *strips;
    size_t bytes;
    if (!(read_fields(parent, "base", &f) && read_any_buffer(f, "strips", &strips, &bytes))) return NULL;
    for (int slot = 0; slot < net->num_matrices; slot++)
        if (net->matrices[slot]->strips == strips) return net->matrices[slot];
    require(false, "changes to the network's own matrices");
    return NULL;
}

static bool read_low_rank(Fields f, const Matrix *base, Change *c) {
    if (!(read_type(f, "type", BFLOAT16, &c->type) && read_int(f, "rank", 0, MAX_RANK, &c->rank) &&
          read_int(f, "second_half", 0, c->rank, &c->second_half)))
        return false;
    c->num_shrunk = CEIL_DIV(c->rank + c->second_half, PANEL) * PANEL;
    c->split_inputs = base->num_inputs / SPLITS;
    return !c->rank || (read_bytes(f, "shrink", SPLITS * split_bytes(c), &c->shrink) &&
                        read_bytes(f, "expand", num_strips(base) * expand_strip_bytes(c), &c->expand) &&
                        read_floats(f, "scales", c->num_shrunk, &c->scales));
}

static bool read_changes(Fields parent, const Network *net, Adapter *adapter) {
    Fields list;
    int count;
    if (!read_list(parent, "matrices", &list, &count)) return false;
    adapter->changes = PyMem_Calloc(count, sizeof(Change));
    adapter->by_slot = PyMem_Calloc(net->num_matrices, sizeof(Change *));
    if (!(adapter->changes && adapter->by_slot)) return PyErr_NoMemory() != NULL;
    for (int i = 0; i < count; i++) {
        const Fields f = item_of(list, i);
        const Matrix *base = find_base(f, net);
        Change *c = &adapter->changes[i];
        if (!(base && read_low_rank(f, base, c) && read_replacement(f, net, base, &c->replacement) &&
              read_optional_floats(f, "gain", (size_t)num_strips(base) * STRIP, &c->gain) &&
              read_optional_floats(f, "shift", (size_t)num_strips(base) * STRIP, &c->shift)))
            return false;
        adapter->by_slot[base->slot] = c;
        adapter->most_shrunk = MAX(adapter->most_shrunk, c->num_shrunk);
    }
    return true;
}

/* A norm is known by its address too. */
static bool read_norms(Fields parent, Adapter *adapter) {
    Fields list;
    int count;
    if (!read_list(parent, "norms", &list, &count)) return false;
    if (!(adapter->norms = PyMem_Calloc(count, sizeof(NormChange)))) return PyErr_NoMemory() != NULL;
    for (; adapter->num_norms < count; adapter->num_norms++) {
        const Fields f = item_of(list, adapter->num_norms);
        NormChange *norm = &adapter->norms[adapter->num_norms];
        size_t bytes;
        if (!(read_any_buffer(f, "base", &norm->base, &bytes) &&
              read_floats(f, "replacement", bytes / sizeof(float), &norm->replacement)))
            return false;
    }
    return true;
}

bool read_adapter(Fields f, const Network *net, Adapter *adapter) {
    return read_embedding(f, net, &adapter->embedding) && read_changes(f, net, adapter) && read_norms(f, adapter);
}

void free_adapter(Adapter *adapter) {
    PyMem_Free(adapter->changes);
    PyMem_Free(adapter->by_slot);
    PyMem_Free(adapter->norms);
}

/* The Python module; _kernels.pyi documents it. */
#include "adapter.h"
#include "model.h"

#include <stdlib.h>

static const Kernels *const CHOICES[] = {ALL_KERNELS, NULL};

typedef struct {
    PyObject_HEAD
    Network network;
    PyObject *pinned;
    bool busy;
} NetworkObject;

typedef struct {
    PyObject_HEAD
    Adapter adapter;
    const Network *network;
    PyObject *pinned; /* with that network's object */
} AdapterObject;

static PyTypeObject *network_type, *adapter_type;

/* An argument converter for an instruction set's name. */
static int to_kernels(PyObject *name, const Kernels **found) {
    for (const Kernels *const *kernels = CHOICES; *kernels && PyUnicode_Check(name); kernels++)
        if (PyUnicode_CompareWithASCIIString(name, (*kernels)->name) == 0 && (*kernels)->is_supported()) {
            *found = *kernels;
            return 1;
        }
    return require(false, "an instruction set that this processor has");
}

static bool read_network(NetworkObject *self, PyObject *args) {
    Network *net = &self->network;
    PyObject *architecture, *weights, *arithmetic;
    Fields name;
    int num_threads;
    if (!(PyArg_ParseTuple(args, "OOOi", &architecture, &weights, &arithmetic, &num_threads) &&
          require(num_threads > 0, "a thread") && (self->pinned = PyList_New(0)) &&
          read_fields((Fields){arithmetic, self->pinned}, "instruction_set", &name) &&
          to_kernels(name.object, &net->kernels) && read_architecture((Fields){architecture, self->pinned}, net) &&
          read_arithmetic((Fields){arithmetic, self->pinned}, net) &&
          read_weights((Fields){weights, self->pinned}, net)))
        return false;
    if (!(net->pool = pool_create(num_threads))) PyErr_Format(PyExc_OSError, "cannot start %d threads", num_threads);
    return net->pool != NULL;
}

static PyObject *network_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && !read_network((NetworkObject *)self, args)) Py_CLEAR(self);
    return self;
}

static void network_dealloc(PyObject *object) {
    NetworkObject *self = (NetworkObject *)object;
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (self->network.pool) pool_destroy(self->network.pool);
    free_weights(&self->network);
    free(self->network.workspace.memory);
    Py_XDECREF(self->pinned);
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyObject *adapter_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *network, *packed;
    if (!PyArg_ParseTuple(args, "O!O", network_type, &network, &packed)) return NULL;
    AdapterObject *self = (AdapterObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->network = &((NetworkObject *)network)->network;
    if (require(self->network->generates, "a decoder for an adapter")) self->pinned = Py_BuildValue("[O]", network);
    if (!(self->pinned && read_adapter((Fields){packed, self->pinned}, self->network, &self->adapter))) Py_CLEAR(self);
    return (PyObject *)self;
}

static void adapter_dealloc(PyObject *object) {
    AdapterObject *self = (AdapterObject *)object;
    PyObject *type = (PyObject *)Py_TYPE(object);
    free_adapter(&self->adapter);
    Py_XDECREF(self->pinned);
    PyObject_Free(object);
    Py_DECREF(type);
}

/* The caller frees `*adapters`. The tuple keeps what it points to alive. */
static bool read_adapters(const Network *net, PyObject *tuple, int num_chunks, const Adapter ***adapters) {
    if (!tuple || !PyTuple_Size(tuple)) return true;
    if (!require(PyTuple_Size(tuple) == num_chunks, "an adapter or None for each chunk")) return false;
    if (!(*adapters = PyMem_Calloc(num_chunks, sizeof(Adapter *)))) return PyErr_NoMemory() != NULL;
    for (int c = 0; c < num_chunks; c++) {
        PyObject *item = PyTuple_GetItem(tuple, c);
        if (item == Py_None) continue;
        const AdapterObject *object = (AdapterObject *)item;
        if (!require(Py_IS_TYPE(item, adapter_type) && object->network == net, "this network's adapters")) return false;
        (*adapters)[c] = &object->adapter;
    }
    return true;
}

static bool all_below(const Py_buffer *indices, size_t limit) {
    const uint32_t *values = indices->buf;
    for (size_t i = 0; i < indices->len / sizeof *values; i++)
        if (values[i] >= limit) return false;
    return true;
}

enum { CHUNKS, TOKEN_IDS, BLOCK_TABLES, CACHE, LOGITS, INDICES, VECTORS, POSITIONS, ENDS, NUM_BUFFERS };

static bool read_batch(const Network *net, const Py_buffer *buffers, Batch *batch) {
    *batch = (Batch){
        .chunks = buffers[CHUNKS].buf,
        .num_chunks = (int)(buffers[CHUNKS].len / sizeof(Chunk)),
        .token_ids = buffers[TOKEN_IDS].buf,
        .block_tables = buffers[BLOCK_TABLES].buf,
        .cache = buffers[CACHE].buf,
        .logits = buffers[LOGITS].buf,
    };
    const int64_t num_tokens = buffers[TOKEN_IDS].len / 4, num_entries = buffers[BLOCK_TABLES].len / 4;
    for (const Chunk *c = batch->chunks; c < batch->chunks + batch->num_chunks; c++) {
        int64_t end = (int64_t)c->first_position + c->num_tokens;
        bool valid = c->first_position >= 0 && c->num_logits >= 0 && c->num_tokens >= MAX(1, c->num_logits) &&
                     c->num_tokens <= num_tokens - batch->num_tokens && end < INT32_MAX / 2 && c->table_offset >= 0 &&
                     c->table_offset + CEIL_DIV(end, BLOCK) <= num_entries;
        if (!require(!net->position_bias || end + STRIP <= net->bias_reach, "a bias for every distance")) return false;
        if (!require(valid, "chunks that lie within their tokens and block tables")) return false;
        batch->num_tokens += c->num_tokens;
        batch->num_logits += c->num_logits;
    }
    size_t num_blocks = buffers[CACHE].len / block_bytes(net), vocab_size = net->vocab_size;
    return require(num_tokens > 0 && batch->num_tokens == num_tokens, "chunks that cover the tokens") &&
           require(all_below(&buffers[TOKEN_IDS], vocab_size), "token ids within the vocabulary") &&
           require(all_below(&buffers[BLOCK_TABLES], num_blocks), "blocks within the cache") &&
           require(buffers[LOGITS].len / sizeof(float) >= batch->num_logits * output_size(net), "room for the logits");
}

static bool read_media(const Network *net, const Py_buffer *buffers, int depth, Batch *batch) {
    const void *given[NUM_BUFFERS];
    for (int i = INDICES; i < NUM_BUFFERS; i++) given[i] = buffers[i].len ? buffers[i].buf : NULL;
    const Media media = batch->media = (Media){given[INDICES], given[VECTORS], given[POSITIONS], given[ENDS], depth};
    const Py_ssize_t bytes = buffers[TOKEN_IDS].len;
    const Py_ssize_t num_vectors = depth > 0 ? buffers[VECTORS].len / sizeof(float) / net->hidden_size / depth : 0;
    bool valid = (media.vector_indices ? buffers[INDICES].len == bytes : net->generates) &&
                 (!media.rotary_positions || buffers[POSITIONS].len == bytes * net->num_frequencies) &&
                 (!media.visible_ends || buffers[ENDS].len == bytes);
    for (int c = 0, row = 0; c < batch->num_chunks; c++) {
        const int start = batch->chunks[c].first_position, end = start + batch->chunks[c].num_tokens;
        for (int position = start, seen = 0; valid && position < end; position++, row++) {
            const int visible = media.visible_ends ? media.visible_ends[row] : position + 1;
            valid = visible >= MAX(seen, position + 1) && visible <= end &&
                    (!media.vector_indices || media.vector_indices[row] < num_vectors) &&
                    (net->generates || media.vector_indices[row] >= 0);
            seen = visible;
        }
    }
    return require(valid, "media that fit their tokens");
}

static PyObject *forward(PyObject *object, PyObject *args) {
    NetworkObject *self = (NetworkObject *)object;
    Py_buffer b[NUM_BUFFERS] = {{0}};
    PyObject *tuple = NULL;
    int depth = 0;
    if (!PyArg_ParseTuple(args, "y*y*y*w*w*|O!y*y*y*y*i", &b[CHUNKS], &b[TOKEN_IDS], &b[BLOCK_TABLES], &b[CACHE],
                          &b[LOGITS], &PyTuple_Type, &tuple, &b[INDICES], &b[VECTORS], &b[POSITIONS], &b[ENDS], &depth))
        return NULL;
    Batch batch;
    const Adapter **adapters = NULL;
    bool ok = require(!self->busy, "one caller at a time") && read_batch(&self->network, b, &batch) &&
              read_media(&self->network, b, depth, &batch) &&
              read_adapters(&self->network, tuple, batch.num_chunks, &adapters);
    if (ok) {
        batch.adapters = adapters;
        self->busy = true;
        Py_BEGIN_ALLOW_THREADS
        ok = network_forward(&self->network, &batch);
        Py_END_ALLOW_THREADS
        self->busy = false;
        if (!ok) PyErr_NoMemory();
    }
    PyMem_Free(adapters);
    for (int i = 0; i < NUM_BUFFERS; i++) PyBuffer_Release(&b[i]);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *names = PyList_New(0);
    for (const Kernels *const *kernels = CHOICES; names && *kernels; kernels++) {
        if (!(*kernels)->is_supported()) continue;
        PyObject *name = PyUnicode_FromString((*kernels)->name);
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *has_bfloat16(PyObject *Py_UNUSED(module), PyObject *name) {
    const Kernels *kernels = NULL;
    return to_kernels(name, &kernels) ? PyBool_FromLong(kernels->has_bfloat16()) : NULL;
}

static bool can_quantize(const Matrix *source, const Matrix *target, int first_strip) {
    const Factor *scale = &target->scale;
    return target->type == INTEGER && scale->type == BFLOAT16 && 1 << scale->shift == GROUP && !scale->multipliers &&
           !target->offset.values && !target->float_levels && source->num_inputs == target->num_inputs &&
           first_strip >= 0 && first_strip <= num_strips(target) - num_strips(source);
}

static PyObject *quantize(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *from, *to, *pinned = PyList_New(0);
    const Kernels *kernels = NULL;
    Matrix source, target;
    int first_strip;
    const bool ok = pinned && PyArg_ParseTuple(args, "OOiO&", &from, &to, &first_strip, to_kernels, &kernels) &&
                    read_matrix((Fields){from, pinned}, kernels, &source) &&
                    read_matrix((Fields){to, pinned}, kernels, &target) &&
                    require(can_quantize(&source, &target, first_strip), "room for the codes and their scales");
    if (ok) {
        target.strips = weights_at(&target, first_strip, 0);
        target.scale.values += factor_index(&target, target.scale.shift, first_strip, 0) * type_bytes(BFLOAT16);
        Py_BEGIN_ALLOW_THREADS
        for (int strip = 0; strip < num_strips(&source); strip++) kernels->quantize_strip(&source, &target, strip);
        Py_END_ALLOW_THREADS
    }
    Py_XDECREF(pinned);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef network_methods[] = {{"forward", forward, METH_VARARGS, NULL}, {0}};
static PyType_Slot network_slots[] = {
    {Py_tp_new, network_new}, {Py_tp_dealloc, network_dealloc}, {Py_tp_methods, network_methods}, {0},
};
static PyType_Spec network_spec = {
    "rollserve.engine.runners.native._kernels.Network", sizeof(NetworkObject), 0, Py_TPFLAGS_DEFAULT, network_slots,
};
static PyType_Slot adapter_slots[] = {{Py_tp_new, adapter_new}, {Py_tp_dealloc, adapter_dealloc}, {0}};
static PyType_Spec adapter_spec = {
    "rollserve.engine.runners.native._kernels.Adapter", sizeof(AdapterObject), 0, Py_TPFLAGS_DEFAULT, adapter_slots,
};
static PyMethodDef functions[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"has_bfloat16", has_bfloat16, METH_O, NULL},
    {"quantize", quantize, METH_VARARGS, NULL},
    {0},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__kernels(void) {
    PyObject *module = PyModule_Create(&definition);
    const bool ok = module && (network_type = (PyTypeObject *)PyType_FromSpec(&network_spec)) &&
                    (adapter_type = (PyTypeObject *)PyType_FromSpec(&adapter_spec)) &&
                    PyModule_AddType(module, network_type) == 0 && PyModule_AddType(module, adapter_type) == 0;
    if (!ok) Py_CLEAR(module);
    return module;
}

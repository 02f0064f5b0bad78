/* The decoder's Python binding; _kernels.pyi documents it. Every size and index is checked here, so that a mistake
 * in Python is an exception and never a bad memory access. */
#include <Python.h>

#include "decoder.h"

static const Kernels *const CHOICES[] = {ALL_KERNELS, NULL};

typedef struct {
    PyObject_HEAD
    Decoder decoder;
    PyObject *views; /* memoryviews that pin every buffer the decoder points into */
    bool busy;
} DecoderObject;

static bool require(bool condition, const char *what) {
    if (!condition) PyErr_Format(PyExc_ValueError, "the native decoder needs %s", what);
    return condition;
}

/* Points `*data` at a contiguous buffer of exactly `bytes` bytes, which then lives as long as `self`. */
static bool borrow(DecoderObject *self, PyObject *object, size_t bytes, const void **data) {
    PyObject *view = PyMemoryView_FromObject(object);
    Py_buffer buffer;
    bool ok = view && PyList_Append(self->views, view) == 0 && PyObject_GetBuffer(view, &buffer, PyBUF_SIMPLE) == 0;
    Py_XDECREF(view);
    if (!ok) return false;
    *data = buffer.buf;
    ok = require((size_t)buffer.len == bytes, "tensors of the sizes that the model's shape implies");
    PyBuffer_Release(&buffer);
    return ok;
}

static bool read_floats(DecoderObject *self, PyObject *object, size_t count, const float **floats) {
    const void *data;
    if (!borrow(self, object, count * sizeof(float), &data)) return false;
    *floats = data;
    return true;
}

static bool read_optional_floats(DecoderObject *self, PyObject *object, size_t count, const float **floats) {
    return object == Py_None || read_floats(self, object, count, floats);
}

static bool read_matrix(DecoderObject *self, PyObject *tuple, int num_outputs, int num_inputs, Matrix *matrix) {
    int format;
    PyObject *panels, *bias;
    if (!PyArg_ParseTuple(tuple, "iOO", &format, &panels, &bias)) return false;
    if (!require(format >= 0 && format < NUM_FORMATS, "a known weight format")) return false;
    *matrix = (Matrix){format, num_outputs, CEIL_DIV(num_inputs, 2 * GROUP) * 2 * GROUP, NULL, NULL};
    size_t num_strips = CEIL_DIV(num_outputs, STRIP);
    const void *data;
    if (!borrow(self, panels, num_strips * STRIP_PANELS * panel_bytes(matrix), &data)) return false;
    matrix->panels = data;
    return read_optional_floats(self, bias, num_strips * STRIP, &matrix->bias);
}

static bool read_layer(DecoderObject *self, PyObject *tuple, int intermediate_size, Layer *layer) {
    const Decoder *d = &self->decoder;
    const int hidden = d->hidden_size, qkv_size = (d->num_heads + 2 * d->num_kv_heads) * d->head_dim;
    PyObject *attention_norm, *qkv, *query_norm, *key_norm, *output, *mlp_norm, *gate_up, *down;
    return PyArg_ParseTuple(tuple, "OOOOOOOOi", &attention_norm, &qkv, &query_norm, &key_norm, &output, &mlp_norm,
                            &gate_up, &down, &layer->window) &&
           require(layer->window > 0, "a positive window") &&
           read_floats(self, attention_norm, hidden, &layer->attention_norm) &&
           read_matrix(self, qkv, qkv_size, hidden, &layer->qkv) &&
           read_optional_floats(self, query_norm, d->head_dim, &layer->query_norm) &&
           read_optional_floats(self, key_norm, d->head_dim, &layer->key_norm) &&
           read_matrix(self, output, hidden, d->num_heads * d->head_dim, &layer->attention_output) &&
           read_floats(self, mlp_norm, hidden, &layer->mlp_norm) &&
           read_matrix(self, gate_up, CEIL_DIV(intermediate_size, STRIP / 2) * STRIP, hidden, &layer->gate_up) &&
           read_matrix(self, down, hidden, intermediate_size, &layer->down);
}

static const Kernels *find_kernels(const char *name) {
    for (const Kernels *const *kernels = CHOICES; *kernels; kernels++)
        if (strcmp((*kernels)->name, name) == 0 && (*kernels)->is_supported()) return *kernels;
    return NULL;
}

static bool read_decoder(DecoderObject *self, PyObject *args, PyObject *kwargs) {
    static char *names[] = {
        "vocab_size", "hidden_size", "intermediate_size", "num_heads", "num_kv_heads", "head_dim", "num_frequencies",
        "epsilon", "embedding_scale", "rotary_scale", "gelu", "frequencies", "embedding", "layers", "final_norm",
        "head", "instruction_set", "num_threads", NULL,
    };
    Decoder *d = &self->decoder;
    int vocab_size, intermediate_size, gelu, num_threads;
    PyObject *frequencies, *embedding, *layers, *final_norm, *head;
    const char *instruction_set;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "iiiiiiifffpOOO!OOsi", names, &vocab_size, &d->hidden_size,
                                     &intermediate_size, &d->num_heads, &d->num_kv_heads, &d->head_dim,
                                     &d->num_frequencies, &d->epsilon, &d->embedding_scale, &d->rotary_scale, &gelu,
                                     &frequencies, &embedding, &PyList_Type, &layers, &final_norm, &head,
                                     &instruction_set, &num_threads))
        return false;
    d->gate = gelu ? GATE_GELU_TANH : GATE_SILU;
    d->num_layers = (int)PyList_Size(layers);
    d->kernels = find_kernels(instruction_set);
    bool ok = require(d->kernels, "an instruction set that this processor has") &&
              require(vocab_size > 0 && d->hidden_size > 0 && intermediate_size > 0 && d->num_heads > 0 &&
                      d->num_kv_heads > 0 && d->head_dim > 0 && d->num_layers > 0 && num_threads > 0, "positive sizes") &&
              require(d->num_heads % d->num_kv_heads == 0, "the same number of heads for each KV head") &&
              require(d->head_dim % PANEL == 0 && d->head_dim <= MAX_HEAD_DIM, "a head size of 16, 32, ... 256") &&
              require(d->num_frequencies >= 0 && d->num_frequencies <= d->head_dim / 2, "a rotation within the head") &&
              (self->views = PyList_New(0)) &&
              read_floats(self, frequencies, d->num_frequencies, &d->frequencies) &&
              read_floats(self, final_norm, d->hidden_size, &d->final_norm) &&
              read_matrix(self, embedding, vocab_size, d->hidden_size, &d->embedding) &&
              read_matrix(self, head, vocab_size, d->hidden_size, &d->head);
    if (!ok) return false;
    if (!(d->layers = PyMem_Calloc(d->num_layers, sizeof(Layer)))) return PyErr_NoMemory() != NULL;
    for (int i = 0; i < d->num_layers; i++)
        if (!read_layer(self, PyList_GetItem(layers, i), intermediate_size, &d->layers[i])) return false;
    if (!(d->pool = pool_create(num_threads))) PyErr_Format(PyExc_OSError, "cannot start %d threads", num_threads);
    return d->pool != NULL;
}

static PyObject *decoder_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && !read_decoder((DecoderObject *)self, args, kwargs)) Py_CLEAR(self);
    return self;
}

static void decoder_dealloc(PyObject *object) {
    DecoderObject *self = (DecoderObject *)object;
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (self->decoder.pool) pool_destroy(self->decoder.pool);
    PyMem_Free(self->decoder.layers);
    Py_XDECREF(self->views);
    PyObject_Free(object);
    Py_DECREF(type);
}

static bool all_below(const Py_buffer *indices, size_t limit) {
    const uint32_t *values = indices->buf;
    for (size_t i = 0; i < indices->len / sizeof *values; i++)
        if (values[i] >= limit) return false;
    return true;
}

enum { CHUNKS, TOKEN_IDS, BLOCK_TABLES, CACHE, LOGITS, NUM_BUFFERS };

static bool read_batch(const Decoder *d, const Py_buffer *buffers, Batch *batch) {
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
        if (!require(valid, "chunks that lie within their tokens and block tables")) return false;
        batch->num_tokens += c->num_tokens;
        batch->num_logits += c->num_logits;
    }
    size_t num_blocks = buffers[CACHE].len / sizeof(float) / block_floats(d), vocab_size = d->head.num_outputs;
    return require(num_tokens > 0 && batch->num_tokens == num_tokens, "chunks that cover the tokens") &&
           require(all_below(&buffers[TOKEN_IDS], vocab_size), "token ids within the vocabulary") &&
           require(all_below(&buffers[BLOCK_TABLES], num_blocks), "blocks within the cache") &&
           require(buffers[LOGITS].len / sizeof(float) >= batch->num_logits * vocab_size, "room for the logits");
}

static PyObject *forward(PyObject *object, PyObject *args) {
    DecoderObject *self = (DecoderObject *)object;
    Py_buffer b[NUM_BUFFERS];
    if (!PyArg_ParseTuple(args, "y*y*y*w*w*", &b[CHUNKS], &b[TOKEN_IDS], &b[BLOCK_TABLES], &b[CACHE], &b[LOGITS]))
        return NULL;
    Batch batch;
    bool ok = require(!self->busy, "one caller at a time") && read_batch(&self->decoder, b, &batch);
    if (ok) {
        self->busy = true;
        Py_BEGIN_ALLOW_THREADS
        ok = decoder_forward(&self->decoder, &batch);
        Py_END_ALLOW_THREADS
        self->busy = false;
        if (!ok) PyErr_NoMemory();
    }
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

static PyMethodDef decoder_methods[] = {{"forward", forward, METH_VARARGS, NULL}, {0}};
static PyType_Slot decoder_slots[] = {
    {Py_tp_new, decoder_new}, {Py_tp_dealloc, decoder_dealloc}, {Py_tp_methods, decoder_methods}, {0},
};
static PyType_Spec decoder_spec = {
    "rollserve.engine.runners.native._kernels.Decoder", sizeof(DecoderObject), 0, Py_TPFLAGS_DEFAULT, decoder_slots,
};
static PyMethodDef functions[] = {{"instruction_sets", instruction_sets, METH_NOARGS, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__kernels(void) {
    PyObject *module = PyModule_Create(&definition), *type = PyType_FromSpec(&decoder_spec);
    if (!module || !type || PyModule_AddObjectRef(module, "Decoder", type) < 0) Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}

#include "binding.h"

bool require(bool condition, const char *what) {
    if (!condition) PyErr_Format(PyExc_ValueError, "the native kernels need %s", what);
    return condition;
}

/* Takes over a new reference, which may be NULL after an error. */
static PyObject *pin(Fields fields, PyObject *object) {
    const bool ok = object && PyList_Append(fields.pinned, object) == 0;
    Py_XDECREF(object);
    return ok ? object : NULL;
}

bool read_fields(Fields parent, const char *name, Fields *child) {
    *child = (Fields){pin(parent, PyObject_GetAttrString(parent.object, name)), parent.pinned};
    return child->object;
}

bool read_list(Fields parent, const char *name, Fields *list, int *length) {
    return read_fields(parent, name, list) && (*length = (int)PyList_Size(list->object)) >= 0;
}

Fields item_of(Fields list, int index) { return (Fields){PyList_GetItem(list.object, index), list.pinned}; }

bool read_int(Fields fields, const char *name, int least, int most, int *value) {
    Fields field;
    if (!read_fields(fields, name, &field)) return false;
    const long number = PyLong_AsLong(field.object);
    if (!PyErr_Occurred() && (number < least || number > most))
        PyErr_Format(PyExc_ValueError, "the native kernels need a %s from %d to %d, not %ld", name, least, most,
                     number);
    *value = (int)number;
    return !PyErr_Occurred();
}

bool read_flag(Fields fields, const char *name, bool *value) {
    int number = 0;
    const bool ok = read_int(fields, name, 0, 1, &number);
    *value = number;
    return ok;
}

bool read_type(Fields fields, const char *name, Type last, Type *value) {
    int number = 0;
    const bool ok = read_int(fields, name, 0, last, &number);
    *value = (Type)number;
    return ok;
}

bool read_float(Fields fields, const char *name, float *value) {
    Fields field;
    if (read_fields(fields, name, &field)) *value = (float)PyFloat_AsDouble(field.object);
    return !PyErr_Occurred();
}

static bool pin_buffer(Fields field, const void **data, size_t *bytes) {
    PyObject *view = pin(field, PyMemoryView_FromObject(field.object));
    Py_buffer buffer;
    if (!view || PyObject_GetBuffer(view, &buffer, PyBUF_SIMPLE) < 0) return false;
    *data = buffer.buf, *bytes = buffer.len;
    PyBuffer_Release(&buffer);
    return true;
}

bool read_any_buffer(Fields fields, const char *name, const void **data, size_t *bytes) {
    Fields field;
    return read_fields(fields, name, &field) && pin_buffer(field, data, bytes);
}

/* The address of a contiguous buffer of exactly `bytes` bytes. It is NULL for None, and after an error. */
static const void *optional_buffer(Fields fields, const char *name, size_t bytes) {
    Fields field;
    const void *data;
    size_t size;
    if (!read_fields(fields, name, &field) || field.object == Py_None || !pin_buffer(field, &data, &size)) return NULL;
    if (size == bytes) return data;
    PyErr_Format(PyExc_ValueError, "the native kernels need %zu bytes of %s, not %zu", bytes, name, size);
    return NULL;
}

static const void *buffer(Fields fields, const char *name, size_t bytes) {
    const void *data = optional_buffer(fields, name, bytes);
    if (!data && !PyErr_Occurred()) require(false, name);
    return data;
}

bool read_bytes(Fields fields, const char *name, size_t count, const char **bytes) {
    return (*bytes = buffer(fields, name, count));
}

bool read_floats(Fields fields, const char *name, size_t count, const float **floats) {
    return (*floats = buffer(fields, name, count * sizeof(float)));
}

bool read_optional_floats(Fields fields, const char *name, size_t count, const float **floats) {
    return (*floats = optional_buffer(fields, name, count * sizeof(float))) || !PyErr_Occurred();
}

static bool read_factor(Fields parent, const char *name, int least_shift, const Matrix *matrix, Factor *factor) {
    Fields f;
    if (!read_fields(parent, name, &f)) return false;
    if (f.object == Py_None) return true;
    if (!(read_type(f, "type", BFLOAT16, &factor->type) && read_int(f, "shift", least_shift, 30, &factor->shift) &&
          read_int(f, "multiplier_shift", least_shift, 30, &factor->multiplier_shift)))
        return false;
    const size_t num_values = factor_index(matrix, factor->shift, num_strips(matrix), 0);
    const size_t num_multipliers = factor_index(matrix, factor->multiplier_shift, num_strips(matrix), 0);
    factor->values = buffer(f, "values", num_values * type_bytes(factor->type));
    if (factor->values) factor->multipliers = optional_buffer(f, "multipliers", num_multipliers);
    return !PyErr_Occurred();
}

static bool read_levels(Fields format, Matrix *m) {
    if (!(require(m->bits <= 8 && m->bits != 7, "codes of 4, 5, 6 or 8 bits") &&
          read_int(format, "zero_code", m->bits == 8 ? LEVEL_BIAS : 0, LEVEL_BIAS, &m->zero_code) &&
          read_float(format, "longest_octet", &m->longest_octet) &&
          require(m->longest_octet >= 2 && m->longest_octet < 400, "the length of the longest octet")))
        return false;
    if (m->bits > 4) return true;
    if (!read_optional_floats(format, "packed_float_levels", 16, &m->float_levels)) return false;
    const uint8_t *levels = m->float_levels ? NULL : buffer(format, "biased_levels", sizeof m->levels);
    if (levels) memcpy(m->levels, levels, sizeof m->levels);
    return !PyErr_Occurred();
}

static bool read_factors(Fields f, Matrix *m) {
    return read_factor(f, "scale", 4, m, &m->scale) && require(m->scale.values, "scales for codes") &&
           read_factor(f, "offset", 5, m, &m->offset) &&
           require(!m->offset.values || (m->type == INTEGER && !m->float_levels), "integer levels for offsets");
}

static bool read_order(Fields f, Matrix *m) {
    m->order = optional_buffer(f, "order", m->num_inputs * sizeof *m->order);
    for (int i = 0; m->order && i < m->num_inputs; i++)
        if (!require(m->order[i] >= 0 && m->order[i] < m->num_inputs, "an order within the inputs")) return false;
    return !PyErr_Occurred();
}

static bool suits(const Matrix *m, const Kernels *kernels) {
    if (m->activations == BFLOAT16) return kernels->has_bfloat16() && (m->type == BFLOAT16 || has_scales(m));
    return m->activations == FLOAT32 || (m->activations == INTEGER && m->type == INTEGER && !m->float_levels);
}

bool read_matrix(Fields f, const Kernels *kernels, Matrix *m) {
    *m = (Matrix){0};
    Fields format;
    if (!(read_fields(f, "format", &format) && read_type(format, "type", FLOAT8, &m->type) &&
          read_int(format, "bits", 4, 32, &m->bits) && read_int(f, "num_outputs", 1, MAX_SIZE, &m->num_outputs) &&
          read_int(f, "num_inputs", 1, MAX_SIZE, &m->num_inputs)))
        return false;
    m->num_inputs = (int)padded_inputs(m->num_inputs);
    const bool is_whole = (size_t)m->bits == 8 * type_bytes(m->type);
    return (m->type == INTEGER ? read_levels(format, m) : require(is_whole, "a float's own width")) &&
           (!has_scales(m) || read_factors(f, m)) && read_order(f, m) &&
           read_type(f, "activations", INTEGER, &m->activations) &&
           require(suits(m, kernels), "activations that suit the weights") &&
           (m->strips = buffer(f, "strips", num_strips(m) * strip_bytes(m))) &&
           read_optional_floats(f, "bias", (size_t)num_strips(m) * STRIP, &m->bias);
}

bool read_shaped(Fields f, const Kernels *kernels, int num_outputs, int num_inputs, Matrix *m) {
    return read_matrix(f, kernels, m) &&
           require(m->num_outputs == num_outputs && (size_t)m->num_inputs == padded_inputs(num_inputs),
                   "matrices of the sizes that the model's shape implies");
}

/* Reads Python's objects into the kernels' structs, field by field and by name. Every size is checked, so that a
 * mistake in Python is an exception and never a bad memory access. Each function returns false once it has raised. */
#pragma once

#include <Python.h>

#include "kernels.h"

/* An object whose attributes are read, and the list that keeps alive whatever the structs then point into. */
typedef struct {
    PyObject *object, *pinned;
} Fields;

bool require(bool condition, const char *what);

bool read_fields(Fields parent, const char *name, Fields *child);
/* The attribute must be a list. Its items are read with item_of(). */
bool read_list(Fields parent, const char *name, Fields *list, int *length);
Fields item_of(Fields list, int index);

bool read_int(Fields fields, const char *name, int least, int most, int *value);
bool read_flag(Fields fields, const char *name, bool *value);
/* The type may be any up to `last`. */
bool read_type(Fields fields, const char *name, Type last, Type *value);
bool read_float(Fields fields, const char *name, float *value);
bool read_bytes(Fields fields, const char *name, size_t count, const char **bytes);
/* A contiguous buffer of whatever size. */
bool read_any_buffer(Fields fields, const char *name, const void **data, size_t *bytes);
bool read_floats(Fields fields, const char *name, size_t count, const float **floats);
/* None gives NULL. */
bool read_optional_floats(Fields fields, const char *name, size_t count, const float **floats);

bool read_matrix(Fields fields, const Kernels *kernels, Matrix *matrix);
/* The matrix must have this shape. */
bool read_shaped(Fields fields, const Kernels *kernels, int num_outputs, int num_inputs, Matrix *matrix);

enum { MAX_SIZE = 1 << 24 }; /* of any dimension */

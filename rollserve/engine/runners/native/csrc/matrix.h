/* How a weight matrix lies in memory. packing.py writes these layouts. */
#pragma once

#include "numbers.h"

enum {
    LINE = 64,  /* bytes in a cache line */
    STRIP = 64, /* outputs that one task computes */
    GROUP = 32, /* inputs whose codes are stored together, and whose int8 activations share a scale */
    QUADS = GROUP / 4,
    CODE_SLICE = 4 * STRIP, /* bytes */
    LEVEL_BIAS = 128,       /* makes a level unsigned, as x86's dot products want it */
};

/* A number for each output and each span of 2^shift inputs. It is a float, times a byte if there are multipliers. */
typedef struct {
    const char *values; /* [strip][span][output]; NULL if the matrix has no such factor */
    Type type;
    int shift;
    const int8_t *multipliers; /* [strip][span][output], with spans of their own; or NULL */
    int multiplier_shift;
} Factor;

/* A strip is read as one stream, which memory serves a third faster than several. It is made of slices, and a slice has
 * a lane for each output:
 *   FLOAT32, 16, 8    [input][output]
 *   BFLOAT16          [input / 2][output][2], so that a 32-bit lane holds a pair
 *   INTEGER           [input / GROUP][bits slices], where a slice is [output][4] and so holds a quad of inputs
 *
 * With 8 bits, slice q holds the codes of quad q. With fewer, slice q / 2 holds their low four bits, those of an even
 * quad in its low nibbles. The remaining slices hold the higher bits, quad after quad from the lowest bit of a byte.
 *
 * A 4-bit code is an index into `levels`, or into `float_levels` if there are any. A wider code is its level plus
 * `zero_code`, which is LEVEL_BIAS for 8 bits. A FLOAT8 is its own level. The weight is level * scale - offset. */
typedef struct {
    Type type, activations;
    int bits;
    int num_outputs; /* stored padded with zeros to whole strips */
    int num_inputs;  /* a multiple of 2 * GROUP */
    const char *strips;
    const float *bias; /* padded like the outputs, or NULL */
    const int32_t *order; /* which input each of the stored ones is; or NULL */
    uint8_t levels[16];   /* plus LEVEL_BIAS */
    const float *float_levels;
    int zero_code;
    Factor scale, offset;
    float longest_octet; /* bounds the Euclidean length of any octet of levels; see QuantizedGroup */
    int slot;            /* its place among the network's matrices */
} Matrix;

static inline size_t padded_inputs(size_t count) { return CEIL_DIV(count, 2 * GROUP) * 2 * GROUP; }

static inline bool has_scales(const Matrix *matrix) { return matrix->type == INTEGER || matrix->type == FLOAT8; }

static inline size_t strip_bytes(const Matrix *matrix) { return (size_t)matrix->num_inputs * matrix->bits * STRIP / 8; }

static inline int num_strips(const Matrix *matrix) { return CEIL_DIV(matrix->num_outputs, STRIP); }

/* Where a strip's weights for this input begin. */
static inline const char *weights_at(const Matrix *matrix, int strip, int input) {
    return matrix->strips + ((size_t)strip * matrix->num_inputs + input) * matrix->bits * STRIP / 8;
}

static inline size_t num_spans(const Matrix *matrix, int shift) { return ((matrix->num_inputs - 1) >> shift) + 1; }

/* Where a strip's factors for this input begin, in elements. */
static inline size_t factor_index(const Matrix *matrix, int shift, int strip, int input) {
    return (strip * num_spans(matrix, shift) + (input >> shift)) * STRIP;
}

/* Whether the two halves of a group have different scales. */
static inline bool has_half_scales(const Matrix *matrix) {
    const Factor *scale = &matrix->scale;
    return 1 << (scale->multipliers ? MIN(scale->shift, scale->multiplier_shift) : scale->shift) < GROUP;
}

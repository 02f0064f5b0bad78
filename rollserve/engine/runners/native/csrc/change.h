/* How an adapter's change to one matrix lies in memory. adapters.py writes these layouts.
 *
 * The matrix's output becomes gain * (weights x + bias + B (scales * A x)) + shift. Multiplying by A is called
 * shrinking, and multiplying by B expanding. */
#pragma once

#include "matrix.h"

enum {
    PANEL = 16, /* columns that are stored together; a whole number of vectors on any processor */
    SPLITS = 4, /* parts of the inputs that are shrunk separately, so that threads can share a single row */
    MAX_RUN_ROWS = 48,
};

typedef struct {
    Type type; /* of A and B */
    int rank;  /* 0 if there is no A or B */
    /* The second half of each strip expands the shrunk values from this one on. It is not 0 if that half is another
     * layer, whose A then follows the first one's. */
    int second_half;
    int num_shrunk;     /* rank + second_half, padded to whole panels */
    int split_inputs;   /* the matrix's inputs over SPLITS */
    const char *shrink; /* [split][shrunk / PANEL][input][PANEL] */
    const char *expand; /* [output / PANEL][rank][PANEL] */
    const float *scales;       /* for each shrunk value */
    const float *gain, *shift; /* padded like the outputs, or NULL */
    Matrix replacement;        /* of the weights, in floats; its strips are NULL if there is none */
} Change;

/* Consecutive rows of a product that have the same change. */
typedef struct {
    const Change *change;
    int first_row, num_rows;
    float *shrunk; /* [row][split][num_shrunk]. Before expanding, the first split gets the scaled sum of them all. */
} Run;

static inline size_t split_bytes(const Change *change) {
    return (size_t)change->num_shrunk * change->split_inputs * type_bytes(change->type);
}

static inline size_t expand_strip_bytes(const Change *change) {
    return (size_t)STRIP * change->rank * type_bytes(change->type);
}

/* The runs whose B for a strip has yet to be fetched. Memory is partly idle while many rows meet the strip's own
 * weights, so that product fetches what expanding will need. */
typedef struct {
    const Run *run, *end;
    int strip;
    size_t offset;
    size_t step; /* the bytes to fetch for each slice of the weights */
} Unfetched;

/* Returns where the caller is to fetch for so many slices, or 0 if nothing is left. */
static inline uintptr_t next_to_fetch(Unfetched *left, size_t num_slices) {
    while (left && left->run < left->end && !left->run->change->rank) left->run++;
    if (!left || left->run == left->end) return 0;
    const size_t size = expand_strip_bytes(left->run->change);
    const uintptr_t address = (uintptr_t)left->run->change->expand + left->strip * size + left->offset;
    if ((left->offset += num_slices * left->step) >= size) left->run++, left->offset = 0;
    return address;
}

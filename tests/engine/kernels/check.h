/* Compares every kernel of every instruction set with plain float64 loops, at awkward sizes. It needs no Python, so it
 * can run under sanitizers and under an emulator. Buffers are exactly as large as the layouts say. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

extern const Kernels *kernels; /* those under test */

void check_products(void);
void check_wide_products(void);
void check_attention(void);

static inline double uniform(void) { return 2.0 * rand() / RAND_MAX - 1; }

static inline float *random_floats(size_t count) {
    float *floats = malloc(count * sizeof(float));
    for (size_t i = 0; i < count; i++) floats[i] = (float)uniform();
    return floats;
}

static inline void expect(const char *what, double actual, double expected, double tolerance) {
    if (fabs(actual - expected) <= tolerance) return;
    printf("%s, %s: got %.9g and expected %.9g, within %g\n", kernels->name, what, actual, expected, tolerance);
    exit(1);
}

/* Rounds to this many significant bits, with ties to even. */
static inline double rounded(double value, int bits) {
    int exponent;
    const double fraction = frexp(value, &exponent);
    return ldexp(nearbyint(ldexp(fraction, bits)), exponent - bits);
}

static inline double read_number(Type type, const void *numbers, size_t index) {
    switch (type) {
        case FLOAT32: return ((const float *)numbers)[index];
        case FLOAT16: return float_from_half(((const uint16_t *)numbers)[index]);
        case BFLOAT16: return float_from_bits((uint32_t)((const uint16_t *)numbers)[index] << 16);
        default: return ((const int8_t *)numbers)[index];
    }
}

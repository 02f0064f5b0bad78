/* Vectors of LANES floats or ints. Each isa_*.c defines LANES, includes this file, defines the primitives declared
 * here, and then includes the kernels, which are written once for all instruction sets. */
#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));

INLINE vf splat(float value);
INLINE vi splat_int(int32_t value);
INLINE vf multiply_add(vf a, vf b, vf c);
INLINE vf maximum(vf a, vf b);
INLINE float max_of_lanes(vf v);
INLINE float sum_of_lanes(vf v);
INLINE vf load_float16(const void *source);
INLINE vf load_bfloat16(const void *source);
/* Stores the low byte of each lane. */
INLINE void store_bytes(int8_t *target, vi v);
/* In each lane, the dot product of a group's activations and one output's weights, four of which are in each quad. */
INLINE vi dot_group(const vi quads[QUADS], const QuantizedGroup *input);

INLINE vi splat_quad(const QuantizedGroup *input, int index) {
    int32_t quad;
    memcpy(&quad, input->values + 4 * index, sizeof quad);
    return splat_int(quad);
}

INLINE vf load(const void *source) {
    vf v;
    memcpy(&v, source, sizeof v);
    return v;
}

INLINE void store(float *target, vf v) { memcpy(target, &v, sizeof v); }

INLINE vf blend(vi mask, vf if_set, vf otherwise) { return (vf)((mask & (vi)if_set) | (~mask & (vi)otherwise)); }

INLINE vf absolute(vf v) { return (vf)((vi)v & INT32_MAX); }

/* Adding this rounds a small float to an integer and leaves that integer in the low bits of the sum. */
#define ROUNDER 0x1.8p23f

/* e^x for x <= 0, to about one unit in the last place. Results below e^-60 become 0: they change no sum that they are
 * part of, and would lead to subnormal products, which are slow. */
INLINE vf exp_nonpositive(vf x) {
    vf rounded = multiply_add(x, splat((float)M_LOG2E), splat(ROUNDER));
    vf n = rounded - ROUNDER;
    vf r = multiply_add(n, splat(-0x1.63p-1f), x); /* x - n ln 2, with ln 2 in two parts */
    r = multiply_add(n, splat(0x1.bd0106p-13f), r);
    static const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    vf sum = splat(1.f / 5040);
    UNROLL for (int i = 0; i < 7; i++) sum = multiply_add(sum, r, splat(taylor[i]));
    vf two_to_n = (vf)(((vu)rounded + 127) << 23);
    return (vf)((vi)(sum * two_to_n) & ~(x < -60.f));
}

INLINE vf sigmoid(vf x) {
    vf e = exp_nonpositive(-absolute(x));
    return blend(x < 0.f, e, splat(1)) / (e + 1.f);
}

/* Vectors of LANES floats or ints. Each isa_*.c defines LANES, REGISTERS, BYTE_SUMS and BFLOAT16_DOT, includes this
 * file, and defines the primitives that are declared here. */
#include "kernels.h"

#if defined(__OPTIMIZE__)
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline /* Inlining every shape of tile would make a build for sanitizers take minutes. */
#endif
#define UNROLL _Pragma("GCC unroll 16")

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));

/* The values of BYTE_SUMS, which says what dot_quad() adds to each lane. */
enum {
    OCTETS, /* two 16-bit sums, one for each pair, of biased levels times activations */
    BIASED, /* one 32-bit sum of the same */
    EXACT,  /* one 32-bit sum of levels times activations */
};

INLINE vf splat(float value);
INLINE vi splat_int(int32_t value);
INLINE vf multiply_add(vf a, vf b, vf c);
INLINE vf maximum(vf a, vf b);
INLINE bool any(vi mask);
INLINE float max_of_lanes(vf v);
INLINE float sum_of_lanes(vf v);
INLINE vf load_float16(const void *source);
INLINE vf load_bfloat16(const void *source);
/* FLOAT8 numbers over FLOAT8_FACTOR: their sign, and their other bits shifted by 7, make a float16. */
INLINE vf load_float8(const void *source);
enum { FLOAT8_FACTOR = 256, FLOAT8_BITS = 0xbf80 };
INLINE vi load_bytes(const int8_t *source);
INLINE void store_float16(void *target, vf v);
/* Stores the low byte of each lane. */
INLINE void store_bytes(int8_t *target, vi v);
/* Replaces each byte, which is below 16, with that entry of the table. */
INLINE vu look_up(const uint8_t table[16], vu indices);
/* The entries of the table that the low four bits of each lane choose. */
INLINE vf look_up_floats(const float table[16], vu indices);
/* Adds the products of one quad of activations with each lane's four biased levels. */
INLINE vi dot_quad(vi sums, vu levels, const QuantizedGroup *input, int quad);
/* Adds the two 16-bit halves of each lane. */
INLINE vi add_octets(vi sums);
/* Adds the dot product of each lane's pairs of bfloat16. */
INLINE vf dot_pairs(vf a, vf b, vf sums);
/* Rounds the lanes of `low`, and then those of `high`, to bfloat16. */
INLINE vf to_pairs(vf low, vf high);

#if !BFLOAT16_DOT
static bool has_bfloat16(void) { return false; }
INLINE vf dot_pairs(vf a, vf b, vf sums) { __builtin_trap(); }
INLINE vf to_pairs(vf low, vf high) { __builtin_trap(); }
#endif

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

INLINE void store(void *target, vf v) { memcpy(target, &v, sizeof v); }

INLINE vf to_floats(vi v) { return __builtin_convertvector(v, vf); }

INLINE vf blend(vi mask, vf if_set, vf otherwise) { return (vf)((mask & (vi)if_set) | (~mask & (vi)otherwise)); }

INLINE vf absolute(vf v) { return (vf)((vi)v & INT32_MAX); }

/* Rounds to the nearest bfloat16, which is then the high half of each lane. A NaN from arithmetic stays one. */
INLINE vu round_to_bfloat16(vf v) { return ((vu)v + 0x7fff + ((vu)v >> 16 & 1)) & 0xffff0000; }

/* Adding this rounds a small float to an integer and leaves that integer in the low bits of the sum. */
#define ROUNDER 0x1.8p23f

/* `factors` begin with that of the highest power. */
INLINE vf polynomial(vf x, const float *factors, int degree) {
    vf sum = splat(factors[0]);
    UNROLL for (int i = 1; i <= degree; i++) sum = multiply_add(sum, x, splat(factors[i]));
    return sum;
}

/* The degree of the polynomial that makes a power accurate to about one unit in the last place of each type. */
enum { FLOAT32_DEGREE = 5, BFLOAT16_DEGREE = 3 };

/* 2^(x * factor), for a result that is a normal float. The polynomials are fitted to 2^r from -1/2 to 1/2. */
INLINE vf power_of_two(vf x, float factor, int degree) {
    static const float precise[] = {1.3264716e-3f, 9.6715129e-3f, 5.5507336e-2f, 0.24022242f, 0.69314698f, 1};
    static const float rough[] = {5.5008931e-2f, 0.24221096f, 0.69328293f, 1};
    const float rounder = ROUNDER + 127; /* The low bits of the sum are then the result's biased exponent. */
    const vf rounded = multiply_add(x, splat(factor), splat(rounder));
    const vf r = multiply_add(x, splat(factor), rounder - rounded);
    return polynomial(r, degree == FLOAT32_DEGREE ? precise : rough, degree) * (vf)((vu)rounded << 23);
}

/* e^x for x <= 0. Results below e^-60 become 0: they change no sum that they are part of, and would lead to subnormal
 * products, which are slow. */
INLINE vf exp_nonpositive(vf x, int degree) {
    return (vf)((vi)power_of_two(x, (float)M_LOG2E, degree) & ~(x < -60.f));
}

INLINE vf sigmoid(vf x) {
    vf e = exp_nonpositive(-absolute(x), FLOAT32_DEGREE);
    return blend(x < 0.f, e, splat(1)) / (e + 1.f);
}

/* cap * tanh(x / cap) */
INLINE vf soft_cap(vf x, float cap) {
    const vf e = exp_nonpositive(absolute(x) * (-2 / cap), FLOAT32_DEGREE), magnitude = (1.f - e) / (1.f + e) * cap;
    return blend(x < 0.f, -magnitude, magnitude);
}

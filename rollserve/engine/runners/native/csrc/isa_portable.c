/* For any little-endian processor: the compiler maps these vectors onto whatever it has. */
#define LANES 4
#define REGISTERS 16
#define BYTE_SUMS OCTETS
#define BFLOAT16_DOT 0
#include "vector.h"

typedef uint16_t vhalves __attribute__((vector_size(2 * LANES)));

static bool is_supported(void) { return true; }

INLINE vu load_halves(const void *source) {
    vhalves halves;
    memcpy(&halves, source, sizeof halves);
    return __builtin_convertvector(halves, vu);
}

INLINE vf splat(float value) { return (vf){value, value, value, value}; }
INLINE vi splat_int(int32_t value) { return (vi){value, value, value, value}; }
INLINE vf multiply_add(vf a, vf b, vf c) { return a * b + c; }
INLINE vf maximum(vf a, vf b) { return blend(a > b, a, b); }
INLINE bool any(vi mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
INLINE float max_of_lanes(vf v) { return MAX(MAX(v[0], v[1]), MAX(v[2], v[3])); }
INLINE float sum_of_lanes(vf v) { return (v[0] + v[1]) + (v[2] + v[3]); }
INLINE vi load_bytes(const int8_t *source) { return (vi){source[0], source[1], source[2], source[3]}; }
INLINE vi add_octets(vi sums) { return ((vi)((vu)sums << 16) >> 16) + (sums >> 16); }
INLINE vf load_bfloat16(const void *source) { return (vf)(load_halves(source) << 16); }

/* float_from_half(), lane by lane. */
INLINE vf load_float16(const void *source) {
    vu half = load_halves(source), magnitude = half & 0x7fff;
    vu normal = ((magnitude << 13) + (112 << 23)) | ((vu)(magnitude >= 0x7c00) & (255 << 23));
    vf subnormal = __builtin_convertvector((vi)magnitude, vf) * 0x1p-24f;
    return (vf)((vu)blend(magnitude < 0x400, subnormal, (vf)normal) | (half & 0x8000) << 16);
}

INLINE vf load_float8(const void *source) {
    const vhalves halves = __builtin_convertvector(load_bytes(source) * 128 & FLOAT8_BITS, vhalves);
    return load_float16(&halves);
}

INLINE void store_bytes(int8_t *target, vi v) {
    for (int lane = 0; lane < LANES; lane++) target[lane] = (int8_t)v[lane];
}

/* Rounds to the nearest, with ties to even. Adding 0.5 leaves a subnormal's bits at the low end of the sum. */
INLINE void store_float16(void *target, vf v) {
    vu bits = (vu)absolute(v), normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    vf half = blend(absolute(v) < 0x1p-14f, (vf)((vu)(absolute(v) + 0.5f) & 0x7ff), (vf)normal);
    half = blend(absolute(v) < 65520.f, half, (vf)(0x7c00 | ((vu)(v != v) & 0x200)));
    vhalves halves = __builtin_convertvector((vu)half | ((vu)v >> 16 & 0x8000), vhalves);
    memcpy(target, &halves, sizeof halves);
}

INLINE vu look_up(const uint8_t table[16], vu indices) {
    uint8_t bytes[sizeof indices];
    memcpy(bytes, &indices, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = table[bytes[i]];
    return (vu)load(bytes);
}

INLINE vf look_up_floats(const float table[16], vu indices) {
    return (vf){table[indices[0] & 15], table[indices[1] & 15], table[indices[2] & 15], table[indices[3] & 15]};
}

INLINE vi dot_quad(vi sums, vu levels, const QuantizedGroup *input, int quad) {
    typedef int16_t words __attribute__((vector_size(4 * LANES)));
    typedef uint16_t unsigned_words __attribute__((vector_size(4 * LANES)));
    unsigned_words w = (unsigned_words)levels, x = (unsigned_words)splat_quad(input, quad);
    unsigned_words even = (unsigned_words)((words)(x << 8) >> 8), odd = (unsigned_words)((words)x >> 8);
    return (vi)((unsigned_words)sums + (w & 255) * even + (w >> 8) * odd);
}

#include "generic.h"

const Kernels portable_kernels = KERNELS("portable");

/* For any little-endian processor: the compiler maps these vectors onto whatever it has. */
#define LANES 4
#define REGISTERS 16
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
INLINE float max_of_lanes(vf v) { return MAX(MAX(v[0], v[1]), MAX(v[2], v[3])); }
INLINE float sum_of_lanes(vf v) { return (v[0] + v[1]) + (v[2] + v[3]); }
INLINE vf load_bfloat16(const void *source) { return (vf)(load_halves(source) << 16); }

/* float_from_half(), lane by lane. */
INLINE vf load_float16(const void *source) {
    vu half = load_halves(source), magnitude = half & 0x7fff;
    vu normal = ((magnitude << 13) + (112 << 23)) | ((vu)(magnitude >= 0x7c00) & (255 << 23));
    vf subnormal = __builtin_convertvector((vi)magnitude, vf) * 0x1p-24f;
    return (vf)((vu)blend(magnitude < 0x400, subnormal, (vf)normal) | (half & 0x8000) << 16);
}

INLINE void store_bytes(int8_t *target, vi v) {
    for (int lane = 0; lane < LANES; lane++) target[lane] = (int8_t)v[lane];
}

INLINE vi dot_group(const vi quads[QUADS], const QuantizedGroup *input) {
    typedef int16_t words __attribute__((vector_size(4 * LANES)));
    typedef uint16_t unsigned_words __attribute__((vector_size(4 * LANES)));
    vi sum = splat_int(0);
    UNROLL for (int h = 0; h < 2; h++) {
        unsigned_words octets = (unsigned_words)splat_int((int32_t)input->octet_offsets[h]);
        UNROLL for (int i = 0, q = h * QUADS / 2; i < QUADS / 2; i++, q++) {
            unsigned_words w = (unsigned_words)quads[q], x = (unsigned_words)splat_quad(input, q);
            octets += (w & 255) * (unsigned_words)((words)(x << 8) >> 8) + (w >> 8) * (unsigned_words)((words)x >> 8);
        }
        sum += ((vi)((vu)octets << 16) >> 16) + ((vi)octets >> 16);
    }
    return sum;
}

#include "tile.h"
#include "product.h"
#include "attention.h"
#include "rowwise.h"

const Kernels portable_kernels = {"portable", is_supported, multiply, attend, quantize, rms_norm};

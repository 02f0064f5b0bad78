/* For 64-bit Arm with the dot-product instructions: Graviton 2 and later, Ampere, Apple. */
#if defined(__aarch64__)
#include "kernels.h"

#if defined(__linux__)
#include <sys/auxv.h>
static bool is_supported(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__ARM_FEATURE_DOTPROD)
static bool is_supported(void) { return true; }
#else
static bool is_supported(void) { return false; }
#endif

#include <arm_neon.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#else
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

#define LANES 4
#define REGISTERS 32
#include "vector.h"

INLINE vf splat(float value) { return vdupq_n_f32(value); }
INLINE vi splat_int(int32_t value) { return vdupq_n_s32(value); }
INLINE vf multiply_add(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf maximum(vf a, vf b) { return vmaxq_f32(a, b); }
INLINE float max_of_lanes(vf v) { return vmaxvq_f32(v); }
INLINE float sum_of_lanes(vf v) { return vaddvq_f32(v); }
INLINE vf load_float16(const void *source) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source))); }
INLINE vf load_bfloat16(const void *source) { return (vf)vshll_n_u16(vld1_u16(source), 16); }

INLINE void store_bytes(int8_t *target, vi v) {
    int16x4_t words = vmovn_s32(v);
    int8x8_t bytes = vmovn_s16(vcombine_s16(words, words));
    memcpy(target, &bytes, LANES);
}

/* The instruction wants both sides signed. Flipping the weights' top bits does not depend on the row, so the compiler
 * does it once for all rows. */
INLINE vi dot_group(const vi quads[QUADS], const QuantizedGroup *input) {
    vi sum = splat_int(0);
    UNROLL for (int q = 0; q < QUADS; q += 4) {
        int8x16_t values = vld1q_s8(input->values + 4 * q);
        sum = vdotq_laneq_s32(sum, (int8x16_t)quads[q + 0] ^ INT8_MIN, values, 0);
        sum = vdotq_laneq_s32(sum, (int8x16_t)quads[q + 1] ^ INT8_MIN, values, 1);
        sum = vdotq_laneq_s32(sum, (int8x16_t)quads[q + 2] ^ INT8_MIN, values, 2);
        sum = vdotq_laneq_s32(sum, (int8x16_t)quads[q + 3] ^ INT8_MIN, values, 3);
    }
    return sum;
}

#include "tile.h"
#include "product.h"
#include "attention.h"
#include "rowwise.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels neon_kernels = {"neon", is_supported, multiply, attend, quantize, rms_norm};
#endif

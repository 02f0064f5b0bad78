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

#if COMPILER_HAS_BFLOAT16 && defined(HWCAP2_BF16)
#define BFLOAT16_DOT 1
static bool has_bfloat16(void) { return getauxval(AT_HWCAP2) & HWCAP2_BF16; }
#else
#define BFLOAT16_DOT 0
#endif

#include <arm_neon.h>

#if defined(__clang__) && BFLOAT16_DOT
#pragma clang attribute push(__attribute__((target("dotprod,bf16"))), apply_to = function)
#elif defined(__clang__)
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#elif BFLOAT16_DOT
#pragma GCC target("arch=armv8.2-a+dotprod+bf16")
#else
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

#define LANES 4
#define REGISTERS 32
#define BYTE_SUMS EXACT
#include "vector.h"

INLINE vf splat(float value) { return vdupq_n_f32(value); }
INLINE vi splat_int(int32_t value) { return vdupq_n_s32(value); }
INLINE vf multiply_add(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf maximum(vf a, vf b) { return vmaxq_f32(a, b); }
INLINE float max_of_lanes(vf v) { return vmaxvq_f32(v); }
INLINE float sum_of_lanes(vf v) { return vaddvq_f32(v); }
INLINE vf load_float16(const void *source) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source))); }
INLINE vf load_bfloat16(const void *source) { return (vf)vshll_n_u16(vld1_u16(source), 16); }
INLINE void store_float16(void *target, vf v) { vst1_u16(target, vreinterpret_u16_f16(vcvt_f16_f32(v))); }
INLINE bool any(vi mask) { return vmaxvq_u32((vu)mask); }
INLINE vu look_up(const uint8_t table[16], vu indices) { return (vu)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices); }
INLINE vi add_octets(vi sums) { return vpaddlq_s16((int16x8_t)sums); }

INLINE vf look_up_floats(const float table[16], vu indices) {
    const uint8x16x4_t bytes = {{(uint8x16_t)load(table), (uint8x16_t)load(table + 4), (uint8x16_t)load(table + 8),
                                 (uint8x16_t)load(table + 12)}};
    return (vf)vqtbl4q_u8(bytes, (uint8x16_t)((indices & 15) * 0x04040404 + 0x03020100));
}

#if BFLOAT16_DOT
INLINE vf dot_pairs(vf a, vf b, vf sums) {
    return vbfdotq_f32(sums, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b));
}
INLINE vf to_pairs(vf low, vf high) {
    return vreinterpretq_f32_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(low), high));
}
#endif

INLINE vi load_bytes(const int8_t *source) {
    int32_t bytes;
    memcpy(&bytes, source, sizeof bytes);
    return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(bytes))));
}

INLINE vf load_float8(const void *source) {
    return vcvt_f32_f16(vreinterpret_f16_s16(vmovn_s32(load_bytes(source) * 128 & FLOAT8_BITS)));
}

INLINE void store_bytes(int8_t *target, vi v) {
    int16x4_t words = vmovn_s32(v);
    int8x8_t bytes = vmovn_s16(vcombine_s16(words, words));
    memcpy(target, &bytes, LANES);
}

/* The instruction wants both sides signed. Flipping the levels' top bits does not depend on the row, so the compiler
 * does it once for all rows. */
INLINE vi dot_quad(vi sums, vu levels, const QuantizedGroup *input, int quad) {
    const int8x16_t weights = (int8x16_t)levels ^ INT8_MIN, values = vld1q_s8(input->values + quad / 4 * 16);
    switch (quad % 4) {
        case 0: return vdotq_laneq_s32(sums, weights, values, 0);
        case 1: return vdotq_laneq_s32(sums, weights, values, 1);
        case 2: return vdotq_laneq_s32(sums, weights, values, 2);
        default: return vdotq_laneq_s32(sums, weights, values, 3);
    }
}

#include "generic.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels neon_kernels = KERNELS("neon");
#endif

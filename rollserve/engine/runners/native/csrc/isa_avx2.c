#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

/* Every processor with both of these has F16C too, which some compilers cannot ask about. */
static bool is_supported(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#define REGISTERS 16
#define BYTE_SUMS OCTETS
#define BFLOAT16_DOT 0
#include "vector.h"

INLINE vf splat(float value) { return _mm256_set1_ps(value); }
INLINE vi splat_int(int32_t value) { return (vi)_mm256_set1_epi32(value); }
INLINE vf multiply_add(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf maximum(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf load_float16(const void *source) { return _mm256_cvtph_ps(_mm_loadu_si128(source)); }
INLINE vf load_bfloat16(const void *source) { return (vf)((vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(source)) << 16); }
INLINE vf load_float8(const void *source) {
    const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(source)), 7);
    return _mm256_cvtph_ps(shifted & _mm_set1_epi16((int16_t)FLOAT8_BITS));
}
INLINE vi load_bytes(const int8_t *source) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)source)); }
INLINE void store_float16(void *target, vf v) {
    _mm_storeu_si128(target, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
INLINE bool any(vi mask) { return _mm256_movemask_ps((vf)mask); }
INLINE vi add_octets(vi sums) { return (vi)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

INLINE float max_of_lanes(vf v) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_max_ss(two, _mm_movehdup_ps(two))[0];
}

INLINE float sum_of_lanes(vf v) {
    __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE void store_bytes(int8_t *target, vi v) {
    __m256i bytes = (__m256i)(v & 255);
    __m128i words = _mm_packus_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1));
    _mm_storel_epi64((void *)target, _mm_packus_epi16(words, words));
}

INLINE vu look_up(const uint8_t table[16], vu indices) {
    return (vu)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)indices);
}

INLINE vf look_up_floats(const float table[16], vu indices) {
    const vf low = _mm256_permutevar8x32_ps(load(table), (__m256i)indices);
    return _mm256_blendv_ps(low, _mm256_permutevar8x32_ps(load(table + 8), (__m256i)indices), (vf)(indices << 28));
}

INLINE vi dot_quad(vi sums, vu levels, const QuantizedGroup *input, int quad) {
    return (vi)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)levels, (__m256i)splat_quad(input, quad)));
}

#include "generic.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels avx2_kernels = KERNELS("avx2");
#endif

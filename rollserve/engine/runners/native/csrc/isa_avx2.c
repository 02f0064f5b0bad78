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
#include "vector.h"

INLINE vf splat(float value) { return _mm256_set1_ps(value); }
INLINE vi splat_int(int32_t value) { return (vi)_mm256_set1_epi32(value); }
INLINE vf multiply_add(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf maximum(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf load_float16(const void *source) { return _mm256_cvtph_ps(_mm_loadu_si128(source)); }
INLINE vf load_bfloat16(const void *source) { return (vf)((vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(source)) << 16); }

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

INLINE vi dot_group(const vi quads[QUADS], const QuantizedGroup *input) {
    vi halves[2];
    UNROLL for (int h = 0; h < 2; h++) {
        __m256i octets = _mm256_set1_epi32((int32_t)input->octet_offsets[h]);
        UNROLL for (int i = 0, q = h * QUADS / 2; i < QUADS / 2; i++, q++)
            octets = _mm256_add_epi16(octets, _mm256_maddubs_epi16((__m256i)quads[q], (__m256i)splat_quad(input, q)));
        halves[h] = (vi)_mm256_madd_epi16(octets, _mm256_set1_epi16(1));
    }
    return halves[0] + halves[1];
}

#include "tile.h"
#include "product.h"
#include "attention.h"
#include "rowwise.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels avx2_kernels = {"avx2", is_supported, multiply, attend, quantize, rms_norm};
#endif

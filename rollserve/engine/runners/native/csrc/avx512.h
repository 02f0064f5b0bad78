/* The primitives that isa_avx512.c and isa_avx512_vnni.c share. */
#define LANES 16
#define REGISTERS 32
#include "vector.h"

INLINE vf splat(float value) { return _mm512_set1_ps(value); }
INLINE vi splat_int(int32_t value) { return (vi)_mm512_set1_epi32(value); }
INLINE vf multiply_add(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf maximum(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE bool any(vi mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }
INLINE float max_of_lanes(vf v) { return _mm512_reduce_max_ps(v); }
INLINE float sum_of_lanes(vf v) { return _mm512_reduce_add_ps(v); }
INLINE vf load_float16(const void *source) { return _mm512_cvtph_ps(_mm256_loadu_si256(source)); }
INLINE vf load_bfloat16(const void *source) {
    return (vf)((vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(source)) << 16);
}
INLINE vf load_float8(const void *source) {
    const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(source)), 7);
    return _mm512_cvtph_ps(shifted & _mm256_set1_epi16((int16_t)FLOAT8_BITS));
}
INLINE void store_bytes(int8_t *target, vi v) { _mm_storeu_si128((void *)target, _mm512_cvtepi32_epi8((__m512i)v)); }
INLINE vi load_bytes(const int8_t *source) { return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)source)); }
INLINE void store_float16(void *target, vf v) {
    _mm256_storeu_si256(target, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
INLINE vi add_octets(vi sums) { return (vi)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1)); }

INLINE vu look_up(const uint8_t table[16], vu indices) {
    return (vu)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)indices);
}

INLINE vf look_up_floats(const float table[16], vu indices) {
    return _mm512_permutexvar_ps((__m512i)indices, load(table));
}

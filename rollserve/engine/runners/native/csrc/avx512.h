/* The primitives that isa_avx512.c and isa_avx512_vnni.c share. */
#define LANES 16
#define REGISTERS 32
#include "vector.h"

INLINE vf splat(float value) { return _mm512_set1_ps(value); }
INLINE vi splat_int(int32_t value) { return (vi)_mm512_set1_epi32(value); }
INLINE vf multiply_add(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf maximum(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE float max_of_lanes(vf v) { return _mm512_reduce_max_ps(v); }
INLINE float sum_of_lanes(vf v) { return _mm512_reduce_add_ps(v); }
INLINE vf load_float16(const void *source) { return _mm512_cvtph_ps(_mm256_loadu_si256(source)); }
INLINE vf load_bfloat16(const void *source) { return (vf)((vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(source)) << 16); }
INLINE void store_bytes(int8_t *target, vi v) { _mm_storeu_si128((void *)target, _mm512_cvtepi32_epi8((__m512i)v)); }

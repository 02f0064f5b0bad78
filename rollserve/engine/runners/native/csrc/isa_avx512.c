#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

static bool is_supported(void) { return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"); }

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,fma")
#endif

#define BYTE_SUMS OCTETS
#define BFLOAT16_DOT 0
#include "avx512.h"

INLINE vi dot_quad(vi sums, vu levels, const QuantizedGroup *input, int quad) {
    return (vi)_mm512_add_epi16((__m512i)sums, _mm512_maddubs_epi16((__m512i)levels, (__m512i)splat_quad(input, quad)));
}

#include "generic.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels avx512_kernels = KERNELS("avx512");
#endif

#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

static bool is_supported(void) { return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vnni"); }

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512vnni,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512vnni,fma")
#endif

#include "avx512.h"

INLINE vi dot_group(const vi quads[QUADS], const QuantizedGroup *input) {
    __m512i sums[2] = {_mm512_set1_epi32(input->offset), _mm512_setzero_si512()};
    UNROLL for (int q = 0; q < QUADS; q++)
        sums[q % 2] = _mm512_dpbusd_epi32(sums[q % 2], (__m512i)quads[q], (__m512i)splat_quad(input, q));
    return (vi)sums[0] + (vi)sums[1];
}

#include "tile.h"
#include "product.h"
#include "attention.h"
#include "rowwise.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels avx512_vnni_kernels = {"avx512_vnni", is_supported, multiply, attend, quantize, rms_norm};
#endif

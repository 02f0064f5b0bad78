#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

static bool is_supported(void) { return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"); }

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,fma")
#endif

#include "avx512.h"

INLINE vi dot_group(const vi quads[QUADS], const QuantizedGroup *input) {
    vi halves[2];
    UNROLL for (int h = 0; h < 2; h++) {
        __m512i octets = _mm512_set1_epi32((int32_t)input->octet_offsets[h]);
        UNROLL for (int i = 0, q = h * QUADS / 2; i < QUADS / 2; i++, q++)
            octets = _mm512_add_epi16(octets, _mm512_maddubs_epi16((__m512i)quads[q], (__m512i)splat_quad(input, q)));
        halves[h] = (vi)_mm512_madd_epi16(octets, _mm512_set1_epi16(1));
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

const Kernels avx512_kernels = {"avx512", is_supported, multiply, attend, quantize, rms_norm};
#endif

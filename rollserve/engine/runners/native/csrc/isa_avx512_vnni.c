#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

static bool is_supported(void) { return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni"); }
#if COMPILER_HAS_BFLOAT16
static bool has_bfloat16(void) { return __builtin_cpu_supports("avx512bf16"); }
#endif

#if defined(__clang__) && COMPILER_HAS_BFLOAT16
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vnni,avx512bf16,fma"))), apply_to = function)
#elif defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vnni,fma"))), apply_to = function)
#elif COMPILER_HAS_BFLOAT16
#pragma GCC target("avx512f,avx512bw,avx512vnni,avx512bf16,fma")
#else
#pragma GCC target("avx512f,avx512bw,avx512vnni,fma")
#endif

#define BYTE_SUMS BIASED
#define BFLOAT16_DOT COMPILER_HAS_BFLOAT16
#include "avx512.h"

/* This is in assembly because GCC copies the sums between registers around the intrinsic. */
INLINE vi dot_quad(vi sums, vu levels, const QuantizedGroup *input, int quad) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(levels), "v"(splat_quad(input, quad)));
    return sums;
}

#if BFLOAT16_DOT
INLINE vf dot_pairs(vf a, vf b, vf sums) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); }
INLINE vf to_pairs(vf low, vf high) { return (vf)_mm512_cvtne2ps_pbh(high, low); }
#endif

#include "generic.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels avx512_vnni_kernels = KERNELS("avx512_vnni");
#endif

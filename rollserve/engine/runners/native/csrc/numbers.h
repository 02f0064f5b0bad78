/* The types that weights, activations and the KV cache are stored in. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

/* formats.py has the same list. INTEGER means codes of 4 to 8 bits for weights, and int8 for anything else. Only
 * weights may be FLOAT8, which has four bits of exponent and three of mantissa. */
typedef enum { FLOAT32, FLOAT16, BFLOAT16, INTEGER, FLOAT8, NUM_TYPES } Type;

static inline size_t type_bytes(Type type) { return type == FLOAT32 ? 4 : type >= INTEGER ? 1 : 2; }

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float float_from_half(uint16_t half) {
    int exponent = half >> 10 & 31, fraction = half & 1023;
    float magnitude = exponent == 0 ? (float)fraction * 0x1p-24f
                                    : float_from_bits((exponent == 31 ? 255u : exponent + 112u) << 23 | fraction << 13);
    return half >> 15 ? -magnitude : magnitude;
}

/* The kernels, which are written once for all instruction sets. An isa_*.c includes this after its primitives. */
#include "tile.h"
#include "codes.h"
#include "product_float.h"
#include "product_integer.h"
#include "low_rank.h"
#include "product.h"
#include "attention.h"
#include "cache.h"
#include "quantizer.h"
#include "rowwise.h"

#define KERNELS(name)                                                                                   \
    {name, is_supported, has_bfloat16, multiply, shrink, read_row, quantize_strip, attend, write_cache, \
     quantize, round_to_pairs, rms_norm, layer_norm}

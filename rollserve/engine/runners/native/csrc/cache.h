/* Writes keys and values into the KV cache. kernels.h describes the layouts. */

/* Converts one vector to a narrow type, in order, and returns its scale. */
INLINE float narrow(Type type, const float *vector, int size, char *out) {
    vf largest = splat(0x1p-60f), overflow = splat(0);
    for (int i = 0; type == INTEGER && i < size; i += LANES) {
        largest = maximum(largest, absolute(load(vector + i)));
        overflow += load(vector + i) * 0.f; /* NaN if the value is not finite */
    }
    const float scale = type == INTEGER ? max_of_lanes(largest) / 127 + sum_of_lanes(overflow) : 1;
    for (int i = 0; i < size; i += LANES) {
        typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
        const vf v = load(vector + i);
        const Halves halves = __builtin_convertvector(round_to_bfloat16(v) >> 16, Halves);
        if (type == FLOAT16) store_float16(out + 2 * i, v);
        if (type == BFLOAT16) memcpy(out + 2 * i, &halves, sizeof halves);
        if (type == INTEGER) store_bytes((int8_t *)out + i, (vi)(v * (1 / scale) + ROUNDER));
    }
    return scale;
}

INLINE void write_entry(Operand type, const CacheEntry *entry) {
    if (type == PAIRS) return;
    const int dim = entry->head_dim, slot = entry->slot;
    const size_t size = type_bytes(type), lane = lane_bytes(type);
    char *keys = entry->block, *values = keys + BLOCK * dim * size;
    if (type == FLOAT32) {
        for (int i = 0; i < dim; i += BLOCK) { /* A head's size is a multiple of this. */
            UNROLL for (int j = i; j < i + BLOCK; j++) memcpy(keys + (j * BLOCK + slot) * lane, entry->key + j, lane);
            memcpy(values + (slot * dim + i) * size, entry->value + i, BLOCK * size);
        }
        return;
    }
    _Alignas(LINE) char key[MAX_HEAD_DIM * sizeof(uint16_t)], value[MAX_HEAD_DIM * sizeof(uint16_t)];
    const float key_scale = narrow(type, entry->key, dim, key), value_scale = narrow(type, entry->value, dim, value);
    for (int i = 0; i < dim / lane_depth(type); i++) memcpy(keys + (i * BLOCK + slot) * lane, key + i * lane, lane);
    if (type == BFLOAT16) {
        /* Attention reads whole pairs, so a value with no successor gets a zero, where a NaN might be left over. */
        char *pairs = values + slot / 2 * dim * lane;
        if (entry->is_last && slot % 2 == 0) memset(pairs, 0, dim * lane);
        for (int i = 0; i < dim; i++) memcpy(pairs + i * lane + slot % 2 * size, value + i * size, size);
    } else {
        memcpy(values + slot * dim * size, value, dim * size);
    }
    if (type == INTEGER) {
        float *scales = (float *)(values + BLOCK * dim);
        scales[slot] = key_scale, scales[BLOCK + slot] = value_scale;
    }
}

static void write_cache(const CacheEntry *entry) { WITH_CONSTANT_OPERAND(write_entry, entry->type, entry) }

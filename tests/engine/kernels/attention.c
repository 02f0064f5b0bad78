/* The KV cache and attention, in every type. */
#include "check.h"

typedef struct {
    Type type;
    bool in_bfloat16;
    int first_position, num_tokens, heads, dim, window;
    float cap;
    bool is_bidirectional; /* and has a bias */
} Case;

enum { NUM_SEQUENCES = 2 };

/* What the cache holds for one element of a key or value. */
static double cached(Case c, const char *block, bool is_value, int slot, int d) {
    const char *numbers = block + is_value * BLOCK * c.dim * type_bytes(c.type);
    const int depth = c.type == BFLOAT16 ? 2 : 1;
    const int along = is_value ? slot : d, across = is_value ? d : slot, width = is_value ? c.dim : BLOCK;
    const int index = (along / depth * width + across) * depth + along % depth;
    const char *scales = block + 2 * BLOCK * c.dim;
    const double scale = c.type == INTEGER ? read_number(FLOAT32, scales, is_value * BLOCK + slot) : 1;
    return read_number(c.type, numbers, index) * scale;
}

static void write_token(Case c, char *block, int slot, bool is_last) {
    float *key = random_floats(2 * c.dim);
    kernels->write_cache(&(CacheEntry){key, key + c.dim, block, c.type, slot, c.dim, is_last});
    for (int i = 0; i < 2 * c.dim; i++) {
        const double expected = rounded(key[i], c.type == FLOAT16 ? 11 : c.type == BFLOAT16 ? 8 : 24);
        const double tolerance = c.type == INTEGER ? 0.501 / 127 : c.type == FLOAT16 ? 0x1p-25 : 0;
        expect("write_cache", cached(c, block, i / c.dim, slot, i % c.dim), expected, tolerance);
    }
    free(key);
}

static void check_row(Case c, const Attention *a, const int32_t *table, int row, int end) {
    double total = 0, mixed[MAX_HEAD_DIM] = {0};
    const int last_end = c.is_bidirectional ? MIN(end - 1 + c.window, c.first_position + c.num_tokens) : end;
    for (int t = MAX(0, end - c.window); t < last_end; t++) {
        const char *block = a->cache + table[t / BLOCK] * a->block_stride;
        double score = 0;
        for (int d = 0; d < c.dim; d++) score += a->queries[row * c.dim + d] * cached(c, block, false, t % BLOCK, d);
        score *= a->scale;
        total += score = exp((c.cap ? c.cap * tanh(score / c.cap) : score) + (a->bias ? a->bias[t - (end - 1)] : 0));
        for (int d = 0; d < c.dim; d++) mixed[d] += score * cached(c, block, true, t % BLOCK, d);
    }
    for (int d = 0; d < c.dim; d++)
        expect("attend", a->output[row * c.dim + d], mixed[d] / total, c.in_bfloat16 ? 5e-3 : 2e-6);
}

/* Two sequences that share all the full blocks before their new tokens. Whatever was never written is NaN. */
static void check(Case c) {
    const int length = c.first_position + c.num_tokens, num_blocks = CEIL_DIV(length, BLOCK);
    const int num_rows = c.num_tokens * c.heads, stride = c.heads * c.dim;
    const size_t block_bytes = head_bytes(c.type, c.dim), bytes = NUM_SEQUENCES * num_blocks * block_bytes;
    char *cache = memset(malloc(bytes), 0xff, bytes);
    int32_t tables[NUM_SEQUENCES][num_blocks];
    for (int s = 0; s < NUM_SEQUENCES; s++) {
        for (int b = 0; b < num_blocks; b++)
            tables[s][b] = (b < c.first_position / BLOCK ? 1 : s + 1) * num_blocks - 1 - b;
        for (int t = s ? c.first_position / BLOCK * BLOCK : 0; t < length; t++)
            write_token(c, cache + tables[s][t / BLOCK] * block_bytes, t % BLOCK, t == length - 1);
    }
    float *queries = random_floats(NUM_SEQUENCES * num_rows * c.dim);
    float *output = random_floats(NUM_SEQUENCES * num_rows * c.dim);
    float *bias = random_floats(2 * length + STRIP);
    const Attention a = {queries, stride, output, stride, cache, block_bytes, c.type, c.in_bfloat16, c.heads, c.dim,
                         c.window, 1 / sqrtf(c.dim), c.cap, NULL, c.is_bidirectional,
                         c.is_bidirectional ? bias + length : NULL};
    for (int row = 0; row < num_rows; row += MAX_QUERY_ROWS / NUM_SEQUENCES) {
        const int count = MIN(MAX_QUERY_ROWS / NUM_SEQUENCES, num_rows - row);
        const Queries second = {num_rows + row, count, c.first_position - c.num_tokens, tables[1], NULL, length};
        kernels->attend(&a, &(Queries){row, count, c.first_position, tables[0], &second, length});
    }
    for (int row = 0; row < NUM_SEQUENCES * num_rows; row++)
        check_row(c, &a, tables[row / num_rows], row, c.first_position + row % num_rows / c.heads + 1);
    free(queries), free(output), free(cache), free(bias);
}

void check_attention(void) {
    for (int mode = 0; mode <= INTEGER + kernels->has_bfloat16(); mode++) {
        const bool in_bfloat16 = mode > INTEGER;
        const Type type = in_bfloat16 ? BFLOAT16 : mode;
        for (int i = 1; i <= 12; i++)
            check((Case){type, in_bfloat16, 13 * (i - 1), 1 + i % 7, 1 + i % 5, 16 * (1 + i * i % 7),
                         i % 3 ? 999 : 3 * i, i % 4 ? 0 : 0.5f});
        check((Case){type, in_bfloat16, 63, 26, 1, MAX_HEAD_DIM, 20});
        check((Case){type, in_bfloat16, 0, 150, 1, 32, 999, 0, true});
        check((Case){type, in_bfloat16, 0, 150, 1, 48, 9, 0, true});
    }
}

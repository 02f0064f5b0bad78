/* The two limits that any CPU server runs into: how fast all cores read memory, and how fast they multiply.
 *
 * usage: cc -O3 -march=native -ffp-contract=fast -fopenmp benchmarks/machine.c -o /tmp/machine && /tmp/machine */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef float Vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));

enum { BYTES = 1 << 29, AHEAD = 4096, SUMS = 12, TURNS = 1 << 22, TRIES = 101 };

static volatile float sink;

/* One stream for each core, fetched ahead, is the fastest way that we know. */
static double read_memory(const Vector *memory) {
#pragma omp parallel
    {
        Vector sum = {0};
#pragma omp for
        for (size_t i = 0; i < (BYTES - AHEAD) / sizeof(Vector); i++) {
            __builtin_prefetch((const char *)(memory + i) + AHEAD);
            sum += memory[i];
        }
        sink += sum[0];
    }
    return BYTES;
}

static double multiply(const Vector *memory) {
#pragma omp parallel
    {
        Vector sums[SUMS], factor = memory[0] + 0.5f;
        for (int s = 0; s < SUMS; s++) sums[s] = memory[s];
        for (int i = 0; i < TURNS; i++)
            _Pragma("GCC unroll 12") for (int s = 0; s < SUMS; s++) sums[s] = sums[s] * factor + factor;
        for (int s = 0; s < SUMS; s++) sink += sums[s][0];
    }
    return 2. * TURNS * SUMS * sizeof(Vector) / sizeof(float) * omp_get_max_threads();
}

/* A shared machine's bandwidth changes from second to second, so this prints the median too. */
static void report(const char *unit, double (*work)(const Vector *), const Vector *memory) {
    double rates[TRIES];
    for (int i = 0; i < TRIES; i++) {
        const double start = omp_get_wtime(), amount = work(memory), rate = amount / (omp_get_wtime() - start) / 1e9;
        int place = i;
        for (; place > 0 && rates[place - 1] < rate; place--) rates[place] = rates[place - 1];
        rates[place] = rate;
    }
    printf("%s: %.1f at best, %.1f in the median\n", unit, rates[0], rates[TRIES / 2]);
}

int main(void) {
    Vector *memory = aligned_alloc(1 << 21, BYTES);
    if (!memory) return 1;
    madvise(memory, BYTES, MADV_HUGEPAGE);
    memset(memory, 0x3c, BYTES);
    report("GB/s", read_memory, memory);
    report("GFLOP/s in float32", multiply, memory);
}

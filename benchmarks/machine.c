/* The two limits that any CPU server runs into: how fast all cores read memory, and how fast they multiply.
 *
 * usage: cc -O3 -march=native -ffp-contract=fast -fopenmp benchmarks/machine.c -o /tmp/machine && /tmp/machine */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef float Vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));

enum { BYTES = 1 << 29, STREAMS = 4, SUMS = 12, TURNS = 1 << 25, TRIES = 9 };

static volatile float sink;

static double read_memory(const Vector *memory) {
    const size_t length = BYTES / sizeof(Vector) / STREAMS;
#pragma omp parallel
    {
        Vector sums[STREAMS] = {0};
#pragma omp for
        for (size_t i = 0; i < length; i++)
            for (int s = 0; s < STREAMS; s++) sums[s] += memory[s * length + i];
        for (int s = 0; s < STREAMS; s++) sink += sums[s][0];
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

static double best_rate(double (*work)(const Vector *), const Vector *memory) {
    double best = 0;
    for (int i = 0; i < TRIES; i++) {
        double start = omp_get_wtime(), amount = work(memory), rate = amount / (omp_get_wtime() - start);
        best = rate > best ? rate : best;
    }
    return best;
}

int main(void) {
    Vector *memory = aligned_alloc(1 << 21, BYTES);
    if (!memory) return 1;
    madvise(memory, BYTES, MADV_HUGEPAGE);
    memset(memory, 0x3c, BYTES);
    printf("%.1f GB/s, %.0f GFLOP/s in fp32\n", best_rate(read_memory, memory) / 1e9, best_rate(multiply, memory) / 1e9);
}

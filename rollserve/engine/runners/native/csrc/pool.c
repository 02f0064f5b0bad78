/* Each thread owns a run of consecutive tasks, so the memory it prefetches is the memory it reads next. A thread that
 * runs out steals from the far end of another's run. The caller waits for tasks, not threads, so a thread that
 * wakes late or loses its core between tasks delays nothing. */
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { CACHE_LINE = 64, SPINS_PER_YIELD = 64, STACK_BYTES = 1 << 20 };

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t unclaimed; /* first task in the low half, one past the last in the high */
    Pool *pool;
    pthread_t thread;
} Member;

struct Pool {
    _Alignas(CACHE_LINE) atomic_int unfinished;
    _Alignas(CACHE_LINE) atomic_bool awake;
    Task task; /* Read only after a claim: pool_run() cannot return and replace it while a task is claimed. */
    const void *context;
    int num_threads;
    bool closing;
    pthread_mutex_t mutex;
    pthread_cond_t alarm;
    Member members[]; /* [0] is the caller */
};

static void relax(unsigned *spins) {
    if (++*spins % SPINS_PER_YIELD == 0) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Takes one of `member`'s tasks. Returns -1 if none is left. */
static int claim(Member *member, bool from_front) {
    uint64_t range = atomic_load(&member->unclaimed);
    for (;;) {
        uint32_t first = (uint32_t)range, end = (uint32_t)(range >> 32);
        if (first == end) return -1;
        uint64_t rest = from_front ? range + 1 : range - (UINT64_C(1) << 32);
        if (atomic_compare_exchange_weak(&member->unclaimed, &range, rest)) return (int)(from_front ? first : end - 1);
    }
}

static int drain(Pool *pool, Member *member, bool from_front) {
    int done = 0;
    for (int index; (index = claim(member, from_front)) >= 0; done++) pool->task(pool->context, index);
    if (done) atomic_fetch_sub(&pool->unfinished, done);
    return done;
}

static void steal(Pool *pool, int thief) {
    for (int i = 1; i < pool->num_threads; i++) drain(pool, &pool->members[(thief + i) % pool->num_threads], false);
}

static void *help(void *argument) {
    Member *self = argument;
    Pool *pool = self->pool;
    for (;;) {
        pthread_mutex_lock(&pool->mutex);
        while (!pool->awake && !pool->closing) pthread_cond_wait(&pool->alarm, &pool->mutex);
        bool closing = pool->closing;
        pthread_mutex_unlock(&pool->mutex);
        if (closing) return NULL;
        for (unsigned spins = 0; pool->awake;) {
            if (drain(pool, self, true)) {
                steal(pool, (int)(self - pool->members));
                spins = 0;
            } else {
                relax(&spins);
            }
        }
    }
}

static uint64_t share_start(const Pool *pool, uint64_t member, uint64_t count) {
    return (count * member + pool->num_threads - 1) / pool->num_threads;
}

int pool_successor(const Pool *pool, int index, int count, int next_count) {
    const uint64_t owner = (uint64_t)index * pool->num_threads / count;
    if ((uint64_t)index + 1 < share_start(pool, owner + 1, count)) return -1;
    return (int)share_start(pool, owner, next_count) % next_count;
}

void pool_run(Pool *pool, Task task, const void *context, int count) {
    if (count == 1) {
        task(context, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    pool->unfinished = count;
    for (int i = 0; i < pool->num_threads; i++) {
        const uint64_t range = share_start(pool, i + 1, count) << 32 | share_start(pool, i, count);
        atomic_store_explicit(&pool->members[i].unclaimed, range, memory_order_release);
    }
    drain(pool, &pool->members[0], true);
    steal(pool, 0);
    for (unsigned spins = 0; pool->unfinished;) relax(&spins);
}

void pool_wake(Pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    pool->awake = true;
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_broadcast(&pool->alarm);
}

int pool_size(const Pool *pool) { return pool->num_threads; }

void pool_rest(Pool *pool) { pool->awake = false; }

Pool *pool_create(int num_threads) {
    size_t bytes = sizeof(Pool) + (size_t)num_threads * sizeof(Member);
    Pool *pool = aligned_alloc(CACHE_LINE, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->alarm, NULL);

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES); /* kernels keep their tiles on the stack */
    for (pool->num_threads = 1; pool->num_threads < num_threads; pool->num_threads++) {
        Member *member = &pool->members[pool->num_threads];
        member->pool = pool;
        if (pthread_create(&member->thread, &attributes, help, member)) break;
    }
    pthread_attr_destroy(&attributes);
    if (pool->num_threads == num_threads) return pool;
    pool_destroy(pool);
    return NULL;
}

void pool_destroy(Pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    pool->closing = true;
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_broadcast(&pool->alarm);
    for (int i = 1; i < pool->num_threads; i++) pthread_join(pool->members[i].thread, NULL);
    pthread_cond_destroy(&pool->alarm);
    pthread_mutex_destroy(&pool->mutex);
    free(pool);
}

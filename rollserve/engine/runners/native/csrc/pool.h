/* Threads that share out numbered tasks. They spin from pool_wake() to pool_rest() and sleep otherwise. */
#pragma once

typedef struct Pool Pool;
typedef void (*Task)(const void *context, int index);

/* `num_threads` counts the caller. Returns NULL if memory or threads run out. */
Pool *pool_create(int num_threads);
void pool_destroy(Pool *pool);

void pool_wake(Pool *pool);
void pool_rest(Pool *pool);

/* Runs task(context, 0) ... task(context, count - 1) and returns when all have finished. */
void pool_run(Pool *pool, Task task, const void *context, int count);

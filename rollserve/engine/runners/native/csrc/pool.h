/* Threads that share out numbered tasks. They spin from pool_wake() to pool_rest() and sleep otherwise. */
#pragma once

typedef struct Pool Pool;
typedef void (*Task)(const void *context, int index);

/* `num_threads` counts the caller. Returns NULL if memory or threads run out. */
Pool *pool_create(int num_threads);
void pool_destroy(Pool *pool);
int pool_size(const Pool *pool);

void pool_wake(Pool *pool);
void pool_rest(Pool *pool);

/* Runs task(context, 0) ... task(context, count - 1) and returns when all have finished. */
void pool_run(Pool *pool, Task task, const void *context, int count);

/* If task `index` of `count` ends a thread's share, returns the task with which that thread will begin a run of
 * `next_count`. Otherwise returns -1. */
int pool_successor(const Pool *pool, int index, int count, int next_count);

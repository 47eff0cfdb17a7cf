/* Work on several threads: one pool for the process, grown on demand. */
#pragma once

#include <locale.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

/* Enough reads in flight to hide the latency of shared storage. */
#define IO_THREADS 32
#define MOST_THREADS 256

/* The cores that this process may use, unless set (0 goes back to that). */
size_t threads_count(void);
void threads_set_count(size_t count);

/* `worker` is below the width, and no two calls with the same one run at once. */
typedef int parallel_task(void *context, size_t index, size_t worker, struct error *err);

/* Runs tasks 0 to count - 1, started in order, on up to `width` threads of which the caller's is one.
 * Starts no more after a failure, and reports that of the lowest index. May be nested. If a task runs out of
 * memory, the others finish first, and then the caller's thread jumps as if its own allocation had failed. */
int parallel_for(size_t count, size_t width, parallel_task *task, void *context, struct error *err);

/* Runs a function on the pool and does not wait for it. Negative if no thread can be had. If the function
 * runs out of memory it just ends, so one that has a result to deliver uses memory_guard or unwind_push. */
int threads_submit(void (*run)(void *), void *argument);

/* Call this in a forked child, which has none of the pool's threads. No parallel_for may have been running. */
void threads_after_fork(void);
/* The "C" locale, in which the pool's threads run whatever the process has chosen. */
locale_t plain_locale(void);

/* How far long work has come, for another thread to show. */
struct progress {
    _Atomic uint64_t done, total; /* Both count bytes. */
    atomic_bool cancelled;
};

int64_t monotonic_ns(void);
int64_t wall_clock_ns(void);

#include "store/storage.h"

#include <sys/resource.h>

#include "base/checked.h"
#include "store/descriptors.h"

/* The slowness rises with each call that waited, and falls with each that did not. */
static atomic_int slowness;
static bool overlap_forbidden;
enum { SLOW_NS = 1000000, SLOW_STEP = 32, SLOW_THRESHOLD = 64, SLOW_CEILING = 512 };

/* A call also takes long when its thread is made to wait for a processor, which more reads would not help. */
static bool was_preempted(void)
{
    static _Thread_local long seen;
    struct rusage usage;
    long before = seen;
    seen = getrusage(RUSAGE_THREAD, &usage) == 0 ? usage.ru_nivcsw : seen;
    return seen != before;
}

void storage_note_call(int64_t started, size_t bytes)
{
    int level = atomic_load_explicit(&slowness, memory_order_relaxed);
    bool waited = monotonic_ns() - started > SLOW_NS + (int64_t)bytes; /* Copying alone takes a nanosecond a byte. */
    if (waited ? level < SLOW_CEILING && !was_preempted() : level > 0)
        atomic_store_explicit(&slowness, level + (waited ? SLOW_STEP : -1), memory_order_relaxed);
}

bool storage_is_slow(void)
{
    return !overlap_forbidden && atomic_load_explicit(&slowness, memory_order_relaxed) > SLOW_THRESHOLD;
}

size_t storage_width(void)
{
    size_t cores = threads_count();
    if (overlap_forbidden)
        return 1;
    size_t wanted = storage_is_slow() && cores < IO_THREADS ? IO_THREADS : cores;
    return min_u64(wanted, descriptors_budget() / 4 + 1); /* Each thread may have a file of its own open for writing. */
}

struct queue {
    parallel_task *task;
    void *context;
    size_t count, width;
    atomic_size_t next;
};

static int drain(void *context, size_t worker, size_t unused, struct error *err)
{
    (void)unused;
    struct queue *queue = context;
    for (size_t index; storage_width() <= queue->width && (index = queue->next++) < queue->count;) {
        if (queue->task(queue->context, index, worker, err) < 0) {
            queue->next = queue->count;
            return -1;
        }
    }
    return 0;
}

int storage_for(size_t count, parallel_task *task, void *context, struct error *err)
{
    struct queue queue = {task, context, count};
    while (queue.next < count) {
        queue.width = storage_width();
        if (parallel_for(min_u64(queue.width, count - queue.next), queue.width, drain, &queue, err) < 0)
            return -1;
    }
    return 0;
}

void storage_forbid_overlap(void)
{
    overlap_forbidden = true;
}

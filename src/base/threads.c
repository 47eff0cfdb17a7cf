#include "base/threads.h"

#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/queue.h>
#include <time.h>

#include "base/checked.h"
#include "base/lock.h"
#include "base/memory.h"

enum { STACK_BYTES = 1 << 20 };

struct job {
    void (*run)(void *);
    void *argument;
    STAILQ_ENTRY(job) link;
};

static struct {
    struct lock lock;
    pthread_cond_t wake;
    STAILQ_HEAD(, job) jobs;
    size_t threads, idle, queued;
} pool = {
    .lock = LOCK_INITIALIZER(LOCK_POOL), .wake = PTHREAD_COND_INITIALIZER, .jobs = STAILQ_HEAD_INITIALIZER(pool.jobs)};

static atomic_size_t chosen_count;

size_t threads_count(void)
{
    cpu_set_t cpus;
    if (chosen_count)
        return chosen_count;
    chosen_count = sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? min_u64((size_t)CPU_COUNT(&cpus), MOST_THREADS) : 1;
    return chosen_count;
}

void threads_set_count(size_t count)
{
    chosen_count = min_u64(count, MOST_THREADS);
}

static int run_job(void *context, struct error *err)
{
    (void)err;
    const struct job *job = context;
    job->run(job->argument);
    return 0;
}

locale_t plain_locale(void)
{
    return newlocale(LC_ALL_MASK, "C", (locale_t)0); /* This one is a constant, which needs no freeing. */
}

static void *serve(void *unused)
{
    uselocale(plain_locale());
    lock_take(&pool.lock);
    for (;;) {
        pool.idle++;
        while (STAILQ_EMPTY(&pool.jobs))
            lock_wait(&pool.lock, &pool.wake);
        pool.idle--;
        pool.queued--;
        struct job *job = STAILQ_FIRST(&pool.jobs);
        STAILQ_REMOVE_HEAD(&pool.jobs, link);
        lock_release(&pool.lock);
        struct error unheard;
        memory_guard(run_job, job, &unheard);
        free(job);
        lock_take(&pool.lock);
    }
    return unused;
}

static void add_thread(void)
{
    pthread_attr_t attributes;
    pthread_t thread;
    sigset_t all, before;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    sigfillset(&all); /* Signals belong to the main thread. */
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pool.threads += pthread_create(&thread, &attributes, serve, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
}

int threads_submit(void (*run)(void *), void *argument)
{
    lock_take(&pool.lock);
    if (pool.queued >= pool.idle && pool.threads < (size_t)max_i64(2 * IO_THREADS, (int64_t)threads_count()))
        add_thread();
    struct job *job = pool.threads > 0 ? malloc(sizeof *job) : NULL;
    bool served = job != NULL;
    if (served) {
        *job = (struct job){.run = run, .argument = argument};
        STAILQ_INSERT_TAIL(&pool.jobs, job, link);
        pool.queued++;
        pthread_cond_signal(&pool.wake);
    }
    lock_release(&pool.lock);
    return served ? 0 : -1;
}

void threads_after_fork(void)
{
    lock_init(&pool.lock, LOCK_POOL);
    pthread_cond_init(&pool.wake, NULL);
    STAILQ_INIT(&pool.jobs);
    pool.threads = pool.idle = pool.queued = 0;
}

/* The caller waits only for tasks that are running, never for a helper to start, so nesting cannot deadlock.
 * A helper that starts late finds nothing to do; the last holder frees the loop. */
struct loop {
    struct lock lock;
    pthread_cond_t quiet;
    parallel_task *task;
    void *context;
    size_t count, next, running, workers, holders, failed_index;
    struct error err;
    bool out_of_memory;
};

struct call {
    const struct loop *loop;
    size_t index, worker;
};

static int call_task(void *context, struct error *err)
{
    const struct call *call = context;
    return call->loop->task(call->loop->context, call->index, call->worker, err) < 0 ? -1 : 0;
}

static void work_locked(struct loop *loop)
{
    size_t worker = loop->workers++;
    while (loop->next < loop->count && loop->failed_index == SIZE_MAX) {
        size_t index = loop->next++;
        struct error err;
        loop->running++;
        lock_release(&loop->lock);
        int rc = memory_guard(call_task, &(struct call){.loop = loop, .index = index, .worker = worker}, &err);
        lock_take(&loop->lock);
        loop->running--;
        loop->out_of_memory |= rc == OUT_OF_MEMORY;
        if (rc < 0 && index < loop->failed_index) {
            loop->failed_index = index;
            loop->err = err;
        }
    }
    pthread_cond_signal(&loop->quiet);
}

static void leave_locked(struct loop *loop)
{
    bool last = --loop->holders == 0;
    lock_release(&loop->lock);
    if (last) {
        lock_destroy(&loop->lock);
        pthread_cond_destroy(&loop->quiet);
        free(loop);
    }
}

static void help(void *argument)
{
    struct loop *loop = argument;
    lock_take(&loop->lock);
    work_locked(loop);
    leave_locked(loop);
}

int parallel_for(size_t count, size_t width, parallel_task *task, void *context, struct error *err)
{
    if (count < 2 || width < 2) {
        for (size_t index = 0; index < count; index++)
            if (task(context, index, 0, err) < 0)
                return -1;
        return 0;
    }
    struct loop *loop = xmalloc(sizeof *loop);
    *loop = (struct loop){.task = task, .context = context, .count = count, .holders = 1, .failed_index = SIZE_MAX};
    lock_init(&loop->lock, LOCK_LOOP);
    pthread_cond_init(&loop->quiet, NULL);
    lock_take(&loop->lock);
    while (loop->holders < min_u64(count, width) && threads_submit(help, loop) == 0)
        loop->holders++;
    work_locked(loop);
    while (loop->running)
        lock_wait(&loop->lock, &loop->quiet);
    int rc = loop->failed_index == SIZE_MAX ? 0 : -1;
    if (rc < 0)
        *err = loop->err;
    bool exhausted = loop->out_of_memory;
    leave_locked(loop);
    if (exhausted)
        out_of_memory();
    return rc;
}

static int64_t clock_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

int64_t monotonic_ns(void)
{
    return clock_ns(CLOCK_MONOTONIC);
}

int64_t wall_clock_ns(void)
{
    return clock_ns(CLOCK_REALTIME);
}

/* parallel_for. Tasks wait for each other, never for a time, so a fault shows as a failure or a hang. */
#include <sched.h>
#include <semaphore.h>

#include "base/threads.h"
#include "check.h"

enum { MOST_TASKS = 200 };

struct tally {
    size_t width, failing_from;
    int depth;
    atomic_int runs[MOST_TASKS];
    atomic_bool busy[MOST_THREADS];
};

static void check_loop(size_t count, size_t width, int depth);

static int count_run(void *context, size_t index, size_t worker, struct error *err)
{
    struct tally *tally = context;
    CHECK(worker < tally->width && !atomic_exchange(&tally->busy[worker], true));
    tally->runs[index]++;
    if (tally->depth)
        check_loop(5, tally->width, tally->depth - 1);
    else if (index % 16 == 0)
        sched_yield();
    tally->busy[worker] = false;
    return index < tally->failing_from ? 0 : fail(err, (int)index, "failed");
}

static void check_loop(size_t count, size_t width, int depth)
{
    struct tally tally = {.width = width, .failing_from = SIZE_MAX, .depth = depth};
    struct error err;
    CHECK_INT(parallel_for(count, width, count_run, &tally, &err), 0);
    for (size_t i = 0; i < MOST_TASKS; i++)
        CHECK_INT(tally.runs[i], i < count);
}

static void each_task_runs_once(void)
{
    static const size_t counts[] = {0, 1, 2, 7, MOST_TASKS}, widths[] = {1, 2, 3, IO_THREADS};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        for (size_t k = 0; k < COUNT_OF(widths); k++)
            check_loop(counts[i], widths[k], 0);
}

/* The widest asks for more threads than the pool may have. */
static void loops_nest(void)
{
    check_loop(5, 2, 2);
    check_loop(MOST_TASKS, MOST_THREADS, 1);
}

static void a_failure_stops_the_loop(void)
{
    for (int number = 0; number < 50; number++) {
        check_case("%d", number);
        struct tally tally = {.width = 1 + random_below(8)};
        tally.failing_from = random_below(MOST_TASKS / 2);
        CHECK(parallel_for(MOST_TASKS, tally.width, count_run, &tally, &last_error) < 0);
        CHECK_INT(last_error.code, tally.failing_from);
        for (size_t i = 0; i <= tally.failing_from; i++)
            CHECK_INT(tally.runs[i], 1);
        for (size_t i = tally.failing_from + tally.width; i < MOST_TASKS; i++)
            CHECK_INT(tally.runs[i], 0); /* no worker goes on after a failure of its own */
    }
}

/* Each task ends only after the next, so all must run at once. */
static int fail_in_reverse(void *context, size_t index, size_t worker, struct error *err)
{
    (void)worker;
    sem_t *turns = context;
    sem_wait(&turns[index]);
    if (index > 0)
        sem_post(&turns[index - 1]);
    return fail(err, EIO, "task %zu", index);
}

static void the_lowest_failure_is_reported_though_it_comes_last(void)
{
    sem_t turns[4];
    for (int number = 0; number < 20; number++) {
        for (size_t i = 0; i < COUNT_OF(turns); i++)
            sem_init(&turns[i], 0, i + 1 == COUNT_OF(turns));
        CHECK(parallel_for(COUNT_OF(turns), COUNT_OF(turns), fail_in_reverse, turns, &last_error) < 0);
        CHECK_TEXT(last_error.text, "task 0");
        for (size_t i = 0; i < COUNT_OF(turns); i++)
            sem_destroy(&turns[i]);
    }
}

const struct test TESTS[] = {
    TEST(each_task_runs_once),
    TEST(a_failure_stops_the_loop),
    TEST(the_lowest_failure_is_reported_though_it_comes_last),
    TEST(loops_nest),
    {NULL},
};

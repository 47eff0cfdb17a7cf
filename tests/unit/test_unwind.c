/* Running out of memory: guards, undos, locks and the pool. */
#include <semaphore.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/arena.h"
#include "base/lock.h"
#include "base/threads.h"
#include "check.h"

static char undone[8];
static struct lock outer = LOCK_INITIALIZER(LOCK_OVERLAY), inner = LOCK_INITIALIZER(LOCK_INDEX);

static void record(void *letter)
{
    undone[strlen(undone)] = *(char *)letter;
}

static bool is_free(struct lock *lock)
{
    if (!lock_try(lock))
        return false;
    lock_release(lock);
    return true;
}

static void record_while_locked(void *letter)
{
    CHECK(!is_free(&inner));
    record(letter);
}

static int exhaust(void *context, struct error *err)
{
    (void)context, (void)err;
    char letters[] = "abc";
    unwind_push(record, &letters[0]);
    unwind_push(record, &letters[1]);
    lock_take(&inner);
    unwind_push(record_while_locked, &letters[2]);
    unwind_pop(record, &letters[1]);
    return *(char *)arena_alloc(&(struct arena){0}, SIZE_MAX, 2);
}

static int exhaust_within(void *context, struct error *err)
{
    lock_take(&outer);
    CHECK_INT(memory_guard(exhaust, context, err), OUT_OF_MEMORY);
    CHECK(is_free(&inner) && !is_free(&outer));
    lock_release(&outer);
    return 7;
}

static void a_jump_undoes_what_followed_the_innermost_guard(void)
{
    memset(undone, 0, sizeof undone);
    CHECK_INT(memory_guard(exhaust_within, NULL, &last_error), 7);
    CHECK_INT(last_error.code, ENOMEM);
    CHECK_TEXT(undone, "ca");
}

struct relay {
    sem_t started, failed;
    size_t failing;
    atomic_bool finished;
};

static void post(void *semaphore)
{
    sem_post(semaphore);
}

/* One task runs out of memory while the other is at work. */
static int run_relay(void *context, size_t index, size_t worker, struct error *err)
{
    (void)worker, (void)err;
    struct relay *relay = context;
    if (index == relay->failing) {
        sem_wait(&relay->started);
        unwind_push(post, &relay->failed);
        out_of_memory();
    }
    sem_post(&relay->started);
    sem_wait(&relay->failed);
    sched_yield();
    relay->finished = true;
    return 0;
}

static int run_loop(void *relay, struct error *err)
{
    parallel_for(2, 2, run_relay, relay, err);
    FAIL("a caller that ignores errors was allowed to go on");
}

static void a_loop_waits_for_its_tasks_and_then_jumps(void)
{
    for (size_t number = 0; number < 40; number++) {
        struct relay relay = {.failing = number % 2};
        sem_init(&relay.started, 0, 0);
        sem_init(&relay.failed, 0, 0);
        CHECK_INT(memory_guard(run_loop, &relay, &last_error), OUT_OF_MEMORY);
        CHECK(relay.finished);
    }
}

static void exhaust_on_pool(void *done)
{
    unwind_push(post, done);
    out_of_memory();
}

static void a_submitted_task_can_report_it(void)
{
    static sem_t done;
    sem_init(&done, 0, 0);
    for (int number = 0; number < 200; number++) {
        CHECK_OK(threads_submit(exhaust_on_pool, &done));
        sem_wait(&done);
    }
}

static void an_arena_releases_newest_first(void)
{
    struct arena arena = {0};
    memset(undone, 0, sizeof undone);
    for (const char *letter = "abc"; *letter; letter++)
        arena_defer(&arena, record, memcpy(arena_alloc(&arena, 5000, 1), letter, 1));
    arena_free(&arena);
    arena_free(&arena);
    CHECK_TEXT(undone, "cba");
}

static void locks_in_the_wrong_order_abort(void)
{
    int status;
    pid_t child = fork();
    if (child == 0) {
        close(STDERR_FILENO);
        lock_take(&inner);
        lock_take(&outer);
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
}

const struct test TESTS[] = {
    TEST(locks_in_the_wrong_order_abort),
    TEST(an_arena_releases_newest_first),
    TEST(a_jump_undoes_what_followed_the_innermost_guard),
    TEST(a_loop_waits_for_its_tasks_and_then_jumps),
    TEST(a_submitted_task_can_report_it),
    {NULL},
};

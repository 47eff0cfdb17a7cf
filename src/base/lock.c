#include "base/lock.h"

#include <assert.h>
#include <errno.h>
#include <stddef.h>

#include "base/unwind.h"

enum { MOST_HELD = 32 };

/* The locks that this thread holds, in the order in which it took them. */
static _Thread_local struct {
    struct lock *at[MOST_HELD];
    size_t count;
} held;

/* Whether every other lock that this thread holds ranks before the given one. */
__attribute__((unused)) static bool keeps_order(const struct lock *lock, const struct lock *except)
{
    for (size_t i = 0; i < held.count; i++)
        if (held.at[i] != except && held.at[i]->rank >= lock->rank)
            return false;
    return true;
}

static void unlock(struct lock *lock)
{
    size_t after = held.count;
    while (after > 0 && held.at[after - 1] != lock)
        after--;
    assert(after > 0);
    for (; after < held.count; after++)
        held.at[after - 1] = held.at[after];
    held.count--;
    pthread_mutex_unlock(&lock->mutex);
}

static void abandon(void *thing)
{
    struct lock *lock = thing;
    if (lock->repair)
        lock->repair(lock->repaired);
    unlock(lock);
}

static void note_taken(struct lock *lock)
{
    assert(lock->rank != LOCK_UNRANKED && held.count < MOST_HELD);
    held.at[held.count++] = lock;
    unwind_push(abandon, lock);
}

void lock_init(struct lock *lock, enum lock_rank rank)
{
    *lock = (struct lock){.rank = rank};
    pthread_mutex_init(&lock->mutex, NULL);
}

void lock_set_repair(struct lock *lock, void (*repair)(void *), void *thing)
{
    lock->repair = repair;
    lock->repaired = thing;
}

void lock_destroy(struct lock *lock)
{
    pthread_mutex_destroy(&lock->mutex);
}

void lock_take(struct lock *lock)
{
    assert(keeps_order(lock, NULL));
    pthread_mutex_lock(&lock->mutex);
    note_taken(lock);
}

bool lock_try(struct lock *lock)
{
    if (pthread_mutex_trylock(&lock->mutex) != 0)
        return false;
    note_taken(lock);
    return true;
}

void lock_release(struct lock *lock)
{
    unwind_pop(abandon, lock);
    unlock(lock);
}

void lock_wait(struct lock *lock, pthread_cond_t *condition)
{
    assert(keeps_order(lock, lock));
    pthread_cond_wait(condition, &lock->mutex);
}

bool lock_wait_until(struct lock *lock, pthread_cond_t *condition, int64_t deadline_ns)
{
    struct timespec deadline = {.tv_sec = deadline_ns / 1000000000, .tv_nsec = deadline_ns % 1000000000};
    assert(keeps_order(lock, lock));
    return pthread_cond_timedwait(condition, &lock->mutex, &deadline) != ETIMEDOUT;
}

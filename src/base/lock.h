/* Mutexes with one order for the whole program. A thread may wait only for a lock that ranks after every lock that it
 * holds, which rules out a deadlock among them. Each lock_take asserts this. A lock is also released
 * when memory runs out (see unwind.h). */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

/* The lock order, outermost first. */
enum lock_rank {
    LOCK_UNRANKED, /* The lock was never initialized. */

    LOCK_DRAFT,   /* A file that is being written, for the length of a write or a commit. */
    LOCK_PRIVACY, /* The permissions that a mount's sources allow. */
    LOCK_INODES,  /* A mount's tables of inodes, handles and hints. */

    LOCK_STEP,       /* One step of a run, while its checkpoint is opened or closed. */
    LOCK_STEPS,      /* The table of a run's steps. */
    LOCK_CHECKPOINT, /* A checkpoint's cached views. */
    LOCK_OVERLAY,    /* An overlay's database, for the length of a transaction. */
    LOCK_VIEW,       /* A view's cached plans. */
    LOCK_COPY,       /* The files that a copy has yet to write. */
    LOCK_READ_AHEAD, /* The blocks that were read ahead for one open file. */
    LOCK_PIECES,     /* The loading of a tensor's pieces. */
    LOCK_INDEX,      /* An index's database. */
    LOCK_PRUNING,    /* The removal of the indexes of deleted checkpoints. */
    LOCK_FINDINGS,   /* What an audit has found so far. */
    LOCK_METER,      /* The progress line of a command. */

    LOCK_SPILL,        /* The end of the temporary file of decompressed data. */
    LOCK_UNPACK_CACHE, /* The cache of decompressed data. */
    LOCK_RUNS,         /* The cache of what run folders hold. */
    LOCK_PROBLEMS,     /* A list of problems. */
    LOCK_DESCRIPTORS,  /* The cache of open files. */
    LOCK_WATCHES,      /* The watches for writes to files. */
    LOCK_SLABS,        /* The spare read buffers. */
    LOCK_LOOP,         /* One parallel_for. */
    LOCK_POOL,         /* The queue of the thread pool. */
};

struct lock {
    pthread_mutex_t mutex;
    enum lock_rank rank;
    void (*repair)(void *);
    void *repaired;
};

#define LOCK_INITIALIZER(its_rank)                             \
    {                                                          \
        .mutex = PTHREAD_MUTEX_INITIALIZER, .rank = (its_rank) \
    }

void lock_init(struct lock *lock, enum lock_rank rank);
/* If the holder runs out of memory, repair(thing) is called before the lock is released, to make valid again what the
 * lock guards. It must not allocate. */
void lock_set_repair(struct lock *lock, void (*repair)(void *), void *thing);
void lock_destroy(struct lock *lock);

void lock_take(struct lock *lock);
/* Takes the lock only if it is free. Since this never waits, it may go against the order. */
bool lock_try(struct lock *lock);
/* The thread that took a lock releases it. Locks may be released in any order. */
void lock_release(struct lock *lock);

/* Releases the lock until the condition is signalled, and takes it again. It may return early, so call it in a loop. */
void lock_wait(struct lock *lock, pthread_cond_t *condition);
/* Like lock_wait, but returns false once wall_clock_ns() has reached the deadline. */
bool lock_wait_until(struct lock *lock, pthread_cond_t *condition, int64_t deadline_ns);

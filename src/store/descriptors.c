#include "store/descriptors.h"

#include <assert.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/checked.h"
#include "base/lock.h"
#include "base/unwind.h"
#include "store/storage.h"

enum { MOST_OPEN = 4096 };

/* A descriptor counts as taken from before it is opened until after it is closed, since both can be slow and happen
 * outside the lock. */
static struct {
    struct lock lock;
    pthread_cond_t changed;
    TAILQ_HEAD(, descriptor) idle; /* Open and not pinned, least recently used first. */
    size_t taken;
} cache = {
    .lock = LOCK_INITIALIZER(LOCK_DESCRIPTORS),
    .changed = PTHREAD_COND_INITIALIZER,
    .idle = TAILQ_HEAD_INITIALIZER(cache.idle),
};

static _Thread_local bool has_pin;

size_t descriptors_budget(void)
{
    static atomic_size_t budget;
    if (!budget) {
        struct rlimit limit = {.rlim_cur = 1024};
        getrlimit(RLIMIT_NOFILE, &limit);
        budget = limit.rlim_cur < 2 ? 1 : min_u64(limit.rlim_cur / 2, MOST_OPEN);
    }
    return budget;
}

/* Returns the descriptor, or a negated errno value. */
static int open_for_reading(const char *path)
{
    const int flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY; /* A FIFO put in its place must not block. */
    int64_t started = monotonic_ns();
    int fd = open(path, flags | O_NOATIME);
    if (fd < 0 && errno == EPERM)
        fd = open(path, flags);
    fd = fd < 0 ? -errno : fd;
    storage_note_call(started, 0);
    return fd;
}

/* Closes an idle descriptor outside the lock. The caller inherits its share of the budget. */
static void evict_locked(struct descriptor *descriptor)
{
    int fd = descriptor->fd;
    TAILQ_REMOVE(&cache.idle, descriptor, idle);
    descriptor->state = DESCRIPTOR_CLOSED;
    lock_release(&cache.lock);
    close(fd);
    lock_take(&cache.lock);
}

/* Takes one share of the budget, waiting if `most` are taken and all of them are in use. */
static void take_share_locked(size_t most)
{
    while (cache.taken >= most && TAILQ_EMPTY(&cache.idle))
        lock_wait(&cache.lock, &cache.changed);
    if (cache.taken < most)
        cache.taken++;
    else
        evict_locked(TAILQ_FIRST(&cache.idle));
}

/* EMFILE means that the rest of the process has taken more than its half. The cache then makes do with what it has. */
static int open_locked(struct descriptor *descriptor, const char *path)
{
    int fd = -EMFILE;
    descriptor->state = DESCRIPTOR_OPENING;
    for (size_t most = descriptors_budget(); fd == -EMFILE && most > 0; most = cache.taken) {
        take_share_locked(most);
        lock_release(&cache.lock);
        fd = open_for_reading(path);
        lock_take(&cache.lock);
        cache.taken -= fd < 0;
        pthread_cond_broadcast(&cache.changed);
    }
    descriptor->state = fd < 0 ? DESCRIPTOR_CLOSED : DESCRIPTOR_OPEN;
    descriptor->fd = fd;
    return fd < 0 ? -fd : 0;
}

static void unpin(void *thing)
{
    struct descriptor *descriptor = thing;
    has_pin = false;
    lock_take(&cache.lock);
    assert(descriptor->pins > 0);
    if (--descriptor->pins == 0) {
        TAILQ_INSERT_TAIL(&cache.idle, descriptor, idle);
        pthread_cond_broadcast(&cache.changed);
    }
    lock_release(&cache.lock);
}

int descriptor_pin(struct descriptor *descriptor, const char *path)
{
    int cause = 0;
    assert(!has_pin);
    lock_take(&cache.lock);
    while (descriptor->state == DESCRIPTOR_OPENING)
        lock_wait(&cache.lock, &cache.changed);
    if (descriptor->state == DESCRIPTOR_CLOSED)
        cause = open_locked(descriptor, path);
    else if (descriptor->pins == 0)
        TAILQ_REMOVE(&cache.idle, descriptor, idle);
    descriptor->pins += !cause;
    lock_release(&cache.lock);
    has_pin = !cause;
    if (has_pin)
        unwind_push(unpin, descriptor);
    return cause;
}

void descriptor_unpin(struct descriptor *descriptor)
{
    unwind_pop(unpin, descriptor);
    unpin(descriptor);
}

void descriptor_close(struct descriptor *descriptor)
{
    lock_take(&cache.lock);
    assert(descriptor->pins == 0);
    if (descriptor->state == DESCRIPTOR_OPEN) {
        evict_locked(descriptor);
        cache.taken--;
        pthread_cond_broadcast(&cache.changed);
    }
    lock_release(&cache.lock);
}

#include "store/watch.h"

#include <stdio.h>
#include <sys/inotify.h>
#include <unistd.h>

#include "base/lock.h"
#include "base/map.h"
#include "base/memory.h"

/* A user's programs share one allowance of watches, which can be as small as 8,192. */
enum { MOST_WATCHES = 4096 };

struct watch_key {
    char text[12];
};

/* The kernel gives one watch to each inode, so several files may share this. */
struct watch {
    int number, users;
    bool saw_write;
    unsigned overflows; /* How many there had been when it started. */
    struct watch_key key;
};

static struct {
    struct lock lock;
    int fd; /* It is set before there are threads. */
    struct map by_number;
    unsigned overflows; /* Each one has lost events. */
} watches = {.lock = LOCK_INITIALIZER(LOCK_WATCHES), .fd = -1};

static struct watch_key key_of(int number)
{
    struct watch_key key;
    snprintf(key.text, sizeof key.text, "%d", number);
    return key;
}

static void read_events_locked(void)
{
    _Alignas(struct inotify_event) char events[4096];
    for (ssize_t length; (length = read(watches.fd, events, sizeof events)) > 0;) {
        for (const char *at = events; at < events + length;) {
            const struct inotify_event *event = (const void *)at;
            struct watch *watch = map_get(&watches.by_number, key_of(event->wd).text);
            if (watch && event->mask & (IN_MODIFY | IN_CLOSE_WRITE))
                watch->saw_write = true;
            watches.overflows += (event->mask & IN_Q_OVERFLOW) != 0;
            at += sizeof *event + event->len;
        }
    }
}

void watches_enable(void)
{
    if (watches.fd < 0)
        watches.fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
}

/* A write through a mapping shows only when the writer closes the file. The first event ends the kernel's watch. */
static struct watch *start_locked(const char *path)
{
    int number = inotify_add_watch(watches.fd, path, IN_MODIFY | IN_CLOSE_WRITE | IN_ONESHOT);
    if (number < 0)
        return NULL;
    struct watch *watch = map_get(&watches.by_number, key_of(number).text);
    if (!watch) {
        watch = xmalloc(sizeof *watch);
        *watch = (struct watch){.number = number, .overflows = watches.overflows, .key = key_of(number)};
        map_put(&watches.by_number, watch->key.text, watch);
    }
    watch->users++;
    return watch;
}

struct watch *watch_start(const char *path)
{
    if (watches.fd < 0)
        return NULL;
    lock_take(&watches.lock);
    struct watch *watch = watches.by_number.count < MOST_WATCHES ? start_locked(path) : NULL;
    lock_release(&watches.lock);
    return watch;
}

bool watch_saw_write(struct watch *watch)
{
    if (!watch)
        return false;
    lock_take(&watches.lock);
    read_events_locked();
    bool saw_write = watch->saw_write || watch->overflows != watches.overflows;
    lock_release(&watches.lock);
    return saw_write;
}

void watch_end(struct watch *watch)
{
    if (!watch)
        return;
    lock_take(&watches.lock);
    if (--watch->users == 0) {
        inotify_rm_watch(watches.fd, watch->number);
        map_remove(&watches.by_number, watch->key.text);
        free(watch);
        read_events_locked(); /* The removal is an event too, and the queue must not fill up with those. */
    }
    lock_release(&watches.lock);
}

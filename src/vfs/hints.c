#include "vfs/hints.h"

#include <signal.h>

#include "vfs/inodes.h"

/* The count of removals is low because each holds on to a value. */
static const struct {
    size_t most;
    int64_t seconds;
} LIMITS[HINT_KINDS] = {
    [HINT_ABSENT] = {.most = 1024, .seconds = 10},
    [HINT_REMOVED] = {.most = 64, .seconds = 10},
    [HINT_REOPEN] = {.most = 4096, .seconds = 60},
    [HINT_HEADER] = {.most = 1024, .seconds = 3600},
};

struct hint_record {
    TAILQ_ENTRY(hint_record) queue;
    char *key; /* It is the thread's id, a space and the path. */
    pid_t thread;
    struct hint hint;
};

void hints_init(struct hints *hints)
{
    for (int kind = 0; kind < HINT_KINDS; kind++)
        TAILQ_INIT(&hints->queues[kind].records);
}

static struct hint_record *find_record(struct hints *hints, pid_t thread, const char *path)
{
    if (hints->by_key.count == 0)
        return NULL;
    char *key = xformat("%d %s", thread, path);
    struct hint_record *record = map_get(&hints->by_key, key);
    free(key);
    return record;
}

/* Returns the record, which may be NULL. */
static struct hint_record *detach(struct hints *hints, struct hint_record *record)
{
    if (record) {
        map_remove(&hints->by_key, record->key);
        TAILQ_REMOVE(&hints->queues[record->hint.kind].records, record, queue);
        hints->queues[record->hint.kind].count--;
    }
    return record;
}

static struct hint unwrap(struct hint_record *record)
{
    if (!record)
        return (struct hint){.kind = HINT_NONE};
    struct hint hint = record->hint;
    free(record->key);
    free(record);
    inode_take_back(hint.draft);
    return hint;
}

void hints_free(struct hints *hints)
{
    for (int kind = 0; kind < HINT_KINDS; kind++) {
        for (struct hint_record *record = TAILQ_FIRST(&hints->queues[kind].records), *next; record; record = next) {
            next = TAILQ_NEXT(record, queue);
            struct hint hint = unwrap(record);
            inode_hand_over(hint.draft);
            reader_drop(hint.removed);
        }
    }
    map_free(&hints->by_key);
}

void hint_release(struct hint *hint)
{
    inode_unuse(hint->draft);
    reader_drop(hint->removed);
}

static void cancel(struct hint_record *record)
{
    if (record && record->hint.is_kept)
        node_note(&record->hint.removed->node, record->hint.removed->path,
                  "was not removed: a saved value, or one rank's part, can only be replaced");
    struct hint hint = unwrap(record);
    hint_release(&hint);
}

void hint_put(struct vfs *vfs, pid_t thread, const char *path, struct hint hint)
{
    struct hint_record *record = xmalloc(sizeof *record);
    *record = (struct hint_record){.key = xformat("%d %s", thread, path), .thread = thread, .hint = hint};
    record->hint.made_ns = monotonic_ns();
    lock_take(&vfs->lock);
    struct hint_record *earlier = detach(&vfs->hints, map_get(&vfs->hints.by_key, record->key));
    map_put(&vfs->hints.by_key, record->key, record);
    TAILQ_INSERT_TAIL(&vfs->hints.queues[hint.kind].records, record, queue);
    vfs->hints.queues[hint.kind].count++;
    inode_hand_over(hint.draft);
    lock_release(&vfs->lock);
    cancel(earlier);
}

const struct hint *hint_find_locked(struct vfs *vfs, pid_t thread, const char *path)
{
    const struct hint_record *record = find_record(&vfs->hints, thread, path);
    return record ? &record->hint : NULL;
}

static struct hint_record *take_record(struct vfs *vfs, pid_t thread, const char *path)
{
    lock_take(&vfs->lock);
    struct hint_record *record = detach(&vfs->hints, find_record(&vfs->hints, thread, path));
    lock_release(&vfs->lock);
    return record;
}

struct hint hint_take(struct vfs *vfs, pid_t thread, const char *path)
{
    return unwrap(take_record(vfs, thread, path));
}

void hint_cancel(struct vfs *vfs, pid_t thread, const char *path)
{
    cancel(take_record(vfs, thread, path));
}

/* The exit of a thread without an id cannot be seen, so its hints last only a short time. */
static bool is_outdated(const struct hint_record *record)
{
    enum { UNSEEN_SECONDS = 10 };
    int64_t seconds = (monotonic_ns() - record->hint.made_ns) / 1000000000;
    if (!record->thread)
        return seconds >= UNSEEN_SECONDS;
    return seconds >= LIMITS[record->hint.kind].seconds || (kill(record->thread, 0) < 0 && errno == ESRCH);
}

static struct hint_record *take_expired(struct vfs *vfs)
{
    struct hint_record *expired = NULL;
    lock_take(&vfs->lock);
    for (int kind = 0; !expired && kind < HINT_KINDS; kind++) {
        struct hint_record *oldest = TAILQ_FIRST(&vfs->hints.queues[kind].records);
        if (oldest && (vfs->hints.queues[kind].count > LIMITS[kind].most || is_outdated(oldest)))
            expired = detach(&vfs->hints, oldest);
    }
    lock_release(&vfs->lock);
    return expired;
}

void hints_expire(struct vfs *vfs)
{
    for (struct hint_record *record; (record = take_expired(vfs));)
        cancel(record);
}

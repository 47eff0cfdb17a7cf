/* Some operations take several requests, of which a later one must know about an earlier. A hint records what one
 * thread has just done with one path. It ends when it is used, when the thread exits, or after a while. */
#pragma once

#include <sys/queue.h>

#include "tree/reader.h"

struct vfs;

enum hint_kind {
    HINT_NONE,
    HINT_ABSENT,  /* The thread was told that a state is missing, and may now create it with O_EXCL. */
    HINT_REMOVED, /* The thread removed a file, and may now create it with O_EXCL. */
    HINT_REOPEN,  /* The thread's open was sent back with ESTALE, and must come again to `draft`. */
    HINT_HEADER,  /* The thread closed `draft` after a .npy header, and will open it again for the data. */
    HINT_KINDS,
};

struct hint {
    enum hint_kind kind;
    int64_t made_ns;        /* hint_put sets this. */
    struct inode *draft;    /* The hint is one of this inode's users. */
    bool among_writers;     /* For HINT_ABSENT: other files were being written at the time. */
    bool is_kept;           /* For HINT_REMOVED: the file cannot be removed, only replaced. */
    struct reader *removed; /* For HINT_REMOVED: the file as it was. Holding it open keeps its value on the disk. */
};

/* All of it is under `vfs->lock`. */
struct hints {
    struct map by_key;
    struct hint_queue {
        TAILQ_HEAD(, hint_record) records; /* The oldest is first. */
        size_t count;
    } queues[HINT_KINDS];
};

void hints_init(struct hints *hints);
/* It leaves the drafts to vfs_free. */
void hints_free(struct hints *hints);

/* Takes over what the hint holds, and ends any earlier hint for the same thread and path. */
void hint_put(struct vfs *vfs, pid_t thread, const char *path, struct hint hint);
/* NULL if there is none. It needs `vfs->lock`, and the result is valid under it. */
const struct hint *hint_find_locked(struct vfs *vfs, pid_t thread, const char *path);
/* Removes a hint, whose kind is HINT_NONE if there was none. The caller passes it to hint_release. */
struct hint hint_take(struct vfs *vfs, pid_t thread, const char *path);
void hint_release(struct hint *hint);
/* Ends a hint, if there is one, because what it expected did not happen. */
void hint_cancel(struct vfs *vfs, pid_t thread, const char *path);
/* Cancels the oldest hints while they are too old or too many, or their threads have exited. */
void hints_expire(struct vfs *vfs);

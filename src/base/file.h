/* Files that are only ever read. Descriptors come from one bounded cache for the process, and every read is
 * followed by a test that the file is still the one first seen. All of this is safe from any thread. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "base/buffer.h"
#include "base/threads.h"

/* What identifies a version of a file on every machine that shares it. size is -1 where there is no file. */
struct stamp {
    int64_t size, mtime_ns, ctime_ns;
};

struct file {
    char *path;
    const char *name; /* the end of `path` that messages show */
    size_t number;    /* its place in a fileset */
    uint64_t serial;  /* never given to another file of this process */
    bool vital;       /* it holds weights or states, or describes them */
    bool unpacked;    /* it stands for bytes that were decompressed */
    struct stamp stamp;
    _Atomic(char *) fault; /* why nothing in it can be used; NULL while it is sound */
    atomic_bool faltered;  /* the system has refused an open or a read, which may not happen again */

    /* The rest belongs to the cache. */
    struct stat seen;
    int fd, pins;
    bool adopted;
    struct file *newer, *older;
};

/* A range of a file. */
struct window {
    struct file *file;
    uint64_t offset, length;
};

/* Takes the stamp of folder/name, or of name alone if folder is NULL. An absent file has a fault. */
struct file *file_new(const char *folder, const char *name) NEVER_NULL;
/* Wraps a descriptor that the caller goes on owning and may write to. */
struct file *file_adopt(int fd, const char *name) NEVER_NULL;
void file_free(struct file *file);

/* Whether what is at its path now has the stamp that was taken. */
bool file_is_as_stamped(const struct file *file);
/* From now on every read fails with this reason, unless an earlier one stands. */
void file_condemn(struct file *file, const char *format, ...) PRINTF_LIKE(2);
/* Fails with the file's fault, if it has one. */
int file_check(const struct file *file, struct error *err);

/* Bytes read between pin and unpin may be used only if unpin succeeds too. `rc` is passed through if negative. */
int file_pin(struct file *file, struct error *err);
int file_unpin(struct file *file, int rc, struct error *err);
/* Reads in full or fails. Changes the vectors. */
int file_read_pinned(struct file *file, uint64_t offset, struct iovec *vectors, int count, struct error *err);

/* Whether recent reads have waited on storage, so that more of them at once would help. */
bool storage_is_slow(void);
/* How many threads a job that reads a lot should use. */
size_t storage_width(void);
/* Like parallel_for at that width, which it widens if the storage turns out to be slow. Workers are below MOST_THREADS.
 */
int storage_for(size_t count, parallel_task *task, void *context, struct error *err);
/* For measuring: one read at a time, whatever the storage. */
void storage_forbid_overlap(void);

struct window window_whole(struct file *file);
/* False if the part does not lie within the window. */
bool window_part(struct window whole, uint64_t offset, uint64_t length, struct window *part);
/* For headers: a few bytes may come from an earlier read, and so not show that the file has changed since. */
int window_read(struct window window, uint64_t offset, void *bytes, size_t length, struct error *err);
/* For data. The range must lie within the window. */
int window_read_afresh(struct window window, uint64_t offset, void *bytes, size_t length, struct error *err);
/* Appends a text file's contents as plain UTF-8. */
int window_read_text(struct window window, struct buffer *text, struct error *err);

int64_t timespec_ns(struct timespec time);

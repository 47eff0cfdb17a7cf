/* Files that are only ever read. Descriptors come from one bounded cache for the process, and every read is
 * followed by a test that the file is still the one first seen. All of this is safe from any thread. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "base/memory.h"
#include "store/storage.h"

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

int64_t timespec_ns(struct timespec time);

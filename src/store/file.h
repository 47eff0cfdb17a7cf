/* Files that are only ever read. All of this is safe from any thread.
 *
 * Every read is followed by a test that the file is still the one first seen. A new size or mtime means that it has
 * changed. A new ctime alone comes from a chmod or a new hard link, but also from a rewrite whose mtime was put back.
 * It is accepted only if the inode is the same, no watch has seen a write, and samples of earlier reads are intact. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "base/memory.h"
#include "store/descriptors.h"
#include "store/storage.h"

/* What identifies a version of a file on every machine that shares it. size is -1 where there is no file. */
struct stamp {
    int64_t size, mtime_ns, ctime_ns;
};

/* The digest of a few bytes that were read. The length is stored last, and is 0 while there is no sample. */
struct read_sample {
    uint64_t offset;
    uint32_t digest;
    _Atomic uint32_t length;
};

enum { READ_SAMPLES = 16 };

struct file {
    char *path;
    const char *name; /* The end of `path`, which messages show. */
    size_t number;    /* Its position in a fileset. */
    uint64_t serial;  /* No other file of this process ever has the same. */
    bool vital;       /* It holds weights or states, or describes them. */
    struct stamp stamp;
    _Atomic(char *) fault; /* Why nothing in it can be used, or NULL while it is sound. */
    atomic_bool faltered;  /* The system has refused an open or a read, which may not happen again. */

    bool adopted; /* Its descriptor is the caller's, and is `fd`. */
    int fd;

    /* These are set if it stands for what compressed data unpacks to. It is then adopted, and has no descriptor. */
    struct stream *stream;
    int (*read_stream)(struct file *file, uint64_t offset, void *bytes, size_t length, struct error *err);

    /* These are private to nearby.c. */
    _Atomic(struct nearby *) nearby;
    atomic_uint small_reads;

    /* The rest is private to file.c. */
    struct descriptor descriptor;
    struct watch *watch;
    ino_t inode;
    _Atomic int64_t accepted_ctime_ns;
    _Atomic uint64_t reads;
    struct read_sample samples[READ_SAMPLES]; /* Of the 1st, 2nd, 4th, 8th... read. */
};

/* Takes the stamp of folder/name, or of name alone if folder is NULL. An absent file has a fault. */
struct file *file_new(const char *folder, const char *name) NEVER_NULL;
/* Wraps a descriptor that the caller goes on owning and may write to. */
struct file *file_adopt(int fd, const char *name) NEVER_NULL;
void file_free(struct file *file);

/* Whether what is at its path now has the stamp that was taken. */
bool file_is_as_stamped(const struct file *file);
/* The same, but a new ctime is accepted as it is after a read. */
bool file_is_unchanged(struct file *file);
/* From now on every read fails with this reason, unless an earlier one stands. */
void file_condemn(struct file *file, const char *format, ...) PRINTF_LIKE(2);
/* Fails with the file's fault, if it has one. */
int file_check(const struct file *file, struct error *err);

/* Bytes read between pin and unpin may be used only if unpin succeeds too. `rc` is passed through if negative.
 * A thread has at most one file pinned at a time. */
int file_pin(struct file *file, struct error *err);
int file_unpin(struct file *file, int rc, struct error *err);
/* Reads in full or fails. Changes the vectors. */
int file_read_pinned(struct file *file, uint64_t offset, struct iovec *vectors, int count, struct error *err);

int64_t timespec_ns(struct timespec time);

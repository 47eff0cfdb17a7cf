#include "store/file.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/checked.h"
#include "store/nearby.h"
#include "store/watch.h"

enum { SAMPLE_BYTES = 4096 };

int64_t timespec_ns(struct timespec time)
{
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec); /* Absurd dates may wrap. */
}

static struct stamp stamp_of(const struct stat *status)
{
    return (struct stamp){status->st_size, timespec_ns(status->st_mtim), timespec_ns(status->st_ctim)};
}

static struct file *allocate(void)
{
    static _Atomic uint64_t serial;
    struct file *file = xcalloc(1, sizeof *file);
    file->serial = ++serial;
    return file;
}

static void explain_absence(struct file *file, int cause)
{
    struct stat status;
    if (cause == ENOMEM)
        out_of_memory();
    if (cause != EACCES && lstat(file->path, &status) == 0)
        file_condemn(file, "is a dangling link; fetch what it points to");
    else if (cause == ENOENT)
        file_condemn(file, "is missing; restore it from a copy");
    else
        file_condemn(file, "cannot be opened: %s", strerror(cause));
}

struct file *file_new(const char *folder, const char *name)
{
    struct file *file = allocate();
    struct stat status;
    file->path = folder ? xformat("%s/%s", folder, name) : xstrdup(name);
    file->name = file->path + strlen(file->path) - strlen(name);
    file->fd = -1;
    file->stamp.size = -1;
    if (stat(file->path, &status) < 0) {
        explain_absence(file, errno);
    } else if (!S_ISREG(status.st_mode)) {
        file_condemn(file, "is not a regular file");
    } else {
        file->watch = watch_start(file->path);
        file->stamp = stamp_of(&status);
        file->inode = status.st_ino;
        file->accepted_ctime_ns = file->stamp.ctime_ns;
    }
    return file;
}

struct file *file_adopt(int fd, const char *name)
{
    struct file *file = allocate();
    struct stat status;
    file->name = file->path = xstrdup(name);
    file->fd = fd;
    file->adopted = true;
    if (fstat(fd, &status) == 0)
        file->stamp = stamp_of(&status);
    return file;
}

void file_free(struct file *file)
{
    if (!file)
        return;
    descriptor_close(&file->descriptor);
    nearby_free(file->nearby);
    watch_end(file->watch);
    free(file->fault);
    free(file->path);
    free(file);
}

bool file_is_as_stamped(const struct file *file)
{
    struct stat status;
    struct stamp now =
        stat(file->path, &status) == 0 && S_ISREG(status.st_mode) ? stamp_of(&status) : (struct stamp){-1};
    return memcmp(&now, &file->stamp, sizeof now) == 0;
}

void file_condemn(struct file *file, const char *format, ...)
{
    char reason[512];
    va_list args;
    va_start(args, format);
    vsnprintf(reason, sizeof reason, format, args);
    va_end(args);
    char *none = NULL, *fault = xstrdup(reason);
    if (!atomic_compare_exchange_strong(&file->fault, &none, fault))
        free(fault);
}

int file_check(const struct file *file, struct error *err)
{
    const char *fault = file->fault;
    return fault ? fail_file(err, EIO, file->name, "%s", fault) : 0;
}

int file_pin(struct file *file, struct error *err)
{
    if (file_check(file, err) < 0)
        return -1;
    int cause = file->adopted ? 0 : descriptor_pin(&file->descriptor, file->path);
    if (!cause)
        return 0;
    file->faltered = true;
    if (cause == ENOENT)
        return fail_file(err, EIO, file->name, "was deleted after the checkpoint was opened");
    return fail_file(err, cause, file->name, "cannot be opened: %s", strerror(cause));
}

/* The end of a read is sampled, since its start is more often a header that every save has alike. */
static void take_sample(struct file *file, uint64_t offset, const char *bytes, size_t length)
{
    uint64_t number = atomic_fetch_add_explicit(&file->reads, 1, memory_order_relaxed) + 1;
    if (number & (number - 1) || number >> READ_SAMPLES)
        return;
    struct read_sample *sample = &file->samples[__builtin_ctzll(number)];
    size_t kept = min_u64(length, SAMPLE_BYTES);
    sample->offset = offset + length - kept;
    sample->digest = (uint32_t)XXH3_64bits(bytes + length - kept, kept);
    sample->length = (uint32_t)kept;
}

static bool samples_are_intact(const struct file *file)
{
    char bytes[SAMPLE_BYTES];
    for (const struct read_sample *sample = file->samples; sample < file->samples + READ_SAMPLES; sample++) {
        uint32_t length = sample->length;
        if (length && (pread(file->descriptor.fd, bytes, length, (off_t)sample->offset) != (ssize_t)length ||
                       (uint32_t)XXH3_64bits(bytes, length) != sample->digest))
            return false;
    }
    return true;
}

/* The file must be pinned. */
static bool has_first_contents(struct file *file, const struct stat *status)
{
    struct stamp now = stamp_of(status);
    if (now.size != file->stamp.size || now.mtime_ns != file->stamp.mtime_ns)
        return false;
    if (now.ctime_ns == file->accepted_ctime_ns)
        return true;
    if (status->st_ino != file->inode || watch_saw_write(file->watch) || !samples_are_intact(file))
        return false;
    file->accepted_ctime_ns = now.ctime_ns;
    return true;
}

bool file_is_unchanged(struct file *file)
{
    struct stat status;
    if (file_is_as_stamped(file))
        return true;
    if (stat(file->path, &status) < 0 || descriptor_pin(&file->descriptor, file->path) != 0)
        return false;
    bool unchanged = has_first_contents(file, &status);
    descriptor_unpin(&file->descriptor);
    return unchanged;
}

int file_unpin(struct file *file, int rc, struct error *err)
{
    if (file->adopted)
        return rc;
    struct stat status;
    int cause = fstat(file->descriptor.fd, &status) < 0 ? errno : 0;
    bool changed = !cause && !has_first_contents(file, &status);
    descriptor_unpin(&file->descriptor);
    if (cause)
        return fail_file(err, cause, file->name, "cannot be examined: %s", strerror(cause));
    if (!changed)
        return rc;
    file_condemn(file, "changed after the checkpoint was opened; mount it again to read the new contents");
    return file_check(file, err);
}

int file_read_pinned(struct file *file, uint64_t offset, struct iovec *vectors, int count, struct error *err)
{
    int fd = file->adopted ? file->fd : file->descriptor.fd;
    for (; file->stream && count > 0; offset += vectors->iov_len, vectors++, count--)
        if (file->read_stream(file, offset, vectors->iov_base, vectors->iov_len, err) < 0)
            return -1;
    while (count > 0 && vectors->iov_len > 0) {
        int64_t started = monotonic_ns();
        ssize_t got = count == 1 ? pread(fd, vectors->iov_base, vectors->iov_len, (off_t)offset)
                                 : preadv(fd, vectors, count, (off_t)offset);
        if (got < 0 && errno == EINTR)
            continue;
        if (got < 0) {
            file->faltered = true;
            return fail_file(err, EIO, file->name, "cannot be read at byte %" PRIu64 ": %s", offset, strerror(errno));
        }
        if (got == 0)
            return fail_file(err, EIO, file->name, "is cut short at %" PRId64 " bytes; restore it from a copy",
                             file->stamp.size);
        size_t left = (size_t)got;
        storage_note_call(started, left);
        take_sample(file, offset, vectors->iov_base, min_u64(left, vectors->iov_len));
        offset += left;
        for (; count > 0 && left >= vectors->iov_len; vectors++, count--)
            left -= vectors->iov_len;
        if (count > 0) {
            vectors->iov_base = (char *)vectors->iov_base + left;
            vectors->iov_len -= left;
        }
    }
    return 0;
}

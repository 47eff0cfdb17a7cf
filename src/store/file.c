#include "store/file.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/checked.h"
#include "base/limits.h"
#include "base/lock.h"
#include "base/text.h"
#include "base/threads.h"

/* Open files that nobody has pinned, in order of use. */
static struct {
    struct lock lock;
    struct file *newest, *oldest;
    size_t open, most;
} cache = {.lock = LOCK_INITIALIZER(LOCK_DESCRIPTORS)};

int64_t timespec_ns(struct timespec time)
{
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec); /* absurd dates may wrap */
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

struct file *file_new(const char *folder, const char *name)
{
    struct file *file = allocate();
    file->path = folder ? xformat("%s/%s", folder, name) : xstrdup(name);
    file->name = file->path + strlen(file->path) - strlen(name);
    file->fd = -1;
    file->stamp.size = -1;
    if (stat(file->path, &file->seen) < 0) {
        int cause = errno;
        if (lstat(file->path, &file->seen) == 0)
            file_condemn(file, "is a dangling link; fetch what it points to");
        else if (cause == ENOENT)
            file_condemn(file, "is missing; restore it from a copy");
        else
            file_condemn(file, "cannot be opened: %s", strerror(cause));
    } else if (!S_ISREG(file->seen.st_mode)) {
        file_condemn(file, "is not a regular file");
    } else {
        file->stamp = stamp_of(&file->seen);
    }
    return file;
}

struct file *file_adopt(int fd, const char *name)
{
    struct file *file = allocate();
    file->name = file->path = xstrdup(name);
    file->fd = fd;
    file->adopted = true;
    if (fstat(fd, &file->seen) == 0)
        file->stamp = stamp_of(&file->seen);
    return file;
}

static void leave_idle_list(struct file *file)
{
    *(file->newer ? &file->newer->older : &cache.newest) = file->older;
    *(file->older ? &file->older->newer : &cache.oldest) = file->newer;
    file->newer = file->older = NULL;
}

static int take_idle_descriptor(struct file *file)
{
    int fd = file->fd;
    leave_idle_list(file);
    file->fd = -1;
    cache.open--;
    return fd;
}

void file_free(struct file *file)
{
    if (!file)
        return;
    lock_take(&cache.lock);
    int fd = file->fd >= 0 && !file->adopted ? take_idle_descriptor(file) : -1;
    lock_release(&cache.lock);
    if (fd >= 0)
        close(fd);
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

static size_t descriptor_budget(void)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 ? min_u64(limit.rlim_cur / 2, 4096) + 1 : 256;
}

static int open_for_reading(const char *path)
{
    const int flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY; /* a FIFO put in its place must not block */
    int64_t started = monotonic_ns();
    int fd = open(path, flags | O_NOATIME);
    if (fd < 0 && errno == EPERM)
        fd = open(path, flags);
    storage_note_call(started, 0);
    return fd;
}

int file_pin(struct file *file, struct error *err)
{
    if (file_check(file, err) < 0)
        return -1;
    if (file->adopted)
        return 0;
    lock_take(&cache.lock);
    bool is_open = file->fd >= 0;
    if (is_open && file->pins++ == 0)
        leave_idle_list(file);
    lock_release(&cache.lock);
    if (is_open)
        return 0;

    int fd = open_for_reading(file->path), spare = -1;
    if (fd < 0)
        file->faltered = true;
    if (fd < 0 && errno == ENOENT)
        return fail_file(err, EIO, file->name, "was deleted after the checkpoint was opened");
    if (fd < 0)
        return fail_file(err, errno, file->name, "cannot be opened: %s", strerror(errno));
    lock_take(&cache.lock);
    if (!cache.most)
        cache.most = descriptor_budget();
    if (file->fd >= 0) { /* another thread was quicker */
        spare = fd;
        if (file->pins == 0)
            leave_idle_list(file);
    } else {
        file->fd = fd;
        if (++cache.open > cache.most && cache.oldest)
            spare = take_idle_descriptor(cache.oldest);
    }
    file->pins++;
    lock_release(&cache.lock);
    if (spare >= 0)
        close(spare);
    return 0;
}

/* A new ctime alone may hide a rewrite whose mtime was put back, so it needs an innocent explanation. */
static bool still_the_same(struct stat *seen, const struct stat *now)
{
    if (now->st_size != seen->st_size || timespec_ns(now->st_mtim) != timespec_ns(seen->st_mtim))
        return false;
    if (timespec_ns(now->st_ctim) == timespec_ns(seen->st_ctim))
        return true;
    bool explained = now->st_nlink != seen->st_nlink || now->st_mode != seen->st_mode || now->st_uid != seen->st_uid ||
                     now->st_gid != seen->st_gid;
    if (!explained || now->st_ino != seen->st_ino)
        return false;
    *seen = *now;
    return true;
}

int file_unpin(struct file *file, int rc, struct error *err)
{
    if (file->adopted)
        return rc;
    struct stat now;
    bool known = fstat(file->fd, &now) == 0;
    if (!known)
        rc = fail_file(err, errno, file->name, "cannot be examined: %s", strerror(errno));
    lock_take(&cache.lock);
    bool changed = known && !still_the_same(&file->seen, &now);
    if (changed && fstat(file->fd, &now) == 0) /* another thread may have accepted a newer state meanwhile */
        changed = !still_the_same(&file->seen, &now);
    if (--file->pins == 0) {
        file->older = cache.newest;
        *(cache.newest ? &cache.newest->newer : &cache.oldest) = file;
        cache.newest = file;
    }
    lock_release(&cache.lock);
    if (!changed)
        return rc;
    file_condemn(file, "changed after the checkpoint was opened; mount it again to read the new contents");
    return file_check(file, err);
}

int file_read_pinned(struct file *file, uint64_t offset, struct iovec *vectors, int count, struct error *err)
{
    while (count > 0 && vectors->iov_len > 0) {
        int64_t started = monotonic_ns();
        ssize_t got = count == 1 ? pread(file->fd, vectors->iov_base, vectors->iov_len, (off_t)offset)
                                 : preadv(file->fd, vectors, count, (off_t)offset);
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

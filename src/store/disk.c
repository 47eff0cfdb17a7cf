#include "store/disk.h"

#include <fcntl.h>
#include <ftw.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/limits.h"
#include "base/text.h"

int disk_make_folders(const char *path, mode_t mode, struct error *err)
{
    if (mkdir(path, mode) == 0 || errno == EEXIST)
        return 0;
    if (errno == ENOENT && strchr(path, '/')) {
        char *parent = path_parent(path);
        int rc = disk_make_folders(parent, mode, err);
        free(parent);
        if (rc < 0 || mkdir(path, mode) == 0 || errno == EEXIST)
            return rc;
    }
    return fail_errno(err, "cannot make the folder %s", path);
}

static int remove_one(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    (void)status, (void)type, (void)walk;
    remove(path);
    return 0;
}

void disk_remove_tree(const char *path)
{
    nftw(path, remove_one, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

int disk_write(int fd, const void *bytes, size_t length, int64_t offset, const char *name, struct error *err)
{
    for (size_t done = 0; done < length;) {
        const char *next = (const char *)bytes + done;
        ssize_t count =
            offset < 0 ? write(fd, next, length - done) : pwrite(fd, next, length - done, offset + (off_t)done);
        if (count < 0 && errno != EINTR)
            return fail_errno(err, "cannot write %s", name);
        done += count > 0 ? (size_t)count : 0;
    }
    return 0;
}

int disk_sync(const char *path, struct error *err)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    int rc = fd < 0 || (fsync(fd) < 0 && errno != EINVAL) ? fail_errno(err, "cannot write %s", path) : 0;
    if (fd >= 0)
        close(fd);
    return rc;
}

int disk_open_scratch(const char *folder, struct error *err)
{
    int fd = open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    if (fd >= 0)
        return fd;
    char *path = xformat("%s/.ckptfs-XXXXXX", folder); /* Network file systems lack O_TMPFILE. */
    fd = mkostemp(path, O_CLOEXEC);
    if (fd < 0)
        error_set_errno(err, "cannot make a temporary file in %s", folder);
    else
        unlink(path);
    free(path);
    return fd;
}

int disk_read_text(const char *path, struct buffer *text, struct error *err)
{
    FILE *stream = fopen(path, "rbe");
    if (!stream && errno == ENOMEM)
        out_of_memory();
    if (!stream)
        return fail_errno(err, "%s", path);
    char block[16384];
    for (size_t got; text->length <= MAX_TEXT_BYTES && (got = fread(block, 1, sizeof block, stream));)
        buffer_add(text, block, got);
    int rc = ferror(stream) ? fail_errno(err, "%s", path) : 0;
    fclose(stream);
    if (text->length > MAX_TEXT_BYTES)
        return fail(err, EFBIG, "%s: is larger than the limit of %" PRIu64 " MiB for a text file", path,
                    MAX_TEXT_BYTES / MiB);
    text_decode(text);
    if (rc == 0 && strlen(buffer_text(text)) != text->length)
        return fail(err, EINVAL, "%s: is not a text file", path);
    return rc;
}

char *path_parent(const char *path)
{
    const char *slash = strrchr(path, '/');
    return !slash ? xstrdup(".") : xstrndup(path, slash == path ? 1 : (size_t)(slash - path));
}

char *path_resolve(const char *path)
{
    char *resolved = realpath(path, NULL);
    if (!resolved && errno == ENOMEM)
        out_of_memory();
    if (resolved || text_is(path, ".") || text_is(path, "/") || !*path)
        return resolved ? resolved : xstrdup(path);
    char *parent = path_parent(path), *base = path_resolve(parent);
    const char *last = text_last(path, '/');
    if (text_is(last, ".."))
        resolved = path_parent(base);
    else if (!*last || text_is(last, "."))
        resolved = xstrdup(base);
    else
        resolved = xformat("%s/%s", text_is(base, "/") ? "" : base, last);
    free(parent);
    free(base);
    return resolved;
}

bool path_is_within(const char *inner, const char *outer)
{
    const char *rest = text_after(inner, outer);
    return rest && (*rest == '/' || *rest == '\0' || text_is(outer, "/"));
}

bool disk_prepare_mapping(int fd, uint64_t size)
{
    struct statfs disk;
    return fstatfs(fd, &disk) == 0 && disk.f_type == TMPFS_MAGIC && ftruncate(fd, (off_t)size) == 0;
}

void *disk_map(int fd, uint64_t offset, size_t length)
{
    enum { POPULATE_WRITE = 23 }; /* Linux 5.14; older headers lack the name */
    void *pages = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)offset);
    if (pages == MAP_FAILED)
        return NULL;
    if (madvise(pages, length, POPULATE_WRITE) == 0)
        return pages;
    munmap(pages, length);
    return NULL;
}

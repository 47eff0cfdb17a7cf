#include "store/spill.h"

#include <fcntl.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/checked.h"
#include "base/limits.h"
#include "base/lock.h"
#include "store/disk.h"

enum { WRITE_BYTES = 256 << 10, PAGE_BYTES = 4096 };

static struct {
    struct lock lock; /* It guards the file's making, and its end. */
    struct file *file;
    uint64_t end;
    _Atomic uint64_t held, most;
} spill = {.lock = LOCK_INITIALIZER(LOCK_SPILL)};

static int open_spill(struct error *err)
{
    const char *folder = getenv("TMPDIR");
    if (!folder || !*folder)
        folder = access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp"; /* /tmp is often memory */
    int fd = disk_open_scratch(folder, err);
    if (fd < 0)
        return -1;
    struct statvfs disk;
    spill.most = fstatvfs(fd, &disk) == 0 ? min_u64(disk.f_bavail / 2 * disk.f_frsize, 64 * GiB) : GiB;
    spill.file = file_adopt(fd, "the temporary file of unpacked data");
    return 0;
}

static int reserve(uint64_t length, struct window *spilt, struct error *err)
{
    lock_take(&spill.lock);
    int rc = spill.file ? 0 : open_spill(err);
    if (rc == 0) {
        *spilt = (struct window){.file = spill.file, .offset = spill.end, .length = length};
        spill.end += (length / PAGE_BYTES + 1) * PAGE_BYTES;
        spill.held += length;
    }
    lock_release(&spill.lock);
    return rc;
}

int spill_write(struct decoder *decoder, uint64_t length, struct window *spilt, struct error *err)
{
    if (reserve(length, spilt, err) < 0)
        return -1;
    char *bytes = xmalloc(WRITE_BYTES);
    int rc = 0;
    while (rc == 0 && !decoder_has_ended(decoder)) {
        uint64_t at = spilt->offset + decoder_position(decoder);
        size_t count;
        rc = decoder_read(decoder, bytes, WRITE_BYTES, &count, err);
        if (rc == 0)
            rc = disk_write(spilt->file->fd, bytes, count, (int64_t)at,
                            "unpacked data (set TMPDIR to a folder with room)", err);
    }
    free(bytes);
    if (rc < 0)
        spill_drop(*spilt);
    return rc;
}

void spill_drop(struct window spilt)
{
    (void)fallocate(spilt.file->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)spilt.offset,
                    (off_t)spilt.length);
    spill.held -= spilt.length;
}

bool spill_is_full(void)
{
    return spill.held > spill.most;
}

void spill_after_fork(void)
{
    if (spill.file)
        close(spill.file->fd);
    file_free(spill.file);
    spill.file = NULL;
    spill.end = 0;
    spill.held = 0;
}

/* The files that hold written values.
 *
 * A writer holds an exclusive flock on its new file until the row that names it is committed, so no sweep takes it.
 * A process that reads values holds a shared flock on readers.lock, and files are removed only under an exclusive one.
 * Whoever cannot get that makes readers.lock non-empty, which asks the last reader to sweep. Where the file system has
 * no flock, files are removed at once, and a reader of an older value gets EIO. */
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/checked.h"
#include "overlay/store.h"
#include "store/disk.h"

int data_prepare(struct overlay *overlay, struct error *err)
{
    enum { LEVELS_MADE = 4 };
    if (overlay->options->ignored)
        return fail(err, EROFS, "nothing can be written with --no-overlay");
    if (!overlay->folder)
        return fail(err, EROFS, "there is no home folder to keep the overlay in; name a folder with --state");
    if (access(overlay->data_folder, F_OK) == 0)
        return 0;
    if (disk_make_folders(overlay->data_folder, 0700, err) < 0)
        return fail_in(err, "the overlay needs a folder that can be written (--state)");
    /* The folders above are synced, so that a crash keeps the way to the overlay. */
    char *folder = xstrdup(overlay->data_folder);
    for (int level = 0; level < LEVELS_MADE && strrchr(folder, '/') != folder; level++) {
        struct error ignored;
        *strrchr(folder, '/') = '\0';
        disk_sync(folder, &ignored);
    }
    free(folder);
    return 0;
}

/* A whole revert removes the folders while others may be about to write in them, so what finds them gone tries again.
 */
enum { MOST_TRIES = 100 };

int overlay_open_scratch(struct overlay *overlay, struct error *err)
{
    for (int tries = 1;; tries++) {
        int fd = data_prepare(overlay, err) < 0 ? -1 : disk_open_scratch(overlay->data_folder, err);
        if (fd >= 0 || err->code != ENOENT || tries == MOST_TRIES)
            return fd;
    }
}

/* Fails with ENOENT also if a sweep takes the file before it is locked. */
static int create_locked(struct overlay *overlay, struct data_file *file, struct error *err)
{
    if (data_prepare(overlay, err) < 0)
        return -1;
    char *path = xformat("%s/XXXXXX.bin", overlay->data_folder);
    struct stat status;
    int fd = mkostemps(path, (int)strlen(".bin"), O_CLOEXEC);
    if (fd >= 0 && flock(fd, LOCK_EX) == 0 && fstat(fd, &status) == 0 && status.st_nlink == 0) {
        close(fd);
        fd = -1;
        errno = ENOENT;
    }
    if (fd < 0)
        error_set_errno(err, "cannot write in %s", overlay->data_folder);
    else
        *file = (struct data_file){.fd = fd, .name = xstrdup(text_last(path, '/'))};
    free(path);
    return fd < 0 ? -1 : 0;
}

int data_create(struct overlay *overlay, struct data_file *file, struct error *err)
{
    for (int tries = 1; create_locked(overlay, file, err) < 0; tries++)
        if (err->code != ENOENT || tries == MOST_TRIES)
            return -1;
    return 0;
}

int data_write(struct overlay *overlay, const struct data_file *file, const struct region *value, uint64_t bytes,
               uint64_t offset, struct error *err)
{
    char *block = xmalloc(MiB);
    int rc = 0;
    for (uint64_t at = 0; rc == 0 && at < bytes; at += MiB) {
        size_t length = min_u64(MiB, bytes - at);
        rc = region_read(value, value->dtype, at, length, block, err) < 0
                 ? -1
                 : disk_write(file->fd, block, length, (int64_t)(offset + at), overlay->data_folder, err);
    }
    free(block);
    return rc;
}

int data_sync(struct overlay *overlay, const struct data_file *file, struct error *err)
{
    return fsync(file->fd) < 0 ? fail_errno(err, "cannot write %s", overlay->data_folder)
                               : disk_sync(overlay->data_folder, err);
}

static void unlink_in(const char *folder, const char *inner, const char *name)
{
    char *path = xformat("%s/%s%s", folder, inner, name);
    if (path_is_confined(name))
        unlink(path);
    free(path);
}

void data_close(struct overlay *overlay, struct data_file *file, bool is_committed)
{
    if (!file->name)
        return;
    if (!is_committed)
        unlink_in(overlay->folder, "data/", file->name);
    close(file->fd);
    free(file->name);
}

static const char READERS_LOCK[] = "readers.lock";

static int open_readers_lock(const char *folder)
{
    char *path = xformat("%s/%s", folder, READERS_LOCK);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    free(path);
    return fd;
}

int data_lock_for_reading(const char *folder)
{
    int fd = open_readers_lock(folder);
    while (fd >= 0 && flock(fd, LOCK_SH) < 0 && errno == EINTR)
        continue;
    return fd;
}

/* The descriptor is closed and not unlocked, since a forked process may share the lock and still need it. */
bool data_unlock(const char *folder, int fd)
{
    char path[PATH_MAX];
    struct stat status;
    if (fd < 0)
        return false;
    close(fd);
    snprintf(path, sizeof path, "%s/%s", folder, READERS_LOCK);
    return stat(path, &status) == 0 && status.st_size > 0;
}

static void unlock_readers(void *thing)
{
    int fd = *(int *)thing;
    if (fd < 0)
        return;
    flock(fd, LOCK_UN);
    close(fd);
}

static void admit_readers(int *fd)
{
    unwind_pop(unlock_readers, fd);
    unlock_readers(fd);
}

/* Returns whether files may be removed now. Either way the caller gives `fd` to admit_readers(). */
static bool exclude_readers(const char *folder, int *fd)
{
    *fd = open_readers_lock(folder);
    unwind_push(unlock_readers, fd);
    if (*fd < 0 || flock(*fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK)
        return true;
    return ftruncate(*fd, 1) == 0 && flock(*fd, LOCK_EX | LOCK_NB) == 0; /* The last reader may just have left. */
}

void data_remove(const char *folder, const strings *names)
{
    int fd;
    if (!names->count)
        return;
    if (exclude_readers(folder, &fd))
        vec_each (name, names)
            unlink_in(folder, "data/", *name);
    admit_readers(&fd);
}

/* Without flock, a file that is being written cannot be told from a stray, so then none goes unless `takes_all`. */
static void remove_strays(const char *folder, const struct map *used, bool takes_all)
{
    char *path = xformat("%s/data", folder);
    DIR *data = opendir(path);
    for (const struct dirent *entry; data && (entry = readdir(data));) {
        bool is_stray = text_has_suffix(entry->d_name, ".bin") && !map_get(used, entry->d_name);
        int fd = is_stray ? openat(dirfd(data), entry->d_name, O_RDWR | O_CLOEXEC) : -1;
        if (fd >= 0 && (flock(fd, LOCK_EX | LOCK_NB) == 0 || (errno != EWOULDBLOCK && takes_all)))
            unlinkat(dirfd(data), entry->d_name, 0);
        if (fd >= 0)
            close(fd);
    }
    if (data)
        closedir(data);
    free(path);
}

bool data_sweep(const char *folder, struct database *db)
{
    int fd;
    bool is_alone = exclude_readers(folder, &fd);
    struct map used = {0};
    struct arena arena = {0};
    sqlite3_stmt *rows = is_alone && db ? database_query(db, "SELECT file FROM patches", "") : NULL;
    while (rows && database_next(db, rows))
        if (column_text(rows, 0))
            map_put(&used, arena_strdup(&arena, column_text(rows, 0)), db);
    if (is_alone && !(db && db->failure) && (fd < 0 || ftruncate(fd, 0) == 0))
        remove_strays(folder, &used, !db);
    admit_readers(&fd);
    map_free(&used);
    arena_free(&arena);
    return is_alone;
}

void data_remove_folders(const char *folder)
{
    char *data = xformat("%s/data", folder);
    if (rmdir(data) == 0 || errno == ENOENT) {
        unlink_in(folder, "", READERS_LOCK);
        rmdir(folder);
    }
    free(data);
}

#include "index/folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/lock.h"
#include "base/text.h"
#include "base/threads.h"
#include "store/disk.h"

#define SECOND_NS 1000000000LL
#define PRUNE_EVERY_NS (60 * SECOND_NS)
#define PRUNE_PATIENCE_NS (2 * SECOND_NS)

/* A folder without a label is from a release that wrote none, or from a build that failed. */
enum { UNLABELLED_DAYS = 30 };

static const char LOCK_FILE[] = "index.lock";

static void close_lock(void *folder)
{
    close(((struct index_folder *)folder)->lock_fd);
}

int index_folder_lock(struct index_folder *folder, const char *index_file, struct error *err)
{
    *folder = (struct index_folder){.path = path_parent(index_file), .lock_fd = -1};
    char *lock_path = xformat("%s/%s", folder->path, LOCK_FILE);
    unwind_push(close_lock, folder);
    int rc = disk_make_folders(folder->path, 0700, err);
    if (rc == 0 && ((folder->lock_fd = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0600)) < 0 ||
                    flock(folder->lock_fd, LOCK_EX) < 0))
        rc = fail_errno(err, "%s", lock_path);
    free(lock_path);
    if (rc < 0)
        index_folder_unlock(folder);
    return rc;
}

void index_folder_unlock(struct index_folder *folder)
{
    unwind_pop(close_lock, folder);
    if (folder->lock_fd >= 0)
        close_lock(folder);
    free(folder->path);
}

/* The terminator is written too, so that a label that was cut short is not taken for another path. */
void index_folder_label(const struct index_folder *folder, const char *checkpoint)
{
    struct error ignored;
    disk_write(folder->lock_fd, checkpoint, strlen(checkpoint) + 1, 0, LOCK_FILE, &ignored);
}

void index_folder_remove_empty(const struct index_folder *folder)
{
    char *lock_path = xformat("%s/%s", folder->path, LOCK_FILE);
    if (unlink(lock_path) == 0)
        rmdir(folder->path);
    free(lock_path);
}

/* A checkpoint that is merely forbidden, or on storage that fails, is not gone. */
static bool checkpoint_is_gone(int lock_fd)
{
    char label[PATH_MAX];
    struct stat status;
    ssize_t length = pread(lock_fd, label, sizeof label, 0);
    if (length > 0 && *label == '/' && memchr(label, '\0', (size_t)length))
        return stat(label, &status) < 0 && (errno == ENOENT || errno == ENOTDIR);
    return length >= 0 && fstat(lock_fd, &status) == 0 &&
           wall_clock_ns() / SECOND_NS - status.st_mtime > UNLABELLED_DAYS * 86400LL;
}

static void remove_indexes(DIR *folder)
{
    for (const struct dirent *entry; (entry = readdir(folder));)
        if (fnmatch("index*.sqlite", entry->d_name, 0) == 0 || fnmatch("index*.sqlite.new", entry->d_name, 0) == 0)
            unlinkat(dirfd(folder), entry->d_name, 0);
    unlinkat(dirfd(folder), LOCK_FILE, 0);
}

/* --state may name a folder that holds other things too, so the name must end as place.c ends it. */
static bool is_named_as_ours(const char *name)
{
    const char *digest = text_last(name, '-');
    return digest != name && strlen(digest) == 16 && strspn(digest, "0123456789abcdef") == 16;
}

static void prune_folder(int parent_fd, const char *name)
{
    int fd = openat(parent_fd, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *folder = fd < 0 ? NULL : fdopendir(fd);
    if (!folder) {
        if (fd >= 0)
            close(fd);
        return;
    }
    int lock_fd = openat(fd, LOCK_FILE, O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (lock_fd >= 0 && checkpoint_is_gone(lock_fd) && flock(lock_fd, LOCK_EX | LOCK_NB) == 0) {
        remove_indexes(folder);
        unlinkat(parent_fd, name, AT_REMOVEDIR); /* This fails, as it should, if an overlay is there. */
    }
    if (lock_fd >= 0)
        close(lock_fd);
    closedir(folder);
}

static struct {
    struct lock lock;
    pthread_cond_t ended;
    bool running;
    int64_t next_ns;
} pruning = {.lock = LOCK_INITIALIZER(LOCK_PRUNING), .ended = PTHREAD_COND_INITIALIZER};

static void prune_all(void *parent_path)
{
    DIR *parent = opendir(parent_path);
    for (const struct dirent *entry; parent && (entry = readdir(parent));)
        if (is_named_as_ours(entry->d_name))
            prune_folder(dirfd(parent), entry->d_name);
    if (parent)
        closedir(parent);
    free(parent_path);
    lock_take(&pruning.lock);
    pruning.running = false;
    pthread_cond_broadcast(&pruning.ended);
    lock_release(&pruning.lock);
}

/* Another checkpoint may lie on storage that hangs, or inside this process's own mount. So the work is done on the
 * pool, and the caller waits only briefly. */
void index_folders_prune(const char *index_file)
{
    char *folder = path_parent(index_file), *parent = path_parent(folder);
    free(folder);
    lock_take(&pruning.lock);
    if (pruning.running || monotonic_ns() < pruning.next_ns || threads_submit(prune_all, parent) < 0) {
        free(parent);
    } else {
        pruning.running = true;
        pruning.next_ns = monotonic_ns() + PRUNE_EVERY_NS;
        int64_t deadline_ns = wall_clock_ns() + PRUNE_PATIENCE_NS;
        while (pruning.running && lock_wait_until(&pruning.lock, &pruning.ended, deadline_ns))
            continue;
    }
    lock_release(&pruning.lock);
}

void index_folders_after_fork(void)
{
    lock_init(&pruning.lock, LOCK_PRUNING);
    pthread_cond_init(&pruning.ended, NULL);
    pruning.running = false;
}

/*
 * slowfs: a read-only view of a folder that answers as slowly as shared storage does.
 *
 *     slowfs SOURCE MNT [delay_ms] [name-whose-reads-give-EIO]
 *
 * Each open and each read waits delay_ms (5 unless given), and the waits of different requests overlap. No data is
 * cached, so every read pays. Device and inode numbers are not the source's, as on another node of a cluster.
 * The command returns once MNT is ready; `fusermount3 -u MNT` ends the daemon.
 */
#undef FUSE_USE_VERSION
#define FUSE_USE_VERSION 35
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <fuse_lowlevel.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { THREADS = 128 };

static int source;
static long delay_ms = 5;
static const char *broken_name;

static const char *relative(const char *path)
{
    return path[1] ? path + 1 : ".";
}

static void delay(void)
{
    struct timespec left = {.tv_sec = delay_ms / 1000, .tv_nsec = delay_ms % 1000 * 1000000};
    while (nanosleep(&left, &left) < 0 && errno == EINTR)
        continue;
}

static void *slow_init(struct fuse_conn_info *conn, struct fuse_config *config)
{
    conn->max_background = THREADS;
    config->use_ino = 0;
    config->direct_io = 1;
    return NULL;
}

static int slow_getattr(const char *path, struct stat *st, struct fuse_file_info *file)
{
    (void)file;
    return fstatat(source, relative(path), st, AT_SYMLINK_NOFOLLOW) < 0 ? -errno : 0;
}

static int slow_readlink(const char *path, char *target, size_t size)
{
    ssize_t length = readlinkat(source, relative(path), target, size - 1);
    if (length < 0)
        return -errno;
    target[length] = '\0';
    return 0;
}

static int slow_readdir(const char *path, void *list, fuse_fill_dir_t add, off_t offset, struct fuse_file_info *file,
                        enum fuse_readdir_flags flags)
{
    (void)offset, (void)file, (void)flags;
    struct dirent **entries;
    int count = scandirat(source, relative(path), &entries, NULL, NULL);
    if (count < 0)
        return -errno;
    for (int i = 0; i < count; i++) {
        add(list, entries[i]->d_name, NULL, 0, 0);
        free(entries[i]);
    }
    free(entries);
    return 0;
}

static int slow_open(const char *path, struct fuse_file_info *file)
{
    delay();
    int fd = openat(source, relative(path), O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return -errno;
    file->fh = (uint64_t)fd;
    return 0;
}

static int slow_read(const char *path, char *buffer, size_t size, off_t offset, struct fuse_file_info *file)
{
    delay();
    if (broken_name && strcmp(strrchr(path, '/') + 1, broken_name) == 0)
        return -EIO;
    ssize_t got = pread((int)file->fh, buffer, size, offset);
    return got < 0 ? -errno : (int)got;
}

static int slow_release(const char *path, struct fuse_file_info *file)
{
    (void)path;
    close((int)file->fh);
    return 0;
}

static const struct fuse_operations operations = {
    .init = slow_init,
    .getattr = slow_getattr,
    .readlink = slow_readlink,
    .readdir = slow_readdir,
    .open = slow_open,
    .read = slow_read,
    .release = slow_release,
};

/* libfuse's own loop stops at ten threads, and API version 35 has no way to ask for more. */
static void *serve(void *session)
{
    struct fuse_buf request = {0};
    while (!fuse_session_exited(session)) {
        int size = fuse_session_receive_buf(session, &request);
        if (size > 0)
            fuse_session_process_buf(session, &request);
        else if (size != -EINTR)
            break;
    }
    kill(getpid(), SIGTERM);
    return NULL;
}

/* Returns when the folder is unmounted or the daemon is told to stop. */
static int serve_until_stopped(struct fuse_session *session)
{
    sigset_t stop;
    sigemptyset(&stop);
    sigaddset(&stop, SIGTERM);
    sigaddset(&stop, SIGINT);
    pthread_sigmask(SIG_BLOCK, &stop, NULL);
    for (int i = 0; i < THREADS; i++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, serve, session) != 0)
            return 1;
    }
    int received;
    return sigwait(&stop, &received);
}

/* Every file that a client holds open is a descriptor here too. */
static void raise_file_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

int main(int argc, char **argv)
{
    char *rest = NULL;
    if (argc > 3)
        delay_ms = strtol(argv[3], &rest, 10);
    if (argc < 3 || argc > 5 || delay_ms < 0 || (rest && *rest)) {
        fputs("usage: slowfs SOURCE MNT [delay_ms] [name-whose-reads-give-EIO]\n", stderr);
        return 2;
    }
    broken_name = argc > 4 ? argv[4] : NULL;
    source = open(argv[1], O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    char *point = source < 0 ? NULL : realpath(argv[2], NULL);
    if (!point) {
        perror(argv[source < 0 ? 1 : 2]);
        return 2;
    }
    raise_file_limit();

    char options[] = "-oro,fsname=slowfs";
    char *words[] = {argv[0], options, NULL};
    struct fuse_args args = FUSE_ARGS_INIT(2, words);
    struct fuse *fuse = fuse_new(&args, &operations, sizeof operations, NULL);
    if (!fuse || fuse_mount(fuse, point) != 0)
        _exit(2);
    int failed = fuse_daemonize(0) != 0 || serve_until_stopped(fuse_get_session(fuse)) != 0;
    fuse_unmount(fuse);
    _exit(failed ? 2 : 0); /* other threads may still be in a request, so nothing is freed */
}

/*
 * idlefs: a FUSE daemon that does no work, and so the ceiling for any that does.
 *
 *     idlefs [--direct-io] MNT
 *
 * Every name of the form NUMBER.SIZE is a file of SIZE bytes, so a reader can be given the same count and sizes of
 * files as on another mount. A read is answered from one buffer that stays in the processor's cache.
 * It stays in the foreground until MNT is unmounted.
 */
#undef FUSE_USE_VERSION
#define FUSE_USE_VERSION 35
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <errno.h>
#include <fuse_lowlevel.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

/* A file's inode number is NUMBER + 1, above SIZE_BITS bits of SIZE: the daemon keeps no table. */
enum { SIZE_BITS = 40, MAX_FILES = 1 << 20, MAX_READ = 1 << 20, TIMEOUT_SECONDS = 3600 };

static _Alignas(4096) char content[MAX_READ];
static bool direct_io;

static uint64_t size_of(fuse_ino_t inode)
{
    return inode & ((UINT64_C(1) << SIZE_BITS) - 1);
}

static struct stat attributes(fuse_ino_t inode)
{
    if (inode == FUSE_ROOT_ID)
        return (struct stat){.st_ino = inode, .st_mode = S_IFDIR | 0555, .st_nlink = 2};
    return (struct stat){.st_ino = inode, .st_mode = S_IFREG | 0444, .st_nlink = 1, .st_size = (off_t)size_of(inode)};
}

static void idle_init(void *data, struct fuse_conn_info *conn)
{
    (void)data;
    conn->max_write = MAX_READ; /* the kernel's largest read follows it */
    conn->max_background = 64;
    conn->congestion_threshold = 48;
}

static void idle_lookup(fuse_req_t request, fuse_ino_t parent, const char *name)
{
    (void)parent;
    uint64_t number, size;
    if (sscanf(name, "%" SCNu64 ".%" SCNu64, &number, &size) != 2 || number >= MAX_FILES || size != size_of(size)) {
        fuse_reply_err(request, ENOENT);
        return;
    }
    fuse_ino_t inode = (number + 1) << SIZE_BITS | size;
    struct fuse_entry_param entry = {
        .ino = inode, .attr = attributes(inode), .attr_timeout = TIMEOUT_SECONDS, .entry_timeout = TIMEOUT_SECONDS};
    fuse_reply_entry(request, &entry);
}

static void idle_getattr(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file)
{
    (void)file;
    struct stat st = attributes(inode);
    fuse_reply_attr(request, &st, TIMEOUT_SECONDS);
}

static void idle_open(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file)
{
    (void)inode;
    file->direct_io = direct_io;
    file->keep_cache = !direct_io;
    fuse_reply_open(request, file);
}

static void idle_read(fuse_req_t request, fuse_ino_t inode, size_t size, off_t offset, struct fuse_file_info *file)
{
    (void)file;
    uint64_t left = (uint64_t)offset < size_of(inode) ? size_of(inode) - (uint64_t)offset : 0;
    if (size > MAX_READ)
        fuse_reply_err(request, EIO);
    else
        fuse_reply_buf(request, content, size < left ? size : (size_t)left);
}

static const struct fuse_lowlevel_ops operations = {
    .init = idle_init,
    .lookup = idle_lookup,
    .getattr = idle_getattr,
    .open = idle_open,
    .read = idle_read,
};

static int serve(struct fuse_session *session, const char *point)
{
    if (fuse_set_signal_handlers(session) != 0 || fuse_session_mount(session, point) != 0)
        return 2;
    struct fuse_loop_config config = {.max_idle_threads = 10};
    int result = fuse_session_loop_mt(session, &config);
    fuse_session_unmount(session);
    fuse_remove_signal_handlers(session);
    return result < 0 ? 2 : 0;
}

int main(int argc, char **argv)
{
    direct_io = argc == 3 && strcmp(argv[1], "--direct-io") == 0;
    if (argc != (direct_io ? 3 : 2)) {
        fputs("usage: idlefs [--direct-io] MNT\n", stderr);
        return 2;
    }
    memset(content, 'x', sizeof content);

    char options[] = "-oro,fsname=idlefs";
    char *words[] = {argv[0], options, NULL};
    struct fuse_args args = FUSE_ARGS_INIT(2, words);
    struct fuse_session *session = fuse_session_new(&args, &operations, sizeof operations, NULL);
    fuse_opt_free_args(&args);
    if (!session)
        return 2;
    int status = serve(session, argv[argc - 1]);
    fuse_session_destroy(session);
    return status;
}

#include "fuse/operations.h"

#include <setjmp.h>
#include <sys/statvfs.h>
#include <unistd.h>

/* A failed allocation must not jump through libfuse, so each handler that may allocate starts with GUARD. Until the
 * handler returns, running out of memory ends it and answers the request with ENOMEM. So nothing may allocate after a
 * reply, unless it has a guard of its own. */
#define GUARD(request)                                        \
    jmp_buf place;                                            \
    if (setjmp(place)) {                                      \
        fuse_reply_err(request, ENOMEM);                      \
        return;                                               \
    }                                                         \
    __attribute__((cleanup(end_guard))) void *guard = &place; \
    unwind_push(NULL, guard)

static void end_guard(void **guard)
{
    unwind_pop(NULL, *guard);
}

static struct vfs *vfs_of(fuse_req_t request)
{
    return ((struct server *)fuse_req_userdata(request))->vfs;
}

static pid_t thread_of(fuse_req_t request)
{
    return fuse_req_ctx(request)->pid;
}

/* The kernel knows an inode or a handle by its address. */
static void *from_number(uint64_t number)
{
    return (void *)(uintptr_t)number; /* NOLINT(performance-no-int-to-ptr) */
}

static struct inode *inode_of(fuse_req_t request, fuse_ino_t number)
{
    return number == FUSE_ROOT_ID ? vfs_root(vfs_of(request)) : from_number(number);
}

static struct handle *handle_of(const struct fuse_file_info *info)
{
    return info ? from_number(info->fh) : NULL;
}

static struct fuse_entry_param translate_entry(const struct vfs_entry *entry)
{
    return (struct fuse_entry_param){
        .ino = (uintptr_t)entry->inode,
        .attr = entry->status,
        .attr_timeout = entry->status_seconds,
        .entry_timeout = entry->name_seconds,
    };
}

static void translate_file(const struct vfs_file *file, struct fuse_file_info *info)
{
    info->fh = (uintptr_t)file->handle;
    info->direct_io = file->direct_io;
    info->keep_cache = file->keeps_pages;
#if FUSE_VERSION >= FUSE_MAKE_VERSION(3, 11)
    info->noflush = !file->needs_flush;
#endif
}

static void reply_result(fuse_req_t request, int rc, const struct error *err)
{
    fuse_reply_err(request, rc < 0 ? err->code : 0);
}

/* A reply fails if the call was interrupted, and the kernel then never gives back what the reply carried. */
static void reply_entry(fuse_req_t request, const struct vfs_entry *entry)
{
    struct vfs *vfs = vfs_of(request);
    struct fuse_entry_param reply = translate_entry(entry);
    if (fuse_reply_entry(request, &reply) != 0)
        vfs_forget(vfs, entry->inode, 1);
}

static void reply_open(fuse_req_t request, const struct fuse_file_info *info)
{
    struct vfs *vfs = vfs_of(request);
    if (fuse_reply_open(request, info) != 0)
        vfs_release(vfs, handle_of(info));
}

static void reply_xattr(fuse_req_t request, const struct buffer *bytes, size_t room)
{
    if (room == 0)
        fuse_reply_xattr(request, bytes->length);
    else if (room < bytes->length)
        fuse_reply_err(request, ERANGE);
    else
        fuse_reply_buf(request, bytes->data, bytes->length);
}

static void on_lookup(fuse_req_t request, fuse_ino_t parent, const char *name)
{
    GUARD(request);
    struct vfs_entry entry;
    struct error err;
    if (vfs_lookup(vfs_of(request), inode_of(request, parent), name, thread_of(request), &entry, &err) < 0)
        fuse_reply_err(request, err.code);
    else
        reply_entry(request, &entry);
}

static void on_forget(fuse_req_t request, fuse_ino_t number, uint64_t count)
{
    vfs_forget(vfs_of(request), inode_of(request, number), count);
    fuse_reply_none(request);
}

static void on_getattr(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *info)
{
    (void)info;
    GUARD(request);
    struct vfs_entry entry;
    vfs_getattr(vfs_of(request), inode_of(request, number), &entry);
    fuse_reply_attr(request, &entry.status, entry.status_seconds);
}

/* Modes, owners and times are accepted and not kept, so that `cp -p` and rsync succeed. */
static void on_setattr(fuse_req_t request, fuse_ino_t number, struct stat *wanted, int fields,
                       struct fuse_file_info *info)
{
    GUARD(request);
    struct inode *inode = inode_of(request, number);
    struct error err;
    int rc = 0;
    if (fields & FUSE_SET_ATTR_SIZE)
        rc = vfs_truncate(vfs_of(request), inode, handle_of(info), (uint64_t)wanted->st_size, thread_of(request), &err);
    else if (fields & FUSE_SET_ATTR_MTIME_NOW)
        rc = vfs_touch(vfs_of(request), inode, &err);
    if (rc < 0)
        fuse_reply_err(request, err.code);
    else
        on_getattr(request, number, info);
}

static void on_readlink(fuse_req_t request, fuse_ino_t number)
{
    GUARD(request);
    struct buffer target = {0};
    struct error err;
    if (vfs_readlink(vfs_of(request), inode_of(request, number), &target, &err) < 0)
        fuse_reply_err(request, err.code);
    else
        fuse_reply_readlink(request, buffer_text(&target));
    buffer_free(&target);
}

static void on_mkdir(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode)
{
    (void)mode;
    GUARD(request);
    struct vfs_entry entry;
    struct error err;
    if (vfs_mkdir(vfs_of(request), inode_of(request, parent), name, &entry, &err) < 0)
        fuse_reply_err(request, err.code);
    else
        reply_entry(request, &entry);
}

static void on_remove(fuse_req_t request, fuse_ino_t parent, const char *name)
{
    GUARD(request);
    struct error err;
    reply_result(request, vfs_remove(vfs_of(request), inode_of(request, parent), name, thread_of(request), &err), &err);
}

static void on_rename(fuse_req_t request, fuse_ino_t parent, const char *name, fuse_ino_t new_parent,
                      const char *new_name, unsigned flags)
{
    GUARD(request);
    struct error err;
    int rc = vfs_rename(vfs_of(request), inode_of(request, parent), name, inode_of(request, new_parent), new_name,
                        flags & RENAME_EXCHANGE, &err);
    reply_result(request, rc, &err);
}

static void on_open(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *info)
{
    GUARD(request);
    const struct server *server = fuse_req_userdata(request);
    struct vfs_file file;
    struct error err;
    if (vfs_open(vfs_of(request), inode_of(request, number), info->flags, thread_of(request), &file, &err) < 0) {
        fuse_reply_err(request, err.code);
        return;
    }
    if (file.has_new_status) /* A negative offset leaves the pages alone, so this cannot wait for a read. */
        fuse_lowlevel_notify_inval_inode(server->session, number, -1, 0);
    translate_file(&file, info);
    struct reader *reader = vfs_hold_reader(file.handle); /* After the reply, the handle may go at any time. */
    reply_open(request, info);
    if (reader)
        reader_expect(reader);
    reader_drop(reader);
}

static void on_create(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode, struct fuse_file_info *info)
{
    (void)mode;
    GUARD(request);
    struct vfs *vfs = vfs_of(request);
    struct vfs_entry entry;
    struct vfs_file file;
    struct error err;
    if (vfs_create(vfs, inode_of(request, parent), name, info->flags, thread_of(request), &entry, &file, &err) < 0) {
        fuse_reply_err(request, err.code);
        return;
    }
    struct fuse_entry_param reply = translate_entry(&entry);
    translate_file(&file, info);
    if (fuse_reply_create(request, &reply, info) != 0) {
        vfs_release(vfs, file.handle);
        vfs_forget(vfs, entry.inode, 1);
    }
}

static int deliver_reply(void *request, const struct iovec *parts, int count, struct error *err)
{
    (void)err;
    fuse_reply_iov(request, parts, count);
    return 0;
}

static void on_read(fuse_req_t request, fuse_ino_t number, size_t size, off_t offset, struct fuse_file_info *info)
{
    (void)number;
    GUARD(request);
    struct error err;
    if (vfs_read(handle_of(info), (uint64_t)offset, size, deliver_reply, request, &err) < 0)
        fuse_reply_err(request, err.code == ENOMEM ? ENOMEM : EIO); /* A short count would be filled with zeros. */
}

static void on_write(fuse_req_t request, fuse_ino_t number, const char *bytes, size_t size, off_t offset,
                     struct fuse_file_info *info)
{
    (void)number;
    GUARD(request);
    struct error err;
    if (vfs_write(handle_of(info), (uint64_t)offset, size, bytes, info->writepage, thread_of(request), &err) < 0)
        fuse_reply_err(request, err.code);
    else
        fuse_reply_write(request, size);
}

static void on_flush(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *info)
{
    (void)number;
    GUARD(request);
    struct error err;
    reply_result(request, vfs_flush(vfs_of(request), handle_of(info), thread_of(request), &err), &err);
}

static void on_fsync(fuse_req_t request, fuse_ino_t number, int data_only, struct fuse_file_info *info)
{
    (void)number, (void)data_only;
    GUARD(request);
    struct error err;
    reply_result(request, vfs_fsync(handle_of(info), &err), &err);
}

static void on_release(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *info)
{
    (void)number;
    vfs_release(vfs_of(request), handle_of(info));
    fuse_reply_err(request, 0);
}

static void on_opendir(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *info)
{
    GUARD(request);
    info->fh = (uintptr_t)vfs_opendir(vfs_of(request), inode_of(request, number));
    reply_open(request, info);
}

struct readdir_reply {
    fuse_req_t request;
    char *bytes;
    size_t size, used;
};

static bool add_name(void *context, const char *name, const struct stat *status, size_t next_position)
{
    struct readdir_reply *reply = context;
    size_t room = reply->size - reply->used;
    size_t needed =
        fuse_add_direntry(reply->request, reply->bytes + reply->used, room, name, status, (off_t)next_position);
    if (needed > room)
        return false;
    reply->used += needed;
    return true;
}

static void on_readdir(fuse_req_t request, fuse_ino_t number, size_t size, off_t offset, struct fuse_file_info *info)
{
    (void)number;
    GUARD(request);
    struct vfs *vfs = vfs_of(request);
    struct readdir_reply reply = {.request = request, .bytes = xmalloc(size), .size = size};
    struct error err;
    if (vfs_readdir(vfs, handle_of(info), (size_t)offset, add_name, &reply, &err) < 0)
        fuse_reply_err(request, err.code);
    else
        fuse_reply_buf(request, reply.bytes, reply.used);
    free(reply.bytes);
}

static void on_getxattr(fuse_req_t request, fuse_ino_t number, const char *name, size_t room)
{
    GUARD(request);
    struct buffer value = {0};
    struct error err;
    int rc = 0;
    if (number == FUSE_ROOT_ID && text_is(name, DAEMON_ATTRIBUTE))
        buffer_int(&value, getpid());
    else
        rc = vfs_getxattr(vfs_of(request), inode_of(request, number), name, room == 0, &value, &err);
    if (rc < 0)
        fuse_reply_err(request, err.code);
    else
        reply_xattr(request, &value, room);
    buffer_free(&value);
}

static void on_listxattr(fuse_req_t request, fuse_ino_t number, size_t room)
{
    GUARD(request);
    struct buffer names = {0};
    vfs_listxattr(vfs_of(request), inode_of(request, number), &names);
    reply_xattr(request, &names, room);
    buffer_free(&names);
}

static void on_setxattr(fuse_req_t request, fuse_ino_t number, const char *name, const char *value, size_t size,
                        int flags)
{
    (void)number, (void)value, (void)size, (void)flags;
    struct error err;
    reply_result(request, vfs_setxattr(name, &err), &err);
}

static void on_statfs(fuse_req_t request, fuse_ino_t number)
{
    (void)number;
    GUARD(request);
    struct statvfs disk;
    vfs_statfs(vfs_of(request), &disk);
    fuse_reply_statfs(request, &disk);
}

const struct fuse_lowlevel_ops OPERATIONS = {
    .lookup = on_lookup,
    .forget = on_forget,
    .getattr = on_getattr,
    .setattr = on_setattr,
    .readlink = on_readlink,
    .mkdir = on_mkdir,
    .unlink = on_remove,
    .rmdir = on_remove,
    .rename = on_rename,
    .open = on_open,
    .create = on_create,
    .read = on_read,
    .write = on_write,
    .flush = on_flush,
    .fsync = on_fsync,
    .release = on_release,
    .opendir = on_opendir,
    .readdir = on_readdir,
    .releasedir = on_release,
    .getxattr = on_getxattr,
    .listxattr = on_listxattr,
    .setxattr = on_setxattr,
    .statfs = on_statfs,
};

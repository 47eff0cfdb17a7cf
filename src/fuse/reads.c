/* The operations that change nothing. */
#include <fcntl.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/checked.h"
#include "fuse/server.h"
#include "fuse/stage.h"
#include "store/disk.h"

static void forget(struct server *server, fuse_ino_t number, uint64_t count)
{
    struct inode *inode = inode_of(server, number);
    pthread_mutex_lock(&server->lock);
    inode->lookups -= min_u64(count, inode->lookups);
    inode_settle_locked(server, inode);
    pthread_mutex_unlock(&server->lock);
}

static void on_forget(fuse_req_t request, fuse_ino_t number, uint64_t count)
{
    forget(server_of(request), number, count);
    fuse_reply_none(request);
}

static void on_lookup(fuse_req_t request, fuse_ino_t parent, const char *name)
{
    struct server *server = server_of(request);
    struct fuse_entry_param entry;
    char *path = inode_path(server, parent, name);
    abandon_header(server, path, fuse_req_ctx(request)->pid);
    int code = look_up(server, path, fuse_req_ctx(request)->pid, &entry);
    free(path);
    if (code)
        fuse_reply_err(request, code);
    else if (fuse_reply_entry(request, &entry) != 0)
        forget(server, entry.ino, 1);
}

static void on_getattr(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *info)
{
    struct stat status;
    double timeout;
    get_attributes(server_of(request), number, fuse_req_ctx(request)->pid, &status, &timeout);
    const struct handle *handle = info && S_ISREG(status.st_mode) ? handle_of(info) : NULL;
    if (handle && handle->stage && stage_is_filled(handle->stage))
        status.st_size = (off_t)stage_size(handle->stage);
    fuse_reply_attr(request, &status, timeout);
}

/* On failure it has replied. */
static bool resolve(fuse_req_t request, fuse_ino_t number, struct node *node)
{
    struct error err;
    char *path = inode_path(server_of(request), number, NULL);
    bool found = tree_resolve(server_of(request)->tree, path, 0, node, &err) == 0;
    free(path);
    if (!found)
        fuse_reply_err(request, err.code);
    return found;
}

static void on_readlink(fuse_req_t request, fuse_ino_t number)
{
    struct node node;
    if (!resolve(request, number, &node))
        return;
    if (node.type == NODE_LINK)
        fuse_reply_readlink(request, node.text);
    else
        fuse_reply_err(request, EINVAL);
    node_release(&node);
}

static int open_for_reading(struct server *server, struct inode *inode, const char *path, struct fuse_file_info *info)
{
    struct error err;
    pthread_mutex_lock(&server->lock);
    struct node node = node_copy(&inode->export);
    pthread_mutex_unlock(&server->lock);
    if (!node.subtree && tree_resolve(server->tree, path, 0, &node, &err) < 0)
        return err.code;
    int64_t time = node_time(&node);
    bool is_report = node_is_report(&node), follows = node.kind == KIND_TENSOR;
    pthread_mutex_lock(&server->lock);
    bool current = inode->incarnation == incarnation_of(&node);
    info->keep_cache = current && inode->cached_time == time;
    if (current && !is_report)
        inode->cached_time = time;
    pthread_mutex_unlock(&server->lock);
    if (!current) { /* the kernel looks the name up again */
        node_release(&node);
        return ESTALE;
    }
    struct handle *handle = handle_new(server, inode, path);
    handle->follows = follows;
    handle->moment = node.subtree ? node.subtree->version->changed_ns : 0;
    handle->reader = reader_open(&node, path, !server->direct_io);
    info->direct_io = server->direct_io || is_report;
#if FUSE_VERSION >= FUSE_MAKE_VERSION(3, 11)
    info->noflush = true;
#endif
    info->fh = (uintptr_t)handle;
    return 0;
}

static void release(struct server *server, struct handle *handle)
{
    if (handle->stage)
        close_writer(server, handle);
    handle_free(server, handle);
}

static void on_open(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *info)
{
    struct server *server = server_of(request);
    struct inode *inode = inode_of(server, number);
    char *path = inode_path(server, number, NULL);
    pthread_mutex_lock(&server->lock);
    bool staged = inode->phantom || (info->flags & O_ACCMODE) != O_RDONLY;
    pthread_mutex_unlock(&server->lock);
    int code = staged ? open_for_writing(server, inode, path, fuse_req_ctx(request)->pid, info)
                      : open_for_reading(server, inode, path, info);
    free(path);
    if (code)
        fuse_reply_err(request, code);
    else if (fuse_reply_open(request, info) != 0)
        release(server, handle_of(info));
}

static void on_release(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *info)
{
    (void)number;
    release(server_of(request), handle_of(info));
    fuse_reply_err(request, 0);
}

/* All the handles of a tensor's file share one page cache, so each must read the newest value. */
static struct reader *current_reader(struct server *server, struct handle *handle, bool ask_overlay)
{
    pthread_mutex_lock(&handle->lock);
    const struct node *opened = &handle->reader->node;
    struct overlay *overlay = handle->follows ? opened->subtree->checkpoint->overlay : NULL;
    if (overlay && (ask_overlay || (server->direct_io && opened->entry->changed_ns)))
        model_drop(overlay_model(overlay));
    if (overlay && overlay_changed_ns(overlay) != handle->moment) {
        struct node node;
        struct error ignored;
        handle->moment = overlay_changed_ns(overlay);
        if (tree_resolve(server->tree, handle->path, 0, &node, &ignored) == 0 &&
            incarnation_of(&node) == incarnation_of(opened) && node_time(&node) != node_time(opened)) {
            reader_drop(handle->reader);
            handle->reader = reader_open(&node, handle->path, !server->direct_io);
        }
        node_release(&node);
    }
    struct reader *reader = reader_hold(handle->reader);
    pthread_mutex_unlock(&handle->lock);
    return reader;
}

static int reply_with(void *request, const struct iovec *parts, int count, struct error *err)
{
    (void)err;
    fuse_reply_iov(request, parts, count);
    return 0;
}

static int read_staged(fuse_req_t request, struct stage *stage, uint64_t offset, size_t size)
{
    struct error err;
    char *bytes = xmalloc(size);
    ssize_t count = stage_read(stage, offset, size, bytes, &err);
    if (count >= 0)
        fuse_reply_buf(request, bytes, (size_t)count);
    free(bytes);
    return count < 0 ? -1 : 0;
}

static int read_stored(fuse_req_t request, struct handle *handle, uint64_t offset, size_t size)
{
    struct server *server = server_of(request);
    struct error err;
    for (int tries = 0;; tries++) { /* a value's file may go just as a newer one replaces it */
        struct reader *reader = current_reader(server, handle, tries > 0);
        bool is_last = tries == 2 || !handle->follows || !reader->node.entry->changed_ns;
        int rc = reader_read(reader, offset, size, reply_with, request, &err);
        if (rc < 0 && is_last)
            node_note(&reader->node, handle->follows ? NULL : handle->path, err.text);
        reader_drop(reader);
        if (rc == 0 || is_last)
            return rc;
    }
}

static void on_read(fuse_req_t request, fuse_ino_t number, size_t size, off_t offset, struct fuse_file_info *info)
{
    (void)number;
    struct handle *handle = handle_of(info);
    struct stage *stage = stage_to_read(server_of(request), handle);
    if ((stage ? read_staged(request, stage, (uint64_t)offset, size)
               : read_stored(request, handle, (uint64_t)offset, size)) < 0)
        fuse_reply_err(request, EIO); /* never a short count, which the kernel would fill with zeros */
    stage_drop(stage);
}

static void add_phantoms(struct server *server, struct handle *listing)
{
    pthread_mutex_lock(&server->lock);
    vec_each (inode, &server->phantoms) {
        char *parent = path_parent((*inode)->path);
        if ((*inode)->listed && (*inode)->phantom == PHANTOM_TEMPORARY &&
            text_is(parent, *listing->path ? listing->path : "."))
            vec_push(&listing->list,
                     (struct child){arena_strdup(&listing->arena, text_last((*inode)->path, '/')), NODE_FILE});
        free(parent);
    }
    pthread_mutex_unlock(&server->lock);
}

static void on_opendir(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *info)
{
    struct server *server = server_of(request);
    struct node node;
    if (!resolve(request, number, &node))
        return;
    char *path = inode_path(server, number, NULL);
    struct handle *listing = handle_new(server, inode_of(server, number), path);
    free(path);
    node_list(&node, &listing->arena, &listing->list);
    node_release(&node);
    add_phantoms(server, listing);
    vec_push(&listing->list, (struct child){".", NODE_FOLDER});
    vec_push(&listing->list, (struct child){"..", NODE_FOLDER});
    info->fh = (uintptr_t)listing;
    if (fuse_reply_open(request, info) != 0)
        handle_free(server, listing);
}

static void on_readdir(fuse_req_t request, fuse_ino_t number, size_t size, off_t offset, struct fuse_file_info *info)
{
    (void)number;
    const struct handle *listing = handle_of(info);
    char *bytes = xmalloc(size);
    size_t used = 0;
    for (size_t i = (size_t)offset; i < listing->list.count; i++) {
        const struct child *child = &listing->list.at[i];
        struct stat status;
        char *path = xformat("%s%s%s", listing->path, *listing->path ? "/" : "", child->name);
        fill_attributes(server_of(request), path, child->type, false, 0, 0, &status);
        free(path);
        size_t needed = fuse_add_direntry(request, bytes + used, size - used, child->name, &status, (off_t)i + 1);
        if (needed > size - used)
            break;
        used += needed;
    }
    fuse_reply_buf(request, bytes, used);
    free(bytes);
}

static void reply_sized(fuse_req_t request, const char *bytes, size_t length, size_t room)
{
    if (room == 0)
        fuse_reply_xattr(request, length);
    else if (room < length)
        fuse_reply_err(request, ERANGE);
    else
        fuse_reply_buf(request, bytes, length);
}

static int read_attribute(const struct node *node, const char *name, bool length_only, struct buffer *value)
{
    if (!node->subtree && text_is(name, DAEMON_ATTRIBUTE)) {
        buffer_int(value, getpid());
        return 0;
    }
    if (!node_region(node))
        return ENODATA;
    struct shape shape = region_shape(node_region(node));
    char digest[DIGEST_SIZE] = "00000000000000000000000000000000";
    struct error err;
    if (text_is(name, "user.xxh128") && !length_only) {
        if (node_digest(node, digest, &err) < 0) {
            node_note(node, NULL, err.text);
            return EIO;
        }
    }
    struct shape_text shown = shape_text(&shape);
    const char *text = text_is(name, "user.dtype")    ? dtype_name(node_region(node)->dtype)
                       : text_is(name, "user.shape")  ? shown.text
                       : text_is(name, "user.origin") ? node_origin(node)
                       : text_is(name, "user.xxh128") ? digest
                                                      : NULL;
    buffer_puts(value, text ? text : "");
    return text ? 0 : ENODATA;
}

static void on_getxattr(fuse_req_t request, fuse_ino_t number, const char *name, size_t room)
{
    struct node node = {0};
    struct buffer value = {0};
    struct error ignored;
    char *path = inode_path(server_of(request), number, NULL);
    int code = text_after(name, "user.") && tree_resolve(server_of(request)->tree, path, 0, &node, &ignored) == 0
                   ? read_attribute(&node, name, room == 0, &value)
                   : ENODATA;
    if (code)
        fuse_reply_err(request, code);
    else
        reply_sized(request, value.data, value.length, room);
    buffer_free(&value);
    node_release(&node);
    free(path);
}

/* The digest is left out: `cp -a` reads every listed attribute. */
static void on_listxattr(fuse_req_t request, fuse_ino_t number, size_t room)
{
    static const char names[] = "user.dtype\0user.shape\0user.origin";
    struct node node;
    struct error ignored;
    char *path = inode_path(server_of(request), number, NULL);
    bool is_tensor = tree_resolve(server_of(request)->tree, path, 0, &node, &ignored) == 0 && node.kind == KIND_TENSOR;
    reply_sized(request, names, is_tensor ? sizeof names : 0, room);
    node_release(&node);
    free(path);
}

/* The room is that of the disk which writes go to. */
static void on_statfs(fuse_req_t request, fuse_ino_t number)
{
    (void)number;
    const struct checkpoint *checkpoint = server_of(request)->tree->top->checkpoint;
    char *folder =
        xstrdup(checkpoint && overlay_folder(checkpoint->overlay) ? overlay_folder(checkpoint->overlay) : "");
    struct statvfs disk = {.f_bsize = 4096, .f_frsize = 4096};
    for (char *slash; (slash = strrchr(folder, '/')) && statvfs(folder, &disk) < 0;)
        *slash = '\0';
    disk.f_namemax = 255;
    fuse_reply_statfs(request, &disk);
    free(folder);
}

void add_read_operations(struct fuse_lowlevel_ops *operations)
{
    operations->lookup = on_lookup;
    operations->forget = on_forget;
    operations->getattr = on_getattr;
    operations->readlink = on_readlink;
    operations->open = on_open;
    operations->read = on_read;
    operations->release = on_release;
    operations->opendir = on_opendir;
    operations->readdir = on_readdir;
    operations->releasedir = on_release;
    operations->getxattr = on_getxattr;
    operations->listxattr = on_listxattr;
    operations->statfs = on_statfs;
}

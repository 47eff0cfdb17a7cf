/* The operations that change something. A value is committed by close, fsync or rename, since those are the last
 * calls whose failure a writer can see. */
#include <fcntl.h>
#include <stdio.h>

#include "fuse/process.h"
#include "fuse/server.h"
#include "fuse/stage.h"
#include "store/disk.h"
#include "tree/edit.h"

/* What rsync, safetensors, editors and scripts call a file that they will rename. */
static const char *const TEMPORARY_NAMES[] = {".*",    "*tmp*",  "*.temp*",   "temp*",     "*~",
                                              "*.new", "*.part", "*.partial", "sed??????", NULL};

/* NULL, with an error, unless the name is a tensor's that can be written or a temporary one where those are. */
static struct stage *stage_for_new_file(struct server *server, const char *path, enum phantom *phantom,
                                        uint64_t *incarnation, struct error *err)
{
    struct node node = {0};
    char *folder = path_parent(path);
    bool is_tensor = tree_resolve(server->tree, path, RESOLVE_MISSING, &node, err) == 0;
    node_release(&node);
    bool is_temporary = !is_tensor && text_matches_any(text_last(path, '/'), TEMPORARY_NAMES) &&
                        tree_resolve(server->tree, folder, 0, &node, err) == 0 && node_enter(&node, err) == 0 &&
                        node_takes_files(&node);
    if (!is_temporary)
        node_release(&node);
    struct stage *stage = is_temporary || edit_target(server->tree, path, &node, err) == 0
                              ? stage_new(&node, is_temporary ? NULL : path, true, err)
                              : NULL;
    *phantom = is_temporary ? PHANTOM_TEMPORARY : node_is_missing(&node) ? PHANTOM_PENDING : PHANTOM_NOT;
    *incarnation = is_temporary ? 0 : incarnation_of(&node);
    node_release(&node);
    free(folder);
    return stage;
}

static void on_create(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode, struct fuse_file_info *info)
{
    (void)mode;
    struct server *server = server_of(request);
    struct fuse_entry_param entry = {0};
    struct error err;
    uint64_t incarnation;
    enum phantom phantom;
    char *path = inode_path(server, parent, name);
    struct stage *stage = stage_for_new_file(server, path, &phantom, &incarnation, &err);
    if (!stage) {
        fuse_reply_err(request, err.code);
        free(path);
        return;
    }
    hide_until_created(server, path, fuse_req_ctx(request)->pid, false);
    fill_attributes(server, path, NODE_FILE, true, 0, wall_clock_ns(), &entry.attr);
    pid_t process = process_of_thread(fuse_req_ctx(request)->pid);
    pthread_mutex_lock(&server->lock);
    inode_unlist_locked(server, map_get(&server->by_path, path)); /* the kernel has seen that one unlinked */
    struct inode *inode = inode_for_locked(server, path, incarnation);
    inode->lookups++;
    inode->last = entry.attr;
    inode->stage = stage_hold(stage);
    inode->mapper = may_map(info->flags) ? process : 0;
    inode->writers++;
    inode_set_phantom_locked(server, inode, phantom);
    entry.ino = inode_number(server, inode);
    pthread_mutex_unlock(&server->lock);
    attach_writer(server, inode, path, stage, process, info);
    if (fuse_reply_create(request, &entry, info) != 0) {
        close_writer(server, handle_of(info));
        handle_free(server, handle_of(info));
    }
    free(path);
}

static void on_write(fuse_req_t request, fuse_ino_t number, const char *bytes, size_t size, off_t offset,
                     struct fuse_file_info *info)
{
    (void)number;
    struct handle *handle = handle_of(info);
    struct error err = {EBADF};
    bool appends = handle->flags & O_APPEND && !info->writepage;
    if (!handle->stage || stage_write(handle->stage, appends ? -1 : offset, size, bytes,
                                      info->writepage ? 0 : fuse_req_ctx(request)->pid, &err) < 0)
        fuse_reply_err(request, err.code);
    else
        fuse_reply_write(request, size);
}

static void reply_to_change(fuse_req_t request, int rc, const struct error *err)
{
    if (rc > 0)
        watcher_catch_up(server_of(request));
    fuse_reply_err(request, rc < 0 ? err->code : 0);
}

static void flush(fuse_req_t request, const struct handle *handle, pid_t closer)
{
    struct server *server = server_of(request);
    struct error err;
    int rc = handle->stage ? stage_flush(handle->stage, closer, &err) : 0;
    if (handle->stage && rc != 0) { /* stored or refused, a new state's name now stands for what the tree has */
        pthread_mutex_lock(&server->lock);
        if (handle->inode->phantom == PHANTOM_PENDING)
            inode_set_phantom_locked(server, handle->inode, PHANTOM_NOT);
        pthread_mutex_unlock(&server->lock);
    }
    reply_to_change(request, rc, &err);
}

static void on_flush(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *info)
{
    (void)number;
    pid_t closer = fuse_req_ctx(request)->pid;
    if (closes_early(server_of(request), handle_of(info), closer))
        fuse_reply_err(request, 0);
    else
        flush(request, handle_of(info), closer);
}

static void on_fsync(fuse_req_t request, fuse_ino_t number, int data_only, struct fuse_file_info *info)
{
    (void)number, (void)data_only;
    flush(request, handle_of(info), 0);
}

static int change_attributes(fuse_req_t request, fuse_ino_t number, const struct stat *wanted, int fields,
                             const struct handle *handle, struct error *err)
{
    struct server *server = server_of(request);
    struct inode *inode = inode_of(server, number);
    pthread_mutex_lock(&server->lock);
    struct stage *stage = handle && handle->stage ? handle->stage : inode->stage;
    stage = stage ? stage_hold(stage) : NULL;
    bool is_temporary = inode->phantom == PHANTOM_TEMPORARY;
    off_t size = inode->last.st_size;
    pthread_mutex_unlock(&server->lock);
    char *path = inode_path(server, number, NULL);
    int rc = 0;
    if (fields & FUSE_SET_ATTR_SIZE && stage)
        rc = stage_truncate(stage, (uint64_t)wanted->st_size, fuse_req_ctx(request)->pid, err);
    else if (fields & FUSE_SET_ATTR_SIZE && wanted->st_size != size)
        rc = fail(err, EINVAL, "a value cannot be cut");
    else if (fields & FUSE_SET_ATTR_MTIME_NOW && !(fields & FUSE_SET_ATTR_SIZE) && !is_temporary &&
             !(stage && stage_is_dirty(stage)))
        rc = edit_touch(server->tree, path, err);
    stage_drop(stage);
    free(path);
    return rc;
}

/* Modes, owners and times are accepted and not kept, so that `cp -p` and rsync succeed. */
static void on_setattr(fuse_req_t request, fuse_ino_t number, struct stat *wanted, int fields,
                       struct fuse_file_info *info)
{
    struct error err;
    struct stat status;
    double timeout;
    if (change_attributes(request, number, wanted, fields, info && fields & FUSE_SET_ATTR_SIZE ? handle_of(info) : NULL,
                          &err) < 0) {
        fuse_reply_err(request, err.code);
        return;
    }
    get_attributes(server_of(request), number, fuse_req_ctx(request)->pid, &status, &timeout);
    if (fields & FUSE_SET_ATTR_SIZE)
        status.st_size = wanted->st_size;
    fuse_reply_attr(request, &status, 0);
}

static void on_setxattr(fuse_req_t request, fuse_ino_t number, const char *name, const char *value, size_t size,
                        int flags)
{
    (void)number, (void)value, (void)size, (void)flags;
    static const char *const ours[] = {"user.dtype", "user.shape", "user.origin", NULL}; /* `cp -a` brings them back */
    fuse_reply_err(request, text_matches_any(name, ours) ? 0 : EOPNOTSUPP);
}

static void on_mkdir(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode)
{
    (void)mode;
    struct server *server = server_of(request);
    struct fuse_entry_param entry;
    struct error err;
    char *path = inode_path(server, parent, name);
    int code = edit_make_folder(server->tree, path, &err) < 0 ? err.code : look_up(server, path, 0, &entry);
    if (code)
        fuse_reply_err(request, code);
    else
        fuse_reply_entry(request, &entry);
    free(path);
}

/* Across mounts, mv unlinks its destination and then insists on creating it. The value must outlast that, in case
 * the new one is refused, so the name only disappears for that process. */
static int unlink_for_mv(struct server *server, const char *path, pid_t pid, struct error *err)
{
    struct node node;
    if (edit_target(server->tree, path, &node, err) < 0)
        return -1;
    node_release(&node);
    hide_until_created(server, path, pid, true);
    return 0;
}

static void on_remove(fuse_req_t request, fuse_ino_t parent, const char *name)
{
    struct server *server = server_of(request);
    struct error err;
    pid_t pid = fuse_req_ctx(request)->pid;
    char *path = inode_path(server, parent, name);
    pthread_mutex_lock(&server->lock);
    struct inode *inode = map_get(&server->by_path, path);
    bool is_phantom = inode && inode->phantom, is_file = inode && S_ISREG(inode->last.st_mode);
    pthread_mutex_unlock(&server->lock);
    int rc = is_phantom                                  ? 0
             : is_file && process_is_called(pid, "mv")   ? unlink_for_mv(server, path, pid, &err)
             : edit_remove(server->tree, path, &err) < 0 ? -1
                                                         : 1;
    pthread_mutex_lock(&server->lock);
    if (rc >= 0) /* the kernel counts it as deleted, though the name may still lead somewhere */
        inode_unlist_locked(server, map_get(&server->by_path, path));
    pthread_mutex_unlock(&server->lock);
    free(path);
    reply_to_change(request, rc, &err);
}

static int move_temporary(struct server *server, struct inode *inode, struct stage *stage, const char *to,
                          struct error *err)
{
    struct node node;
    bool is_tensor = tree_resolve(server->tree, to, RESOLVE_MISSING, &node, err) == 0;
    bool stays_temporary = !is_tensor && text_matches_any(text_last(to, '/'), TEMPORARY_NAMES);
    int rc = stays_temporary ? 0 : stage_land(stage, to, err);
    struct stage *done = NULL;
    pthread_mutex_lock(&server->lock);
    if (rc >= 0)
        inode_rename_locked(server, inode, to);
    if (rc > 0) {
        inode->incarnation = incarnation_of(&node);
        inode_set_phantom_locked(server, inode, PHANTOM_NOT);
        done = inode->writers ? NULL : inode->stage;
        inode->stage = inode->writers ? inode->stage : NULL;
    }
    pthread_mutex_unlock(&server->lock);
    stage_drop(done);
    node_release(&node);
    return rc;
}

static void on_rename(fuse_req_t request, fuse_ino_t parent, const char *name, fuse_ino_t new_parent,
                      const char *new_name, unsigned flags)
{
    struct server *server = server_of(request);
    struct error err;
    char *from = inode_path(server, parent, name), *to = inode_path(server, new_parent, new_name);
    pthread_mutex_lock(&server->lock);
    struct inode *inode = map_get(&server->by_path, from);
    struct stage *stage =
        inode && inode->phantom == PHANTOM_TEMPORARY && !(flags & RENAME_EXCHANGE) ? stage_hold(inode->stage) : NULL;
    pthread_mutex_unlock(&server->lock);
    int rc = stage ? move_temporary(server, inode, stage, to, &err) : edit_refuse_rename(server->tree, from, &err);
    stage_drop(stage);
    free(from);
    free(to);
    reply_to_change(request, rc, &err);
}

void add_write_operations(struct fuse_lowlevel_ops *operations)
{
    operations->create = on_create;
    operations->write = on_write;
    operations->flush = on_flush;
    operations->fsync = on_fsync;
    operations->setattr = on_setattr;
    operations->setxattr = on_setxattr;
    operations->mkdir = on_mkdir;
    operations->unlink = on_remove;
    operations->rmdir = on_remove;
    operations->rename = on_rename;
}

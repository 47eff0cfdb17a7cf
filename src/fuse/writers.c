/* Which stage a handle uses, and when a writer is done with it. */
#include <fcntl.h>

#include "fuse/process.h"
#include "fuse/server.h"
#include "fuse/stage.h"
#include "tree/edit.h"

bool may_map(int flags)
{
    return (flags & O_ACCMODE) == O_RDWR;
}

void attach_writer(struct server *server, struct inode *inode, const char *path, struct stage *stage, pid_t process,
                   struct fuse_file_info *info)
{
    struct handle *handle = handle_new(server, inode, path);
    handle->stage = stage;
    handle->flags = info->flags;
    handle->process = process;
    /* Bytes that may yet be refused must stay out of the page cache, unless the writer needs it to map the file. */
    info->direct_io = !may_map(info->flags);
    info->fh = (uintptr_t)handle;
}

/* The mappings of a file share their pages, and the kernel writes those through any one handle. So all that may map it
 * need one stage. Other writers go on from a stage only while it has something uncommitted. */
static bool joins_locked(const struct inode *inode, pid_t opener, int flags)
{
    struct stage *stage = inode->stage;
    if (!stage || inode->phantom == PHANTOM_TEMPORARY)
        return stage;
    if (flags & O_TRUNC || !stage_is_sound(stage) || (inode->awaited && inode->awaited != opener))
        return false;
    return inode->phantom || stage_is_dirty(stage) ||
           (may_map(flags) && inode->mapper &&
            (!stage_is_filled(stage) || stage_size(stage) == (uint64_t)inode->last.st_size));
}

int open_for_writing(struct server *server, struct inode *inode, const char *path, pid_t opener,
                     struct fuse_file_info *info)
{
    struct error err;
    struct stage *spare = NULL;
    pid_t process = process_of_thread(opener);
    bool truncates = info->flags & O_TRUNC;
    pthread_mutex_lock(&server->lock);
    if (!joins_locked(inode, opener, info->flags)) {
        struct node node;
        bool fresh = truncates || inode->phantom;
        pthread_mutex_unlock(&server->lock);
        spare = edit_target(server->tree, path, &node, &err) < 0 ? NULL : stage_new(&node, path, fresh, &err);
        node_release(&node);
        if (!spare)
            return err.code;
        pthread_mutex_lock(&server->lock);
    }
    bool joins = joins_locked(inode, opener, info->flags) || !spare; /* another opener may have been quicker */
    if (!joins) {
        struct stage *old = inode->stage;
        inode->stage = spare;
        inode->mapper = may_map(info->flags) ? process : 0;
        spare = old;
    }
    struct stage *stage = stage_hold(inode->stage);
    inode->awaited = 0;
    inode->writers++;
    pthread_mutex_unlock(&server->lock);
    stage_drop(spare);
    if (joins && truncates)
        stage_truncate(stage, 0, 0, &err);
    attach_writer(server, inode, path, stage, process, info);
    return 0;
}

/* Returns the stage, for the caller to drop. */
static struct stage *end_writing_locked(struct server *server, struct inode *inode)
{
    struct stage *done = inode->stage;
    inode->stage = NULL;
    inode->cached_time = inode->cached_time ? -1 : 0; /* the page cache may hold what was refused */
    inode_set_phantom_locked(server, inode, PHANTOM_NOT);
    server->asked++;
    pthread_cond_signal(&server->wake);
    return done;
}

void abandon_header(struct server *server, const char *path, pid_t asker)
{
    struct stage *done = NULL;
    pthread_mutex_lock(&server->lock);
    struct inode *inode = map_get(&server->by_path, path);
    if (inode && inode->awaited && inode->awaited != asker && !process_is_running(inode->awaited)) {
        inode->awaited = 0;
        done = inode->writers ? NULL : end_writing_locked(server, inode);
    }
    pthread_mutex_unlock(&server->lock);
    if (done)
        stage_finish(done, true); /* which refuses it, and says so */
    stage_drop(done);
}

void close_writer(struct server *server, struct handle *handle)
{
    struct inode *inode = handle->inode;
    struct stage *done = NULL;
    if (!handle->closed_early)
        stage_finish(handle->stage, handle->flags & (O_TRUNC | O_EXCL));
    pthread_mutex_lock(&server->lock);
    if (--inode->writers == 0 && inode->phantom != PHANTOM_TEMPORARY && !inode->awaited)
        done = end_writing_locked(server, inode);
    pthread_mutex_unlock(&server->lock);
    stage_drop(done);
    stage_drop(handle->stage);
}

/* NumPy's memmap gives a new file its size, maps it and closes it, all before the first value is stored; and
 * open_memmap closes it once before that, after the header. A child closes what it inherited. None of these means that
 * the writer is done. */
bool closes_early(struct server *server, struct handle *handle, pid_t closer)
{
    if (!handle->stage || !may_map(handle->flags) || !closer || process_was_killed(closer))
        return false;
    bool has_only_header = stage_awaits_data(handle->stage) == closer;
    pthread_mutex_lock(&server->lock);
    handle->closed_early = has_only_header;
    handle->inode->awaited = has_only_header ? closer : 0;
    pthread_mutex_unlock(&server->lock);
    bool is_child = stage_is_dirty(handle->stage) && process_of_thread(closer) != handle->process;
    return has_only_header || ((is_child || stage_awaits_pages(handle->stage)) &&
                               process_has_mapped(handle->process, serial_of(handle->path)));
}

/* A page that a reader brings into the cache may be written back through a mapping, so it must not be older than what
 * the mappings have staged. */
struct stage *stage_to_read(struct server *server, const struct handle *handle)
{
    const struct inode *inode = handle->inode;
    if (handle->stage)
        return stage_hold(handle->stage);
    pthread_mutex_lock(&server->lock);
    bool is_shared = inode->stage && inode->mapper && stage_is_dirty(inode->stage) && stage_is_sound(inode->stage) &&
                     stage_is_paged(inode->stage) && stage_size(inode->stage) == (uint64_t)inode->last.st_size;
    struct stage *stage = is_shared ? stage_hold(inode->stage) : NULL;
    pthread_mutex_unlock(&server->lock);
    return stage;
}

/* Which draft a writer gets, and which calls commit it. A value is committed by close, fsync or rename, since those
 * are the last calls whose failure a writer can see. */
#include <fcntl.h>
#include <unistd.h>

#include "store/disk.h"
#include "tree/edit.h"
#include "vfs/caller.h"
#include "vfs/inodes.h"

/* These are the names that rsync, safetensors, editors and scripts give to a file that they will rename. */
static const char *const TEMPORARY_NAMES[] = {".*",    "*tmp*",  "*.temp*",   "temp*",     "*~",
                                              "*.new", "*.part", "*.partial", "sed??????", NULL};

static bool is_in_tree(struct vfs *vfs, const char *path, unsigned flags)
{
    struct node node;
    struct error ignored;
    if (tree_resolve(vfs->tree, path, flags, &node, &ignored) < 0)
        return false;
    node_release(&node);
    return true;
}

bool path_suits_temporary_file(struct vfs *vfs, const char *path)
{
    return text_matches_any(text_last(path, '/'), TEMPORARY_NAMES) && !is_in_tree(vfs, path, RESOLVE_MISSING);
}

static bool is_mappable(int flags)
{
    return (flags & O_ACCMODE) == O_RDWR;
}

/* The handle takes over a user of the draft. */
static void attach(struct vfs *vfs, struct inode *inode, int flags, pid_t thread, struct vfs_file *file)
{
    if (flags & (O_TRUNC | O_EXCL))
        draft_restart(inode->draft, is_mappable(flags));
    pid_t opener = caller_process(thread);
    lock_take(&vfs->lock);
    struct handle *handle = handle_new_locked(vfs, inode);
    handle->draft = inode->draft;
    handle->flags = flags;
    handle->opener = opener;
    inode_hand_over(inode);
    lock_release(&vfs->lock);
    /* The page cache would only slow a writer down, but a mapping needs it. */
    *file = (struct vfs_file){.handle = handle, .direct_io = !is_mappable(flags), .needs_flush = true};
}

/* Returns the inode with a user added, or NULL. Writers that patch one file at the same time share a draft, so that
 * each keeps the others' changes, and their mappings share pages. */
static struct inode *choose_draft(struct vfs *vfs, const char *path, int flags, struct error *err)
{
    for (;;) {
        struct inode *listed = inode_use_draft_at(vfs, path), *made = NULL;
        if (listed && !(flags & (O_TRUNC | O_EXCL)) && draft_is_shareable(listed->draft))
            return listed;
        struct node node;
        if (edit_target(vfs->tree, path, &node, err) < 0) {
            inode_unuse(listed);
            return NULL;
        }
        struct draft *draft = draft_new(&node, path);
        lock_take(&vfs->lock);
        /* If another writer was quicker, it may have a draft to share. */
        if (map_get(&vfs->drafts, path) == listed)
            made = inode_new_locked(vfs, path, draft);
        lock_release(&vfs->lock);
        inode_unuse(listed);
        if (made)
            return made;
        draft_free(draft);
    }
}

/* All the threads that the daemon cannot see have the id 0, so one may be led to a draft that was meant for another.
 * It must not look the name up again until that writer has arrived. */
static void wait_for_unseen_writer(struct vfs *vfs, const char *path)
{
    enum { MOST_MS = 1000 };
    for (int ms = 0; ms < MOST_MS; ms++) {
        lock_take(&vfs->lock);
        const struct hint *hint = hint_find_locked(vfs, 0, path);
        bool is_awaited = hint && hint->draft;
        lock_release(&vfs->lock);
        if (!is_awaited)
            return;
        usleep(1000);
    }
}

/* A reader gets a draft only if the file has no stored value. */
static struct inode *draft_to_read(struct vfs *vfs, struct inode *reached, const char *path, pid_t thread,
                                   struct error *err)
{
    if (reached && !is_in_tree(vfs, path, 0))
        return reached;
    inode_unuse(reached);
    if (!thread)
        wait_for_unseen_writer(vfs, path);
    hint_cancel(vfs, thread, path);
    error_set(err, ESTALE, "%s: must be looked up again", path);
    return NULL;
}

static struct inode *draft_to_write(struct vfs *vfs, struct inode *reached, const char *path, int flags, pid_t thread,
                                    struct error *err)
{
    struct hint hint = hint_take(vfs, thread, path);
    lock_take(&vfs->lock);
    bool is_chosen = reached && (hint.draft || reached->is_temporary || !(flags & O_TRUNC));
    if (is_chosen && hint.kind == HINT_HEADER && hint.draft == reached)
        inode_list_locked(vfs, reached);
    lock_release(&vfs->lock);
    hint_release(&hint);
    if (is_chosen)
        return reached;
    inode_unuse(reached);
    struct inode *chosen = choose_draft(vfs, path, flags, err);
    if (chosen) {
        hint_put(vfs, thread, path, (struct hint){.kind = HINT_REOPEN, .draft = chosen});
        error_set(err, ESTALE, "%s: must be looked up again", path);
    }
    return NULL;
}

int open_draft(struct vfs *vfs, struct inode *inode, int flags, pid_t thread, struct vfs_file *file, struct error *err)
{
    char *path = inode_path(vfs, inode, NULL);
    lock_take(&vfs->lock);
    struct inode *reached = inode_use_locked(inode);
    lock_release(&vfs->lock);
    struct inode *chosen = flags & (O_ACCMODE | O_TRUNC) ? draft_to_write(vfs, reached, path, flags, thread, err)
                                                         : draft_to_read(vfs, reached, path, thread, err);
    free(path);
    if (!chosen)
        return -1;
    attach(vfs, chosen, flags, thread, file);
    return 0;
}

/* Returns the inode with a user added, or NULL if no temporary file may have this path. */
static struct inode *make_temporary_file(struct vfs *vfs, const char *path)
{
    struct node folder = {0};
    struct error ignored;
    char *parent = path_parent(path);
    bool is_allowed = path_suits_temporary_file(vfs, path) &&
                      tree_resolve(vfs->tree, parent, 0, &folder, &ignored) == 0 &&
                      node_enter(&folder, &ignored) == 0 && node_takes_files(&folder);
    free(parent);
    if (!is_allowed) {
        node_release(&folder);
        return NULL;
    }
    struct draft *draft = draft_new(&folder, NULL);
    lock_take(&vfs->lock);
    struct inode *inode = inode_new_locked(vfs, path, draft);
    inode->is_temporary = true;
    LIST_INSERT_HEAD(&vfs->temporaries, inode, temporaries);
    inode_hand_over(inode_use_locked(inode));
    lock_release(&vfs->lock);
    return inode;
}

int vfs_create(struct vfs *vfs, struct inode *folder, const char *name, int flags, pid_t thread,
               struct vfs_entry *entry, struct vfs_file *file, struct error *err)
{
    char *path = inode_path(vfs, folder, name);
    struct hint hint = hint_take(vfs, thread, path);
    struct inode *inode = make_temporary_file(vfs, path);
    if (!inode)
        inode = choose_draft(vfs, path, flags, err);
    free(path);
    if (inode) {
        if (hint.kind == HINT_REMOVED && !hint.is_kept && flags & (O_TRUNC | O_EXCL))
            draft_set_fallback(inode->draft, hint.removed);
        attach(vfs, inode, flags, thread, file);
        enter_draft(vfs, inode, entry);
    }
    hint_release(&hint);
    return inode ? 0 : -1;
}

static void record_writer(struct handle *handle, pid_t thread)
{
    if (atomic_exchange(&handle->writing_thread, thread) != thread)
        handle->writer = caller_process(thread);
}

int vfs_write(struct handle *handle, uint64_t offset, size_t length, const void *bytes, bool is_page, pid_t thread,
              struct error *err)
{
    if (!handle->draft)
        return fail(err, EBADF, "it is not open for writing");
    if (!is_page)
        record_writer(handle, thread);
    bool appends = handle->flags & O_APPEND && !is_page;
    return draft_write(handle->draft, appends ? -1 : (int64_t)offset, length, bytes, err);
}

int vfs_truncate(struct vfs *vfs, struct inode *inode, struct handle *handle, uint64_t size, pid_t thread,
                 struct error *err)
{
    if (handle && handle->draft) {
        record_writer(handle, thread);
        return draft_truncate(handle->draft, size, err);
    }
    lock_take(&vfs->lock);
    struct inode *written = inode_use_locked(inode->draft ? inode : map_get(&vfs->drafts, inode->path));
    bool keeps_size = (uint64_t)inode->status.st_size == size;
    lock_release(&vfs->lock);
    if (!written)
        return keeps_size ? 0 : fail(err, EINVAL, "a value cannot be cut");
    int rc = draft_truncate(written->draft, size, err);
    inode_unuse(written);
    return rc;
}

/* NumPy's open_memmap closes a file after its header, and then opens it again. Meanwhile only that thread sees it. */
static void keep_header(struct vfs *vfs, struct handle *handle, pid_t thread)
{
    char *path = inode_path(vfs, handle->inode, NULL);
    handle->is_handed_on = true;
    lock_take(&vfs->lock);
    inode_unlist_locked(vfs, handle->inode);
    struct hint hint = {.kind = HINT_HEADER, .draft = inode_use_locked(handle->inode)};
    lock_release(&vfs->lock);
    hint_put(vfs, thread, path, hint);
    free(path);
}

int vfs_flush(struct vfs *vfs, struct handle *handle, pid_t thread, struct error *err)
{
    struct draft *draft = handle->draft;
    if (!draft || (handle->flags & O_ACCMODE) == O_RDONLY || draft_state(draft) == DRAFT_CLEAN)
        return 0;
    pid_t closer = caller_process(thread);
    bool may_have_written = closer == handle->writer || (closer == handle->opener && is_mappable(handle->flags));
    if (caller_was_killed(thread)) {
        if (may_have_written)
            draft_abort(draft);
        return 0;
    }
    /* A child closes every descriptor that it has inherited, which says nothing about the writer. */
    if (closer && closer != handle->opener && closer != handle->writer)
        return 0;
    /* A program that maps a new file gives it a size and closes it, before it stores the first element. */
    if (is_mappable(handle->flags) && draft_state(draft) == DRAFT_SIZED)
        return 0;
    if (is_mappable(handle->flags) && draft_is_lone_header(draft)) {
        keep_header(vfs, handle, thread);
        return 0;
    }
    handle->is_handed_on = false;
    return draft_commit(draft, err);
}

int vfs_fsync(struct handle *handle, struct error *err)
{
    return handle->draft ? draft_commit(handle->draft, err) : 0;
}

static int commit_mapping(void *draft, struct error *err)
{
    return draft_commit(draft, err);
}

/* A mapping can outlive the last close, so its final pages are committed here. */
void release_draft(struct handle *handle)
{
    struct error noted;
    if (is_mappable(handle->flags) && !handle->is_handed_on && draft_state(handle->draft) == DRAFT_CHANGED)
        memory_guard(commit_mapping, handle->draft, &noted);
    inode_unuse(inode_take_back(handle->inode));
}

/* The operations on names: touch, mkdir, unlink, rmdir and rename. */
#include "tree/attributes.h"
#include "tree/edit.h"
#include "vfs/inodes.h"

int vfs_touch(struct vfs *vfs, struct inode *inode, struct error *err)
{
    lock_take(&vfs->lock);
    enum draft_state state = inode->draft ? draft_state(inode->draft) : DRAFT_CLEAN;
    bool is_being_written = inode->is_temporary || (state != DRAFT_CLEAN && state != DRAFT_EMPTY);
    lock_release(&vfs->lock);
    if (is_being_written)
        return 0;
    struct node node = {0};
    char *path = inode_path(vfs, inode, NULL);
    bool is_view = tree_resolve(vfs->tree, path, 0, &node, err) == 0 && node_is_unlisted_view(&node);
    int rc = is_view ? edit_make_folder(vfs->tree, path, err) : edit_touch(vfs->tree, path, err);
    node_release(&node);
    free(path);
    return rc;
}

int vfs_mkdir(struct vfs *vfs, struct inode *folder, const char *name, struct vfs_entry *entry, struct error *err)
{
    char *path = inode_path(vfs, folder, name);
    int rc = edit_make_folder(vfs->tree, path, err) < 0 ? -1 : enter_stored(vfs, path, entry, err);
    free(path);
    return rc;
}

/* The name of a temporary file is one of its draft's users. This returns the inode if the caller must unuse it. */
static struct inode *end_temporary_locked(struct inode *inode)
{
    if (!inode || !inode->is_temporary)
        return NULL;
    LIST_REMOVE(inode, temporaries);
    inode->is_temporary = false;
    return inode_take_back(inode);
}

/* The kernel counts whatever had this name as deleted, even if the name still leads to a value. */
static void unlist_path(struct vfs *vfs, const char *path)
{
    lock_take(&vfs->lock);
    struct inode *draft = map_get(&vfs->drafts, path), *temporary = end_temporary_locked(draft);
    inode_unlist_locked(vfs, draft);
    inode_unlist_locked(vfs, map_get(&vfs->stored, path));
    lock_release(&vfs->lock);
    inode_unuse(temporary);
}

/* A move from another file system unlinks its destination and then creates it. So the unlink of any writable file must
 * succeed, and its value is remembered in case the new one is refused. */
static int remove_stored(struct vfs *vfs, const char *path, struct node *node, pid_t thread, struct error *err)
{
    if (node->type != NODE_FILE || node_check_writable(node, err) < 0)
        return edit_remove(vfs->tree, path, err);
    bool is_kept = node_region(node) && (node_is_in_rank(node) || text_is(node_origin(node), "saved"));
    struct reader *removed = reader_open_newest(node, path, CALLER_SERVER);
    if (!is_kept && edit_remove(vfs->tree, path, err) < 0) {
        reader_drop(removed);
        return -1;
    }
    hint_put(vfs, thread, path, (struct hint){.kind = HINT_REMOVED, .is_kept = is_kept, .removed = removed});
    return 0;
}

static int remove_new_file(struct vfs *vfs, const char *path)
{
    struct inode *inode = inode_use_draft_at(vfs, path);
    if (!inode)
        return -1;
    draft_drop_target(inode->draft);
    inode_unuse(inode);
    return 0;
}

int vfs_remove(struct vfs *vfs, struct inode *folder, const char *name, pid_t thread, struct error *err)
{
    struct node node = {0};
    char *path = inode_path(vfs, folder, name);
    int rc = tree_resolve(vfs->tree, path, 0, &node, err) == 0 ? remove_stored(vfs, path, &node, thread, err)
                                                               : remove_new_file(vfs, path);
    if (rc >= 0)
        unlist_path(vfs, path);
    node_release(&node);
    free(path);
    return rc;
}

static int rename_temporary(struct vfs *vfs, struct inode *inode, const char *to, struct error *err)
{
    bool stays_temporary = path_suits_temporary_file(vfs, to);
    char *path = xstrdup(to);
    if (!stays_temporary && draft_commit_as(inode->draft, to, err) < 0) {
        free(path);
        return -1;
    }
    unlist_path(vfs, to);
    lock_take(&vfs->lock);
    inode_unlist_locked(vfs, inode);
    free(inode->path);
    inode->path = path;
    if (stays_temporary)
        inode_list_locked(vfs, inode);
    struct inode *committed = stays_temporary ? NULL : end_temporary_locked(inode);
    lock_release(&vfs->lock);
    inode_unuse(committed);
    return 0;
}

int vfs_rename(struct vfs *vfs, struct inode *folder, const char *name, struct inode *new_folder, const char *new_name,
               bool exchanges, struct error *err)
{
    char *from = inode_path(vfs, folder, name), *to = inode_path(vfs, new_folder, new_name);
    lock_take(&vfs->lock);
    struct inode *inode = map_get(&vfs->drafts, from);
    inode = inode && inode->is_temporary && !exchanges ? inode_use_locked(inode) : NULL;
    lock_release(&vfs->lock);
    int rc = inode ? rename_temporary(vfs, inode, to, err) : edit_refuse_rename(vfs->tree, from, err);
    inode_unuse(inode);
    free(from);
    free(to);
    return rc;
}

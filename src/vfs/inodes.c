/* The lives of the inodes and handles that the kernel knows. */
#include "vfs/inodes.h"

#include <assert.h>
#include <unistd.h>

#include "tree/attributes.h"
#include "vfs/privacy.h"

char *inode_path(struct vfs *vfs, const struct inode *inode, const char *name)
{
    lock_take(&vfs->lock);
    char *path = xformat("%s%s%s", inode->path, name && *inode->path ? "/" : "", name ? name : "");
    lock_release(&vfs->lock);
    return path;
}

static struct map *table_of(struct vfs *vfs, const struct inode *inode)
{
    return inode->draft ? &vfs->drafts : &vfs->stored;
}

void inode_unlist_locked(struct vfs *vfs, struct inode *inode)
{
    if (!inode || !inode->is_listed)
        return;
    map_remove(table_of(vfs, inode), inode->path);
    inode->is_listed = false;
}

void inode_list_locked(struct vfs *vfs, struct inode *inode)
{
    inode_unlist_locked(vfs, map_get(table_of(vfs, inode), inode->path));
    map_put(table_of(vfs, inode), inode->path, inode);
    inode->is_listed = true;
}

struct inode *inode_new_locked(struct vfs *vfs, const char *path, struct draft *draft)
{
    struct inode *inode = xmalloc(sizeof *inode);
    *inode = (struct inode){.vfs = vfs, .path = xstrdup(path), .references = 1, .draft = draft, .users = draft ? 1 : 0};
    LIST_INSERT_HEAD(&vfs->inodes, inode, all);
    inode_list_locked(vfs, inode);
    return draft ? inode_take_back(inode) : inode;
}

static void free_inode(struct inode *inode)
{
    LIST_REMOVE(inode, all);
    free(inode->path);
    free(inode);
}

void vfs_forget(struct vfs *vfs, struct inode *inode, uint64_t references)
{
    if (inode == vfs->root) /* The root lives as long as the mount. */
        return;
    lock_take(&vfs->lock);
    assert(references <= inode->references);
    inode->references -= references;
    if (inode->references == 0) {
        assert(!inode->draft && !inode->contents);
        inode_unlist_locked(vfs, inode);
        free_inode(inode);
    }
    lock_release(&vfs->lock);
}

struct inode *inode_use_locked(struct inode *inode)
{
    if (!inode || !inode->draft)
        return NULL;
    inode->users++;
    inode->references++;
    return inode_take_back(inode);
}

struct inode *inode_use_draft_at(struct vfs *vfs, const char *path)
{
    lock_take(&vfs->lock);
    struct inode *inode = inode_use_locked(map_get(&vfs->drafts, path));
    lock_release(&vfs->lock);
    return inode;
}

static void end_use(void *thing)
{
    struct inode *inode = thing;
    struct vfs *vfs = inode->vfs;
    lock_take(&vfs->lock);
    assert(inode->users > 0);
    struct draft *ended = --inode->users == 0 ? inode->draft : NULL;
    if (ended) {
        inode_unlist_locked(vfs, inode);
        inode->draft = NULL;
    }
    lock_release(&vfs->lock);
    if (ended) {
        draft_finish(ended);
        draft_free(ended);
    }
    vfs_forget(vfs, inode, 1);
}

void inode_hand_over(struct inode *inode)
{
    if (inode)
        unwind_pop(end_use, inode);
}

struct inode *inode_take_back(struct inode *inode)
{
    if (inode)
        unwind_push(end_use, inode);
    return inode;
}

void inode_unuse(struct inode *inode)
{
    inode_hand_over(inode);
    if (inode)
        end_use(inode);
}

struct handle *handle_new_locked(struct vfs *vfs, struct inode *inode)
{
    struct handle *handle = xcalloc(1, sizeof *handle);
    handle->inode = inode;
    inode->references++;
    LIST_INSERT_HEAD(&vfs->handles, handle, all);
    return handle;
}

static void free_handle(struct handle *handle)
{
    reader_drop(handle->reader);
    vec_free(&handle->names);
    arena_free(&handle->arena);
    free(handle);
}

void vfs_release(struct vfs *vfs, struct handle *handle)
{
    struct inode *inode = handle->inode;
    struct reader *contents = NULL;
    if (handle->draft)
        release_draft(handle);
    lock_take(&vfs->lock);
    LIST_REMOVE(handle, all);
    if (handle->reader && --inode->readers == 0) {
        contents = inode->contents;
        inode->contents = NULL;
    }
    lock_release(&vfs->lock);
    free_handle(handle);
    reader_drop(contents);
    vfs_forget(vfs, inode, 1);
}

struct vfs *vfs_new(struct tree *tree, const struct vfs_options *options)
{
    struct vfs *vfs = xmalloc(sizeof *vfs);
    *vfs = (struct vfs){
        .tree = tree,
        .options = options,
        .privacy = privacy_new(tree, options->is_shared),
        .is_run = tree_is_run(tree),
        .uid = getuid(),
        .gid = getgid(),
    };
    lock_init(&vfs->lock, LOCK_INODES);
    hints_init(&vfs->hints);
    struct vfs_entry top;
    struct error err;
    int rc = enter_stored(vfs, "", &top, &err);
    assert(rc == 0);
    (void)rc;
    vfs->root = top.inode;
    return vfs;
}

struct inode *vfs_root(struct vfs *vfs)
{
    return vfs->root;
}

void vfs_free(struct vfs *vfs)
{
    hints_free(&vfs->hints);
    for (struct handle *handle = LIST_FIRST(&vfs->handles), *next; handle; handle = next) {
        next = LIST_NEXT(handle, all);
        free_handle(handle);
    }
    for (struct inode *inode = LIST_FIRST(&vfs->inodes), *next; inode; inode = next) {
        next = LIST_NEXT(inode, all);
        if (inode->draft)
            draft_free(inode->draft);
        reader_drop(inode->contents);
        free_inode(inode);
    }
    map_free(&vfs->stored);
    map_free(&vfs->drafts);
    privacy_free(vfs->privacy);
    lock_destroy(&vfs->lock);
    free(vfs);
}

/* The inodes that the kernel knows. An inode's number is its address, and it is freed when the kernel forgets it. */
#include "fuse/server.h"
#include "fuse/stage.h"

struct inode *inode_of(struct server *server, fuse_ino_t number)
{
    return number == FUSE_ROOT_ID ? &server->root
                                  : (struct inode *)(uintptr_t)number; /* NOLINT(performance-no-int-to-ptr) */
}

fuse_ino_t inode_number(const struct server *server, const struct inode *inode)
{
    return inode == &server->root ? FUSE_ROOT_ID : (uintptr_t)inode;
}

char *inode_path(struct server *server, fuse_ino_t number, const char *name)
{
    pthread_mutex_lock(&server->lock);
    const char *own = inode_of(server, number)->path;
    char *path = xformat("%s%s%s", own, name && *own ? "/" : "", name ? name : "");
    pthread_mutex_unlock(&server->lock);
    return path;
}

static void remove_from(inodes *list, const struct inode *inode)
{
    for (size_t i = 0; i < list->count; i++)
        if (list->at[i] == inode)
            list->at[i] = list->at[--list->count];
}

void inode_set_phantom_locked(struct server *server, struct inode *inode, enum phantom phantom)
{
    if (inode->phantom && !phantom)
        remove_from(&server->phantoms, inode);
    if (!inode->phantom && phantom)
        vec_push(&server->phantoms, inode);
    inode->phantom = phantom;
}

void inode_count_open_locked(struct server *server, struct inode *inode, int change)
{
    if (inode->opens == 0)
        vec_push(&server->open_files, inode);
    inode->opens += change;
    if (inode->opens == 0)
        remove_from(&server->open_files, inode);
}

void inode_unlist_locked(struct server *server, struct inode *inode)
{
    if (inode && inode->listed) {
        map_remove(&server->by_path, inode->path);
        inode->listed = false;
    }
}

static void list(struct server *server, struct inode *inode, const char *path)
{
    struct inode *replaced = map_get(&server->by_path, path);
    inode_unlist_locked(server, replaced);
    if (replaced)
        inode_settle_locked(server, replaced);
    inode->path = xstrdup(path);
    inode->listed = true;
    map_put(&server->by_path, inode->path, inode);
}

struct inode *inode_for_locked(struct server *server, const char *path, uint64_t incarnation)
{
    struct inode *inode = map_get(&server->by_path, path);
    if (inode && inode->incarnation == incarnation)
        return inode;
    inode = xcalloc(1, sizeof *inode);
    inode->incarnation = incarnation;
    inode->older = server->newest;
    if (server->newest)
        server->newest->newer = inode;
    server->newest = inode;
    list(server, inode, path);
    return inode;
}

void inode_rename_locked(struct server *server, struct inode *inode, const char *path)
{
    inode_unlist_locked(server, inode);
    free(inode->path);
    list(server, inode, path);
}

static void free_inode(struct server *server, struct inode *inode)
{
    inode_unlist_locked(server, inode);
    inode_set_phantom_locked(server, inode, PHANTOM_NOT);
    *(inode->newer ? &inode->newer->older : &server->newest) = inode->older;
    if (inode->older)
        inode->older->newer = inode->newer;
    stage_drop(inode->stage);
    node_release(&inode->export);
    free(inode->path);
    free(inode);
}

void inode_settle_locked(struct server *server, struct inode *inode)
{
    bool kept = inode->listed && inode->phantom == PHANTOM_TEMPORARY; /* it is stored nowhere else */
    if (inode != &server->root && !inode->lookups && !inode->opens && !kept)
        free_inode(server, inode);
}

void inodes_free(struct server *server)
{
    for (struct handle *handle = server->newest_handle, *older; handle; handle = older) {
        older = handle->older;
        stage_drop(handle->stage);
        handle_free(server, handle);
    }
    for (struct inode *inode = server->newest, *older; inode; inode = older) {
        older = inode->older;
        free_inode(server, inode);
    }
    map_free(&server->by_path);
    vec_free(&server->phantoms);
    vec_free(&server->open_files);
}

struct handle *handle_new(struct server *server, struct inode *inode, const char *path)
{
    struct handle *handle = xcalloc(1, sizeof *handle);
    handle->inode = inode;
    handle->path = xstrdup(path);
    pthread_mutex_init(&handle->lock, NULL);
    pthread_mutex_lock(&server->lock);
    inode_count_open_locked(server, inode, 1);
    handle->older = server->newest_handle;
    if (handle->older)
        handle->older->newer = handle;
    server->newest_handle = handle;
    pthread_mutex_unlock(&server->lock);
    return handle;
}

void handle_free(struct server *server, struct handle *handle)
{
    reader_drop(handle->reader);
    pthread_mutex_lock(&server->lock);
    *(handle->newer ? &handle->newer->older : &server->newest_handle) = handle->older;
    if (handle->older)
        handle->older->newer = handle->newer;
    inode_count_open_locked(server, handle->inode, -1);
    inode_settle_locked(server, handle->inode);
    pthread_mutex_unlock(&server->lock);
    pthread_mutex_destroy(&handle->lock);
    vec_free(&handle->list);
    arena_free(&handle->arena);
    free(handle->path);
    free(handle);
}

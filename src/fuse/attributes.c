/* Lookups and attributes, and how long the kernel may keep each. */
#include <xxhash.h>

#include "base/checked.h"
#include "fuse/process.h"
#include "fuse/server.h"
#include "fuse/stage.h"
#include "tree/edit.h"

#define SETTLED_SECONDS 1.0

ino_t serial_of(const char *path)
{
    return XXH3_64bits(path, strlen(path)) >> 1 | 2;
}

void fill_attributes(const struct server *server, const char *path, enum node_type type, bool writable, uint64_t size,
                     int64_t time_ns, struct stat *status)
{
    struct timespec time = {time_ns / 1000000000, time_ns % 1000000000};
    mode_t mode = type == NODE_FOLDER ? S_IFDIR | (0755 & server->visible)
                  : type == NODE_LINK ? S_IFLNK | 0777
                                      : S_IFREG | ((writable ? 0644 : 0444) & server->visible);
    *status = (struct stat){
        .st_ino = serial_of(path),
        .st_mode = mode,
        .st_nlink = 1,
        .st_uid = server->uid,
        .st_gid = server->gid,
        .st_size = (off_t)size,
        .st_blksize = MiB,
        .st_blocks = (blkcnt_t)((size + 511) / 512), /* fewer would send cp and tar looking for holes */
        .st_atim = time,
        .st_mtim = time,
        .st_ctim = time,
    };
}

/* A file with another incarnation is another file, with a page cache of its own. */
uint64_t incarnation_of(const struct node *node)
{
    if (node->type != NODE_FILE || !node->subtree)
        return node->type;
    uint64_t identity[] = {node->subtree->checkpoint->serial, node_is_export(node) ? (uint64_t)node_time(node) : 0};
    return XXH3_64bits(identity, sizeof identity) | 4;
}

static double attribute_seconds(const struct server *server, const struct node *node)
{
    bool is_plain_folder = node->type == NODE_FOLDER && node->subtree && node->step == server->tree->top;
    return is_plain_folder || node_is_fixed(node) ? SETTLED_SECONDS : 0;
}

static void describe(const struct server *server, const char *path, const struct node *node, struct stat *status)
{
    struct error ignored;
    fill_attributes(server, path, node->type, node->type == NODE_FILE && node_check_writable(node, &ignored) == 0,
                    node_size(node), node_time(node), status);
}

static void describe_phantom(const struct server *server, const struct inode *inode, struct stat *status)
{
    fill_attributes(server, inode->path, NODE_FILE, true, inode->stage ? stage_size(inode->stage) : 0, wall_clock_ns(),
                    status);
}

/* A writer maps what it has staged, which need not be as long as the value that readers see. */
static void show_own_size(const struct inode *inode, pid_t asker, struct stat *status)
{
    if (inode->stage && inode->mapper && stage_is_dirty(inode->stage) &&
        stage_size(inode->stage) != (uint64_t)status->st_size && process_of_thread(asker) == inode->mapper)
        status->st_size = (off_t)stage_size(inode->stage);
}

static struct promise *find_promise(struct server *server, pid_t pid, ino_t file)
{
    for (size_t i = 0; pid && i < min_u64(server->promised, COUNT_OF(server->promises)); i++)
        if (server->promises[i].pid == pid && server->promises[i].file == file)
            return &server->promises[i];
    return NULL;
}

void hide_until_created(struct server *server, const char *path, pid_t pid, bool hidden)
{
    pthread_mutex_lock(&server->lock);
    struct promise *known = find_promise(server, pid, serial_of(path));
    if (known && !hidden)
        *known = (struct promise){0};
    if (!known && hidden)
        server->promises[server->promised++ % COUNT_OF(server->promises)] = (struct promise){pid, serial_of(path)};
    pthread_mutex_unlock(&server->lock);
}

int look_up(struct server *server, const char *path, pid_t asker, struct fuse_entry_param *entry)
{
    struct node node;
    struct error err;
    *entry = (struct fuse_entry_param){0};
    bool found = tree_resolve(server->tree, path, RESOLVE_MISSING, &node, &err) == 0;
    if (found && node_is_missing(&node)) {
        /* Having seen no file, these insist on creating it, and another rank's write may prime it in between. */
        if (process_is_called(asker, "cp") || process_is_called(asker, "mv"))
            hide_until_created(server, path, asker, true);
        found = false;
        err.code = ENOENT;
    }
    if (found && asker && node_is_unlisted_view(&node) && process_is_making_folder(asker, node.subtree->name)) {
        node_release(&node); /* a view exists as soon as it is named, but the kernel would then never pass mkdir on */
        return ENOENT;
    }
    if (found) {
        describe(server, path, &node, &entry->attr);
        entry->entry_timeout = node_is_fixed(&node) ? SETTLED_SECONDS : 0;
        entry->attr_timeout =
            node_is_export(&node) && node.type == NODE_FILE ? SETTLED_SECONDS : attribute_seconds(server, &node);
    }
    pthread_mutex_lock(&server->lock);
    struct inode *inode = map_get(&server->by_path, path);
    if (found && find_promise(server, asker, entry->attr.st_ino)) {
        inode = NULL;
        err.code = ENOENT;
    } else if (found) {
        inode = inode_for_locked(server, path, incarnation_of(&node));
        inode_set_phantom_locked(server, inode, PHANTOM_NOT);
        if (node_is_export(&node) && node.type == NODE_FILE && !inode->export.subtree)
            inode->export = node_copy(&node);
    } else if (inode && inode->phantom) {
        describe_phantom(server, inode, &entry->attr);
    } else {
        inode = NULL;
    }
    if (inode) {
        inode->lookups++;
        inode->last = entry->attr;
        show_own_size(inode, asker, &entry->attr);
        entry->ino = inode_number(server, inode);
    }
    pthread_mutex_unlock(&server->lock);
    node_release(&node);
    return inode ? 0 : err.code == ENOTDIR || err.code == EIO ? err.code : ENOENT;
}

void get_attributes(struct server *server, fuse_ino_t number, pid_t asker, struct stat *status, double *timeout)
{
    struct inode *inode = inode_of(server, number);
    char *path = inode_path(server, number, NULL);
    struct node node;
    struct error err;
    bool found = tree_resolve(server->tree, path, 0, &node, &err) == 0;
    if (found)
        describe(server, path, &node, status);
    *timeout = found ? attribute_seconds(server, &node) : 0;
    pthread_mutex_lock(&server->lock);
    bool current = found && inode->phantom != PHANTOM_TEMPORARY &&
                   (number == FUSE_ROOT_ID || inode->incarnation == incarnation_of(&node));
    if (current)
        inode->last = *status;
    else if (inode->phantom)
        describe_phantom(server, inode, status);
    else /* it is gone or replaced, but whoever has it open still has what it was */
        *status = inode->last;
    show_own_size(inode, asker, status);
    if (inode->export.subtree)
        *timeout = SETTLED_SECONDS;
    pthread_mutex_unlock(&server->lock);
    node_release(&node);
    free(path);
}

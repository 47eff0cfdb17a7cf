/* Names and attributes, and how long the kernel may cache each. */
#include <xxhash.h>

#include "base/limits.h"
#include "tree/attributes.h"
#include "tree/edit.h"
#include "vfs/access.h"
#include "vfs/caller.h"
#include "vfs/inodes.h"
#include "vfs/privacy.h"

#define SECOND_NS 1000000000LL

uint64_t version_of(const struct node *node)
{
    uint64_t facts[4] = {node->type};
    if (node->type == NODE_FILE) {
        facts[1] = node_checkpoint_serial(node);
        facts[2] = (uint64_t)node_time(node);
        facts[3] = node_is_export(node) ? node_size(node) : 0; /* A side file can change without any write. */
    }
    return XXH3_64bits(facts, sizeof facts);
}

ino_t inode_number_of(const char *path)
{
    return XXH3_64bits(path, strlen(path)) >> 1 | 2;
}

static struct stat make_status(const struct vfs *vfs, const char *path, mode_t mode, uint64_t size, int64_t time_ns)
{
    struct timespec time = {.tv_sec = time_ns / SECOND_NS, .tv_nsec = time_ns % SECOND_NS};
    return (struct stat){
        .st_ino = inode_number_of(path),
        .st_mode = mode,
        .st_nlink = 1,
        .st_uid = vfs->uid,
        .st_gid = vfs->gid,
        .st_size = (off_t)size,
        .st_blksize = access_of(path, size).block_size,
        .st_blocks = (blkcnt_t)((size + 511) / 512), /* Fewer would send cp and tar looking for holes. */
        .st_atim = time,
        .st_mtim = time,
        .st_ctim = time,
    };
}

void describe_node(const struct vfs *vfs, const char *path, const struct node *node, struct stat *status)
{
    struct error ignored;
    mode_t mode = node->type == NODE_FOLDER                  ? S_IFDIR | 0755
                  : node->type == NODE_LINK                  ? S_IFLNK | 0777
                  : node_check_writable(node, &ignored) == 0 ? S_IFREG | 0644
                                                             : S_IFREG | 0444;
    mode &= S_IFMT | privacy_export_mask(vfs->privacy, node);
    *status = make_status(vfs, path, mode, node_size(node), node_time(node));
}

/* The attributes of one version of a file never change. Those of a folder do, but every walk down a path asks for
 * them, and only its time can be late. */
static double status_seconds(const struct vfs *vfs, const struct node *node)
{
    return node_is_report(node) || (node->type == NODE_FOLDER && vfs->is_run) ? 0 : CACHE_SECONDS;
}

static void apply_privacy(struct vfs *vfs, struct vfs_entry *entry)
{
    if (!S_ISLNK(entry->status.st_mode))
        entry->status.st_mode &= S_IFMT | privacy_mask(vfs->privacy, &entry->status_seconds);
}

static void enter_node(struct vfs *vfs, const char *path, const struct node *node, struct vfs_entry *entry)
{
    uint64_t version = version_of(node);
    *entry = (struct vfs_entry){
        .status_seconds = status_seconds(vfs, node),
        .name_seconds = node_is_fixed(node) ? CACHE_SECONDS : 0,
    };
    describe_node(vfs, path, node, &entry->status);
    lock_take(&vfs->lock);
    struct inode *inode = map_get(&vfs->stored, path);
    if (inode && inode->version == version)
        inode->references++;
    else
        inode = inode_new_locked(vfs, path, NULL);
    inode->version = version;
    inode->status = entry->status;
    inode->is_name_cached = entry->name_seconds > 0;
    lock_release(&vfs->lock);
    entry->inode = inode;
    apply_privacy(vfs, entry);
}

int enter_stored(struct vfs *vfs, const char *path, struct vfs_entry *entry, struct error *err)
{
    struct node node;
    if (tree_resolve(vfs->tree, path, 0, &node, err) < 0)
        return -1;
    enter_node(vfs, path, &node, entry);
    node_release(&node);
    return 0;
}

/* The time stays that of the first look, since a new one would make the kernel drop the pages of a mapping. */
static void describe_draft_locked(const struct vfs *vfs, struct inode *inode)
{
    int64_t time_ns = inode->status.st_mode ? timespec_ns(inode->status.st_mtim) : wall_clock_ns();
    inode->status = make_status(vfs, inode->path, S_IFREG | 0644, draft_size(inode->draft), time_ns);
}

void enter_draft(struct vfs *vfs, struct inode *inode, struct vfs_entry *entry)
{
    lock_take(&vfs->lock);
    inode->references++;
    describe_draft_locked(vfs, inode);
    *entry = (struct vfs_entry){.inode = inode, .status = inode->status};
    lock_release(&vfs->lock);
    apply_privacy(vfs, entry);
}

/* Whether a file that exists must be denied, so that the thread can go on to create it with O_EXCL. cp does that once
 * it has seen no file, though another rank's write may have primed the state since. mv does it after an unlink, though
 * that may only have brought the saved value back. Where the call cannot be seen, the file is denied for a second. */
static bool is_about_to_create(const struct hint *hint, pid_t thread)
{
    if (!thread || (hint->kind != HINT_ABSENT && hint->kind != HINT_REMOVED))
        return false;
    enum system_call call = caller_system_call(thread);
    if (call == CALL_UNKNOWN)
        return (hint->kind == HINT_REMOVED || hint->among_writers) && monotonic_ns() - hint->made_ns < SECOND_NS;
    return call == CALL_EXCLUSIVE_CREATE;
}

static int look_up_present(struct vfs *vfs, const char *path, const struct node *node, const struct hint *hint,
                           pid_t thread, struct vfs_entry *entry, struct error *err)
{
    /* A view exists as soon as it is named, but the kernel passes on a mkdir only for a name that does not. */
    if (is_about_to_create(hint, thread) || (node_is_unlisted_view(node) && caller_system_call(thread) == CALL_MKDIR))
        return fail(err, ENOENT, "%s: is about to be made", path);
    if (hint->kind != HINT_NONE)
        hint_cancel(vfs, thread, path);
    enter_node(vfs, path, node, entry);
    return 0;
}

/* A temporary file has only a draft, and so has a missing state until its first commit. */
static bool enter_new_file(struct vfs *vfs, const char *path, bool is_missing_state, struct vfs_entry *entry)
{
    lock_take(&vfs->lock);
    struct inode *inode = map_get(&vfs->drafts, path);
    enum draft_state state = inode ? draft_state(inode->draft) : DRAFT_FAILED;
    bool is_under_way =
        state == DRAFT_CLEAN ? draft_size(inode->draft) == 0 : state != DRAFT_REFUSED && state != DRAFT_FAILED;
    inode = inode && (inode->is_temporary || (is_missing_state && is_under_way)) ? inode_use_locked(inode) : NULL;
    lock_release(&vfs->lock);
    if (inode)
        enter_draft(vfs, inode, entry);
    inode_unuse(inode);
    return inode;
}

static int look_up(struct vfs *vfs, const char *path, pid_t thread, struct vfs_entry *entry, struct error *err)
{
    lock_take(&vfs->lock);
    const struct hint *found = hint_find_locked(vfs, thread, path);
    struct hint hint = found ? *found : (struct hint){.kind = HINT_NONE};
    struct inode *draft = inode_use_locked(hint.draft);
    bool among_writers = vfs->drafts.count > 0;
    lock_release(&vfs->lock);
    if (draft) {
        enter_draft(vfs, draft, entry);
        inode_unuse(draft);
        return 0;
    }

    struct node node;
    if (tree_resolve(vfs->tree, path, RESOLVE_MISSING, &node, err) < 0) {
        err->code = err->code == ENOTDIR || err->code == EIO || err->code == ENOMEM ? err->code : ENOENT;
        return enter_new_file(vfs, path, false, entry) ? 0 : -1;
    }
    int rc = 0;
    if (!node_is_missing(&node)) {
        rc = look_up_present(vfs, path, &node, &hint, thread, entry, err);
    } else if (is_about_to_create(&hint, thread) || !enter_new_file(vfs, path, true, entry)) {
        if (thread && hint.kind != HINT_REMOVED)
            hint_put(vfs, thread, path, (struct hint){.kind = HINT_ABSENT, .among_writers = among_writers});
        rc = fail(err, ENOENT, "%s: is a missing state", path);
    }
    node_release(&node);
    return rc;
}

int vfs_lookup(struct vfs *vfs, struct inode *folder, const char *name, pid_t thread, struct vfs_entry *entry,
               struct error *err)
{
    hints_expire(vfs);
    char *path = inode_path(vfs, folder, name);
    int rc = look_up(vfs, path, thread, entry, err);
    free(path);
    return rc;
}

/* An inode whose file has been replaced or removed keeps the attributes that it had. */
static double refresh_status(struct vfs *vfs, struct inode *inode)
{
    struct node node;
    struct error ignored;
    double seconds = 0;
    char *path = inode_path(vfs, inode, NULL);
    if (tree_resolve(vfs->tree, path, 0, &node, &ignored) == 0) {
        struct stat status;
        uint64_t version = version_of(&node);
        describe_node(vfs, path, &node, &status);
        seconds = status_seconds(vfs, &node);
        lock_take(&vfs->lock);
        if (inode->version == version)
            inode->status = status;
        lock_release(&vfs->lock);
        node_release(&node);
    }
    free(path);
    return seconds;
}

void vfs_getattr(struct vfs *vfs, struct inode *inode, struct vfs_entry *entry)
{
    *entry = (struct vfs_entry){.inode = inode};
    lock_take(&vfs->lock);
    bool is_draft = inode->draft, is_open = inode->contents;
    lock_release(&vfs->lock);
    if (!is_draft)
        entry->status_seconds = is_open ? CACHE_SECONDS : refresh_status(vfs, inode);
    lock_take(&vfs->lock);
    if (inode->draft)
        describe_draft_locked(vfs, inode);
    entry->status = inode->status;
    lock_release(&vfs->lock);
    apply_privacy(vfs, entry);
}

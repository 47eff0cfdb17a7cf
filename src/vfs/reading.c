/* The operations that change nothing: on files, folders, links and extended attributes. */
#include <fcntl.h>
#include <sys/statvfs.h>

#include "base/checked.h"
#include "store/disk.h"
#include "tree/attributes.h"
#include "vfs/access.h"
#include "vfs/inodes.h"

/* The digest is left out, because `cp -a` reads every attribute that is listed. */
static const char *const LISTED_ATTRIBUTES[] = {"user.dtype", "user.shape", "user.origin", NULL};

static bool bypasses_cache(const struct vfs *vfs, const char *path)
{
    return vfs->options->direct_io && !(vfs->options->caches_mapped && access_of(path, 0).is_mapped);
}

/* Needs the lock. An inode that is not listed may have stood for another value, whose pages and size must go. */
static void open_contents_locked(struct vfs *vfs, struct handle *handle, struct vfs_file *file)
{
    struct inode *inode = handle->inode;
    *file = (struct vfs_file){
        .handle = handle,
        .direct_io = bypasses_cache(vfs, inode->contents->path),
        .keeps_pages = inode->is_listed,
        .has_new_status = !inode->is_listed,
    };
    file->handle->reader = reader_share(inode->contents);
    inode->readers++;
}

/* The first reader decides which value the inode stands for. That is a newer one than the lookup saw if a write came
 * between the two. */
static void open_first(struct vfs *vfs, struct inode *inode, const char *path, struct node *node, struct vfs_file *file)
{
    struct stat status;
    struct reader *contents =
        reader_open_newest(node, path, bypasses_cache(vfs, path) ? CALLER_SERVER : CALLER_SERVER_OF_CACHE);
    unwind_push(reader_undo, contents);
    uint64_t version = version_of(&contents->node);
    describe_node(vfs, path, &contents->node, &status);
    lock_take(&vfs->lock);
    struct handle *handle = handle_new_locked(vfs, inode);
    if (!inode->contents) {
        if (inode->version != version)
            inode_unlist_locked(vfs, inode);
        inode->contents = reader_hold(contents);
        inode->version = version;
        inode->status = status;
    }
    open_contents_locked(vfs, handle, file);
    lock_release(&vfs->lock);
    unwind_pop(reader_undo, contents);
    reader_drop(contents);
}

/* A report can change without any write, so each open gets its own text, past the page cache. */
static void open_report(struct vfs *vfs, struct inode *inode, const char *path, struct node *node,
                        struct vfs_file *file)
{
    struct reader *reader = reader_open(node, path, CALLER_SERVER);
    lock_take(&vfs->lock);
    *file = (struct vfs_file){.handle = handle_new_locked(vfs, inode), .direct_io = true};
    file->handle->reader = reader;
    inode->readers++;
    lock_release(&vfs->lock);
}

static int open_stored(struct vfs *vfs, struct inode *inode, const char *path, struct vfs_file *file, struct error *err)
{
    struct node node;
    if (tree_resolve(vfs->tree, path, 0, &node, err) < 0)
        return -1;
    if (node.type == NODE_FILE && node_is_report(&node)) {
        open_report(vfs, inode, path, &node, file);
        return 0;
    }
    uint64_t version = version_of(&node);
    lock_take(&vfs->lock);
    bool needs_lookup = node.type != NODE_FILE || (inode->is_name_cached && inode->version != version);
    bool is_open = inode->contents;
    if (is_open && !needs_lookup)
        open_contents_locked(vfs, handle_new_locked(vfs, inode), file);
    lock_release(&vfs->lock);
    if (!is_open && !needs_lookup)
        open_first(vfs, inode, path, &node, file);
    node_release(&node);
    return needs_lookup ? fail(err, ESTALE, "%s: has changed since its name was cached", path) : 0;
}

int vfs_open(struct vfs *vfs, struct inode *inode, int flags, pid_t thread, struct vfs_file *file, struct error *err)
{
    lock_take(&vfs->lock);
    bool is_draft = inode->draft;
    lock_release(&vfs->lock);
    if (is_draft || flags & (O_ACCMODE | O_TRUNC))
        return open_draft(vfs, inode, flags, thread, file, err);
    char *path = inode_path(vfs, inode, NULL);
    int rc = open_stored(vfs, inode, path, file, err);
    free(path);
    return rc;
}

struct reader *vfs_hold_reader(struct handle *handle)
{
    return handle->draft ? NULL : reader_hold(handle->reader);
}

static int read_draft(struct draft *draft, uint64_t offset, size_t length, reader_delivery *deliver, void *context,
                      struct error *err)
{
    char *bytes = xmalloc(length);
    ssize_t count = draft_read(draft, offset, length, bytes, err);
    int rc = count < 0 ? -1 : deliver(context, &(struct iovec){.iov_base = bytes, .iov_len = (size_t)count}, 1, err);
    free(bytes);
    return rc;
}

int vfs_read(struct handle *handle, uint64_t offset, size_t length, reader_delivery *deliver, void *context,
             struct error *err)
{
    if (handle->draft)
        return read_draft(handle->draft, offset, length, deliver, context, err);
    /* Once the bytes are delivered, the caller may close the file while this thread is still tidying up. */
    struct reader *reader = reader_hold(handle->reader);
    unwind_push(reader_undo, reader);
    int rc = reader_read(reader, offset, length, deliver, context, err);
    if (rc < 0) /* The error of a tensor already has its path. */
        node_note(&reader->node, node_region(&reader->node) ? NULL : reader->path, err->text);
    unwind_pop(reader_undo, reader);
    reader_drop(reader);
    return rc;
}

/* An open file gives the value that it holds, and anything else what is at its path now. */
static int node_of(struct vfs *vfs, struct inode *inode, struct node *node, struct error *err)
{
    lock_take(&vfs->lock);
    bool is_open = inode->contents;
    *node = is_open ? node_copy(&inode->contents->node) : (struct node){0};
    lock_release(&vfs->lock);
    if (is_open)
        return 0;
    char *path = inode_path(vfs, inode, NULL);
    int rc = tree_resolve(vfs->tree, path, 0, node, err);
    free(path);
    return rc;
}

int vfs_readlink(struct vfs *vfs, struct inode *inode, struct buffer *target, struct error *err)
{
    struct node node;
    if (node_of(vfs, inode, &node, err) < 0)
        return -1;
    bool is_link = node.type == NODE_LINK;
    if (is_link)
        buffer_puts(target, node_link_target(&node));
    node_release(&node);
    return is_link ? 0 : fail(err, EINVAL, "it is not a link");
}

struct handle *vfs_opendir(struct vfs *vfs, struct inode *inode)
{
    lock_take(&vfs->lock);
    struct handle *handle = handle_new_locked(vfs, inode);
    lock_release(&vfs->lock);
    return handle;
}

static void list_temporary_files(struct vfs *vfs, struct handle *handle)
{
    const struct inode *inode;
    lock_take(&vfs->lock);
    LIST_FOREACH (inode, &vfs->temporaries, temporaries) {
        const char *name = text_last(inode->path, '/');
        char *parent = path_parent(inode->path);
        if (text_is(name == inode->path ? "" : parent, handle->inode->path))
            vec_push(&handle->names, (struct child){.name = arena_strdup(&handle->arena, name), .type = NODE_FILE});
        free(parent);
    }
    lock_release(&vfs->lock);
}

static int list_folder(struct vfs *vfs, struct handle *handle, struct error *err)
{
    struct node node;
    if (node_of(vfs, handle->inode, &node, err) < 0)
        return -1;
    handle->names.count = 0;
    arena_free(&handle->arena);
    node_list(&node, &handle->arena, &handle->names);
    node_release(&node);
    list_temporary_files(vfs, handle);
    vec_push(&handle->names, (struct child){.name = ".", .type = NODE_FOLDER});
    vec_push(&handle->names, (struct child){.name = "..", .type = NODE_FOLDER});
    return 0;
}

int vfs_readdir(struct vfs *vfs, struct handle *handle, size_t position, vfs_name_sink *sink, void *context,
                struct error *err)
{
    static const mode_t types[] = {[NODE_FOLDER] = S_IFDIR, [NODE_FILE] = S_IFREG, [NODE_LINK] = S_IFLNK};
    if ((position == 0 || handle->names.count == 0) && list_folder(vfs, handle, err) < 0)
        return -1;
    for (size_t i = position; i < handle->names.count; i++) {
        const struct child *child = &handle->names.at[i];
        char *path = inode_path(vfs, handle->inode, child->name);
        struct stat status = {.st_ino = inode_number_of(path), .st_mode = types[child->type]};
        free(path);
        if (!sink(context, child->name, &status, i + 1))
            break;
    }
    return 0;
}

static int no_attribute(const char *name, struct error *err)
{
    return fail(err, ENODATA, "%s: there is no such attribute", name);
}

static int read_attribute(const struct node *node, const char *name, bool length_only, struct buffer *value,
                          struct error *err)
{
    const struct region *region = node_region(node);
    if (!region)
        return no_attribute(name, err);
    char digest[DIGEST_SIZE] = "00000000000000000000000000000000";
    if (text_is(name, "user.xxh128") && !length_only && node_digest(node, digest, err) < 0) {
        node_note(node, NULL, err->text);
        err->code = EIO;
        return -1;
    }
    struct shape shape = region_shape(region);
    struct shape_text shown = shape_text(&shape);
    const char *text = text_is(name, "user.dtype")    ? dtype_name(region->dtype)
                       : text_is(name, "user.shape")  ? shown.text
                       : text_is(name, "user.origin") ? node_origin(node)
                       : text_is(name, "user.xxh128") ? digest
                                                      : NULL;
    if (!text)
        return no_attribute(name, err);
    buffer_puts(value, text);
    return 0;
}

/* A written value must stay on the disk while it is digested. Returns NULL, and leaves the node, if there is none. */
static struct reader *keep_value(struct vfs *vfs, struct inode *inode, struct node *node)
{
    if (!node_region(node) || !node_reads_overlay(node))
        return NULL;
    lock_take(&vfs->lock);
    struct reader *reader = inode->contents ? reader_hold(inode->contents) : NULL;
    lock_release(&vfs->lock);
    char *path = inode_path(vfs, inode, NULL);
    reader = reader ? reader : reader_open_newest(node, path, CALLER_SERVER);
    free(path);
    return reader;
}

int vfs_getxattr(struct vfs *vfs, struct inode *inode, const char *name, bool length_only, struct buffer *value,
                 struct error *err)
{
    struct node node;
    /* The kernel asks for security.capability before every write, which must not cost a walk down the tree. */
    if (!text_after(name, "user.") || node_of(vfs, inode, &node, err) < 0)
        return no_attribute(name, err);
    struct reader *keeper = text_is(name, "user.xxh128") ? keep_value(vfs, inode, &node) : NULL;
    unwind_push(reader_undo, keeper);
    int rc = read_attribute(keeper ? &keeper->node : &node, name, length_only, value, err);
    unwind_pop(reader_undo, keeper);
    reader_drop(keeper);
    node_release(&node);
    return rc;
}

void vfs_listxattr(struct vfs *vfs, struct inode *inode, struct buffer *names)
{
    struct node node;
    struct error ignored;
    if (node_of(vfs, inode, &node, &ignored) < 0)
        return;
    for (const char *const *name = LISTED_ATTRIBUTES; node_region(&node) && *name; name++) {
        buffer_puts(names, *name);
        buffer_char(names, '\0');
    }
    node_release(&node);
}

int vfs_setxattr(const char *name, struct error *err)
{
    return text_matches_any(name, LISTED_ATTRIBUTES) ? 0 : fail(err, EOPNOTSUPP, "%s: cannot be set", name);
}

void vfs_statfs(struct vfs *vfs, struct statvfs *disk)
{
    struct arena arena = {0};
    char *folder = arena_strdup(&arena, tree_overlay_folder(vfs->tree, &arena));
    *disk = (struct statvfs){.f_bsize = 4096, .f_frsize = 4096};
    for (char *slash; folder && statvfs(folder, disk) < 0 && (slash = strrchr(folder, '/'));)
        *slash = '\0';
    disk->f_namemax = 255;
    arena_free(&arena);
}

/* Opens and reads the files of the tree. */
#include "base/checked.h"
#include "library/handles.h"

struct ckptfs_file *file_handle_new(struct ckptfs_checkpoint *checkpoint, const struct node *node, const char *path)
{
    struct ckptfs_file *file = xcalloc(1, sizeof *file);
    file->path = xstrdup(path);
    file->node = node_copy(node);
    file->checkpoint = handle_hold(checkpoint);
    return file;
}

static int close_file(void *context, struct error *err)
{
    (void)err;
    struct ckptfs_file *file = context;
    vfile_free(file->contents);
    node_release(&file->node);
    handle_drop(file->checkpoint);
    free(file->path);
    free(file);
    return 0;
}

static int open_node(struct request *request, const struct node *node, struct error *err)
{
    if (node->type != NODE_FILE)
        return fail(err, EISDIR, "%s: is a folder; list it, and open one of its files", request->path);
    struct ckptfs_file *file = request->result = file_handle_new(request->checkpoint, node, request->path);
    file->contents = node_open(&file->node, file->path);
    if (!file->contents->refusal)
        return 0;
    error_set(err, EIO, "%s: %s", file->path, file->contents->refusal);
    close_file(file, err);
    return -1;
}

static int open_file(void *context, struct error *err)
{
    struct request *request = context;
    struct node node;
    if (node_resolve_typed(&request->checkpoint->top, request->path, &node, err) < 0)
        return -1;
    int rc = open_node(request, &node, err);
    node_release(&node);
    return rc;
}

struct ckptfs_file *ckptfs_file_open(struct ckptfs_checkpoint *checkpoint, const char *path, struct ckptfs_error *error)
{
    return library_request(open_file, (struct request){.checkpoint = checkpoint, .path = path}, error);
}

void ckptfs_file_close(struct ckptfs_file *file)
{
    if (file)
        library_call(close_file, file, NULL);
}

uint64_t ckptfs_file_size(const struct ckptfs_file *file)
{
    return file->contents->size;
}

struct file_range {
    const struct vfile *contents;
    uint64_t offset;
    size_t length;
    char *data;
};

static int read_part(void *context, size_t index, size_t worker, struct error *err)
{
    (void)worker;
    const struct file_range *range = context;
    size_t first = index * TASK_BYTES;
    return vfile_read(range->contents, range->offset + first, min_u64(TASK_BYTES, range->length - first),
                      range->data + first, err);
}

static int read_range(void *context, struct error *err)
{
    const struct file_range *range = context;
    return storage_for((range->length + TASK_BYTES - 1) / TASK_BYTES, read_part, context, err);
}

int64_t ckptfs_file_read(const struct ckptfs_file *file, uint64_t offset, void *data, size_t length,
                         struct ckptfs_error *error)
{
    uint64_t size = file->contents->size;
    struct file_range range = {.contents = file->contents,
                               .offset = offset,
                               .length = offset < size ? min_u64(length, size - offset) : 0,
                               .data = data};
    return library_call(read_range, &range, error) < 0 ? -1 : (int64_t)range.length;
}

/* Finds tensors by their paths. */
#include "library/handles.h"
#include "tensor/derive.h"
#include "tree/attributes.h"
#include "tree/glob_set.h"

struct ckptfs_tensor *tensor_handle_new(struct ckptfs_checkpoint *checkpoint, const struct node *node, const char *path)
{
    struct ckptfs_tensor *tensor = xcalloc(1, sizeof *tensor);
    tensor->path = arena_strdup(&tensor->arena, path);
    tensor->node = node_copy(node);
    tensor->checkpoint = handle_hold(checkpoint);
    return tensor;
}

static struct tensor *zeros(struct arena *arena, enum dtype dtype, const struct shape *shape)
{
    static const uint8_t zero[MAX_ELEMENT_BYTES];
    return tensor_constant(arena, dtype, shape, zero);
}

/* A rank's shard is a region. As a tensor, it can be cut again. */
static struct tensor *tensor_of_region(struct arena *arena, const struct region *region)
{
    struct shape shape = region_shape(region);
    struct box box = region_box(region);
    int64_t real = region_real_count(region), count = volume(box.size, box.ndim), padding = region_count(region) - real;
    if (real == 0)
        return zeros(arena, region->dtype, &shape);
    struct tensor *tensor = tensor_cast(arena, region->tensor, region->dtype);
    for (int axis = 0; axis < box.ndim; axis++)
        tensor = tensor_slice(arena, tensor, axis, box.start[axis], box.size[axis], 1);
    if (!region->flat)
        return tensor;
    struct shape flat = shape_of(&count, 1), padded = shape_of(&padding, 1);
    struct tensor *parts[] = {tensor_slice(arena, tensor_reshape(arena, tensor, &flat), 0, region->flat_start, real, 1),
                              zeros(arena, region->dtype, &padded)};
    return tensor_concat(arena, parts, padding ? 2 : 1, 0);
}

/* The tree's own message speaks of a file, which the caller has not named. */
static int explain_absence(const struct model *model, const char *path, struct error *err)
{
    const struct entry *entry = model_find(model, path);
    if (entry && !entry->tensor)
        return fail(err, ENOENT, "%s: is a plain value, not a tensor; open the file %s.json", path, path);
    if (entry || text_after(path, "views/"))
        return -1;
    struct glob_set alone = {0};
    glob_set_add(&alone, path);
    if (glob_set_check(&alone, model, NULL, err) == 0)
        error_set(err, ENOENT, "%s: is not a tensor's path, such as model/<fqn> or optim/<fqn>/<state>", path);
    glob_set_free(&alone);
    return -1;
}

static int open_tensor(void *context, struct error *err)
{
    struct request *request = context;
    const struct node *top = &request->checkpoint->top;
    struct node node;
    char *file = xformat("%s%s", request->path, form_suffix(FORM_BIN));
    int rc = node_resolve(top, file, RESOLVE_FOLLOW, &node, err);
    free(file);
    if (rc == 0 && node_region(&node)) {
        struct ckptfs_tensor *tensor = request->result = tensor_handle_new(request->checkpoint, &node, request->path);
        tensor->tensor = tensor_of_region(&tensor->arena, node_region(&node));
    }
    node_release(&node);
    if (request->result)
        return 0;
    if (rc == 0 || err->code == ENOTDIR)
        return fail(err, ENOENT, "%s: is not a tensor", request->path);
    return explain_absence(node_model(top), request->path, err);
}

struct ckptfs_tensor *ckptfs_tensor_open(struct ckptfs_checkpoint *checkpoint, const char *path,
                                         struct ckptfs_error *error)
{
    return library_request(open_tensor, (struct request){.checkpoint = checkpoint, .path = path}, error);
}

static int widen(void *context, struct error *err)
{
    struct request *request = context;
    const struct ckptfs_tensor *narrow = request->tensor;
    const struct dtype_info *info = &DTYPES[narrow->tensor->dtype];
    if (!info->numpy && !info->widened)
        return fail(err, EINVAL, "%s: NumPy has no dtype that holds %s; read it with torch, or open the file %s.bin",
                    narrow->path, info->torch, narrow->path);
    struct ckptfs_tensor *wide = request->result = tensor_handle_new(narrow->checkpoint, &narrow->node, narrow->path);
    wide->tensor = tensor_of_region(&wide->arena, node_region(&wide->node));
    wide->tensor = info->numpy ? wide->tensor : tensor_cast(&wide->arena, wide->tensor, info->widened);
    return 0;
}

struct ckptfs_tensor *ckptfs_private_for_numpy(const struct ckptfs_tensor *tensor, struct ckptfs_error *error)
{
    return library_request(widen, (struct request){.tensor = tensor}, error);
}

static int close_tensor(void *context, struct error *err)
{
    (void)err;
    struct ckptfs_tensor *tensor = context;
    arena_free(&tensor->arena);
    node_release(&tensor->node);
    handle_drop(tensor->checkpoint);
    free(tensor);
    return 0;
}

void ckptfs_tensor_close(struct ckptfs_tensor *tensor)
{
    if (tensor)
        library_call(close_tensor, tensor, NULL);
}

const char *ckptfs_tensor_dtype(const struct ckptfs_tensor *tensor)
{
    return dtype_name(tensor->tensor->dtype);
}

size_t ckptfs_tensor_element_size(const struct ckptfs_tensor *tensor)
{
    return dtype_size(tensor->tensor->dtype);
}

int ckptfs_tensor_ndim(const struct ckptfs_tensor *tensor)
{
    return tensor->tensor->shape.ndim;
}

const int64_t *ckptfs_tensor_shape(const struct ckptfs_tensor *tensor)
{
    return tensor->tensor->shape.dim;
}

#include "tensor/tensor.h"

#include <inttypes.h>

#include "base/checked.h"
#include "base/lock.h"
#include "codec/item.h"
#include "tensor/layout.h"

void tensor_init(struct tensor *tensor, enum dtype dtype, const struct shape *shape)
{
    *tensor = (struct tensor){.dtype = dtype, .shape = *shape};
}

void tensor_release(struct tensor *tensor)
{
    vec_each (piece, &tensor->pieces)
        free(piece->located);
    vec_free(&tensor->pieces);
    layout_free(tensor->layout);
    tensor->layout = NULL;
}

struct piece *tensor_add_piece(struct tensor *tensor, struct arena *arena, const struct box *box, struct source source,
                               int rank)
{
    int64_t *numbers = arena_alloc(arena, 2 * (size_t)box->ndim, sizeof *numbers);
    for (int axis = 0; axis < box->ndim; axis++) {
        numbers[axis] = box->start[axis];
        numbers[box->ndim + axis] = box->size[axis];
    }
    vec_push(&tensor->pieces, (struct piece){numbers, numbers + box->ndim, 0, -1, rank, 0, source});
    return &tensor->pieces.at[tensor->pieces.count - 1];
}

struct source source_of_array(const struct array *array, struct arena *arena)
{
    struct source source = {
        .kind = array->lost ? SOURCE_LOST : SOURCE_WINDOW,
        .packing = (uint8_t)array->storage.packing,
        .fixes = (uint8_t)array->fixes,
        .window = array->storage.window,
        .most = array->storage.packing ? array->storage.most : 0,
        .inner = array->storage.inner,
        .skip = array->skip,
    };
    int64_t plain[MAX_AXES];
    contiguous_strides(array->shape.dim, array->shape.ndim, plain);
    for (int axis = 0; axis < array->shape.ndim && !source.strides; axis++)
        if (array->shape.dim[axis] > 1 && array->strides[axis] != plain[axis])
            source.strides = arena_copy(arena, array->strides, (size_t)array->shape.ndim * sizeof(int64_t));
    return source;
}

struct source source_of_constant(const void *value, enum dtype dtype)
{
    struct source source = {.kind = SOURCE_CONSTANT};
    memcpy(source.constant, value, dtype_size(dtype));
    return source;
}

int tensor_pieces(struct tensor *tensor, struct error *err)
{
    static struct lock loading = LOCK_INITIALIZER(LOCK_PIECES);
    if (tensor->layout || tensor->derivation)
        return 0;
    if (!tensor->loader) { /* Loading may read such tensors, as it does when a corrupt index is built again. */
        struct layout *built = layout_build(tensor), *none = NULL;
        if (!atomic_compare_exchange_strong(&tensor->layout, &none, built))
            layout_free(built);
        return 0;
    }
    lock_take(&loading);
    int rc = tensor->layout ? 0 : tensor->loader->load(tensor, err);
    if (!tensor->layout && rc == 0)
        tensor->layout = layout_build(tensor);
    lock_release(&loading);
    return rc;
}

uint64_t tensor_bytes(const struct tensor *tensor)
{
    return (uint64_t)shape_count(&tensor->shape) * dtype_size(tensor->dtype);
}

int64_t piece_count(const struct piece *piece, int ndim)
{
    return piece->flat_count < 0 ? volume(piece->size, ndim) : piece->flat_count;
}

struct box piece_box(const struct piece *piece, int ndim)
{
    return box_of(piece->start, piece->size, ndim);
}

struct file *piece_file(const struct piece *piece)
{
    return piece->source.kind == SOURCE_CONSTANT || piece->source.kind == SOURCE_TENSOR ? NULL
                                                                                        : piece->source.window.file;
}

int piece_check(const struct piece *piece, const struct tensor *tensor, struct error *err)
{
    const struct file *file = piece_file(piece);
    const struct source *source = &piece->source;
    if (!file || piece_count(piece, tensor->shape.ndim) == 0)
        return 0;
    if (file_check(file, err) < 0)
        return -1;
    if (source->kind == SOURCE_LOST)
        return fail_file(err, EIO, file->name, "its shard is lost or does not fit; restore the file from a copy");
    if (!file->adopted && !range_fits(source->window.offset, source->window.length, (uint64_t)file->stamp.size))
        return fail_file(err, EIO, file->name, "is cut short at %" PRId64 " bytes; restore it from a copy",
                         file->stamp.size);
    return 0;
}

struct packed source_packed(const struct source *source)
{
    return (struct packed){
        .window = source->window, .packing = source->packing, .most = source->most, .inner = source->inner};
}

struct located {
    struct source source;
    int64_t strides[];
};

static bool holds_range(const struct array *array, const struct piece *piece)
{
    int64_t plain[MAX_AXES];
    contiguous_strides(array->shape.dim, array->shape.ndim, plain);
    for (int axis = 0; axis < array->shape.ndim; axis++)
        if (array->shape.dim[axis] > 1 && array->strides[axis] != plain[axis])
            return false;
    return range_fits(piece->source.skip / dtype_size(array->dtype), (uint64_t)piece->flat_count,
                      (uint64_t)shape_count(&array->shape));
}

bool piece_fits_item(const struct piece *piece, const struct tensor *tensor, const struct array *array)
{
    if (array->dtype != tensor->dtype)
        return false;
    if (piece->flat_count >= 0)
        return holds_range(array, piece);
    return !piece->source.skip && array->shape.ndim == tensor->shape.ndim &&
           memcmp(array->shape.dim, piece->size, (size_t)array->shape.ndim * sizeof *piece->size) == 0;
}

const struct source *piece_locate(struct piece *piece, const struct tensor *tensor, struct error *err)
{
    struct source *known = piece->located;
    if (known)
        return known;
    struct array array;
    if (item_locate(source_packed(&piece->source), &array, err) < 0)
        return NULL;
    bool is_flat = piece->flat_count >= 0;
    if (!piece_fits_item(piece, tensor, &array)) {
        struct shape wanted = is_flat ? shape_of(&piece->flat_count, 1) : shape_of(piece->size, tensor->shape.ndim);
        /* A whole item of another shape is no flipped bit, so the items that happen to fit are not ours either. */
        file_condemn(piece->source.window.file,
                     "holds %s %s at byte %" PRIu64
                     " where the metadata says %s %s; it belongs to another rank or save",
                     dtype_name(array.dtype), shape_text(&array.shape).text, piece->source.window.offset,
                     dtype_name(tensor->dtype), shape_text(&wanted).text);
        file_check(piece->source.window.file, err);
        return NULL;
    }
    size_t bytes = (size_t)tensor->shape.ndim * sizeof(int64_t);
    struct located *found = xmalloc(sizeof *found + bytes);
    found->source = (struct source){
        .packing = (uint8_t)array.storage.packing,
        .fixes = (uint8_t)array.fixes,
        .window = array.storage.window,
        .most = array.storage.most,
        .skip = array.skip + piece->source.skip,
        .strides = is_flat ? NULL : memcpy(found->strides, array.strides, bytes),
    };
    if (atomic_compare_exchange_strong(&piece->located, &known, &found->source))
        return &found->source; /* NOLINT(clang-analyzer-unix.Malloc): the piece owns it now */
    free(found);
    return known;
}

void tensor_of_piece(struct tensor *part, struct arena *arena, const struct tensor *whole, const struct piece *piece)
{
    struct shape shape =
        piece->flat_count < 0 ? shape_of(piece->size, whole->shape.ndim) : shape_of(&piece->flat_count, 1);
    struct box box = box_whole(&shape);
    tensor_init(part, whole->dtype, &shape);
    tensor_add_piece(part, arena, &box, piece->source, piece->rank)->flat_count = piece->flat_count;
}

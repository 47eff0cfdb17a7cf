#include "tensor/gather.h"

#include <inttypes.h>

#include "base/checked.h"
#include "base/threads.h"
#include "codec/torchsave.h"
#include "tensor/cast.h"
#include "tensor/layout.h"
#include "tensor/transfer.h"

struct gather {
    struct tensor *tensor;
    const struct box *box;
    int64_t strides[MAX_AXES];
    char *out;
};

struct located {
    struct source source;
    int64_t strides[];
};

static struct packed packed_of(const struct source *source)
{
    return (struct packed){source->window, source->packing, source->most};
}

static int read_item_header(const struct tensor *tensor, const struct piece *piece, struct array *array,
                            struct error *err)
{
    struct file *file = piece->source.window.file;
    struct torchsave save;
    int rc = torchsave_open(&save, packed_of(&piece->source), false, err);
    if (rc == 0)
        rc = torchsave_array(&save, save.root, array, err);
    torchsave_close(&save);
    struct shape wanted = shape_of(piece->size, tensor->shape.ndim);
    /* NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): the array is set unless rc < 0 */
    if (rc < 0 || (array->dtype == tensor->dtype && shape_equal(&array->shape, &wanted)))
        return rc;
    /* A whole item of another shape is no flipped bit, so the items that happen to fit are not ours either. */
    file_condemn(file,
                 "holds %s %s at byte %" PRIu64 " where the metadata says %s %s; it belongs to another rank or save",
                 dtype_name(array->dtype), shape_text(&array->shape).text, piece->source.window.offset,
                 dtype_name(tensor->dtype), shape_text(&wanted).text);
    return file_check(file, err);
}

/* Only the item itself says where its data starts, and in which order. */
static const struct source *locate(const struct tensor *tensor, struct piece *piece, struct error *err)
{
    struct source *known = piece->located;
    if (known)
        return known;
    struct array array;
    if (read_item_header(tensor, piece, &array, err) < 0)
        return NULL;
    size_t bytes = (size_t)tensor->shape.ndim * sizeof(int64_t);
    struct located *found = xmalloc(sizeof *found + bytes);
    found->source = (struct source){
        .packing = (uint8_t)array.storage.packing,
        .fixes = (uint8_t)array.fixes,
        .window = array.storage.window,
        .most = array.storage.most,
        .skip = array.skip,
        .strides = memcpy(found->strides, array.strides, bytes),
    };
    if (atomic_compare_exchange_strong(&piece->located, &known, &found->source))
        return &found->source; /* NOLINT(clang-analyzer-unix.Malloc): the piece owns it now */
    free(found);
    return known;
}

static int copy_from_tensor(struct transfer *transfer, struct tensor *other, const struct box *part, char *to,
                            struct error *err)
{
    size_t count = (size_t)volume(part->size, part->ndim), size = dtype_size(transfer->dtype);
    char *theirs = xmalloc(count * dtype_size(other->dtype)), *ours = xmalloc(count * size);
    int64_t strides[MAX_AXES];
    contiguous_strides(part->size, part->ndim, strides);
    for (int axis = 0; axis < part->ndim; axis++)
        transfer->axes[axis].from = strides[axis] * (int64_t)size;
    int rc = gather_box(other, part, theirs, err);
    if (rc == 0) {
        cast(ours, transfer->dtype, theirs, other->dtype, count);
        transfer_from_memory(transfer, ours, to);
    }
    free(theirs);
    free(ours);
    return rc;
}

static int copy_from_file(struct transfer *transfer, const struct piece *piece, const struct source *source,
                          const struct box *part, char *to, struct error *err)
{
    int64_t plain_strides[MAX_AXES], size = (int64_t)dtype_size(transfer->dtype), first = -piece->flat_start;
    contiguous_strides(piece->size, part->ndim, plain_strides);
    const int64_t *strides = source->strides ? source->strides : plain_strides;
    for (int axis = 0; axis < part->ndim; axis++) {
        first += (part->start[axis] - piece->start[axis]) * strides[axis];
        transfer->axes[axis].from = strides[axis] * size;
    }
    struct window plain;
    struct packed packed = packed_of(source);
    if (unpack_acquire(&packed, &plain, err) < 0)
        return -1;
    int rc = transfer_from_file(transfer, plain, source->skip + (uint64_t)(first * size), source->fixes, to, err);
    unpack_release(plain);
    return rc;
}

static int copy_part(void *context, struct piece *piece, const struct box *part, struct error *err)
{
    const struct gather *gather = context;
    const struct source *source = &piece->source;
    struct transfer transfer;
    transfer.dtype = gather->tensor->dtype;
    transfer.ndim = part->ndim;
    int64_t size = (int64_t)dtype_size(transfer.dtype);
    char *to = gather->out;
    for (int axis = 0; axis < part->ndim; axis++) {
        transfer.axes[axis] = (struct transfer_axis){part->size[axis], 0, gather->strides[axis] * size};
        to += (part->start[axis] - gather->box->start[axis]) * transfer.axes[axis].to;
    }
    if (source->kind == SOURCE_CONSTANT) {
        transfer_from_memory(&transfer, source->constant, to);
        return 0;
    }
    if (source->kind == SOURCE_TENSOR)
        return copy_from_tensor(&transfer, source->tensor, part, to, err);
    if (piece_check(piece, gather->tensor, err) < 0)
        return -1;
    if (source->kind == SOURCE_ITEM && !(source = locate(gather->tensor, piece, err)))
        return -1;
    return copy_from_file(&transfer, piece, source, part, to, err);
}

int gather_box(struct tensor *tensor, const struct box *box, void *out, struct error *err)
{
    struct gather gather = {.tensor = tensor, .box = box, .out = out};
    contiguous_strides(box->size, box->ndim, gather.strides);
    if (tensor_pieces(tensor, err) < 0)
        return -1;
    if (layout_cover(tensor->layout, box, true, copy_part, &gather, err) == 0)
        return 0;
    if (err->code == EIO || err->code == EINVAL)
        tensor->damaged = true;
    err->code = EIO;
    return -1;
}

int gather_range(struct tensor *tensor, const struct box *box, int64_t first, int64_t count, void *out,
                 struct error *err)
{
    struct box parts[MAX_RANGE_BOXES];
    char *next = out;
    for (int i = 0, made = box_split_range(box, first, count, parts); i < made; i++) {
        if (gather_box(tensor, &parts[i], next, err) < 0)
            return -1;
        next += (size_t)volume(parts[i].size, box->ndim) * dtype_size(tensor->dtype);
    }
    return 0;
}

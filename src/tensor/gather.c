#include "tensor/gather.h"

#include <assert.h>

#include "base/checked.h"
#include "base/threads.h"
#include "codec/item.h"
#include "store/nearby.h"
#include "tensor/arithmetic.h"
#include "tensor/cast.h"
#include "tensor/derivation.h"
#include "tensor/layout.h"
#include "tensor/scale.h"
#include "tensor/transfer.h"

enum {
    BLOCK_BYTES = 256 << 10, /* A block that is cast or scaled stays in the second-level cache. */
    MOST_DEFERRED = 256,
};

static int gather(struct tensor *tensor, const struct selection *selection, char *out, struct error *err);

/* Describes the move of a selection to its array. The strides of the source are left at 0, as a constant has them. */
static char *start_transfer(struct transfer *transfer, enum dtype dtype, const struct selection *selection, char *out)
{
    int64_t size = (int64_t)dtype_size(dtype);
    transfer->dtype = dtype;
    transfer->ndim = selection->ndim;
    for (int axis = 0; axis < selection->ndim; axis++)
        transfer->axes[axis] =
            (struct transfer_axis){.size = selection->axes[axis].size, .to = selection->axes[axis].stride * size};
    return out + selection->offset * size;
}

static void fill(enum dtype dtype, const void *element, const struct selection *selection, char *out)
{
    struct transfer transfer;
    char *to = start_transfer(&transfer, dtype, selection, out);
    transfer_from_memory(&transfer, element, to);
}

/* Moves elements that lie in C order to their positions in the array. */
static void scatter(enum dtype dtype, const void *elements, const struct selection *selection, char *out)
{
    struct transfer transfer;
    char *to = start_transfer(&transfer, dtype, selection, out);
    int64_t stride = (int64_t)dtype_size(dtype);
    for (int axis = transfer.ndim - 1; axis >= 0; axis--) {
        transfer.axes[axis].from = stride;
        stride *= transfer.axes[axis].size;
    }
    transfer_from_memory(&transfer, elements, to);
}

/* Elements that must be computed pass through two buffers, a block at a time. */
struct conversion {
    struct tensor *tensor;
    enum dtype dtype; /* Of the array. */
    char *out, *buffer, *spare;
};

static void swap_buffers(struct conversion *conversion)
{
    char *filled = conversion->spare;
    conversion->spare = conversion->buffer;
    conversion->buffer = filled;
}

static int compute_scaled(struct conversion *conversion, const struct derivation *scaled, const struct selection *block,
                          struct error *err)
{
    struct tensor *codes = scaled->inputs[0];
    struct box held = derivation_scales_of(scaled, block);
    float *scales = xmalloc((size_t)volume(held.size, held.ndim) * sizeof *scales),
          *values = (void *)conversion->buffer;
    int rc = gather_box(scaled->inputs[1], &held, scales, err);
    if (rc == 0)
        rc = gather(codes, block, conversion->spare, err);
    if (rc == 0) {
        cast_to_floats(values, conversion->spare, codes->dtype, (size_t)selection_count(block));
        scale_blocks(values, block, scaled->block, scales, &held);
    }
    free(scales);
    return rc;
}

/* Leaves a block of the tensor in the buffer. A chain of casts shares the two buffers. */
static int compute(struct conversion *conversion, struct tensor *tensor, const struct selection *block,
                   struct error *err)
{
    if (tensor_is_derived_by(tensor, DERIVED_SCALED))
        return compute_scaled(conversion, tensor->derivation, block, err);
    if (!tensor_is_derived_by(tensor, DERIVED_CAST))
        return gather(tensor, block, conversion->buffer, err);
    struct tensor *input = tensor->derivation->inputs[0];
    if (compute(conversion, input, block, err) < 0)
        return -1;
    cast(conversion->spare, tensor->dtype, conversion->buffer, input->dtype, (size_t)selection_count(block));
    swap_buffers(conversion);
    return 0;
}

static int convert_block(void *context, const struct selection *part, struct error *err)
{
    struct conversion *conversion = context;
    struct selection block = *part;
    selection_pack(&block);
    if (compute(conversion, conversion->tensor, &block, err) < 0)
        return -1;
    bool direct = selection_is_packed(part);
    char *to = direct ? conversion->out + (size_t)part->offset * dtype_size(conversion->dtype) : conversion->spare;
    cast(to, conversion->dtype, conversion->buffer, conversion->tensor->dtype, (size_t)selection_count(part));
    if (!direct)
        scatter(conversion->dtype, to, part, conversion->out);
    return 0;
}

/* Returns the size of the widest element that compute() puts into a buffer for the tensor. */
static size_t widest_element(const struct tensor *tensor)
{
    size_t size = dtype_size(tensor->dtype), below = 0;
    if (tensor_is_derived_by(tensor, DERIVED_CAST))
        below = widest_element(tensor->derivation->inputs[0]);
    else if (tensor_is_derived_by(tensor, DERIVED_SCALED))
        below = dtype_size(tensor->derivation->inputs[0]->dtype);
    return size > below ? size : below;
}

static int convert(struct tensor *tensor, enum dtype dtype, const struct selection *selection, char *out,
                   struct error *err)
{
    size_t size = widest_element(tensor);
    assert(size > 0);
    /* Small blocks keep the data in the cache, but slow storage would then be asked for one block at a time. */
    int64_t count = selection_count(selection), most = min_i64(count, BLOCK_BYTES / (int64_t)size);
    if (storage_is_slow())
        most = count;
    size_t bytes = (size_t)most * (size > dtype_size(dtype) ? size : dtype_size(dtype));
    bool needs_spare = tensor->derivation || !selection_is_packed(selection);
    struct conversion conversion = {
        .tensor = tensor,
        .dtype = dtype,
        .out = out,
        .buffer = xmalloc(needs_spare ? bytes : (size_t)most * size),
        .spare = needs_spare ? xmalloc(bytes) : NULL,
    };
    int rc = selection_split(selection, most, convert_block, &conversion, err);
    free(conversion.buffer);
    free(conversion.spare);
    return rc;
}

/* Sets the strides of the source, which are NULL for C order. Returns how many bytes of it come before the part. */
static uint64_t aim_transfer(struct transfer *transfer, const struct piece *piece, const int64_t *strides,
                             const struct selection *part)
{
    int64_t plain_strides[MAX_AXES], size = (int64_t)dtype_size(transfer->dtype), first = -piece->flat_start;
    contiguous_strides(piece->size, part->ndim, plain_strides);
    strides = strides ? strides : plain_strides;
    for (int axis = 0; axis < part->ndim; axis++) {
        const struct selected_axis *selected = &part->axes[axis];
        first += (selected->start - piece->start[axis]) * strides[axis];
        transfer->axes[axis].from = selected->size > 1 ? selected->step * strides[axis] * size : 0;
    }
    return (uint64_t)(first * size);
}

static int read_window(enum dtype dtype, const struct piece *piece, const struct source *source,
                       const struct selection *part, char *out, struct error *err)
{
    struct transfer transfer;
    char *to = start_transfer(&transfer, dtype, part, out);
    uint64_t before = aim_transfer(&transfer, piece, source->strides, part);
    struct window plain;
    struct packed packed = source_packed(source);
    if (unpack_acquire(&packed, &plain, err) < 0)
        return -1;
    int rc = transfer_from_file(&transfer, plain, source->skip + before, source->fixes, to, err);
    unpack_release(plain);
    return rc;
}

/* A small item costs one read with its headers, so its place is not worth keeping. Returns false for any item that must
 * be located after all, which also explains a failure. */
static bool read_small_item(const struct tensor *tensor, const struct piece *piece, const struct selection *part,
                            char *out)
{
    uint8_t bytes[SMALL_ITEM_BYTES];
    const struct piece *next = piece + 1;
    if (next < tensor->pieces.at + tensor->pieces.count && next->source.kind == SOURCE_ITEM)
        nearby_expect(next->source.window);
    const struct array *array = piece->located ? NULL : item_read_small(source_packed(&piece->source), bytes);
    if (!array || !piece_fits_item(piece, tensor, array))
        return false;
    struct transfer transfer;
    char *to = start_transfer(&transfer, tensor->dtype, part, out);
    uint64_t before = aim_transfer(&transfer, piece, piece->flat_count < 0 ? array->strides : NULL, part);
    transfer_from_memory(&transfer, bytes + array->skip + piece->source.skip + before, to);
    return true;
}

struct tensor_read {
    struct tensor *tensor;
    char *out;
};

static int read_piece(void *context, struct piece *piece, const struct selection *part, struct error *err)
{
    const struct tensor_read *read = context;
    const struct source *source = &piece->source;
    enum dtype dtype = read->tensor->dtype;
    if (source->kind == SOURCE_CONSTANT) {
        fill(dtype, source->constant, part, read->out);
        return 0;
    }
    if (source->kind == SOURCE_TENSOR)
        return source->tensor->dtype == dtype ? gather(source->tensor, part, read->out, err)
                                              : convert(source->tensor, dtype, part, read->out, err);
    if (piece_check(piece, read->tensor, err) < 0)
        return -1;
    if (source->kind == SOURCE_ITEM && read_small_item(read->tensor, piece, part, read->out))
        return 0;
    if (source->kind == SOURCE_ITEM && !(source = piece_locate(piece, read->tensor, err)))
        return -1;
    return read_window(dtype, piece, source, part, read->out, err);
}

static int read_stored(struct tensor *tensor, const struct selection *selection, char *out, struct error *err)
{
    struct tensor_read read = {.tensor = tensor, .out = out};
    if (tensor_pieces(tensor, err) < 0)
        return -1;
    if (layout_cover(tensor->layout, selection, true, read_piece, &read, err) == 0)
        return 0;
    if (err->code == EIO || err->code == EINVAL)
        tensor->damaged = true;
    err->code = EIO;
    return -1;
}

/* A block of a sum or a product goes straight to its place in the array, if that has no gaps. */
static int compute_block(void *context, const struct selection *part, struct error *err)
{
    const struct tensor_read *read = context;
    size_t size = dtype_size(read->tensor->dtype);
    struct selection block = *part;
    selection_pack(&block);
    if (selection_is_packed(part))
        return arithmetic_compute(read->tensor, &block, read->out + (size_t)part->offset * size, err);
    char *elements = xmalloc((size_t)selection_count(part) * size);
    int rc = arithmetic_compute(read->tensor, &block, elements, err);
    if (rc == 0)
        scatter(read->tensor->dtype, elements, part, read->out);
    free(elements);
    return rc;
}

/* Reads a tensor at which derivation_trace() has ended. */
static int read_traced(struct tensor *tensor, const struct selection *part, char *out, struct error *err)
{
    const struct derivation *how = tensor->derivation;
    if (!how)
        return read_stored(tensor, part, out, err);
    if (how->kind == DERIVED_CONSTANT) {
        fill(tensor->dtype, how->element, part, out);
        return 0;
    }
    if (how->kind == DERIVED_SUM || how->kind == DERIVED_PRODUCT)
        return selection_split(part, arithmetic_block(tensor), compute_block,
                               &(struct tensor_read){.tensor = tensor, .out = out}, err);
    return convert(how->kind == DERIVED_CAST ? how->inputs[0] : tensor, tensor->dtype, part, out, err);
}

/* On slow storage, the parts of a derived tensor are collected and then read at the same time. */
struct deferred_part {
    struct tensor *tensor;
    struct selection selection;
};

struct derived_read {
    char *out;
    VEC(struct deferred_part) deferred;
};

static int read_deferred_part(void *context, size_t index, size_t worker, struct error *err)
{
    (void)worker;
    const struct derived_read *read = context;
    return read_traced(read->deferred.at[index].tensor, &read->deferred.at[index].selection, read->out, err);
}

static int read_deferred(struct derived_read *read, struct error *err)
{
    int rc = parallel_for(read->deferred.count, IO_THREADS, read_deferred_part, read, err);
    read->deferred.count = 0;
    return rc;
}

static int read_or_defer(void *context, struct tensor *tensor, const struct selection *part, struct error *err)
{
    struct derived_read *read = context;
    if (!storage_is_slow())
        return read_traced(tensor, part, read->out, err);
    vec_push(&read->deferred, (struct deferred_part){.tensor = tensor, .selection = *part});
    return read->deferred.count == MOST_DEFERRED ? read_deferred(read, err) : 0;
}

static int gather(struct tensor *tensor, const struct selection *selection, char *out, struct error *err)
{
    if (!tensor->derivation)
        return read_stored(tensor, selection, out, err);
    struct derived_read read = {.out = out};
    int rc = derivation_trace(tensor, selection, read_or_defer, &read, err);
    if (rc == 0 && read.deferred.count)
        rc = read_deferred(&read, err);
    vec_free(&read.deferred);
    return rc;
}

int gather_selection(struct tensor *tensor, const struct selection *selection, void *out, struct error *err)
{
    return gather(tensor, selection, out, err);
}

int gather_box(struct tensor *tensor, const struct box *box, void *out, struct error *err)
{
    struct selection selection;
    selection_of_box(&selection, box);
    return gather(tensor, &selection, out, err);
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

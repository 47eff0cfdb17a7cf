#include "base/shape.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/checked.h"

enum { WIDEST_ELEMENT = 16 };

bool shape_is_sane(const struct shape *shape)
{
    int64_t count = 1;
    for (int axis = 0; axis < shape->ndim; axis++)
        if (shape->dim[axis] < 0 || !checked_mul(count, max_i64(shape->dim[axis], 1), &count))
            return false;
    return shape->ndim >= 0 && count <= MAX_TENSOR_BYTES / WIDEST_ELEMENT;
}

struct shape shape_of(const int64_t *dim, int ndim)
{
    struct shape shape = {.ndim = ndim};
    for (int axis = 0; axis < ndim; axis++)
        shape.dim[axis] = dim[axis];
    return shape;
}

bool shape_equal(const struct shape *a, const struct shape *b)
{
    return a->ndim == b->ndim && memcmp(a->dim, b->dim, (size_t)a->ndim * sizeof *a->dim) == 0;
}

int64_t volume(const int64_t *size, int ndim)
{
    int64_t count = 1;
    for (int axis = 0; axis < ndim; axis++)
        count *= size[axis];
    return count;
}

int64_t shape_count(const struct shape *shape)
{
    return volume(shape->dim, shape->ndim);
}

void contiguous_strides(const int64_t *size, int ndim, int64_t *strides)
{
    int64_t stride = 1;
    for (int axis = ndim - 1; axis >= 0; axis--) {
        strides[axis] = stride;
        stride *= max_i64(size[axis], 1);
    }
}

struct shape_text ints_text(const int64_t *numbers, int count)
{
    struct shape_text out = {"["};
    size_t used = 1;
    for (int i = 0; i < count; i++)
        used += (size_t)snprintf(out.text + used, sizeof out.text - used, "%s%" PRId64, i ? "," : "", numbers[i]);
    out.text[used] = ']';
    return out;
}

struct shape_text shape_text(const struct shape *shape)
{
    return ints_text(shape->dim, shape->ndim);
}

struct shape shape_parse(const char *text)
{
    struct shape shape = {0};
    for (char *end; text && shape.ndim < MAX_AXES && (*text == '[' || *text == ',') && text[1] != ']'; text = end)
        shape.dim[shape.ndim++] = strtoll(text + 1, &end, 10);
    return shape;
}

struct box box_of(const int64_t *start, const int64_t *size, int ndim)
{
    struct box box = {.ndim = ndim};
    for (int axis = 0; axis < ndim; axis++) {
        box.start[axis] = start ? start[axis] : 0;
        box.size[axis] = size[axis];
    }
    return box;
}

struct box box_whole(const struct shape *shape)
{
    return box_of(NULL, shape->dim, shape->ndim);
}

bool box_fits(const struct box *box, const struct shape *shape)
{
    bool inside = true, empty = false;
    if (box->ndim != shape->ndim)
        return false;
    for (int axis = 0; axis < box->ndim; axis++) {
        int64_t start = box->start[axis], size = box->size[axis];
        if (start < 0 || start > MAX_TENSOR_BYTES || size < 0 || size > shape->dim[axis])
            return false;
        inside &= start + size <= shape->dim[axis];
        empty |= size == 0;
    }
    return inside || empty; /* Writers put empty shards at any offset. */
}

bool box_intersect(const struct box *a, const int64_t *start, const int64_t *size, struct box *shared)
{
    shared->ndim = a->ndim;
    for (int axis = 0; axis < a->ndim; axis++) {
        int64_t low = max_i64(a->start[axis], start[axis]);
        int64_t high = min_i64(a->start[axis] + a->size[axis], start[axis] + size[axis]);
        if (low >= high)
            return false;
        shared->start[axis] = low;
        shared->size[axis] = high - low;
    }
    return true;
}

void box_chunk(struct box *box, int axis, int64_t parts, int64_t index)
{
    int64_t length = box->size[axis], each = divide_up(length, parts), skipped = min_i64(index * each, length);
    box->start[axis] += skipped;
    box->size[axis] = min_i64(each, length - skipped);
}

void box_locate(const struct box *box, int64_t position, int64_t *coordinates)
{
    for (int axis = box->ndim - 1; axis >= 0; axis--) {
        coordinates[axis] = box->start[axis] + position % box->size[axis];
        position /= box->size[axis];
    }
}

int box_split_range(const struct box *box, int64_t first, int64_t count, struct box parts[MAX_RANGE_BOXES])
{
    int64_t strides[MAX_AXES];
    int made = 0;
    if (box->ndim == 0 && count > 0) {
        parts[0] = *box;
        return 1;
    }
    contiguous_strides(box->size, box->ndim, strides);
    while (count > 0) {
        /* Take as many whole slices as fit, along the outermost axis at whose slice boundary we stand. */
        int axis = 0;
        while (axis < box->ndim - 1 && (first % strides[axis] || count < strides[axis]))
            axis++;
        struct box *part = &parts[made++];
        *part = *box;
        box_locate(box, first, part->start);
        for (int outer = 0; outer < axis; outer++)
            part->size[outer] = 1;
        /* NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): ndim is not negative */
        part->size[axis] = min_i64(count / strides[axis], box->start[axis] + box->size[axis] - part->start[axis]);
        first += part->size[axis] * strides[axis];
        count -= part->size[axis] * strides[axis];
    }
    return made;
}

static void add_slab(boxes *list, struct box slab, int axis, int64_t from, int64_t to)
{
    slab.start[axis] = from;
    slab.size[axis] = to - from;
    if (from < to)
        vec_push(list, slab);
}

void boxes_subtract(boxes *list, const struct box *taken)
{
    for (size_t i = list->count; i-- > 0;) {
        struct box shared;
        if (!box_intersect(&list->at[i], taken->start, taken->size, &shared))
            continue;
        struct box rest = list->at[i];
        list->at[i] = list->at[--list->count];
        for (int axis = 0; axis < rest.ndim; axis++) {
            /* NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): shared has the axes of rest */
            add_slab(list, rest, axis, rest.start[axis], shared.start[axis]);
            add_slab(list, rest, axis, shared.start[axis] + shared.size[axis], rest.start[axis] + rest.size[axis]);
            rest.start[axis] = shared.start[axis];
            rest.size[axis] = shared.size[axis];
        }
    }
}

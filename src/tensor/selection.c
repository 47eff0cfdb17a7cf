#include "tensor/selection.h"

#include <assert.h>

#include "base/checked.h"

/* Copying about this many elements costs as much as one more read. */
enum { ELEMENTS_PER_READ = 1024 };

void selection_of_box(struct selection *selection, const struct box *box)
{
    selection->ndim = box->ndim;
    for (int axis = 0; axis < box->ndim; axis++)
        selection->axes[axis] = (struct selected_axis){.start = box->start[axis], .size = box->size[axis], .step = 1};
    selection_pack(selection);
}

void selection_pack(struct selection *selection)
{
    int64_t stride = 1;
    selection->offset = 0;
    for (int axis = selection->ndim - 1; axis >= 0; axis--) {
        selection->axes[axis].stride = stride;
        stride *= selection->axes[axis].size;
    }
}

bool selection_is_packed(const struct selection *selection)
{
    int64_t stride = 1;
    for (int axis = selection->ndim - 1; axis >= 0; axis--) {
        if (selection->axes[axis].size > 1 && selection->axes[axis].stride != stride)
            return false;
        stride *= selection->axes[axis].size;
    }
    return true;
}

int64_t selection_count(const struct selection *selection)
{
    int64_t count = 1;
    for (int axis = 0; axis < selection->ndim; axis++)
        count *= selection->axes[axis].size;
    return count;
}

void selection_bounds(const struct selection *selection, struct box *bounds)
{
    bounds->ndim = selection->ndim;
    for (int axis = 0; axis < selection->ndim; axis++) {
        bounds->start[axis] = selection->axes[axis].start;
        bounds->size[axis] = (selection->axes[axis].size - 1) * selection->axes[axis].step + 1;
    }
}

void selection_narrow(struct selection *selection, int axis, int64_t first, int64_t count)
{
    struct selected_axis *selected = &selection->axes[axis];
    selection->offset += first * selected->stride;
    selected->start += first * selected->step;
    selected->size = count;
}

int64_t selected_below(const struct selected_axis *selected, int64_t limit)
{
    int64_t distance = max_i64(limit - selected->start, 0);
    return min_i64(selected->step == 1 ? distance : divide_up(distance, selected->step), selected->size);
}

bool selection_clip(struct selection *selection, int axis, int64_t start, int64_t size)
{
    int64_t first = selected_below(&selection->axes[axis], start),
            end = selected_below(&selection->axes[axis], start + size);
    selection_narrow(selection, axis, first, end - first);
    return first < end;
}

bool selection_intersect(const struct selection *selection, const int64_t *start, const int64_t *size,
                         struct selection *shared)
{
    shared->ndim = selection->ndim;
    shared->offset = selection->offset;
    for (int axis = 0; axis < selection->ndim; axis++) {
        shared->axes[axis] = selection->axes[axis];
        if (!selection_clip(shared, axis, start[axis], size[axis]))
            return false;
    }
    return true;
}

int selection_split(const struct selection *selection, int64_t most, selection_visitor *visit, void *context,
                    struct error *err)
{
    assert(most > 0);
    int64_t count = selection_count(selection);
    if (count <= most)
        return visit(context, selection, err);
    int axis = 0;
    while (selection->axes[axis].size == 1)
        axis++;
    int64_t size = selection->axes[axis].size, each = max_i64(most / (count / size), 1);
    for (int64_t first = 0; first < size; first += each) {
        struct selection part = *selection;
        selection_narrow(&part, axis, first, min_i64(each, size - first));
        if (selection_split(&part, most, visit, context, err) < 0)
            return -1;
    }
    return 0;
}

/* A reshape goes through a form that has no shape: nested loops over the numbers that the elements have in C order.
 * Every loop runs at least twice and a tensor has fewer than 2^50 elements, which bounds their number. */
enum { MOST_LOOPS = 50 };

struct loop {
    int64_t size, step, stride;
};

struct loops {
    int count;
    int64_t first, offset;
    struct loop at[MOST_LOOPS]; /* The outermost, which has the longest step, comes first. */
};

struct reshape {
    const struct shape *shape;
    int64_t strides[MAX_AXES];
    selection_visitor *visit;
    void *context;
    struct error *err;
};

static int place_loops(const struct reshape *reshape, const struct loops *loops);

/* Places `count` turns of one loop, from turn `first` on. */
static int place_turns(const struct reshape *reshape, const struct loops *loops, int index, int64_t first,
                       int64_t count)
{
    struct loops part = *loops;
    part.first += first * loops->at[index].step;
    part.offset += first * loops->at[index].stride;
    part.at[index].size = count;
    if (count == 1)
        memmove(&part.at[index], &part.at[index + 1], (size_t)(--part.count - index) * sizeof *part.at);
    return count ? place_loops(reshape, &part) : 0;
}

static int unroll(const struct reshape *reshape, const struct loops *loops, int index)
{
    for (int64_t turn = 0; turn < loops->at[index].size; turn++)
        if (place_turns(reshape, loops, index, turn, 1) < 0)
            return -1;
    return 0;
}

/* Places a loop that passes the end of its axis. The axis has `length` indices, and the loop goes `step` at a turn from
 * `start` on. If it always comes back to the same index, its whole periods become two nested loops. */
static int place_wrapping(const struct reshape *reshape, const struct loops *loops, int index, int64_t start,
                          int64_t step, int64_t length)
{
    struct loop loop = loops->at[index];
    if (length % step) {
        for (int64_t done = 0, turns; done < loop.size; done += turns) {
            turns = min_i64(divide_up(length - (start + done * step) % length, step), loop.size - done);
            if (place_turns(reshape, loops, index, done, turns) < 0)
                return -1;
        }
        return 0;
    }
    int64_t period = length / step, head = divide_up(length - start, step) % period;
    int64_t periods = (loop.size - head) / period;
    if (place_turns(reshape, loops, index, 0, head) < 0)
        return -1;
    if (periods > 0) {
        struct loops nested = *loops;
        assert(nested.count < MOST_LOOPS);
        nested.first += head * loop.step;
        nested.offset += head * loop.stride;
        memmove(&nested.at[index + 1], &nested.at[index], (size_t)(nested.count++ - index) * sizeof *nested.at);
        nested.at[index] = (struct loop){.step = loop.step * period, .stride = loop.stride * period};
        nested.at[index + 1].size = period;
        if (place_turns(reshape, &nested, index, 0, periods) < 0)
            return -1;
    }
    int64_t done = head + periods * period;
    return place_turns(reshape, loops, index, done, loop.size - done);
}

/* Makes one selection if each loop runs along an axis of its own, and otherwise splits a loop and tries again. */
static int place_loops(const struct reshape *reshape, const struct loops *loops)
{
    const struct shape *shape = reshape->shape;
    struct selection selection;
    selection.ndim = shape->ndim;
    selection.offset = loops->offset;
    int64_t rest = loops->first;
    for (int axis = shape->ndim - 1; axis >= 0; axis--) {
        selection.axes[axis] = (struct selected_axis){.start = rest % shape->dim[axis], .size = 1, .step = 1};
        rest /= shape->dim[axis];
    }
    for (int index = loops->count - 1, axis = shape->ndim - 1; index >= 0; index--) {
        const struct loop *loop = &loops->at[index];
        while (axis > 0 && reshape->strides[axis - 1] <= loop->step)
            axis--;
        struct selected_axis *selected = &selection.axes[axis];
        if (loop->step % reshape->strides[axis])
            return unroll(reshape, loops, index);
        if (selected->size > 1) {
            /* The next loop has this axis. Unrolling that one reads the same span several times, but in few reads. */
            int64_t inner = selected->size;
            return unroll(reshape, loops, index + (inner < loop->size && loop->step <= ELEMENTS_PER_READ / inner));
        }
        int64_t step = loop->step / reshape->strides[axis], length = shape->dim[axis];
        if (selected->start + (loop->size - 1) * step >= length)
            return place_wrapping(reshape, loops, index, selected->start, step, length);
        *selected =
            (struct selected_axis){.start = selected->start, .size = loop->size, .step = step, .stride = loop->stride};
    }
    return reshape->visit(reshape->context, &selection, reshape->err);
}

int selection_reshape(const struct selection *selection, const struct shape *from, const struct shape *to,
                      selection_visitor *visit, void *context, struct error *err)
{
    if (selection_count(selection) == 0)
        return 0;
    int64_t strides[MAX_AXES];
    contiguous_strides(from->dim, from->ndim, strides);
    struct loops loops;
    loops.count = 0;
    loops.first = 0;
    loops.offset = selection->offset;
    for (int axis = 0; axis < from->ndim; axis++) {
        const struct selected_axis *selected = &selection->axes[axis];
        loops.first += selected->start * strides[axis];
        if (selected->size == 1)
            continue;
        struct loop loop = {.size = selected->size, .step = selected->step * strides[axis], .stride = selected->stride};
        const struct loop *outer = loops.count ? &loops.at[loops.count - 1] : NULL;
        if (outer && outer->step == loop.step * loop.size && outer->stride == loop.stride * loop.size)
            loop.size *= loops.at[--loops.count].size;
        loops.at[loops.count++] = loop;
    }
    struct reshape reshape = {.shape = to, .visit = visit, .context = context, .err = err};
    contiguous_strides(to->dim, to->ndim, reshape.strides);
    return place_loops(&reshape, &loops);
}

/* Reads boxes into the caller's memory. They are cut into tasks of about one size, which all cores share. */
#include <inttypes.h>

#include "base/checked.h"
#include "library/handles.h"
#include "tensor/gather.h"

/* This bounds the memory that the list of tasks takes. */
enum { MOST_TASKS = 4096 };

struct task {
    const struct ckptfs_box *box;
    struct selection selection;
};

struct box_reading {
    const struct ckptfs_box *boxes, *current;
    size_t count;
    VEC(struct task) tasks;
};

static int select_axis(const struct ckptfs_box *box, int axis, struct selected_axis *selected, struct error *err)
{
    const struct shape *shape = &box->tensor->tensor->shape;
    int64_t start = box->start ? box->start[axis] : 0, step = box->step ? box->step[axis] : 1;
    int64_t most = step > 0 && start >= 0 && start <= shape->dim[axis] ? divide_up(shape->dim[axis] - start, step) : -1;
    int64_t size = box->size ? box->size[axis] : max_i64(most, 0);
    if (size < 0 || size > most)
        return fail(err, EINVAL,
                    "%s: start %" PRId64 ", size %" PRId64 " and step %" PRId64 " do not fit axis %d of the shape %s",
                    box->tensor->path, start, size, step, axis, shape_text(shape).text);
    *selected = (struct selected_axis){.start = start, .size = size, .step = size > 1 ? step : 1};
    return 0;
}

static int select_box(const struct ckptfs_box *box, struct selection *selection, struct error *err)
{
    if (!box->tensor)
        return fail(err, EINVAL, "a box has no tensor");
    const struct tensor *tensor = box->tensor->tensor;
    selection->ndim = tensor->shape.ndim;
    for (int axis = 0; axis < selection->ndim; axis++)
        if (select_axis(box, axis, &selection->axes[axis], err) < 0)
            return -1;
    selection_pack(selection);
    if (selection_count(selection) == 0)
        return 0;
    if (!box->data)
        return fail(err, EINVAL, "%s: the box has no memory to go to", box->tensor->path);
    int64_t most_reach = INT64_MAX / MAX_AXES / MAX_ELEMENT_BYTES, reach;
    for (int axis = 0; box->strides && axis < selection->ndim; axis++) {
        struct selected_axis *selected = &selection->axes[axis];
        if (selected->size == 1)
            continue;
        selected->stride = box->strides[axis];
        if (selected->stride < 1 || !checked_mul(selected->stride, selected->size, &reach) || reach > most_reach)
            return fail(err, EINVAL, "%s: the stride %" PRId64 " of axis %d must be positive, and fit in memory",
                        box->tensor->path, selected->stride, axis);
    }
    return 0;
}

static int run_task(void *context, size_t index, size_t worker, struct error *err)
{
    (void)worker;
    const struct task *task = (const struct task *)context + index;
    const struct ckptfs_box *box = task->box;
    return gather_selection(box->tensor->tensor, &task->selection, box->data, err) < 0
               ? fail_in(err, "%s", box->tensor->path)
               : 0;
}

static int run_tasks(struct box_reading *reading, struct error *err)
{
    int rc = storage_for(reading->tasks.count, run_task, reading->tasks.at, err);
    reading->tasks.count = 0;
    return rc;
}

static int add_task(void *context, const struct selection *part, struct error *err)
{
    struct box_reading *reading = context;
    vec_push(&reading->tasks, (struct task){.box = reading->current, .selection = *part});
    return reading->tasks.count == MOST_TASKS ? run_tasks(reading, err) : 0;
}

static int read_boxes(void *context, struct error *err)
{
    struct box_reading *reading = context;
    for (size_t i = 0; i < reading->count; i++) {
        struct selection selection;
        const struct ckptfs_box *box = reading->current = &reading->boxes[i];
        if (select_box(box, &selection, err) < 0)
            return -1;
        int64_t most = TASK_BYTES / (int64_t)ckptfs_tensor_element_size(box->tensor);
        if (selection_count(&selection) > 0 && selection_split(&selection, most, add_task, reading, err) < 0)
            return -1;
    }
    return run_tasks(reading, err);
}

int ckptfs_read(const struct ckptfs_box *list, size_t count, struct ckptfs_error *error)
{
    struct box_reading reading = {.boxes = list, .count = count};
    int rc = library_call(read_boxes, &reading, error);
    vec_free(&reading.tasks);
    return rc;
}

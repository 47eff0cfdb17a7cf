#include "tensor/derivation.h"

struct trace {
    struct tensor *tensor;
    tensor_visitor *visit;
    void *context;
};

static int trace_reshaped(void *context, const struct selection *part, struct error *err)
{
    const struct trace *trace = context;
    return derivation_trace(trace->tensor, part, trace->visit, trace->context, err);
}

size_t derivation_input_at(const struct derivation *concat, int64_t index)
{
    size_t low = 0, high = concat->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (concat->ends[middle] > index)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static int trace_concat(const struct derivation *concat, const struct selection *selection, tensor_visitor *visit,
                        void *context, struct error *err)
{
    int axis = concat->axis;
    struct selection rest = *selection;
    while (rest.axes[axis].size > 0) {
        size_t i = derivation_input_at(concat, rest.axes[axis].start);
        int64_t start = i ? concat->ends[i - 1] : 0;
        struct selection part = rest;
        selection_clip(&part, axis, start, concat->ends[i] - start);
        part.axes[axis].start -= start;
        if (derivation_trace(concat->inputs[i], &part, visit, context, err) < 0)
            return -1;
        selection_narrow(&rest, axis, part.axes[axis].size, rest.axes[axis].size - part.axes[axis].size);
    }
    return 0;
}

int derivation_trace(struct tensor *tensor, const struct selection *selection, tensor_visitor *visit, void *context,
                     struct error *err)
{
    const struct derivation *how = tensor->derivation;
    if (selection_count(selection) == 0)
        return 0;
    if (tensor_is_derived_by(tensor, DERIVED_CONCAT))
        return trace_concat(how, selection, visit, context, err);
    if (tensor_is_derived_by(tensor, DERIVED_RESHAPE)) {
        struct trace trace = {.tensor = how->inputs[0], .visit = visit, .context = context};
        return selection_reshape(selection, &tensor->shape, &trace.tensor->shape, trace_reshaped, &trace, err);
    }
    if (tensor_is_derived_by(tensor, DERIVED_SLICE)) {
        struct selection sliced = *selection;
        struct selected_axis *selected = &sliced.axes[how->axis];
        selected->start = how->slice.start + selected->start * how->slice.step;
        selected->step = selected->size > 1 ? selected->step * how->slice.step : 1;
        return derivation_trace(how->inputs[0], &sliced, visit, context, err);
    }
    if (tensor_is_derived_by(tensor, DERIVED_PERMUTE)) {
        struct selection permuted = *selection;
        for (int axis = 0; axis < selection->ndim; axis++)
            permuted.axes[how->axes[axis]] = selection->axes[axis];
        return derivation_trace(how->inputs[0], &permuted, visit, context, err);
    }
    return visit(context, tensor, selection, err);
}

struct box derivation_scales_of(const struct derivation *scaled, const struct selection *selection)
{
    struct box box;
    selection_bounds(selection, &box);
    for (int axis = 0; axis < box.ndim; axis++) {
        int64_t last = (box.start[axis] + box.size[axis] - 1) / scaled->block[axis];
        box.start[axis] /= scaled->block[axis];
        box.size[axis] = last + 1 - box.start[axis];
    }
    return box;
}

#include "codec/array.h"

#include "base/checked.h"

bool array_fill(struct array *array, enum dtype dtype, const struct shape *shape, struct window window)
{
    *array = (struct array){.dtype = dtype, .shape = *shape, .storage = {window, PACKING_NONE, window.length}};
    if (!shape_is_sane(shape))
        return false;
    contiguous_strides(shape->dim, shape->ndim, array->strides);
    return (uint64_t)shape_count(shape) * dtype_size(dtype) == window.length;
}

bool array_span(const struct array *array, uint64_t *bytes)
{
    int64_t last = 0;
    *bytes = 0;
    if (shape_count(&array->shape) == 0)
        return true;
    for (int axis = 0; axis < array->shape.ndim; axis++) {
        int64_t reach;
        if (array->strides[axis] < 0 || !checked_mul(array->shape.dim[axis] - 1, array->strides[axis], &reach) ||
            !checked_add(last, reach, &last))
            return false;
    }
    return checked_mul((uint64_t)last + 1, dtype_size(array->dtype), bytes);
}

#include "tensor/derive.h"

#include <assert.h>

#include "base/checked.h"
#include "tensor/derivation.h"

static struct tensor *derive(struct arena *arena, enum dtype dtype, const struct shape *shape,
                             const struct derivation *how, struct tensor *const *inputs, size_t count)
{
    struct tensor *tensor = arena_new(arena, struct tensor);
    struct derivation *derivation = arena_alloc(arena, 1, sizeof *derivation + count * sizeof *inputs);
    *derivation = *how;
    derivation->count = count;
    for (size_t i = 0; i < count; i++)
        derivation->inputs[i] = inputs[i];
    tensor->dtype = dtype;
    tensor->shape = *shape;
    tensor->derivation = derivation;
    return tensor;
}

struct tensor *tensor_slice(struct arena *arena, struct tensor *input, int axis, int64_t start, int64_t count,
                            int64_t step)
{
    struct shape shape = input->shape;
    assert(axis >= 0 && axis < shape.ndim);
    assert(start >= 0 && start <= shape.dim[axis] && step > 0);
    assert(count >= 0 && count <= divide_up(shape.dim[axis] - start, step));
    if (count == shape.dim[axis])
        return input;
    shape.dim[axis] = count;
    /* The step of a single index means nothing, and a huge one could overflow when it is multiplied. */
    struct derivation how = {
        .kind = DERIVED_SLICE, .axis = axis, .slice = {.start = start, .step = count > 1 ? step : 1}};
    return derive(arena, input->dtype, &shape, &how, &input, 1);
}

struct tensor *tensor_concat(struct arena *arena, struct tensor **inputs, size_t count, int axis)
{
    assert(count > 0 && axis >= 0 && axis < inputs[0]->shape.ndim);
    if (count == 1)
        return inputs[0];
    struct shape shape = inputs[0]->shape;
    int64_t *ends = arena_alloc(arena, count, sizeof *ends), end = 0;
    for (size_t i = 0; i < count; i++) {
        shape.dim[axis] = inputs[i]->shape.dim[axis];
        assert(inputs[i]->dtype == inputs[0]->dtype && shape_equal(&inputs[i]->shape, &shape));
        ends[i] = end += shape.dim[axis];
    }
    shape.dim[axis] = end;
    assert(shape_is_sane(&shape));
    struct derivation how = {.kind = DERIVED_CONCAT, .axis = axis, .ends = ends};
    return derive(arena, inputs[0]->dtype, &shape, &how, inputs, count);
}

struct tensor *tensor_permute(struct arena *arena, struct tensor *input, const int *axes)
{
    struct derivation how = {.kind = DERIVED_PERMUTE};
    struct shape shape = {.ndim = input->shape.ndim};
    bool taken[MAX_AXES] = {false}, moves = false;
    for (int axis = 0; axis < shape.ndim; axis++) {
        assert(axes[axis] >= 0 && axes[axis] < shape.ndim && !taken[axes[axis]]);
        taken[axes[axis]] = true;
        moves |= axes[axis] != axis;
        how.axes[axis] = (uint8_t)axes[axis];
        shape.dim[axis] = input->shape.dim[axes[axis]];
    }
    return moves ? derive(arena, input->dtype, &shape, &how, &input, 1) : input;
}

struct tensor *tensor_reshape(struct arena *arena, struct tensor *input, const struct shape *shape)
{
    assert(shape_is_sane(shape) && shape_count(shape) == shape_count(&input->shape));
    return derive(arena, input->dtype, shape, &(struct derivation){.kind = DERIVED_RESHAPE}, &input, 1);
}

struct tensor *tensor_cast(struct arena *arena, struct tensor *input, enum dtype dtype)
{
    if (dtype == input->dtype)
        return input;
    assert(dtype_is_float(dtype_part(dtype)) && DTYPES[dtype].class == DTYPES[input->dtype].class);
    return derive(arena, dtype, &input->shape, &(struct derivation){.kind = DERIVED_CAST}, &input, 1);
}

struct tensor *tensor_scaled(struct arena *arena, struct tensor *codes, struct tensor *scales, const int64_t *block,
                             enum dtype dtype)
{
    const struct shape *shape = &codes->shape;
    assert(DTYPES[codes->dtype].class != CLASS_PACKED && DTYPES[codes->dtype].class != CLASS_COMPLEX);
    assert(dtype_is_float(scales->dtype) && dtype_is_float(dtype) && scales->shape.ndim == shape->ndim);
    int64_t *sizes = arena_alloc(arena, (size_t)shape->ndim, sizeof *sizes);
    for (int axis = 0; axis < shape->ndim; axis++) {
        assert(block[axis] > 0 && scales->shape.dim[axis] == divide_up(shape->dim[axis], block[axis]));
        sizes[axis] = block[axis];
    }
    struct tensor *inputs[] = {codes, tensor_cast(arena, scales, DT_FLOAT32)};
    struct derivation how = {.kind = DERIVED_SCALED, .block = sizes};
    return tensor_cast(arena, derive(arena, DT_FLOAT32, shape, &how, inputs, COUNT_OF(inputs)), dtype);
}

struct tensor *tensor_constant(struct arena *arena, enum dtype dtype, const struct shape *shape, const void *element)
{
    assert(shape_is_sane(shape));
    struct derivation how = {.kind = DERIVED_CONSTANT};
    memcpy(how.element, element, dtype_size(dtype));
    return derive(arena, dtype, shape, &how, NULL, 0);
}

struct tensor *tensor_sum(struct arena *arena, struct tensor *const *terms, size_t count, struct sum_rule rule,
                          enum dtype dtype)
{
    assert(count > 0 && dtype_is_float(dtype_part(dtype)));
    for (size_t i = 0; i < count; i++)
        assert(DTYPES[terms[i]->dtype].class == DTYPES[dtype].class && shape_equal(&terms[i]->shape, &terms[0]->shape));
    rule.weights = arena_copy(arena, rule.weights, count * sizeof *rule.weights);
    return derive(arena, dtype, &terms[0]->shape, &(struct derivation){.kind = DERIVED_SUM, .sum = rule}, terms, count);
}

struct tensor *tensor_recast(struct arena *arena, struct tensor *input, enum dtype dtype)
{
    const struct derivation *how = input->derivation;
    return tensor_is_derived_by(input, DERIVED_SUM) ? tensor_sum(arena, how->inputs, how->count, how->sum, dtype)
                                                    : tensor_cast(arena, input, dtype);
}

bool tensor_refuses_nan(const struct tensor *tensor)
{
    const struct derivation *how = tensor->derivation;
    if (tensor_is_derived_by(tensor, DERIVED_SUM))
        return how->sum.if_not_finite;
    bool refuses = how && (how->kind == DERIVED_SLICE || how->kind == DERIVED_CONCAT || how->kind == DERIVED_PERMUTE ||
                           how->kind == DERIVED_RESHAPE);
    for (size_t i = 0; refuses && i < how->count; i++)
        refuses = tensor_refuses_nan(how->inputs[i]);
    return refuses;
}

struct tensor *tensor_product(struct arena *arena, struct tensor *left, struct tensor *right, float scale)
{
    struct shape shape = {2, {left->shape.dim[0], right->shape.dim[1]}};
    assert(left->shape.ndim == 2 && right->shape.ndim == 2 && left->shape.dim[1] == right->shape.dim[0]);
    assert(left->shape.dim[1] > 0 && left->shape.dim[1] <= MAX_PRODUCT_RANK && shape_is_sane(&shape));
    struct tensor *factors[] = {tensor_cast(arena, left, DT_FLOAT32), tensor_cast(arena, right, DT_FLOAT32)};
    struct derivation how = {.kind = DERIVED_PRODUCT, .scale = scale};
    return derive(arena, DT_FLOAT32, &shape, &how, factors, COUNT_OF(factors));
}

bool tensor_is_damaged(const struct tensor *tensor)
{
    for (size_t i = 0; tensor->derivation && i < tensor->derivation->count; i++)
        if (tensor_is_damaged(tensor->derivation->inputs[i]))
            return true;
    return tensor->damaged;
}

/*   protocols 0 to 4   _reconstruct(class, ...) with the state (version, shape, dtype, is Fortran, data)
 *   protocol 5         _frombuffer(data, dtype, shape, order[, axes])
 *
 * A dtype is dtype(code, ...) with the state (version, byte order, ...). */
#include "codec/ndarray.h"

#include "base/checked.h"
#include "base/text.h"

struct call {
    struct value data, shape, axes;
    enum dtype dtype;
    bool is_fortran, is_big_endian;
};

static bool find_call(struct value value, struct call *call)
{
    struct value arguments = value_arguments(value), state = value_state(value), type;
    *call = (struct call){0};
    if (!text_after(value_class(value), "numpy."))
        return false;
    if (value_is_a(value, "_reconstruct") && value_length(state) == 5) {
        type = value_at(state, 2);
        call->shape = value_at(state, 1);
        call->is_fortran = value_is_true(value_at(state, 3)) || value_int_or(value_at(state, 3), 0);
        call->data = value_at(state, 4);
    } else if (value_is_a(value, "_frombuffer")) {
        type = value_at(arguments, 1);
        call->data = value_at(arguments, 0);
        call->shape = value_at(arguments, 2);
        call->is_fortran = text_is(value_string(value_at(arguments, 3)), "F");
        if (text_is(value_string(value_at(arguments, 3)), "K"))
            call->axes = value_at(arguments, 4);
    } else {
        return false;
    }
    call->dtype = dtype_from_numpy(value_string(value_at(value_arguments(type), 0)));
    call->is_big_endian = text_is(value_string(value_at(value_state(type), 1)), ">");
    return call->dtype;
}

bool ndarray_is(struct value value)
{
    struct call call;
    return find_call(value, &call);
}

bool ndarray_is_large(struct value value)
{
    struct call call;
    return find_call(value, &call) && value_kind(call.data) == VALUE_STAND_IN;
}

static bool transpose(struct array *array, struct value order)
{
    int64_t axes[MAX_AXES];
    const struct array stored = *array;
    unsigned seen = 0;
    if (value_ints(order, axes, MAX_AXES) != stored.shape.ndim)
        return false;
    for (int i = 0; i < stored.shape.ndim; i++) {
        if (axes[i] < 0 || axes[i] >= stored.shape.ndim || seen & 1U << axes[i])
            return false;
        seen |= 1U << axes[i];
        array->shape.dim[i] = stored.shape.dim[axes[i]];
        array->strides[i] = stored.strides[axes[i]];
    }
    return true;
}

static bool describe(const struct call *call, struct array *array)
{
    *array = (struct array){.dtype = call->dtype, .fixes = call->is_big_endian ? FIX_SWAP : 0};
    array->shape.ndim = value_ints(call->shape, array->shape.dim, MAX_AXES);
    if (!shape_is_sane(&array->shape))
        return false;
    contiguous_strides(array->shape.dim, array->shape.ndim, array->strides);
    for (int axis = 0; call->is_fortran && axis < array->shape.ndim; axis++)
        array->strides[axis] = volume(array->shape.dim, axis);
    return !value_is_set(call->axes) || transpose(array, call->axes);
}

bool ndarray_locate(struct value value, struct packed packed, struct window plain, struct array *array)
{
    struct call call;
    struct text_span span = {0};
    if (!find_call(value, &call) || !describe(&call, array))
        return false;
    uint64_t bytes = (uint64_t)shape_count(&array->shape) * dtype_size(array->dtype);
    if (bytes && !value_span(call.data, &span))
        return false;
    if (span.plain_length != bytes)
        return false;
    bool is_encoded = span.length != bytes;
    if (packed.packing) { /* The unpacked pickle will not stay, so the array points at the packed one. */
        array->storage = packed;
        array->skip = span.offset;
        return !is_encoded;
    }
    array->storage = (struct packed){.packing = is_encoded ? PACKING_LATIN1 : PACKING_NONE, .most = bytes};
    return window_part(plain, span.offset, span.length, &array->storage.window);
}

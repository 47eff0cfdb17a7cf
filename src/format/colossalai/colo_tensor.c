/* A ColoTensor is pickled as its local shard, with a dist_spec that says how the whole was cut, and a process_group
 * that says which rank this is. The cuts are always even. */
#include "base/checked.h"
#include "format/colossalai/colossalai.h"

static bool find_box(struct value state, const struct shape *local, struct shape *whole, struct box *box)
{
    struct value spec = state_field(state, "dist_spec"), group = state_field(state, "process_group");
    int64_t axes[MAX_AXES], parts[MAX_AXES];
    int count = value_ints(value_field(spec, "dims"), axes, MAX_AXES);
    int64_t degree = value_int_or(value_field(group, "_tp_degree"), 0),
            number = value_int_or(value_field(group, "_rank"), -1);
    *whole = *local;
    *box = box_whole(local);
    if (text_is(value_string(value_at(value_arguments(value_field(spec, "placement")), 0)), "r"))
        return true;
    if (count < 1 || value_ints(value_field(spec, "num_partitions"), parts, MAX_AXES) != count || degree < 1 ||
        number < 0)
        return false;
    number %= degree;
    for (int i = count - 1; i >= 0; i--) {
        int64_t axis = axes[i] < 0 ? axes[i] + local->ndim : axes[i];
        if (axis < 0 || axis >= local->ndim || parts[i] < 1 || degree % parts[i] ||
            !checked_mul(local->dim[axis], parts[i], &whole->dim[axis]))
            return false;
        box->start[axis] = number % parts[i] * local->dim[axis];
        number /= parts[i];
        degree /= parts[i];
    }
    return shape_is_sane(whole);
}

bool colo_tensor_place(struct saved *saved, struct value state, const struct shape *local, struct shape *whole,
                       struct box *box)
{
    if (!value_is_set(state_field(state, "dist_spec")))
        return false;
    saved->writer = COLOSSALAI;
    if (!find_box(state, local, whole, box))
        box->ndim = -1;
    return true;
}

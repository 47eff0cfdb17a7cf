/* DTensor and ShardedTensor are _rebuild_from_type_v2(_rebuild_wrapper_subclass, class, (class, dtype, global size,
 * ...), state), with their data in the state. A format may place tensors of a class of its own. */
#include "format/placed.h"

#include "base/checked.h"
#include "format/claims.h"
#include "format/table.h"

enum { MOST_MESH_AXES = 8, SHARDS_OF_SHARDED_TENSOR = 0, METADATA_OF_SHARDED_TENSOR };

static const char *subclass_name(struct value value)
{
    const char *name =
        value_is_a(value, "_rebuild_from_type_v2") ? value_global(value_at(value_arguments(value), 1)) : NULL;
    return name ? text_last(name, '.') : NULL;
}

static bool is_dtensor(struct value state)
{
    return torchsave_is_array(state_field(state, "_local_tensor")) && value_is_set(state_field(state, "_spec"));
}

/* Old releases pickle a ShardedTensor as a plain object. */
static struct value sharded_tensor_state(struct value value, struct value subclass)
{
    return value_is_a(value, "ShardedTensor")               ? value_state(value)
           : text_is(subclass_name(value), "ShardedTensor") ? subclass
                                                            : (struct value){0};
}

bool placed_is_tensor(struct value value)
{
    if (value_kind(value) != VALUE_OBJECT && value_kind(value) != VALUE_PERSISTENT)
        return false;
    struct value state;
    value = torchsave_unwrap(value, &state);
    return torchsave_is_array(value) || is_dtensor(state) || value_is_set(sharded_tensor_state(value, state));
}

static bool read_shape(struct value sizes, struct shape *shape)
{
    shape->ndim = value_ints(sizes, shape->dim, MAX_AXES);
    return shape_is_sane(shape);
}

/* Old meshes keep a tensor of ranks; newer ones a layout, whose form has changed once more. */
static int mesh_shape(struct torchsave *save, struct value mesh, int64_t sizes[MOST_MESH_AXES])
{
    struct value layout = value_field(mesh, "_layout"), axes = value_field(layout, "axes");
    struct value list = value_is_set(axes) ? axes : value_field(layout, "shape");
    if (!value_is_set(layout)) {
        struct array ranks;
        struct error ignored;
        struct value tensor =
            value_is_set(value_field(mesh, "mesh")) ? value_field(mesh, "mesh") : value_field(mesh, "_mesh");
        if (torchsave_array(save, tensor, &ranks, &ignored) < 0 || ranks.shape.ndim > MOST_MESH_AXES)
            return -1;
        memcpy(sizes, ranks.shape.dim, MOST_MESH_AXES * sizeof *sizes);
        return ranks.shape.ndim;
    }
    if (value_int(list, sizes))
        return 1;
    if (value_length(list) > MOST_MESH_AXES)
        return -1;
    for (size_t i = 0; i < value_length(list); i++) {
        struct value axis = value_is_set(axes) ? value_field(value_at(list, i), "shape") : value_at(list, i);
        struct shape factors;
        if (value_int(axis, &sizes[i]))
            continue;
        if (!read_shape(axis, &factors))
            return -1;
        sizes[i] = shape_count(&factors);
    }
    return (int)value_length(list);
}

/* A placement's fields; the ones implemented in C++ pickle them as a tuple. */
static int64_t placement_field(struct value placement, const char *name, size_t position, int64_t otherwise)
{
    int64_t number;
    return value_int(value_field(placement, name), &number) ||
                   value_int(value_at(value_state(placement), position), &number)
               ? number
               : otherwise;
}

struct cut {
    int64_t axis, parts, index;
};

/* A strided shard's split factor is the product of the cuts that come before it on its axis, though they are listed
 * after it. Walking the mesh backwards, each cut goes where that holds. */
static bool insert_cut(struct cut *cuts, int count, struct cut cut, int64_t split_factor)
{
    int at = 0;
    int64_t before = 1;
    for (; at < count && before < split_factor; at++)
        if (cuts[at].axis == cut.axis && !checked_mul(before, cuts[at].parts, &before))
            return false;
    memmove(cuts + at + 1, cuts + at, (size_t)(count - at) * sizeof *cuts);
    cuts[at] = cut;
    return before == split_factor;
}

static bool place_dtensor(struct torchsave *save, struct value spec, const struct shape *whole, struct box *box)
{
    struct value mesh = value_field(spec, "mesh"), placements = value_field(spec, "placements");
    int64_t sizes[MOST_MESH_AXES], place[MOST_MESH_AXES];
    struct cut cuts[MOST_MESH_AXES];
    int mesh_axes = mesh_shape(save, mesh, sizes), count = 0;
    if (mesh_axes < 0 || value_length(placements) != (size_t)mesh_axes ||
        value_ints(value_field(mesh, "_coordinate_on_dim"), place, MOST_MESH_AXES) != mesh_axes)
        return false;
    for (int i = mesh_axes - 1; i >= 0; i--) {
        struct value placement = value_at(placements, (size_t)i);
        bool strided = value_is_a(placement, "_StridedShard");
        if (value_is_a(placement, "Replicate") || sizes[i] == 1)
            continue;
        int64_t axis = placement_field(placement, "dim", 0, MAX_AXES);
        struct cut cut = {axis < 0 ? axis + whole->ndim : axis, sizes[i], place[i]};
        if ((!strided && !value_is_a(placement, "Shard")) || cut.axis < 0 || cut.axis >= whole->ndim ||
            cut.parts > MAX_RANKS || cut.index < 0 || cut.index >= cut.parts ||
            !insert_cut(cuts, count++, cut, strided ? placement_field(placement, "split_factor", 1, -1) : 1))
            return false;
    }
    *box = box_whole(whole);
    for (int i = 0; i < count; i++)
        box_chunk(box, (int)cuts[i].axis, cuts[i].parts, cuts[i].index);
    return true;
}

static bool place_by_format(struct saved *saved, struct value state, const struct shape *local, struct shape *whole,
                            struct box *box)
{
    format_each (format)
        if ((*format)->place_tensor && (*format)->place_tensor(saved, state, local, whole, box))
            return true;
    return false;
}

struct value placed_dtensor_local(struct value value)
{
    struct value state;
    torchsave_unwrap(value, &state);
    return value_is_set(state_field(state, "_spec")) ? state_field(state, "_local_tensor") : (struct value){0};
}

bool placed_dtensor_box(struct torchsave *save, struct value value, struct shape *whole, struct box *box)
{
    struct value state;
    value = torchsave_unwrap(value, &state);
    return read_shape(value_at(value_at(value_arguments(value), 2), 2), whole) &&
           place_dtensor(save, state_field(state, "_spec"), whole, box);
}

static void claim_shard(struct saved *saved, struct item *item, int rank, struct array *array,
                        const struct shape *whole, const struct box *box)
{
    struct shape size = box ? shape_of(box->size, box->ndim) : array->shape;
    if (box && box_fits(box, whole) && shape_count(&size) == 0 && shape_count(&array->shape) == 0)
        array->shape = size; /* an empty shard may have been saved with any shape */
    if (box && box_fits(box, whole) && shape_equal(&size, &array->shape))
        claim_array(saved, item, rank, array, PLACED_SHARD, whole, box->start);
    else
        claim_array(saved, item, rank, array, PLACED_UNKNOWN, NULL, NULL);
}

static int claim_sharded_tensor(struct saved *saved, struct item *item, int rank, struct torchsave *save,
                                struct value state, struct error *err)
{
    struct value shards = value_at(state, SHARDS_OF_SHARDED_TENSOR);
    struct shape whole;
    bool known = read_shape(value_field(value_at(state, METADATA_OF_SHARDED_TENSOR), "size"), &whole);
    if (saved_check_size(saved, value_length(shards), save->window.file->name, err) < 0)
        return -1;
    for (size_t i = 0; i < value_length(shards); i++) {
        struct value shard = value_at(shards, i), metadata = value_field(shard, "metadata");
        struct array array;
        struct box box;
        if (torchsave_array(save, value_field(shard, "tensor"), &array, err) < 0)
            return -1;
        box.ndim = value_ints(value_field(metadata, "shard_offsets"), box.start, MAX_AXES);
        bool placed = known && box.ndim >= 0 &&
                      value_ints(value_field(metadata, "shard_sizes"), box.size, MAX_AXES) == box.ndim &&
                      box_fits(&box, &whole);
        claim_shard(saved, item, rank, &array, &whole, placed ? &box : NULL);
    }
    return 0;
}

int placed_claim(struct saved *saved, struct item *item, int rank, struct torchsave *save, struct value value,
                 struct error *err)
{
    struct value state;
    struct array array;
    struct shape whole;
    struct box box;
    value = torchsave_unwrap(value, &state);
    if (value_is_set(sharded_tensor_state(value, state)))
        return claim_sharded_tensor(saved, item, rank, save, sharded_tensor_state(value, state), err);
    if (torchsave_array(save, is_dtensor(state) ? state_field(state, "_local_tensor") : value, &array, err) < 0)
        return -1;
    if (is_dtensor(state)) {
        bool placed = placed_dtensor_box(save, value, &whole, &box);
        claim_shard(saved, item, rank, &array, &whole, placed ? &box : NULL);
    } else if (value_is_set(state) && place_by_format(saved, state, &array.shape, &whole, &box)) {
        claim_shard(saved, item, rank, &array, &whole, box.ndim >= 0 ? &box : NULL);
    } else {
        claim_array(saved, item, rank, &array, PLACED_WHOLE, NULL, NULL);
    }
    return 0;
}

/* Such a tensor is _rebuild_from_type_v2(_rebuild_wrapper_subclass, class, (class, dtype, size, strides, ...), state),
 * and its state is a dict of attributes, or a pair of them. Each rank's shard is a whole object of the class, so how
 * their parts join is a fact about the class. The parts of a class that is not listed here stay apart. */
#include "format/subclass.h"

#include "base/checked.h"
#include "format/claims.h"
#include "format/placed.h"

enum { CALL_CLASS = 1, CALL_ARGUMENTS, CALL_STATE };
enum { WRAPPER_SIZE = 2, WRAPPER_STRIDES, MOST_WRAPPER_ARGUMENTS = 16 };

enum joining {
    JOIN_UNKNOWN,
    JOIN_BY_AXES,   /* A part is cut along the same axes as the tensor. */
    JOIN_BY_BLOCKS, /* A part may also be flat, with an element for each run of the tensor's; `qmap` is a replica. */
};

static const struct {
    const char *class;
    enum joining joining;
} JOININGS[] = {
    {"OptimState8bit", JOIN_BY_BLOCKS},
    {"OptimState4bit", JOIN_BY_BLOCKS},
    {"OptimStateFp8", JOIN_BY_BLOCKS},
    {"Int8Tensor", JOIN_BY_AXES},
    {"Float8Tensor", JOIN_BY_AXES},
    {"IntxUnpackedToInt8Tensor", JOIN_BY_AXES},
    {"Int8QuantizedTrainingLinearWeight", JOIN_BY_AXES},
};

static const char *class_of(struct value call)
{
    return value_global(value_at(value_arguments(call), CALL_CLASS));
}

static enum joining joining_of(const char *class)
{
    for (size_t i = 0; text_after(class, "torchao.") && i < COUNT_OF(JOININGS); i++)
        if (text_is(text_last(class, '.'), JOININGS[i].class))
            return JOININGS[i].joining;
    return JOIN_UNKNOWN;
}

/* Gives the dict of attributes, or that of slots. */
static struct value attribute_table(struct value call, size_t index)
{
    struct value state = value_at(value_arguments(call), CALL_STATE);
    return value_is_dict(state) ? (index ? (struct value){0} : state) : value_at(state, index);
}

static bool is_wrapper(struct value call)
{
    struct value arguments = value_arguments(call), state = value_at(arguments, CALL_STATE);
    size_t count = value_length(value_at(arguments, CALL_ARGUMENTS));
    bool is_pair = value_kind(state) == VALUE_TUPLE && value_length(state) == 2 && value_is_dict(value_at(state, 1)) &&
                   (value_is_dict(value_at(state, 0)) || !value_is_set(value_at(state, 0)));
    return value_is_a(call, "_rebuild_from_type_v2") && value_length(arguments) == CALL_STATE + 1 && class_of(call) &&
           text_is(value_global(value_at(arguments, 0)), "torch._utils._rebuild_wrapper_subclass") &&
           count > WRAPPER_STRIDES && count <= MOST_WRAPPER_ARGUMENTS && (value_is_dict(state) || is_pair);
}

static struct value local_of(struct value value)
{
    struct value local = placed_dtensor_local(value);
    return torchsave_unwrap(value_is_set(local) ? local : value, NULL);
}

bool subclass_is_in_parts(struct value value)
{
    return is_wrapper(local_of(value)) && !placed_is_tensor(value);
}

static bool is_uncut(const struct shard_place *place)
{
    return !place || (place->is_known && volume(place->box.size, place->box.ndim) == shape_count(&place->whole));
}

static bool place_by_axes(const struct shard_place *place, const struct shape *part, struct shape *whole,
                          int64_t *start)
{
    *whole = *part;
    for (int axis = 0; axis < place->whole.ndim; axis++) {
        if (place->box.size[axis] == place->whole.dim[axis])
            continue;
        if (axis >= part->ndim || part->dim[axis] != place->box.size[axis])
            return false;
        whole->dim[axis] = place->whole.dim[axis];
        start[axis] = place->box.start[axis];
    }
    return shape_is_sane(whole);
}

/* The runs of shards follow each other only if the tensor is cut along its first axis, between runs. */
static bool place_by_blocks(const struct shard_place *place, const struct shape *part, struct shape *whole,
                            int64_t *start)
{
    if (part->ndim != 1 || part->dim[0] == 0 || place->whole.ndim == 0)
        return false;
    int64_t row = volume(place->whole.dim + 1, place->whole.ndim - 1), count = volume(place->box.size, place->box.ndim);
    int64_t run = count / part->dim[0], first = place->box.start[0] * row, total = shape_count(&place->whole);
    if (run == 0 || count != place->box.size[0] * row || count % part->dim[0] || first % run || total % run)
        return false;
    *whole = (struct shape){.ndim = 1, .dim = {total / run}};
    start[0] = first / run;
    return true;
}

static int claim_part(struct unfolder *unfolder, struct value value, enum joining joining,
                      const struct shard_place *place, struct item *part, struct error *err)
{
    struct array array;
    struct shape whole;
    int64_t start[MAX_AXES] = {0};
    if (saved_check_size(unfolder->saved, 1, unfolder->walk.name, err) < 0)
        return -1;
    if (torchsave_array(unfolder->save, value, &array, err) < 0)
        return unfolder_note_loss(unfolder, part, err);
    bool can_join = place->is_known && joining != JOIN_UNKNOWN, by_blocks = joining == JOIN_BY_BLOCKS;
    if (can_join && (array.shape.ndim == 0 || (by_blocks && text_is(part->name, "qmap"))))
        claim_array(unfolder->saved, part, unfolder->rank, &array, PLACED_WHOLE, NULL, NULL);
    else if (can_join &&
             (by_blocks && array.shape.ndim == 1 ? place_by_blocks : place_by_axes)(place, &array.shape, &whole, start))
        claim_array(unfolder->saved, part, unfolder->rank, &array, PLACED_SHARD, &whole, start);
    else
        claim_array(unfolder->saved, part, unfolder->rank, &array, PLACED_UNKNOWN, NULL, NULL);
    return 0;
}

static struct value new_ints(struct pickle *heap, const int64_t *numbers, int count)
{
    struct value items[MAX_AXES];
    for (int i = 0; i < count; i++)
        items[i] = value_new_int(heap, numbers[i]);
    return value_new_tuple(heap, items, (size_t)count);
}

/* The container describes the whole tensor, though the call may be a shard's. */
static struct value make_container(struct unfolder *unfolder, struct value call, const struct shard_place *place,
                                   struct value attributes)
{
    struct pickle *heap = unfolder->saved->values;
    struct copier *copier = &unfolder->walk.copier;
    struct value arguments = value_arguments(call), given = value_at(arguments, CALL_ARGUMENTS);
    struct value inner[MOST_WRAPPER_ARGUMENTS];
    if (!is_uncut(place) && (!place->is_known || joining_of(class_of(call)) == JOIN_UNKNOWN))
        return value_new_opaque(heap, class_of(call));
    for (size_t i = 0; i < value_length(given); i++)
        inner[i] = copier_copy(copier, value_at(given, i));
    if (!is_uncut(place)) {
        int64_t strides[MAX_AXES];
        contiguous_strides(place->whole.dim, place->whole.ndim, strides);
        inner[WRAPPER_SIZE] = new_ints(heap, place->whole.dim, place->whole.ndim);
        inner[WRAPPER_STRIDES] = new_ints(heap, strides, place->whole.ndim);
    }
    struct value outer[] = {copier_copy(copier, value_at(arguments, 0)),
                            copier_copy(copier, value_at(arguments, CALL_CLASS)),
                            value_new_tuple(heap, inner, value_length(given)), attributes};
    return copier_attribute_holder(copier, call, value_new_tuple(heap, outer, COUNT_OF(outer)));
}

/* `attributes` is absent if an earlier rank has given them. */
static int keep_attribute(struct unfolder *unfolder, const char *name, struct value value,
                          const struct shard_place *place, struct value attributes, int depth, struct error *err)
{
    if (!attributes.ref)
        return 0;
    struct pickle *heap = unfolder->saved->values;
    struct value pair[2] = {value_new_string(heap, name)};
    if (!is_uncut(place) && place->is_known && text_is(name, "_shape")) /* OptimState4bit keeps its size again. */
        pair[1] = new_ints(heap, place->whole.dim, place->whole.ndim);
    else if (pickle_walk_copy(&unfolder->walk, value, depth, &pair[1], err) < 0)
        return -1;
    value_append(heap, attributes, pair, 2);
    return 0;
}

static int unfold_part(struct unfolder *unfolder, struct value value, enum joining joining,
                       const struct shard_place *place, struct item *part, int depth, struct error *err)
{
    if (is_uncut(place))
        return unfold_at(unfolder, value, part, depth, err);
    if (subclass_is_in_parts(value))
        return subclass_unfold(unfolder, value, &(struct shard_place){.is_known = false}, part, depth, err);
    return claim_part(unfolder, value, joining, place, part, err);
}

static int unfold_attributes(struct unfolder *unfolder, struct value call, const struct shard_place *place,
                             struct value attributes, struct item *item, int depth, struct error *err)
{
    for (size_t t = 0; t < 2; t++) {
        struct value table = attribute_table(call, t);
        for (size_t i = 0; i < value_length(table); i++) {
            const char *name = value_string(value_key(table, i));
            struct value value = value_at(table, i);
            if (!name || strlen(name) > MAX_KEY_BYTES)
                return fail_file(err, EINVAL, unfolder->walk.name, "a tensor has an attribute with an impossible name");
            if (pickle_walk_step(&unfolder->walk, value_show_cost(value_key(table, i)), depth, err) < 0)
                return -1;
            int rc = unfolder_holds_tensor(unfolder, value, depth)
                         ? unfold_part(unfolder, value, joining_of(class_of(call)), place,
                                       saved_child(unfolder->saved, item, name), depth + 1, err)
                         : keep_attribute(unfolder, name, value, place, attributes, depth + 1, err);
            if (rc < 0)
                return -1;
        }
    }
    return 0;
}

int subclass_unfold(struct unfolder *unfolder, struct value value, const struct shard_place *place, struct item *item,
                    int depth, struct error *err)
{
    struct saved *saved = unfolder->saved;
    struct value call = local_of(value), attributes = {0};
    struct shard_place of_dtensor;
    if (value_is_set(placed_dtensor_local(value))) {
        of_dtensor.is_known = !place && placed_dtensor_box(unfolder->save, value, &of_dtensor.whole, &of_dtensor.box);
        place = &of_dtensor;
    }
    if (!item->in_parts) {
        attributes = value_new_dict(saved->values, NULL, 0);
        item->container = make_container(unfolder, call, place, attributes);
        item->not_dense = arena_strdup(&saved->arena, class_of(call));
        item->in_parts = true;
    }
    return unfold_attributes(unfolder, call, place, attributes, item, depth, err);
}

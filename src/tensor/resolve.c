/* The walk goes down to each stored piece, and then carries that piece up through the derivations above it. */
#include "tensor/resolve.h"

#include <assert.h>

#include "base/checked.h"
#include "tensor/derivation.h"

struct resolver {
    struct tensor *stored;
    struct arena *arena;
    const struct destination *destination;
    size_t most;
    struct error *err;
};

/* One derived tensor on the way from the top to a stored piece. */
struct level {
    const struct tensor *tensor;
    int64_t shift; /* Where the input starts, in a concatenation. */
    const struct level *above;
};

/* Some elements of a stored piece, in the coordinates of the level that they have reached. */
struct fragment {
    struct piece *piece;
    struct source source;
    struct selection box;           /* Its steps are 1, and its array is the source. */
    int64_t flat_start, flat_count; /* As in a piece. */
};

static int carry(const struct resolver *resolver, const struct level *level, struct fragment *fragment);

static int add_piece(const struct resolver *resolver, const struct fragment *fragment)
{
    struct tensor *stored = resolver->stored;
    const struct selection *box = &fragment->box;
    if (stored->pieces.count >= resolver->most)
        return fail(resolver->err, PAST_LIMIT, "the checkpoint is past the limit of %zu shards", MAX_PIECES);
    struct source source = fragment->source;
    struct box placed;
    int64_t strides[MAX_AXES];
    placed.ndim = box->ndim;
    for (int axis = 0; axis < box->ndim; axis++) {
        placed.start[axis] = resolver->destination->start[axis] + box->axes[axis].start;
        placed.size[axis] = box->axes[axis].size;
        strides[axis] = box->axes[axis].stride;
    }
    if (source.kind == SOURCE_WINDOW) {
        source.skip += (uint64_t)(box->offset + fragment->flat_start) * dtype_size(stored->dtype);
        source.strides =
            selection_is_packed(box) ? NULL : arena_copy(resolver->arena, strides, (size_t)box->ndim * sizeof *strides);
    } else if (source.kind != SOURCE_CONSTANT) {
        source.strides = NULL;
    }
    struct piece *piece = tensor_add_piece(stored, resolver->arena, &placed, source, fragment->piece->rank);
    piece->flat_start = fragment->flat_start;
    piece->flat_count = fragment->flat_count;
    piece->copy = resolver->destination->copy + fragment->piece->copy;
    return 0;
}

static int carry_as_boxes(const struct resolver *resolver, const struct level *level, struct fragment *fragment)
{
    int64_t first = fragment->flat_start, count = fragment->flat_count;
    fragment->flat_start = 0;
    fragment->flat_count = -1;
    if (count == 0)
        return 0;
    if (count == selection_count(&fragment->box))
        return carry(resolver, level, fragment);
    struct box bounds, parts[MAX_RANGE_BOXES];
    selection_bounds(&fragment->box, &bounds);
    for (int i = 0, made = box_split_range(&bounds, first, count, parts); i < made; i++) {
        struct fragment part = *fragment;
        selection_intersect(&fragment->box, parts[i].start, parts[i].size, &part.box);
        if (carry(resolver, level, &part) < 0)
            return -1;
    }
    return 0;
}

static int carry_through_slice(const struct resolver *resolver, const struct level *level, struct fragment *fragment)
{
    const struct derivation *how = level->tensor->derivation;
    struct selected_axis *held = &fragment->box.axes[how->axis];
    struct selected_axis sliced = {
        .start = how->slice.start, .size = level->tensor->shape.dim[how->axis], .step = how->slice.step};
    int64_t first = selected_below(&sliced, held->start),
            count = selected_below(&sliced, held->start + held->size) - first;
    if (count == 0)
        return 0;
    if (count < held->size && fragment->flat_count >= 0)
        return carry_as_boxes(resolver, level, fragment);
    fragment->box.offset += (sliced.start + first * sliced.step - held->start) * held->stride;
    *held = (struct selected_axis){
        .start = first, .size = count, .step = 1, .stride = held->stride * (count > 1 ? sliced.step : 1)};
    return carry(resolver, level->above, fragment);
}

static int carry_through_permute(const struct resolver *resolver, const struct level *level, struct fragment *fragment)
{
    if (fragment->flat_count >= 0)
        return carry_as_boxes(resolver, level, fragment);
    struct selection before = fragment->box;
    for (int axis = 0; axis < before.ndim; axis++)
        fragment->box.axes[axis] = before.axes[level->tensor->derivation->axes[axis]];
    return carry(resolver, level->above, fragment);
}

struct reshaped {
    const struct resolver *resolver;
    const struct level *above;
    const struct fragment *fragment;
};

/* A piece has no steps, so an axis that has one gives a piece for each index. */
static int carry_reshaped(void *context, const struct selection *part, struct error *err)
{
    const struct reshaped *reshaped = context;
    int axis = 0;
    while (axis < part->ndim && part->axes[axis].step == 1)
        axis++;
    if (axis == part->ndim) {
        struct fragment fragment = *reshaped->fragment;
        fragment.box = *part;
        return carry(reshaped->resolver, reshaped->above, &fragment);
    }
    for (int64_t i = 0; i < part->axes[axis].size; i++) {
        struct selection one = *part;
        selection_narrow(&one, axis, i, 1);
        one.axes[axis].step = 1;
        if (carry_reshaped(context, &one, err) < 0)
            return -1;
    }
    return 0;
}

/* Returns the number of the box's first element if all the others follow it in C order, and otherwise -1. */
static int64_t start_of_run(const struct selection *box, const struct shape *shape)
{
    int64_t first = 0, stride = 1, count = 1;
    for (int axis = shape->ndim - 1; axis >= 0; axis--) {
        if (box->axes[axis].size > 1 && count != stride)
            return -1;
        first += box->axes[axis].start * stride;
        count *= box->axes[axis].size;
        stride *= shape->dim[axis];
    }
    return first;
}

static int carry_through_reshape(const struct resolver *resolver, const struct level *level, struct fragment *fragment)
{
    const struct shape *from = &level->tensor->derivation->inputs[0]->shape, *to = &level->tensor->shape;
    struct selection *box = &fragment->box;
    int64_t count = fragment->flat_count < 0 ? selection_count(box) : fragment->flat_count;
    if (count == 0)
        return 0;
    int64_t first = start_of_run(box, from);
    if (first < 0 || !selection_is_packed(box)) {
        struct reshaped reshaped = {.resolver = resolver, .above = level->above, .fragment = fragment};
        return fragment->flat_count >= 0 ? carry_as_boxes(resolver, level, fragment)
                                         : selection_reshape(box, from, to, carry_reshaped, &reshaped, resolver->err);
    }
    int64_t offset = box->offset - first;
    box->ndim = to->ndim;
    for (int axis = 0; axis < to->ndim; axis++)
        box->axes[axis] = (struct selected_axis){.size = to->dim[axis], .step = 1};
    selection_pack(box);
    box->offset = offset;
    fragment->flat_start += first;
    fragment->flat_count = fragment->piece->flat_count < 0 && count == shape_count(to) ? -1 : count;
    return carry(resolver, level->above, fragment);
}

/* Carries a fragment from the input of a level to the top. It may change the fragment. */
static int carry(const struct resolver *resolver, const struct level *level, struct fragment *fragment)
{
    if (!level)
        return add_piece(resolver, fragment);
    const struct derivation *how = level->tensor->derivation;
    if (how->kind == DERIVED_SLICE)
        return carry_through_slice(resolver, level, fragment);
    if (how->kind == DERIVED_PERMUTE)
        return carry_through_permute(resolver, level, fragment);
    if (how->kind == DERIVED_RESHAPE)
        return carry_through_reshape(resolver, level, fragment);
    assert(how->kind == DERIVED_CONCAT);
    fragment->box.axes[how->axis].start += level->shift;
    return carry(resolver, level->above, fragment);
}

static bool is_only_moved(const struct level *level)
{
    return !level || (tensor_is_derived_by(level->tensor, DERIVED_CONCAT) && is_only_moved(level->above));
}

static int fail_computed(const struct resolver *resolver)
{
    return fail(resolver->err, EINVAL, "a tensor that is computed from others has no stored shards");
}

static int resolve_piece(const struct resolver *resolver, const struct level *above, const struct tensor *tensor,
                         struct piece *piece)
{
    if (piece->source.kind == SOURCE_TENSOR)
        return fail_computed(resolver);
    struct fragment fragment;
    fragment.piece = piece;
    fragment.source = piece->source;
    fragment.flat_start = piece->flat_start;
    fragment.flat_count = piece->flat_count;
    if (piece->source.kind == SOURCE_ITEM && !is_only_moved(above)) { /* Only its header says how to cut it. */
        const struct source *located = piece_locate(piece, tensor, &(struct error){0});
        fragment.source = located ? *located : (struct source){.kind = SOURCE_LOST, .window = piece->source.window};
        fragment.source.final = piece->source.final;
    }
    struct selection *box = &fragment.box;
    box->ndim = tensor->shape.ndim;
    for (int axis = 0; axis < box->ndim; axis++)
        box->axes[axis] = (struct selected_axis){.start = piece->start[axis], .size = piece->size[axis], .step = 1};
    selection_pack(box);
    box->offset = -piece->flat_start;
    for (int axis = 0; fragment.source.kind == SOURCE_WINDOW && fragment.source.strides && axis < box->ndim; axis++)
        box->axes[axis].stride = fragment.source.strides[axis];
    return carry(resolver, above, &fragment);
}

/* Only the indices [low, high) of one axis are wanted. That spares a slice the other inputs of a concatenation. */
struct wanted {
    int axis; /* It is -1 if all are wanted. */
    int64_t low, high;
};

static const struct wanted ALL = {.axis = -1};

static int resolve(const struct resolver *resolver, const struct level *above, struct tensor *tensor,
                   struct wanted wanted);

static int resolve_concat(const struct resolver *resolver, struct level *level, struct wanted wanted)
{
    const struct derivation *how = level->tensor->derivation;
    bool narrowed = wanted.axis == how->axis;
    for (size_t i = narrowed ? derivation_input_at(how, wanted.low) : 0; i < how->count; i++) {
        level->shift = i ? how->ends[i - 1] : 0;
        if (narrowed && level->shift >= wanted.high)
            break;
        if (resolve(resolver, level, how->inputs[i], ALL) < 0)
            return -1;
    }
    return 0;
}

static int resolve(const struct resolver *resolver, const struct level *above, struct tensor *tensor,
                   struct wanted wanted)
{
    const struct derivation *how = tensor->derivation;
    if (!how) {
        /* A tensor that is still being made must not get a layout, which could not take further pieces. */
        if (tensor->loader && tensor_pieces(tensor, resolver->err) < 0)
            return -1;
        vec_each (piece, &tensor->pieces)
            if (resolve_piece(resolver, above, tensor, piece) < 0)
                return -1;
        return 0;
    }
    struct level level = {.tensor = tensor, .above = above};
    switch (how->kind) {
    case DERIVED_SLICE: {
        int64_t end = how->slice.start + tensor->shape.dim[how->axis] * how->slice.step;
        return resolve(resolver, &level, how->inputs[0],
                       (struct wanted){.axis = how->axis, .low = how->slice.start, .high = end});
    }
    case DERIVED_CONCAT:
        return resolve_concat(resolver, &level, wanted);
    case DERIVED_PERMUTE:
    case DERIVED_RESHAPE:
        return resolve(resolver, &level, how->inputs[0], ALL);
    case DERIVED_CONSTANT: {
        static const int64_t origin[MAX_AXES];
        struct piece piece = {.start = origin,
                              .size = tensor->shape.dim,
                              .flat_count = -1,
                              .source = source_of_constant(how->element, tensor->dtype)};
        return resolve_piece(resolver, above, tensor, &piece);
    }
    default:
        return fail_computed(resolver);
    }
}

int tensor_resolve(struct tensor *stored, struct arena *arena, struct tensor *derived,
                   const struct destination *destination, size_t most, struct error *err)
{
    assert(!stored->derivation && !stored->layout && stored->dtype == derived->dtype);
    struct box placed = box_of(destination->start, derived->shape.dim, derived->shape.ndim);
    assert(box_fits(&placed, &stored->shape));
    struct resolver resolver = {.stored = stored, .arena = arena, .destination = destination, .most = most, .err = err};
    return resolve(&resolver, NULL, derived, ALL);
}

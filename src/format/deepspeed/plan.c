#include "format/deepspeed/plan.h"

#include "base/checked.h"
#include "codec/pickle_build.h"
#include "tensor/derive.h"

enum { MOST_PARTS = 1 << 16, MOST_SUB_PARTS = 1024, AFFINE_VERSION = 1 };

static const char *const LISTS[RULE_COUNT] = {
    [RULE_UNSUPPORTED] = "autotp_unsupported_parameter_patterns",
    [RULE_REPLICATED] = "tp_replicated_parameter_patterns",
    [RULE_AVERAGED] = "parameter_to_average_patterns",
    [RULE_TWO_PARTS] = "parameter_with_2_sub_params_cat_dim_0",
    [RULE_ROWS] = "parameter_with_row_parallelism_patterns",
    [RULE_VOCABULARY] = "vocabulary_parameter_patterns",
};

struct sub_parts {
    const json_t *spec, *widths;
};

void rules_read(struct rules *rules, const json_t *info)
{
    *rules = (struct rules){.info = info};
    const json_t *affine = json_object_get(info, "affine_map"), *member, *pattern;
    const char *key;
    size_t i, k;
    for (int rule = 0; rule < RULE_COUNT; rule++) {
        json_t *list = rule == RULE_AFFINE ? json_object_get(affine, "params")
                       : LISTS[rule]       ? json_object_get(info, LISTS[rule])
                                           : NULL;
        json_array_foreach (list, i, member)
            patterns_add(&rules->patterns[rule], json_string_value(member), member);
        json_object_foreach (list, key, member)
            patterns_add(&rules->patterns[rule], key, member);
        rules->usable |= json_array_size(list) || json_object_size(list);
    }
    json_array_foreach (json_object_get(info, "parameter_with_sub_params"), i, member) {
        json_array_foreach (json_object_get(member, "patterns"), k, pattern) {
            struct sub_parts *parts = arena_new(&rules->patterns[RULE_SUB_PARTS].arena, struct sub_parts);
            key = json_string_value(pattern);
            *parts = (struct sub_parts){
                member, key ? json_object_get(json_object_get(info, "sub_param_shard_widths"), key) : NULL};
            patterns_add(&rules->patterns[RULE_SUB_PARTS], key, parts);
            rules->usable = true;
        }
    }
    for (int rule = 0; rule < RULE_COUNT; rule++)
        rules->usable &= !rules->patterns[rule].unreadable;
    rules->usable &= json_integer_value(json_object_get(affine, "version")) <= AFFINE_VERSION;
}

void rules_free(struct rules *rules)
{
    for (int rule = 0; rule < RULE_COUNT; rule++)
        patterns_free(&rules->patterns[rule]);
}

void plan_free(struct plan *plan)
{
    vec_free(&plan->parts);
    arena_free(&plan->arena);
}

static bool plan_replicas(struct tensor **shards, int ranks, struct plan *plan)
{
    plan->whole = shards[0]->shape;
    for (int rank = 0; rank < ranks; rank++) {
        if (!shape_equal(&shards[rank]->shape, &plan->whole))
            return false;
        vec_push(&plan->parts, (struct plan_part){.tensor = shards[rank], .destination.copy = (uint32_t)rank});
    }
    return true;
}

/* A rank's width of one sub-parameter: as recorded, else an even share. */
static int64_t width_of(const struct sub_parts *parts, int64_t count, int64_t sub, int rank, int ranks, int axis,
                        int64_t local)
{
    const json_t *sizes = parts ? json_array_get(json_object_get(parts->spec, "shape"), (size_t)axis) : NULL;
    const json_t *width = parts ? json_array_get(json_array_get(parts->widths, (size_t)sub), (size_t)rank) : NULL;
    int64_t size = json_integer_value(json_array_get(sizes, (size_t)sub));
    if (parts && parts->widths)
        return json_is_integer(width) ? json_integer_value(width) : -1;
    if (json_is_array(sizes))
        return size % ranks ? -1 : size / ranks;
    return local % count ? -1 : local / count;
}

static bool can_concat(struct tensor **shards, int ranks, int axis)
{
    struct shape whole = shards[0]->shape;
    for (int rank = 1; rank < ranks; rank++) {
        struct shape across = shards[rank]->shape;
        int64_t width = across.dim[axis];
        across.dim[axis] = whole.dim[axis];
        if (!shape_equal(&across, &whole))
            return false;
        whole.dim[axis] += width;
    }
    return shape_is_sane(&whole);
}

/* The whole is sub-parameter 0 of all ranks, then sub-parameter 1, and so on. Returns NULL if the shards do not fit. */
static struct tensor *join_cut(struct arena *arena, struct tensor **shards, int ranks, int64_t axis, int64_t count,
                               const struct sub_parts *parts)
{
    if (axis < 0 || axis >= shards[0]->shape.ndim || count < 1 || count > MOST_SUB_PARTS ||
        count * ranks > MOST_PARTS || !can_concat(shards, ranks, (int)axis))
        return NULL;
    struct tensor **slices = arena_alloc(arena, (size_t)(count * ranks), sizeof *slices);
    for (int rank = 0; rank < ranks; rank++) {
        int64_t taken = 0, length = shards[rank]->shape.dim[axis];
        for (int64_t sub = 0; sub < count; sub++) {
            int64_t width = width_of(parts, count, sub, rank, ranks, (int)axis, length);
            if (width < 0 || width > length - taken)
                return NULL;
            slices[sub * ranks + rank] = tensor_slice(arena, shards[rank], (int)axis, taken, width, 1);
            taken += width;
        }
        if (taken != length)
            return NULL;
    }
    return tensor_concat(arena, slices, (size_t)(count * ranks), (int)axis);
}

static struct tensor *join_sub_parts(struct arena *arena, struct tensor **shards, int ranks,
                                     const struct sub_parts *parts)
{
    const json_t *shape = json_object_get(parts->spec, "shape");
    int64_t axis = json_integer_value(json_object_get(parts->spec, "partition_dim"));
    const json_t *sizes = json_array_get(shape, (size_t)axis);
    int64_t count = parts->widths          ? (int64_t)json_array_size(parts->widths)
                    : json_is_array(sizes) ? (int64_t)json_array_size(sizes)
                                           : json_integer_value(sizes);
    /* A shape with another number of axes speaks of a reshaped tensor, which shares only its first axis. */
    if (json_array_size(shape) != (size_t)shards[0]->shape.ndim && axis != 0)
        return NULL;
    return join_cut(arena, shards, ranks, axis, count, parts);
}

/* A strided block of the whole tensor, and the same block in a rank's shard. */
struct affine {
    int ndim, axis[MAX_AXES]; /* the tensor's axis that each of the block's runs along, or -1 */
    int64_t size[MAX_AXES], whole_strides[MAX_AXES], shard_strides[MAX_AXES];
    struct tensor *shard;
    struct box box; /* The extent on the tensor's axes. */
    uint32_t copy;
};

static bool add_affine_boxes(const struct affine *block, int dim, int64_t in_whole, int64_t in_shard, struct plan *plan)
{
    while (dim < block->ndim && block->axis[dim] >= 0)
        dim++;
    if (dim < block->ndim) {
        for (int64_t i = 0; i < block->size[dim]; i++)
            if (!add_affine_boxes(block, dim + 1, in_whole + i * block->whole_strides[dim],
                                  in_shard + i * block->shard_strides[dim], plan))
                return false;
        return true;
    }
    struct box whole = box_whole(&plan->whole), shard = box_whole(&block->shard->shape), from = block->box;
    if (plan->parts.count == MOST_PARTS || in_whole >= shape_count(&plan->whole) ||
        in_shard >= shape_count(&block->shard->shape))
        return false;
    struct plan_part part = {.tensor = block->shard, .destination.copy = block->copy};
    box_locate(&whole, in_whole, part.destination.start);
    box_locate(&shard, in_shard, from.start);
    struct box to = box_of(part.destination.start, from.size, whole.ndim);
    if (!box_fits(&from, &block->shard->shape) || !box_fits(&to, &plan->whole))
        return false;
    for (int axis = 0; axis < from.ndim; axis++)
        part.tensor = tensor_slice(&plan->arena, part.tensor, axis, from.start[axis], from.size[axis], 1);
    vec_push(&plan->parts, part);
    return true;
}

static bool read_side(const json_t *side, int ndim, int64_t *offset, int64_t *strides)
{
    *offset = json_integer_value(json_array_get(side, 0));
    bool good = *offset >= 0 && *offset <= MAX_TENSOR_BYTES &&
                json_to_counts(json_array_get(side, 1), strides, MAX_AXES) == ndim;
    for (int dim = 0; good && dim < ndim; dim++)
        good = strides[dim] <= MAX_TENSOR_BYTES;
    return good;
}

static bool plan_affine_piece(const json_t *piece, int rank, struct tensor *tensor, struct plan *plan)
{
    const struct shape *shard = &tensor->shape;
    struct affine block = {.shard = tensor, .box = box_whole(shard)};
    int64_t in_whole, in_shard, whole_strides[MAX_AXES], shard_strides[MAX_AXES];
    block.ndim = json_to_counts(json_object_get(piece, "shape"), block.size, MAX_AXES);
    struct shape size = shape_of(block.size, block.ndim);
    if (json_object_get(piece, "scale") || !shape_is_sane(&size) ||
        !read_side(json_object_get(piece, "source"), block.ndim, &in_whole, block.whole_strides) ||
        !read_side(json_object_get(piece, "dest"), block.ndim, &in_shard, block.shard_strides))
        return false;
    if (shape_count(&size) == 0)
        return true;
    const json_t *holders = json_object_get(piece, "locations");
    for (size_t i = 0; i < json_array_size(holders); i++)
        block.copy += json_integer_value(json_array_get(holders, i)) < rank;
    contiguous_strides(plan->whole.dim, shard->ndim, whole_strides);
    contiguous_strides(shard->dim, shard->ndim, shard_strides);
    for (int axis = 0; axis < shard->ndim; axis++)
        block.box.size[axis] = 1;
    for (int dim = 0; dim < block.ndim; dim++) {
        block.axis[dim] = -1;
        for (int axis = shard->ndim - 1; axis >= 0 && block.axis[dim] < 0; axis--) {
            if (block.box.size[axis] == 1 && block.size[dim] <= shard->dim[axis] &&
                whole_strides[axis] == block.whole_strides[dim] && shard_strides[axis] == block.shard_strides[dim]) {
                block.axis[dim] = axis;
                block.box.size[axis] = block.size[dim];
            }
        }
    }
    return add_affine_boxes(&block, 0, in_whole, in_shard, plan);
}

static bool plan_affine(const json_t *map, struct tensor **shards, int ranks, struct plan *plan)
{
    plan->whole.ndim = json_to_counts(json_object_get(map, "logical_shape"), plan->whole.dim, MAX_AXES);
    bool good = shape_is_sane(&plan->whole);
    for (int rank = 0; good && rank < ranks; rank++) {
        char *number = xformat("%d", rank);
        const json_t *entry = json_object_get(json_object_get(map, "ranks"), number), *piece;
        struct shape shard;
        size_t i;
        free(number);
        shard.ndim = json_to_counts(json_object_get(entry, "shard_shape"), shard.dim, MAX_AXES);
        good = shard.ndim == plan->whole.ndim && shape_equal(&shard, &shards[rank]->shape);
        json_array_foreach (json_object_get(entry, "pieces"), i, piece)
            good = good && plan_affine_piece(piece, rank, shards[rank], plan);
    }
    return good;
}

bool rules_plan(struct rules *rules, const char *name, struct tensor **shards, int ranks, bool replicated,
                struct plan *plan)
{
    const void *match[RULE_COUNT];
    *plan = (struct plan){0};
    for (int rule = 0; rule < RULE_COUNT; rule++) {
        match[rule] = patterns_match(&rules->patterns[rule], name);
        rules->usable &= !rules->patterns[rule].unreadable;
    }
    if (!rules->usable)
        return false;
    if (replicated || (match[RULE_REPLICATED] && !match[RULE_AFFINE]))
        return plan_replicas(shards, ranks, plan);
    if (match[RULE_AFFINE])
        return plan_affine(match[RULE_AFFINE], shards, ranks, plan);
    if (match[RULE_UNSUPPORTED] || match[RULE_AVERAGED])
        return false;
    struct arena *arena = &plan->arena;
    struct tensor *whole = match[RULE_TWO_PARTS]   ? join_cut(arena, shards, ranks, 0, 2, NULL)
                           : match[RULE_SUB_PARTS] ? join_sub_parts(arena, shards, ranks, match[RULE_SUB_PARTS])
                                                   : join_cut(arena, shards, ranks, match[RULE_ROWS] ? 1 : 0, 1, NULL);
    if (!whole)
        return false;
    int64_t words = json_integer_value(json_object_get(rules->info, "original_vocab_size"));
    if (match[RULE_VOCABULARY] && words > 0) /* The other rows are padding. */
        whole = tensor_slice(arena, whole, 0, 0, min_i64(whole->shape.dim[0], words), 1);
    plan->whole = whole->shape;
    vec_push(&plan->parts, (struct plan_part){.tensor = whole});
    return true;
}

struct parallel_cut cut_of_sub_parts(const json_t *spec, struct pickle *heap)
{
    struct parallel_cut cut = {.axis = json_integer_value(json_object_get(spec, "partition_dim"))};
    const json_t *along = json_array_get(json_object_get(spec, "shape"), (size_t)cut.axis);
    int64_t sizes[MOST_SUB_PARTS];
    struct value items[MOST_SUB_PARTS];
    int count = json_to_counts(along, sizes, MOST_SUB_PARTS);
    bool are_equal = true;
    for (int i = 0; i < count; i++) {
        items[i] = value_new_int(heap, sizes[i]);
        are_equal &= sizes[i] == sizes[0];
    }
    cut.parts = count > 0 ? count : json_integer_value(along);
    cut.sizes = are_equal ? (struct value){0} : value_new_tuple(heap, items, (size_t)count);
    return cut;
}

struct parallel_cut rules_cut(struct rules *rules, const char *name, struct pickle *heap)
{
    const struct sub_parts *parts = patterns_match(&rules->patterns[RULE_SUB_PARTS], name);
    struct parallel_cut cut = {0};
    if (patterns_match(&rules->patterns[RULE_TWO_PARTS], name))
        cut.parts = 2;
    else if (parts)
        cut = cut_of_sub_parts(parts->spec, heap);
    else if (patterns_match(&rules->patterns[RULE_ROWS], name))
        cut.axis = 1;
    cut.is_padded = patterns_match(&rules->patterns[RULE_VOCABULARY], name);
    return cut;
}

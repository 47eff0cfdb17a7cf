#include "format/deepspeed/plan.h"

#include "base/checked.h"

enum { MOST_MOVES = 1 << 16, MOST_SUB_PARTS = 1024, AFFINE_VERSION = 1 };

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
    *rules = (struct rules){info};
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

static bool plan_replicas(const struct shape *locals, int ranks, struct plan *plan)
{
    plan->whole = locals[0];
    for (int rank = 0; rank < ranks; rank++) {
        if (!shape_equal(&locals[rank], &plan->whole))
            return false;
        vec_push(&plan->moves, (struct move){rank, rank, box_whole(&plan->whole)});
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

/* The whole is sub-parameter 0 of all ranks, then sub-parameter 1, and so on. */
static bool plan_cut(const struct shape *locals, int ranks, int64_t axis, int64_t count, const struct sub_parts *parts,
                     struct plan *plan)
{
    if (axis < 0 || axis >= locals[0].ndim || count < 1 || count > MOST_SUB_PARTS)
        return false;
    int64_t *taken = xcalloc((size_t)ranks, sizeof *taken);
    bool good = true;
    plan->whole = locals[0];
    plan->whole.dim[axis] = 0;
    for (int64_t sub = 0; sub < count; sub++) {
        for (int rank = 0; good && rank < ranks; rank++) {
            struct move move = {rank, 0, box_whole(&locals[rank])};
            struct shape across = locals[rank];
            int64_t width = width_of(parts, count, sub, rank, ranks, (int)axis, across.dim[axis]),
                    left = across.dim[axis] - taken[rank];
            across.dim[axis] = plan->whole.dim[axis];
            good =
                shape_equal(&across, &plan->whole) && width >= 0 && (sub + 1 < count ? width <= left : width == left);
            move.from.start[axis] = taken[rank];
            move.from.size[axis] = width;
            move.to[axis] = plan->whole.dim[axis];
            taken[rank] += good ? width : 0;
            plan->whole.dim[axis] += good ? width : 0;
            vec_push(&plan->moves, move);
        }
    }
    free(taken);
    return good;
}

static bool plan_sub_parts(const struct sub_parts *parts, const struct shape *locals, int ranks, struct plan *plan)
{
    const json_t *shape = json_object_get(parts->spec, "shape");
    int64_t axis = json_integer_value(json_object_get(parts->spec, "partition_dim"));
    const json_t *sizes = json_array_get(shape, (size_t)axis);
    int64_t count = parts->widths          ? (int64_t)json_array_size(parts->widths)
                    : json_is_array(sizes) ? (int64_t)json_array_size(sizes)
                                           : json_integer_value(sizes);
    bool own_axes =
        json_array_size(shape) == (size_t)locals[0].ndim || axis == 0; /* else it speaks of a reshaped tensor */
    return own_axes && plan_cut(locals, ranks, axis, count, parts, plan);
}

/* A strided block of the whole tensor, and the same block in a rank's shard. */
struct affine {
    int ndim, axis[MAX_AXES]; /* the tensor's axis that each of the block's runs along, or -1 */
    int64_t size[MAX_AXES], whole_strides[MAX_AXES], shard_strides[MAX_AXES];
    const struct shape *shard;
    struct move move;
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
    struct move move = block->move;
    struct box whole = box_whole(&plan->whole), shard = box_whole(block->shard);
    if (plan->moves.count == MOST_MOVES || in_whole >= shape_count(&plan->whole) ||
        in_shard >= shape_count(block->shard))
        return false;
    box_locate(&whole, in_whole, move.to);
    box_locate(&shard, in_shard, move.from.start);
    vec_push(&plan->moves, move);
    struct box target = box_of(move.to, move.from.size, whole.ndim);
    return box_fits(&move.from, block->shard) && box_fits(&target, &plan->whole);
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

static bool plan_affine_piece(const json_t *piece, int rank, const struct shape *shard, struct plan *plan)
{
    struct affine block = {.shard = shard, .move = {rank, 0, box_whole(shard)}};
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
        block.move.copy += json_integer_value(json_array_get(holders, i)) < rank;
    contiguous_strides(plan->whole.dim, shard->ndim, whole_strides);
    contiguous_strides(shard->dim, shard->ndim, shard_strides);
    for (int axis = 0; axis < shard->ndim; axis++)
        block.move.from.size[axis] = 1;
    for (int dim = 0; dim < block.ndim; dim++) {
        block.axis[dim] = -1;
        for (int axis = shard->ndim - 1; axis >= 0 && block.axis[dim] < 0; axis--) {
            if (block.move.from.size[axis] == 1 && block.size[dim] <= shard->dim[axis] &&
                whole_strides[axis] == block.whole_strides[dim] && shard_strides[axis] == block.shard_strides[dim]) {
                block.axis[dim] = axis;
                block.move.from.size[axis] = block.size[dim];
            }
        }
    }
    return add_affine_boxes(&block, 0, in_whole, in_shard, plan);
}

static bool plan_affine(const json_t *map, const struct shape *locals, int ranks, struct plan *plan)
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
        good = shard.ndim == plan->whole.ndim && shape_equal(&shard, &locals[rank]);
        json_array_foreach (json_object_get(entry, "pieces"), i, piece)
            good = good && plan_affine_piece(piece, rank, &locals[rank], plan);
    }
    return good;
}

bool rules_plan(const struct rules *rules, const char *name, const struct shape *locals, int ranks, bool replicated,
                struct plan *plan)
{
    const void *match[RULE_COUNT];
    *plan = (struct plan){0};
    for (int rule = 0; rule < RULE_COUNT; rule++)
        match[rule] = patterns_match(&rules->patterns[rule], name);
    if (!rules->usable)
        return false;
    if (replicated || (match[RULE_REPLICATED] && !match[RULE_AFFINE]))
        return plan_replicas(locals, ranks, plan);
    if (match[RULE_AFFINE])
        return plan_affine(match[RULE_AFFINE], locals, ranks, plan);
    if (match[RULE_UNSUPPORTED] || match[RULE_AVERAGED])
        return false;
    bool good = match[RULE_SUB_PARTS] && !match[RULE_TWO_PARTS]
                    ? plan_sub_parts(match[RULE_SUB_PARTS], locals, ranks, plan)
                    : plan_cut(locals, ranks, match[RULE_ROWS] && !match[RULE_TWO_PARTS], match[RULE_TWO_PARTS] ? 2 : 1,
                               NULL, plan);
    int64_t words = json_integer_value(json_object_get(rules->info, "original_vocab_size"));
    if (good && match[RULE_VOCABULARY] && words > 0) /* the rest is padding */
        plan->whole.dim[0] = min_i64(plan->whole.dim[0], words);
    return good && shape_is_sane(&plan->whole);
}

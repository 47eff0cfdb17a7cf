/* torch_dist: a DCP folder whose weights are whole. The optimizer's states are in one of four layouts.
 *
 *   fully_reshardable           optimizer.state.<state>.<name>, in the weight's shape
 *   fully_sharded_model_space   the same keys, as a grid of cells of which each is flat
 *   dp_reshardable              optimizer.distributed.dp_group_idx_<G>.gbuf_idx_<B>.dtype_<D>.bucket_idx_<K>.<state>
 *   dp_zero_gather_scatter      the object optimizer.distributed.dp_group_idx_<G>.param_state, as distrib_optim.pt
 *
 * Where several optimizers are chained, "chained_<C>." may come first. */

#include "base/checked.h"
#include "format/megatron/buffers.h"

enum { MOST_CHAINED = 16 };

/* Takes a number that follows a prefix and ends at a dot. Returns what follows the dot, or NULL. */
static const char *after_number(const char *text, const char *prefix, int64_t *number)
{
    const char *digits = text_after(text, prefix);
    size_t length = digits ? strspn(digits, "0123456789") : 0;
    if (length == 0 || length > 6 || digits[length] != '.')
        return NULL;
    *number = strtoll(digits, NULL, 10);
    return digits + length + 1;
}

/* What follows "optimizer." in a key, or NULL. */
static const char *optimizer_key(const struct item *item, int64_t *chain)
{
    *chain = 0;
    const char *rest = after_number(item->name, "chained_", chain);
    return text_after(rest ? rest : item->name, "optimizer.");
}

static const struct shape *shape_of_weight(void *megatron, const char *name)
{
    const struct parameter *parameter = map_get(&((struct megatron *)megatron)->by_name, name);
    return parameter ? &parameter->tensor->shape : NULL;
}

static void list_parameters(struct megatron *megatron)
{
    int64_t chain;
    item_each (item, megatron->root)
        if (item->tensor && !optimizer_key(item, &chain))
            parameter_add(megatron, item->name, item->tensor->shape.ndim)->tensor = item->tensor;
    vec_each (parameter, &megatron->parameters)
        (*parameter)->is_gated = parameter_is_gated(*parameter, shape_of_weight, megatron);
}

/* Gives a state that is stored as a grid of flat cells the shape of its weight. NULL if it is no such grid. */
static struct tensor *unflatten(struct saved *saved, const struct tensor *grid, const struct shape *shape)
{
    int ndim = shape->ndim;
    struct box cell = box_whole(shape);
    if (grid->shape.ndim != ndim + 1)
        return NULL;
    for (int axis = 0; axis < ndim; axis++) {
        if (grid->shape.dim[axis] == 0 || shape->dim[axis] % grid->shape.dim[axis] != 0)
            return NULL;
        cell.size[axis] /= grid->shape.dim[axis];
    }
    if (volume(cell.size, ndim) != grid->shape.dim[ndim])
        return NULL;
    vec_each (from, &grid->pieces)
        if (volume(from->size, ndim) > 1)
            return NULL;
    struct tensor *state = saved_new_tensor(saved, grid->dtype, shape);
    vec_each (from, &grid->pieces) {
        if (piece_count(from, ndim + 1) == 0)
            continue;
        for (int axis = 0; axis < ndim; axis++)
            cell.start[axis] = from->start[axis] * cell.size[axis];
        struct piece *piece = tensor_add_piece(state, &saved->arena, &cell, from->source, from->rank);
        piece->flat_start = from->start[ndim];
        piece->flat_count = from->size[ndim];
    }
    return state;
}

static void plan_master(struct megatron *megatron, struct buffer_plan *plan, struct parameter *parameter,
                        struct tensor *master)
{
    struct bucket *bucket = arena_new(&megatron->saved->arena, struct bucket);
    bucket->master = master;
    vec_push(&plan->placements,
             (struct placement){.shard = {.parameter = parameter, .parts = 1, .local = parameter->tensor},
                                .bucket = bucket,
                                .offset = -1});
}

/* Megatron 0.15 to 0.19 cut this layout out of a buffer without the padding of its buckets, at offsets with it. */
static void check_for_shift(struct megatron *megatron, struct buffer_plan *plan)
{
    if (!plan_verify(megatron, plan, 0, CLOSE_SAMPLES, "the checkpoint"))
        problems_add(megatron->saved->problems, PROBLEM_DAMAGE,
                     "some fp32 masters do not round to their weights. Megatron can save fully_reshardable states "
                     "shifted if it has several buckets, and exp_avg and exp_avg_sq are then as wrong as fp32. The "
                     "weights are sound; take them alone with skip=optim");
}

static void read_named_states(struct megatron *megatron)
{
    struct saved *saved = megatron->saved;
    struct buffer_plan masters = {0};
    int64_t chain;
    item_each (item, megatron->root) {
        const char *state = text_after(optimizer_key(item, &chain), "state."), *dot = state ? strchr(state, '.') : NULL;
        struct parameter *parameter = dot && item->tensor ? map_get(&megatron->by_name, dot + 1) : NULL;
        if (!parameter)
            continue;
        struct tensor *unflattened = unflatten(saved, item->tensor, &parameter->tensor->shape);
        if (unflattened) { /* The grid keeps its key, so that an export can repeat it. */
            item->is_unlisted = true;
            saved_child(saved, megatron->root, arena_format(&saved->arena, "optim.state.%s", state))->tensor =
                unflattened;
        }
        parameter->has_states = true;
        if (text_after(state, "param.") && shape_equal(&item->tensor->shape, &parameter->tensor->shape))
            plan_master(megatron, &masters, parameter, item->tensor);
    }
    check_for_shift(megatron, &masters);
    vec_free(&masters.placements);
}

/* A key of the distributed optimizer that holds states. */
struct buffer_key {
    int64_t chain, group, buffer, bucket;
    const char *state; /* NULL for an object that has all of the group's buffers. */
    struct item *item;
};

struct buffer_keys {
    VEC(struct buffer_key) list;
    struct value groups[MOST_CHAINED];
};

static int compare_keys(const void *left, const void *right)
{
    const struct buffer_key *a = left, *b = right;
    int order = compare_i64(a->chain, b->chain);
    order = order ? order : compare_i64(a->group, b->group);
    order = order ? order : compare_i64(a->buffer, b->buffer);
    order = order ? order : compare_i64(a->bucket, b->bucket);
    return order ? order : strcmp(a->item->name, b->item->name);
}

static void list_buffer_keys(struct megatron *megatron, struct buffer_keys *keys)
{
    item_each (item, megatron->root) {
        struct buffer_key key = {.item = item};
        const char *rest = after_number(optimizer_key(item, &key.chain), "distributed.dp_group_idx_", &key.group);
        if (!rest || key.chain >= MOST_CHAINED)
            continue;
        if (text_after(rest, "optimizer/") && !keys->groups[key.chain].ref)
            keys->groups[key.chain] = groups_of(megatron->saved, item);
        const char *dtypes = after_number(rest, "gbuf_idx_", &key.buffer);
        key.state = dtypes ? after_number(strstr(dtypes, ".bucket_idx_"), ".bucket_idx_", &key.bucket) : NULL;
        if (key.state || text_after(rest, "param_state/"))
            vec_push(&keys->list, key);
    }
    vec_sort(&keys->list, compare_keys);
}

/* Makes a buffer of the keys from `key` on, and returns the first key of the next. */
static const struct buffer_key *add_buffer(struct saved *saved, struct buffer_queue *queue,
                                           const struct buffer_key *key, const struct buffer_key *end)
{
    const char *name = arena_format(&saved->arena, "the buffer of %s", key->item->name);
    if (!key->state) {
        queue_add_joined(saved, queue, key->item->first, name);
        return key + 1;
    }
    const struct buffer_key *next = key;
    struct flat_buffer buffer = {.name = name};
    for (; next < end && next->state && next->chain == key->chain && next->group == key->group &&
           next->buffer == key->buffer;
         next++)
        buffer.count += next == key || next->bucket != next[-1].bucket;
    struct bucket *bucket = buffer.buckets = arena_alloc(&saved->arena, buffer.count, sizeof *bucket);
    for (const struct buffer_key *each = key; each < next; each++) {
        bucket += each > key && each->bucket != each[-1].bucket;
        bucket_add_state(bucket, each->state, each->item);
    }
    vec_push(&queue->buffers, buffer);
    return next;
}

static void queues_free(buffer_queues *queues)
{
    vec_each (queue, queues)
        vec_free(&queue->buffers);
    vec_free(queues);
}

static int name_buffers(struct megatron *megatron, const struct buffer_keys *keys, struct error *err)
{
    buffer_queues dense = {0}, experts = {0};
    struct buffer_plan plan = {0};
    for (const struct buffer_key *key = keys->list.at, *end = key + keys->list.count; key < end;) {
        struct value groups = keys->groups[key->chain];
        buffer_queues *queues = (groups.ref ? groups_are_of_experts(groups) : key->chain > 0) ? &experts : &dense;
        while (queues->count <= (size_t)key->group)
            vec_push(queues, (struct buffer_queue){0});
        key = add_buffer(megatron->saved, &queues->at[key->group], key, end);
    }
    int rc = 0;
    if (plan_derive(megatron, &dense, &experts, &plan))
        rc = plan_apply(megatron, &plan, err);
    else
        megatron_leave_unnamed(megatron, plan.is_stale ? PROBLEM_DAMAGE : PROBLEM_NOTE, plan.why);
    vec_free(&plan.placements);
    queues_free(&dense);
    queues_free(&experts);
    return rc;
}

int torch_dist_finish(struct megatron *megatron, struct part *part, const struct item *common, struct error *err)
{
    struct buffer_keys keys = {0};
    list_parameters(megatron);
    read_named_states(megatron);
    groups_collect(megatron, saved_find(megatron->saved, common, "optimizer"));
    list_buffer_keys(megatron, &keys);
    for (size_t chain = 0; chain < MOST_CHAINED; chain++)
        groups_add(megatron, keys.groups[chain]);
    int rc = keys.list.count ? name_buffers(megatron, &keys, err) : 0;
    vec_free(&keys.list);
    groups_finish(megatron, part);
    return rc;
}

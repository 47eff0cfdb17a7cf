/* The optimizer of a legacy checkpoint. The distributed one has its states in distrib_optim.pt. Any other has a torch
 * state dict in each rank's file, whose ids count through the groups. */
#include <inttypes.h>

#include "base/checked.h"
#include "format/megatron/buffers.h"
#include "format/megatron/legacy.h"

/* Calls for each optimizer of a chain, which is saved as a list. A single one is saved as it is. */
#define each_link(link, saved, optimizer)                                                                \
    for (struct item *link = saved_find(saved, optimizer, "0") ? (optimizer)->first : (optimizer); link; \
         link = link == (optimizer) ? NULL : link->next)

static bool plan_kind(struct megatron *megatron, struct buffer_plan *plan, const struct legacy_rank *rank,
                      struct buffer_queue *queue, bool takes_dense, bool takes_experts)
{
    rank_shards shards = {0};
    bool fits = true;
    vec_each (chunk, &rank->chunks) {
        shards.count = 0;
        vec_each (shard, &chunk->shards)
            if (shard->parameter->is_expert ? takes_experts : takes_dense)
                vec_push(&shards, *shard);
        fits = fits && plan_chunk(megatron, plan, queue, &shards,
                                  rank->tensor_rank || rank->expert_rank ? LIGHT_SAMPLES : CLOSE_SAMPLES);
    }
    vec_free(&shards);
    return fits;
}

/* Of the ranks that share the dense parameters, only the first has their states. */
static bool plan_distributed(struct megatron *megatron, struct buffer_plan *plan, const struct legacy_rank *rank)
{
    struct saved *saved = megatron->saved;
    struct item *optimizer = saved_find(saved, rank->saved, "optimizer");
    struct buffer_queue queues[2] = {0}; /* of dense parameters, and of experts */
    const char *name = fileset_join(saved->files, rank->folder, LEGACY_OPTIMIZER_FILE);
    bool is_chain = saved_find(saved, optimizer, "0"), splits_experts = false;
    vec_each (group, &megatron->groups)
        splits_experts |= value_is_true(value_get(*group, "is_expert_parallel"));
    each_link(link, saved, optimizer)
        queue_add_joined(saved, &queues[groups_are_of_experts(groups_of(saved, link))],
                         is_chain ? saved_find(saved, rank->distributed, link->name) : rank->distributed, name);
    bool fits = (!queues[0].buffers.count || plan_kind(megatron, plan, rank, &queues[0], true, !splits_experts)) &&
                (!queues[1].buffers.count || plan_kind(megatron, plan, rank, &queues[1], false, true));
    saved->lost_optimizer |= !queues[0].buffers.count && !queues[1].buffers.count;
    vec_free(&queues[0].buffers);
    vec_free(&queues[1].buffers);
    return fits;
}

/* What is left of one group of a torch state dict. */
struct group_cursor {
    const struct item *states;
    struct value ids;
    size_t next;
    struct item *master;
};

static bool plan_member(struct megatron *megatron, struct buffer_plan *plan, struct group_cursor *cursor,
                        const struct rank_shard *shard)
{
    struct saved *saved = megatron->saved;
    struct bucket *bucket = arena_new(&saved->arena, struct bucket);
    int64_t id;
    if (!value_int(value_at(cursor->ids, cursor->next++), &id))
        return false;
    if (cursor->master && dtype_size(shard->local->dtype) < 4) {
        bucket_add_state(bucket, "param", cursor->master);
        cursor->master = cursor->master->next;
    }
    item_each (state, saved_find(saved, cursor->states, arena_format(&saved->arena, "%" PRId64, id)))
        bucket_add_state(bucket, state->name, state);
    for (size_t i = 0; i < bucket->state_count; i++) {
        const struct tensor *state = bucket->states[i].item->tensor;
        if ((state->shape.ndim || state == bucket->master) && !shape_equal(&state->shape, &shard->local->shape))
            return false;
    }
    vec_push(&plan->placements, (struct placement){.shard = *shard, .bucket = bucket, .offset = -1});
    return true;
}

/* Within a group, the ids follow the order of registration through all chunks. */
static bool plan_state_dict(struct megatron *megatron, struct buffer_plan *plan, const struct legacy_rank *rank,
                            const struct item *link)
{
    struct saved *saved = megatron->saved;
    const char *name = fileset_join(saved->files, rank->folder, LEGACY_MODEL_FILE);
    const struct item *inner = saved_find(saved, link, "optimizer");
    const struct item *masters = item_first(saved_find(saved, link, "fp32_from_fp16_params"));
    struct value groups = groups_of(saved, link);
    size_t first = plan->placements.count;
    bool fits = value_length(groups) <= megatron->groups.count;
    for (size_t g = 0; fits && g < value_length(groups); g++, masters = masters ? masters->next : NULL) {
        struct group_cursor cursor = {.states = saved_find(saved, inner ? inner : link, "state"),
                                      .ids = value_get(value_at(groups, g), "params"),
                                      .master = item_first(masters)};
        vec_each (chunk, &rank->chunks)
            vec_each (shard, &chunk->shards)
                if (fits && group_takes(megatron, value_at(groups, g), shard->parameter))
                    fits = plan_member(megatron, plan, &cursor, shard);
        fits &= cursor.next == value_length(cursor.ids);
    }
    if (!fits)
        plan->why = arena_format(&saved->arena,
                                 "the groups in %s do not have the parameters that Megatron would give them; some are "
                                 "frozen, or the run has groups of its own design",
                                 name);
    return fits && plan_verify(megatron, plan, first, CLOSE_SAMPLES, name);
}

static bool plan_rank(struct megatron *megatron, struct buffer_plan *plan, const struct legacy_rank *rank)
{
    struct saved *saved = megatron->saved;
    struct item *optimizer = saved_find(saved, rank->saved, "optimizer");
    struct value groups = groups_of(saved, optimizer);
    struct error err;
    saved->lost_optimizer |= !rank->is_read && megatron->groups.count;
    if (!rank->is_read || !value_length(groups))
        return true;
    if (rank->distributed)
        return plan_distributed(megatron, plan, rank);
    if (!value_is_set(value_get(value_at(groups, 0), "params"))) {
        error_set_file(&err, EIO, fileset_join(saved->files, rank->folder, LEGACY_OPTIMIZER_FILE),
                       "is missing; restore it from a copy");
        saved_note_loss(saved, &err);
        saved->lost_optimizer = true;
        return true;
    }
    each_link(link, saved, optimizer) if (!plan_state_dict(megatron, plan, rank, link)) return false;
    return true;
}

int legacy_read_optimizer(struct megatron *megatron, const legacy_ranks *ranks, struct error *err)
{
    struct buffer_plan plan = {0};
    bool fits = true;
    vec_each (rank, ranks)
        groups_collect(megatron, saved_find(megatron->saved, rank->saved, "optimizer"));
    vec_each (rank, ranks)
        fits = fits && plan_rank(megatron, &plan, rank);
    int rc = fits ? plan_apply(megatron, &plan, err) : 0;
    if (!fits)
        megatron_leave_unnamed(megatron, plan.is_stale ? PROBLEM_DAMAGE : PROBLEM_NOTE, plan.why);
    vec_free(&plan.placements);
    return rc;
}

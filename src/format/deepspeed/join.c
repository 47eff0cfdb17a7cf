/* Joins the trees of the tensor-parallel ranks. */
#include "base/checked.h"
#include "format/claims.h"
#include "format/deepspeed/deepspeed.h"
#include "format/deepspeed/plan.h"
#include "tensor/region.h"

struct joiner {
    struct ds *ds;
    struct rules rules;
    struct item **items; /* the same item in each rank's tree */
    struct tensor **shards;
    size_t left_apart;
};

/* Leaves the target without a tensor if the files do not say how the shards fit together. */
static int join_tensor(struct joiner *joiner, const char *name, struct item *target, struct error *err)
{
    struct ds *ds = joiner->ds;
    struct tensor **shards = joiner->shards;
    for (int rank = 0; rank < ds->tp_degree; rank++) {
        shards[rank] = joiner->items[rank] ? joiner->items[rank]->tensor : NULL;
        if (!shards[rank] || shards[rank]->dtype != shards[0]->dtype)
            return 0;
    }
    bool is_buffer = map_get(&ds->buffer_names, name); /* The record does not speak of buffers. */
    for (int rank = 1; is_buffer && rank < ds->tp_degree; rank++)
        if (!tensors_agree(shards[0], shards[rank]))
            return 0;
    __attribute__((cleanup(plan_free))) struct plan plan = {0};
    bool uncut = is_buffer || shards[0]->shape.ndim == 0 || text_is(target->name, "step");
    if (!rules_plan(&joiner->rules, name, shards, ds->tp_degree, uncut, &plan))
        return 0;
    target->tensor = saved_new_tensor(ds->saved, shards[0]->dtype, &plan.whole);
    vec_each (part, &plan.parts) {
        /* Each rank's shard may have a replica on every pipeline stage already. */
        part->destination.copy *= (uint32_t)ds->slice_count;
        if (ds_store(ds, target->tensor, part->tensor, &part->destination, err) < 0)
            return -1;
    }
    return 0;
}

/* `owner` is NULL for a weight. */
static int join_item(struct joiner *joiner, const struct item *owner, const struct item *item, struct error *err)
{
    struct ds *ds = joiner->ds;
    struct saved *saved = ds->saved;
    struct item *parent = owner ? saved_child(saved, ds_states(ds, ds->main), owner->name) : ds_model(ds, ds->main);
    if (saved_find(saved, parent, item->name))
        return 0;
    for (int rank = 0; rank < ds->tp_degree; rank++) {
        struct part *part = ds->slices[rank].part;
        joiner->items[rank] = saved_find(
            saved, owner ? saved_find(saved, ds_states(ds, part), owner->name) : ds_model(ds, part), item->name);
    }
    struct item *target = saved_child(saved, parent, item->name);
    const char *name = owner ? owner->name : item->name, *stored = json_get_text(ds->ties, name);
    bool placeholder = !owner && ds->stage3 && item->tensor && shape_count(&item->tensor->shape) == 0;
    target->key = item->key;
    if (placeholder)
        target->tensor = item->tensor;
    else if (join_tensor(joiner, stored ? stored : name, target, err) < 0)
        return -1;
    target->lost = !target->tensor;
    joiner->left_apart += target->lost;
    for (int rank = 0; !target->lost && rank < ds->tp_degree; rank++)
        if (joiner->items[rank])
            joiner->items[rank]->tensor = NULL;
    return 0;
}

static int join_tree(struct joiner *joiner, struct part *part, struct error *err)
{
    item_each (weight, ds_model(joiner->ds, part))
        if (!weight->value.ref && join_item(joiner, NULL, weight, err) < 0)
            return -1;
    item_each (owner, ds_states(joiner->ds, part))
        item_each (state, owner)
            if (join_item(joiner, owner, state, err) < 0)
                return -1;
    return 0;
}

int ds_join_ranks(struct ds *ds, struct error *err)
{
    struct joiner joiner = {
        .ds = ds,
        .items = xcalloc((size_t)ds->tp_degree, sizeof *joiner.items),
        .shards = xcalloc((size_t)ds->tp_degree, sizeof *joiner.shards),
    };
    rules_read(&joiner.rules, ds->tp_info);
    int rc = 0;
    for (int rank = 0; rc == 0 && rank < ds->tp_degree; rank++)
        rc = join_tree(&joiner, ds->slices[rank].part, err);
    if (joiner.left_apart && !(ds->universal && !joiner.rules.usable))
        problems_add(
            ds->saved->problems, PROBLEM_NOTE, "%s, so each rank's part of %zu tensors is under extra/mp_rank_*",
            joiner.rules.usable
                ? "universal_checkpoint_info and the files at hand do not give every cut that tensor parallelism made"
                : "no file records how tensor parallelism cut the parameters (universal_checkpoint_info would)",
            joiner.left_apart);
    rules_free(&joiner.rules);
    free(joiner.items);
    free(joiner.shards);
    return rc;
}

/* A run on one tensor-parallel rank has the record too, and may be resumed on several. */
void ds_note_cuts(struct ds *ds)
{
    struct rules rules;
    rules_read(&rules, ds->tp_info);
    const struct item *states = saved_find(ds->saved, saved_find(ds->saved, ds->main->root, "optimizer"), "state");
    item_each (owner, rules.usable ? states : NULL) {
        struct parallel_cut cut = rules_cut(&rules, owner->name, ds->saved->values);
        owner->cut = owner->cut ? owner->cut : arena_copy(&ds->saved->arena, &cut, sizeof cut);
    }
    rules_free(&rules);
}

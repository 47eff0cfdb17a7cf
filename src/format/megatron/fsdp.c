/* fsdp_dtensor: an ordinary DCP of the state dict, with the live names. In place of groups, the optimizer has
 * `param_to_group_meta`, a copy of its group's options for each parameter. */
#include "format/megatron/megatron.h"
#include "model/groups.h"

/* A gated weight is saved as two, "<name>_w" and "<name>_v", but its options are under its own name. */
static struct value options_of(struct saved *saved, const struct item *table, const char *name)
{
    if (!saved_find(saved, table, name) && (text_has_suffix(name, "_w") || text_has_suffix(name, "_v")))
        name = arena_strndup(&saved->arena, name, strlen(name) - 2);
    return megatron_value(saved, table, name);
}

/* Returns the list of the members of the group that has these options, which is made if need be. */
static struct value members_with(struct megatron *megatron, struct value lists, struct value options)
{
    struct pickle *heap = megatron->saved->values;
    vec_each (known, &megatron->groups)
        if (value_equal(*known, options))
            return value_at(lists, (size_t)(known - megatron->groups.at));
    struct value members = value_new_list(heap, NULL, 0);
    vec_push(&megatron->groups, options);
    value_append(heap, lists, &members, 1);
    return members;
}

void fsdp_finish(struct megatron *megatron, struct part *part)
{
    struct saved *saved = megatron->saved;
    struct item *optimizer = saved_find(saved, megatron->root, "optimizer");
    struct item *table = saved_find(saved, optimizer, "param_to_group_meta");
    struct value lists = value_new_list(saved->values, NULL, 0);
    item_each (states, saved_find(saved, optimizer, "state")) {
        struct value options = options_of(saved, table, states->name);
        if (!value_is_dict(options) || !states->first || megatron->groups.count == MOST_GROUPS)
            continue;
        struct value name = value_new_string(saved->values, states->name);
        value_append(saved->values, members_with(megatron, lists, options), &name, 1);
        struct tensor *step = step_tensor(saved, value_get(options, "step"));
        if (step && !saved_find(saved, states, "step")) {
            saved_child(saved, states, "step")->tensor = step;
            saved->shares_step = saved->counts_in_ints = true;
        }
    }
    saved->groups = value_new_list(saved->values, NULL, 0);
    for (size_t g = 0; g < megatron->groups.count; g++) {
        struct value group = dict_with(saved->values, megatron->groups.at[g], "params", value_at(lists, g));
        value_append(saved->values, saved->groups, &group, 1);
    }
    saved->model_part = part;
    saved->model = saved_find(saved, megatron->root, "model");
    saved->optimizer = optimizer;
    saved->order_unreliable = true;
}

/* Megatron saves the options of its groups, but not their members. Those follow from the rules of its
 * _get_param_groups(): a parameter's group is told by whether it decays, whether it is an expert's, and whether it has
 * the decoupled learning rate. */
#include "model/groups.h"

#include "base/checked.h"
#include "format/megatron/megatron.h"

struct value groups_of(struct saved *saved, const struct item *optimizer)
{
    /* An object of torch_dist is a list of one, and each wrapper keeps its inner optimizer under "optimizer". */
    const struct item *item = saved_find(saved, optimizer, "0") ? optimizer->first : optimizer;
    while (saved_find(saved, item, "optimizer"))
        item = saved_find(saved, item, "optimizer");
    return megatron_value(saved, item, "param_groups");
}

/* Transformer Engine does not count steps in a group that is empty on the rank. */
static struct value without_step(struct pickle *heap, struct value group)
{
    return dict_with(heap, group, "step", (struct value){0});
}

void groups_add(struct megatron *megatron, struct value groups)
{
    struct pickle *heap = megatron->saved->values;
    for (size_t g = 0; g < value_length(groups) && megatron->groups.count < MOST_GROUPS; g++) {
        if (!value_is_dict(value_at(groups, g)))
            continue;
        struct value group = dict_with(heap, value_at(groups, g), "params", (struct value){0});
        struct value *same = NULL;
        vec_each (known, &megatron->groups)
            same = value_equal(without_step(heap, *known), without_step(heap, group)) ? known : same;
        if (!same)
            vec_push(&megatron->groups, group);
        else if (!value_is_set(value_get(*same, "step")))
            *same = group;
    }
}

void groups_collect(struct megatron *megatron, const struct item *optimizer)
{
    struct saved *saved = megatron->saved;
    int64_t number;
    item_each (link, optimizer)
        if (text_to_count(link->name, &number))
            groups_collect(megatron, link);
    groups_add(megatron, groups_of(saved, optimizer));
    /* The optimizer that is not distributed takes the count out of the states when it saves them as torch_dist. */
    const struct item *states = saved_find(saved, saved_find(saved, optimizer, "optimizer"), "state");
    if (!megatron->step.ref)
        megatron->step = megatron_value(saved, states, "common_step");
}

static bool is_of_experts(struct value group)
{
    return value_is_true(value_get(group, "is_expert_parallel"));
}

bool groups_are_of_experts(struct value groups)
{
    for (size_t g = 0; g < value_length(groups); g++)
        if (!is_of_experts(value_at(groups, g)))
            return false;
    return value_length(groups) > 0;
}

static bool skips_decay(struct value group)
{
    double factor;
    return value_number(value_get(group, "wd_mult"), &factor) && factor == 0;
}

/* From 0.16 on, the flag stays false, and only the group's own limits of the rate show it. */
static bool is_decoupled(struct value args, struct value group)
{
    struct value is_default = value_get(group, "default_config");
    return value_is_true(value_get(group, "is_decoupled_lr")) ||
           (value_is_set(is_default) && !value_is_true(is_default) &&
            value_equal(value_get(group, "max_lr"), megatron_arg(args, "decoupled_lr")));
}

static bool would_skip_decay(struct value args, struct value group, const struct parameter *parameter)
{
    static const char *const head_norms[] = {"*[qk]_layernorm.*", NULL};
    bool decays_head_norms = value_is_true(megatron_arg(args, "apply_wd_to_qk_layernorm")) ||
                             value_is_set(megatron_arg(args, "no_weight_decay_cond_type"));
    /* The releases that spare embeddings with an initialisation of their own are those without `default_config`. */
    bool spares_embeddings = value_is_set(megatron_arg(args, "embedding_init_method_std")) &&
                             !value_is_set(value_get(group, "default_config"));
    if (decays_head_norms && text_matches_any(parameter->name, head_norms))
        return false;
    return parameter->is_vector || text_has_suffix(parameter->name, ".bias") ||
           (spares_embeddings && strstr(parameter->name, "embedding"));
}

bool group_takes(const struct megatron *megatron, struct value group, const struct parameter *parameter)
{
    static const char *const ends[] = {"*word_embeddings.weight", "*output_layer.weight", NULL};
    bool splits_experts = false, splits_decay = false, splits_rate = false;
    vec_each (each, &megatron->groups) {
        splits_experts |= is_of_experts(*each);
        splits_decay |= skips_decay(*each);
        splits_rate |= is_decoupled(megatron->args, *each);
    }
    return is_of_experts(group) == (splits_experts && parameter->is_expert) &&
           skips_decay(group) == (splits_decay && would_skip_decay(megatron->args, group, parameter)) &&
           is_decoupled(megatron->args, group) == (splits_rate && text_matches_any(parameter->name, ends));
}

struct tensor *step_tensor(struct saved *saved, struct value count)
{
    double number;
    if (!value_number(count, &number) || !(number >= 0 && number < 0x1p62))
        return NULL;
    struct tensor *tensor = saved_new_tensor(saved, DT_INT64, &(struct shape){0});
    tensor_add_piece(tensor, &saved->arena, &(struct box){0}, source_of_constant(&(int64_t){(int64_t)number}, DT_INT64),
                     0);
    return tensor;
}

/* All groups step together. */
static void add_steps(struct megatron *megatron)
{
    struct saved *saved = megatron->saved;
    struct tensor *step = step_tensor(saved, megatron->step);
    vec_each (group, &megatron->groups)
        step = step ? step : step_tensor(saved, value_get(*group, "step"));
    vec_each (parameter, &megatron->parameters) {
        if (!step || !(*parameter)->has_states)
            continue;
        struct item *item = saved_child(saved, megatron->root,
                                        arena_format(&saved->arena, "optimizer.state.step.%s", (*parameter)->name));
        item->tensor = item->tensor ? item->tensor : step;
    }
}

/* Fills a list of names for each group. Returns a parameter that not exactly one group takes, or NULL. */
static const struct parameter *list_members(const struct megatron *megatron, struct value *lists)
{
    struct pickle *heap = megatron->saved->values;
    vec_each (parameter, &megatron->parameters) {
        size_t takers = 0;
        for (size_t g = 0; (*parameter)->has_states && g < megatron->groups.count; g++) {
            if (!group_takes(megatron, megatron->groups.at[g], *parameter))
                continue;
            struct value name = value_new_string(heap, (*parameter)->name);
            value_append(heap, lists[g], &name, 1);
            takers++;
        }
        if ((*parameter)->has_states && takers != 1)
            return *parameter;
    }
    return NULL;
}

static struct value groups_with_members(struct megatron *megatron)
{
    struct saved *saved = megatron->saved;
    size_t count = megatron->groups.count;
    struct value *lists = arena_alloc(&saved->arena, count, sizeof *lists);
    for (size_t g = 0; g < count; g++)
        lists[g] = value_new_list(saved->values, NULL, 0);
    const struct parameter *odd = count ? list_members(megatron, lists) : NULL;
    if (odd) {
        saved->lost_optimizer = true;
        problems_add(saved->problems, PROBLEM_NOTE,
                     "the run has groups of its own design, and nothing shows which of them has %s, so they list no "
                     "parameters; write the members into param_groups.json",
                     odd->name);
    }
    for (size_t g = 0; g < count; g++)
        lists[g] = dict_with(saved->values, megatron->groups.at[g], "params",
                             odd ? value_new_list(saved->values, NULL, 0) : lists[g]);
    return value_new_list(saved->values, lists, count);
}

void groups_finish(struct megatron *megatron, struct part *part)
{
    struct saved *saved = megatron->saved;
    add_steps(megatron);
    saved->model_part = part;
    saved->model = megatron->root;
    saved->groups = groups_with_members(megatron);
    item_each (item, megatron->root)
        if (megatron->groups.count || text_after(item->name, "optimizer.") || text_after(item->name, "chained_"))
            saved->optimizer = megatron->root;
    saved->shares_step = saved->counts_in_ints = saved->order_unreliable = true;
}

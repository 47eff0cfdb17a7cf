#include "overlay/initial.h"

#include <stdio.h>

#include "base/checked.h"
#include "tensor/cast.h"

static bool is_real_state(const struct entry *entry)
{
    return !text_is(entry->state, MASTER);
}

static const struct entry *first_state(const struct parameter *parameter, const struct snapshot *saved_in)
{
    vec_each (state, &parameter->states)
        if (is_real_state(*state) && (!saved_in || catalog_find(saved_in->catalog, (*state)->path)))
            return *state;
    return NULL;
}

/* The one with the most states is the least likely to have had some removed. */
static void consider(const struct parameter **best, const struct parameter *parameter)
{
    if (!*best || parameter->states.count > (*best)->states.count)
        *best = parameter;
}

/* Groups are alike if they have the same options, switched on alike. A value on which they differ becomes null. */
static json_t *merge_groups(const json_t *groups)
{
    json_t *merged = json_copy(json_array_get(groups, 0)), *group, *value;
    const char *option;
    size_t g;
    bool alike = true;
    json_array_foreach (groups, g, group) {
        alike &= json_object_size(group) == json_object_size(merged);
        json_object_foreach (group, option, value) {
            const json_t *first = json_array_get(groups, 0);
            alike &= json_object_get(merged, option) &&
                     (option_is_on(group, option) == option_is_on(first, option) || text_is(option, "weight_decay"));
            if (alike && !json_equal(value, json_object_get(first, option)) && !text_is(option, "momentum") &&
                !text_is(option, "dampening"))
                json_object_set_new(merged, option, json_null());
        }
    }
    if (!alike)
        json_decref(merged);
    return alike ? merged : NULL;
}

void find_exemplars(struct snapshot *snapshot)
{
    snapshot->any_group = merge_groups(snapshot->groups);
    size_t groups = json_array_size(snapshot->groups);
    snapshot->exemplars = arena_alloc(&snapshot->arena, groups + 1, sizeof *snapshot->exemplars);
    vec_each (each, &snapshot->parameters) {
        const struct entry *state = first_state(*each, NULL);
        const size_t places[] = {(*each)->group_number, groups};
        for (size_t i = 0; state && i < COUNT_OF(places); i++)
            consider(strchr(state->state, '.') ? &snapshot->exemplars[places[i]].fused
                                               : &snapshot->exemplars[places[i]].plain,
                     *each);
        snapshot->has_masters |= parameter_state(*each, MASTER) != NULL;
    }
}

static bool rule_fits(const struct state_rule *rule, const struct entry *state, const struct shape *parameter)
{
    if (!rule || !parameter || !state_is_known(state->state))
        return rule != NULL;
    enum state_form form = state_form_of(state->state, &state->tensor->shape, parameter);
    return form == rule->form || (form == FORM_UNKNOWN && rule->form == FORM_ROWS) || parameter->ndim < 2;
}

/* `whole`: the sibling must also have every state that this optimizer always makes. */
static bool fits_states(const struct optimizer_kind *kind, const struct parameter *sibling, bool whole)
{
    size_t required = 0, found = 0;
    for (const struct state_rule *rule = kind->states; rule < kind->states + MOST_RULES && rule->name; rule++)
        required += !rule->only_if && !rule->axes && !rule->optional && !text_is(rule->name, "step");
    vec_each (each, &sibling->states) {
        const struct state_rule *rule = optimizer_rule(kind, (*each)->state);
        if (is_real_state(*each) && !rule_fits(rule, *each, parameter_shape(sibling)))
            return false;
        found += rule && !rule->only_if && !rule->axes && !rule->optional && !text_is(rule->name, "step");
    }
    return !whole || found == required;
}

static bool is_table(const struct parameter *parameter)
{
    const struct entry *state = first_state(parameter, NULL);
    return state ? strchr(state->state, '.') != NULL
                 : strstr(parameter->fqn, "embedding_bags.") || strstr(parameter->fqn, "embeddings.");
}

/* What is known of one parameter's optimizer. */
struct evidence {
    const json_t *group;
    const struct parameter *sibling;
    bool sibling_is_near; /* in the same group, so surely of the same optimizer */
    bool sibling_is_saved;
};

static struct evidence evidence_for(const struct snapshot *snapshot, const struct parameter *parameter)
{
    size_t groups = json_array_size(snapshot->groups);
    const struct exemplars *near = &snapshot->exemplars[parameter->group_number], *any = &snapshot->exemplars[groups];
    struct evidence evidence = {parameter->group ? parameter->group : snapshot->any_group};
    if (any->fused && is_table(parameter))
        evidence.sibling = first_state(parameter, snapshot) ? parameter : any->fused;
    else
        evidence.sibling = near->plain ? near->plain : any->plain;
    evidence.sibling_is_near = evidence.sibling && (!parameter->group || evidence.sibling->group == evidence.group ||
                                                    evidence.sibling == any->fused);
    evidence.sibling_is_saved = evidence.sibling && first_state(evidence.sibling, snapshot);
    return evidence;
}

/* A set of kinds, one bit each. The states of siblings count first, and the group's options second. */
static uint64_t candidates(const struct evidence *evidence)
{
    uint64_t by_states = 0, by_group = 0;
    for (size_t i = 0; i < OPTIMIZER_COUNT; i++) {
        by_states |=
            (uint64_t)(evidence->sibling && fits_states(&OPTIMIZERS[i], evidence->sibling, evidence->sibling_is_saved))
            << i;
        by_group |= (uint64_t)optimizer_fits_group(&OPTIMIZERS[i], evidence->group) << i;
        if (OPTIMIZERS[i].refusal && by_group >> i)
            return (uint64_t)1 << i;
    }
    if (by_states & by_group)
        return by_states & by_group;
    return evidence->sibling_is_near ? by_states : by_group;
}

struct planner {
    const struct snapshot *snapshot;
    const struct parameter *parameter;
    const struct evidence *evidence;
    const struct shape *shape;
    bool has_master;
};

static const struct entry *sibling_state(const struct planner *planner, const char *name)
{
    const struct parameter *sibling = planner->evidence->sibling;
    for (size_t i = 0; sibling && i < sibling->states.count; i++)
        if (text_is(text_last(sibling->states.at[i]->state, '.'), name))
            return sibling->states.at[i];
    return NULL;
}

static bool applies(const struct planner *planner, const struct state_rule *rule)
{
    const json_t *group = planner->evidence->group;
    if (rule->axes && (rule->axes == 2) != (planner->shape->ndim >= 2))
        return false;
    if (rule->only_if && json_object_get(group, rule->only_if))
        return option_is_on(group, rule->only_if);
    if (text_is(rule->name, "step") && planner->evidence->sibling_is_near && planner->evidence->sibling_is_saved)
        return sibling_state(planner, rule->name); /* some optimizers keep it in the group */
    if (text_is(rule->name, "iter")) /* global weight decay needs it, and older releases did not save it */
        return sibling_state(planner, rule->name) ||
               (sibling_state(planner, "prev_iter") && !sibling_state(planner, "row_counter")) ||
               (planner->snapshot->chosen && planner->snapshot->chosen->fused &&
                planner->evidence->sibling == planner->parameter);
    return !(rule->only_if || rule->optional) || sibling_state(planner, rule->name);
}

/* A sibling whose state differs in dtype from its weight shows that this optimizer has a dtype of its own. */
static enum dtype dtype_for(const struct planner *planner, const struct state_rule *rule, bool *is_number)
{
    const struct entry *like = sibling_state(planner, rule->name),
                       *its_weight = like ? planner->evidence->sibling->weight : NULL;
    const struct entry *master = parameter_state(planner->parameter, MASTER), *weight = planner->parameter->weight;
    *is_number = like ? like->is_number : rule->type == TYPE_NUMBER;
    if (like && (rule->type != TYPE_PARAMETER || !its_weight || its_weight->tensor->dtype != like->tensor->dtype ||
                 planner->has_master))
        return like->tensor->dtype;
    if (rule->type != TYPE_PARAMETER)
        return rule->type == TYPE_FLOAT32 ? DT_FLOAT32 : DT_INT64;
    return master ? master->tensor->dtype : planner->has_master || !weight ? DT_FLOAT32 : weight->tensor->dtype;
}

/* TorchRec names a table's states after the table: <...>.<table>.weight. */
static void name_state(const struct planner *planner, const struct optimizer_kind *kind, const char *name,
                       struct initial_state *state)
{
    const char *fqn = planner->parameter->fqn, *end = strrchr(fqn, '.'),
               *start = end ? memrchr(fqn, '.', (size_t)(end - fqn)) : NULL;
    const struct entry *own = first_state(planner->parameter, NULL);
    start = own ? own->state : start ? start + 1 : fqn;
    end = own ? text_last(own->state, '.') : end ? end + 1 : fqn;
    snprintf(state->name, sizeof state->name, "%.*s%s", kind->fused ? (int)(end - start) : 0, start, name);
}

/* A table cut into k column shards has k row-wise states, end to end. */
static int64_t column_shards(const struct entry *weight)
{
    struct error ignored;
    int64_t count = 0;
    if (weight && weight->stored_id && weight->tensor->shape.ndim == 2 && tensor_pieces(weight->tensor, &ignored) == 0)
        vec_each (piece, &weight->tensor->pieces)
            count += piece->copy == 0 && piece->start[0] == 0 && piece_count(piece, 2) > 0;
    return max_i64(count, 1);
}

static int plan_state(const struct planner *planner, const struct optimizer_kind *kind, const struct state_rule *rule,
                      struct initial_state *state, struct error *err)
{
    const struct parameter *parameter = planner->parameter;
    const json_t *group = planner->evidence->group;
    double initial = rule->initial;
    int axes[MAX_AXES];
    if (!state_shape(rule->form, planner->shape, &state->shape, axes))
        return fail(err, EINVAL, "%s: has too few axes for %s", parameter->fqn, kind->name);
    if (rule->form == FORM_PER_SHARD)
        state->shape.dim[0] = parameter->weight ? max_i64(parameter->weight->shards, 1) : 1;
    if (rule->form == FORM_ROWS && kind->fused)
        state->shape.dim[0] *= column_shards(parameter->weight);
    if (rule->initial_option && !json_to_number(json_object_get(group, rule->initial_option), &initial))
        return fail(err, EINVAL,
                    "%s: its %s starts at its group's '%s', which is not known; put it in a group that has it, in "
                    "param_groups.json",
                    parameter->fqn, rule->name, rule->initial_option);
    state->dtype = dtype_for(planner, rule, &state->is_number);
    if (!cast_from_double(state->value, state->dtype, initial) ||
        (rule->type == TYPE_PARAMETER && !cast_is_target(dtype_part(state->dtype))))
        return fail(err, EINVAL, "%s: is %s, which no optimizer trains", parameter->fqn, dtype_name(state->dtype));
    if (state->dtype != dtype_part(state->dtype)) /* torch starts both halves of a complex state alike */
        memcpy(state->value + dtype_size(state->dtype) / 2, state->value, dtype_size(state->dtype) / 2);
    if (rule->inexact_if && option_is_on(group, rule->inexact_if))
        state->inexact = "with dampening, a fresh SGD's first step sets its buffer to the gradient, which no saved "
                         "tensor reproduces";
    const char *format = json_get_text(planner->snapshot->catalog->facts, "format");
    if (text_is(rule->name, "step") && planner->evidence->sibling_is_saved && text_after(format, "deepspeed") &&
        planner->snapshot->has_masters)
        state->inexact = "ZeRO keeps one step for a whole group, so this parameter cannot start at step 0";
    return 0;
}

static int plan_kind(const struct planner *planner, const struct optimizer_kind *kind, bool only_iter,
                     initial_states *plan, struct error *err)
{
    if (kind->refusal)
        return fail(err, EINVAL, "%s: cannot be primed: %s", planner->parameter->fqn, kind->refusal);
    for (const struct state_rule *rule = kind->states; rule < kind->states + MOST_RULES && rule->name; rule++) {
        struct initial_state state;
        memset(&state, 0, sizeof state); /* plans are compared as bytes */
        name_state(planner, kind, rule->name, &state);
        if (!applies(planner, rule) || parameter_state(planner->parameter, state.name) ||
            (only_iter && rule->form != FORM_PER_SHARD))
            continue;
        if (plan_state(planner, kind, rule, &state, err) < 0)
            return -1;
        vec_push(plan, state);
    }
    return 0;
}

static int unknown_optimizer(const struct parameter *parameter, struct error *err)
{
    return fail(err, EINVAL, "%s: the checkpoint does not show which optimizer it has; name it with --optimizer",
                parameter->fqn);
}

/* Several optimizers may fit, as Adam and AdamW do. That is no guess if all would start with the same states. */
static int plan_candidates(const struct planner *planner, uint64_t kinds, bool only_iter, initial_states *plan,
                           struct error *err)
{
    initial_states other = {0};
    int rc = kinds ? 0 : unknown_optimizer(planner->parameter, err);
    for (bool first = true; rc == 0 && kinds; kinds &= kinds - 1, first = false) {
        other.count = 0;
        rc = plan_kind(planner, &OPTIMIZERS[__builtin_ctzll(kinds)], only_iter, first ? plan : &other, err);
        if (rc == 0 && !first &&
            (other.count != plan->count ||
             (other.count && memcmp(other.at, plan->at, other.count * sizeof *other.at) != 0)))
            rc = unknown_optimizer(planner->parameter, err);
    }
    vec_free(&other);
    return rc;
}

int plan_missing(const struct snapshot *snapshot, const struct parameter *parameter, bool asked, initial_states *plan,
                 struct error *err)
{
    /* Partly saved state is damage, and made-up values would hide it. */
    const struct entry *saved = first_state(parameter, snapshot);
    if (saved ? !strchr(saved->state, '.') : !asked && !parameter->group && !first_state(parameter, NULL))
        return 0;
    struct evidence evidence = evidence_for(snapshot, parameter);
    struct planner planner = {snapshot, parameter, &evidence, parameter_shape(parameter), snapshot->has_masters};
    uint64_t kinds = candidates(&evidence),
             chosen = snapshot->chosen ? (uint64_t)1 << (snapshot->chosen - OPTIMIZERS) : 0;
    if (saved && (!planner.shape || !kinds))
        return 0;
    if (!saved && catalog_fact(snapshot->catalog, "lost_optimizer"))
        return fail(err, EIO,
                    "%s: its state may have been lost rather than never made, so it is not primed; see problems.txt",
                    parameter->fqn);
    if (!planner.shape)
        return fail(err, EINVAL, "%s: nothing gives its shape%s", parameter->fqn,
                    fqn_is_id(parameter->fqn) ? "; name the ids with --names" : "");
    if (chosen && !saved && evidence.sibling_is_near && evidence.sibling_is_saved &&
        !fits_states(snapshot->chosen, evidence.sibling, true))
        return fail(err, EINVAL, "%s: the states saved for %s are not those of --optimizer %s", parameter->fqn,
                    evidence.sibling->fqn, snapshot->chosen->name);
    int rc = plan_candidates(&planner, chosen && !saved ? chosen : kinds, saved != NULL, plan, err);
    if (rc < 0)
        plan->count = 0;
    if (rc == 0 && !saved && planner.has_master && parameter->weight && !parameter_state(parameter, MASTER))
        vec_push(plan, (struct initial_state){MASTER, DT_FLOAT32, *planner.shape, .is_master = true});
    return rc;
}

void describe_optimizers(const struct snapshot *snapshot, struct buffer *out)
{
    VEC(uint64_t) seen = {0};
    size_t groups = json_array_size(snapshot->groups);
    for (size_t i = 0; i < (groups ? groups : 1) + 1; i++) {
        const struct exemplars *any = &snapshot->exemplars[groups];
        bool last = i == (groups ? groups : 1);
        struct evidence evidence = {last ? NULL : json_array_get(snapshot->groups, i),
                                    last ? any->fused : snapshot->exemplars[i].plain, true, true};
        evidence.sibling_is_near = evidence.sibling;
        uint64_t kinds = candidates(&evidence);
        vec_each (earlier, &seen)
            kinds = kinds & *earlier ? 0 : kinds;
        if (!kinds || __builtin_popcountll(kinds) > 3) /* so many say nothing */
            continue;
        vec_push(&seen, kinds);
        for (const char *separator = out->length ? "+" : ""; kinds; kinds &= kinds - 1, separator = "|")
            buffer_printf(out, "%s%s", separator, OPTIMIZERS[__builtin_ctzll(kinds)].name);
    }
    vec_free(&seen);
}

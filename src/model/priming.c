#include "model/priming.h"

#include <stdio.h>

#include "base/checked.h"
#include "model/builder.h"
#include "model/groups.h"
#include "tensor/cast.h"
#include "tensor/derive.h"

static bool is_real_state(const struct entry *entry)
{
    return !text_is(entry->state, MASTER);
}

/* The first state that is no master; with `only_saved`, the first such that the checkpoint has. */
static const struct entry *first_state(const struct param *param, bool only_saved)
{
    for (size_t i = 0; i < param->state_count; i++)
        if (is_real_state(param->states[i]) && (!only_saved || param->states[i]->stored))
            return param->states[i];
    return NULL;
}

/* The last exemplars are those of the whole model, which also serve the parameters that are in no group. */
static struct exemplars *exemplars_of(const struct model *model, int64_t group)
{
    return &model->exemplars[group == NONE ? model->groups.count : (size_t)group];
}

/* The place among the exemplars of a group for which this parameter competes; NULL if it has no state. */
static int64_t *exemplar_place(const struct model *model, const struct param *param, int64_t group)
{
    const struct entry *state = first_state(param, false);
    if (!state)
        return NULL;
    return strchr(state->state, '.') ? &exemplars_of(model, group)->fused : &exemplars_of(model, group)->plain;
}

/* The parameter with the most states is the least likely to have had some removed. */
static bool is_better_exemplar(const struct model *model, const struct param *param, const int64_t *place)
{
    return place && (*place == NONE || param->state_count > model_param_at(model, *place)->state_count);
}

static bool groups_are_alike(const struct model *model)
{
    struct value first = group_options(model, 0);
    for (size_t g = 1; g < model->groups.count; g++) {
        struct value group = model->groups.at[g].options;
        if (value_length(group) != value_length(first))
            return false;
        for (size_t i = 0; i < value_length(group); i++) {
            const char *name = value_string(value_key(group, i));
            if (name && (!group_has_option(first, name) ||
                         (option_is_on(group, name) != option_is_on(first, name) && !text_is(name, "weight_decay"))))
                return false;
        }
    }
    return true;
}

static void find_exemplars(struct model *model)
{
    param_list params = {0};
    free(model->exemplars);
    model->exemplars = xcalloc(model->groups.count + 1, sizeof *model->exemplars);
    for (size_t g = 0; g <= model->groups.count; g++)
        model->exemplars[g] = (struct exemplars){.plain = NONE, .fused = NONE};
    model->groups_alike = groups_are_alike(model);
    model_optimized(model, &params);
    vec_each (param, &params) {
        int64_t *places[] = {exemplar_place(model, *param, (*param)->group), exemplar_place(model, *param, NONE)};
        for (size_t i = 0; i < COUNT_OF(places); i++)
            if (is_better_exemplar(model, *param, places[i]))
                *places[i] = (*param)->number;
    }
    vec_free(&params);
}

static bool rule_fits(const struct state_rule *rule, const struct entry *state, const struct shape *parameter)
{
    if (!rule || !parameter || !state_is_known(state->state))
        return rule != NULL;
    enum state_form form = state_form_of(state->state, &state->tensor->shape, parameter);
    return form == rule->form || (form == FORM_UNKNOWN && rule->form == FORM_ROWS) || parameter->ndim < 2;
}

/* `whole`: the sibling must also have every state that this optimizer always makes. */
static bool fits_states(const struct optimizer_kind *kind, const struct param *sibling, bool whole)
{
    size_t required = 0, found = 0;
    for (const struct state_rule *rule = kind->states; rule < kind->states + MOST_RULES && rule->name; rule++)
        required += !rule->only_if && !rule->axes && !rule->optional && !text_is(rule->name, "step");
    for (size_t i = 0; i < sibling->state_count; i++) {
        const struct entry *state = sibling->states[i];
        const struct state_rule *rule = optimizer_rule(kind, state->state);
        if (is_real_state(state) && !rule_fits(rule, state, sibling->shape))
            return false;
        found += rule && !rule->only_if && !rule->axes && !rule->optional && !text_is(rule->name, "step");
    }
    return !whole || found == required;
}

static bool is_table(const struct param *param)
{
    const struct entry *state = first_state(param, false);
    return state ? strchr(state->state, '.') != NULL
                 : strstr(param->fqn, "embedding_bags.") || strstr(param->fqn, "embeddings.");
}

/* What is known of one parameter's optimizer. */
struct evidence {
    struct value group;
    const struct param *sibling;
    bool sibling_is_near; /* in the same group, so surely of the same optimizer */
    bool sibling_is_saved;
};

static struct evidence evidence_for(const struct model *model, const struct param *param, struct value new_group)
{
    const struct exemplars *near = exemplars_of(model, param->group), *any = exemplars_of(model, NONE);
    struct evidence evidence = {.group = group_options(model, param->group)};
    if (param->group == NONE && (value_is_set(new_group) || model->groups_alike))
        evidence.group = value_is_set(new_group) ? new_group : group_options(model, 0);
    if (any->fused != NONE && is_table(param))
        evidence.sibling = first_state(param, true) ? param : model_param_at(model, any->fused);
    else
        evidence.sibling = model_param_at(model, near->plain != NONE ? near->plain : any->plain);
    evidence.sibling_is_near = evidence.sibling && (param->group == NONE || evidence.sibling->group == param->group ||
                                                    evidence.sibling->number == any->fused);
    evidence.sibling_is_saved = evidence.sibling && first_state(evidence.sibling, true);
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
    const struct model *model;
    const struct param *param;
    const struct evidence *evidence;
};

static const struct entry *sibling_state(const struct planner *planner, const char *name)
{
    const struct param *sibling = planner->evidence->sibling;
    for (size_t i = 0; sibling && i < sibling->state_count; i++)
        if (text_is(text_last(sibling->states[i]->state, '.'), name))
            return sibling->states[i];
    return NULL;
}

static bool applies(const struct planner *planner, const struct state_rule *rule)
{
    struct value group = planner->evidence->group;
    if (rule->axes && (rule->axes == 2) != (planner->param->shape->ndim >= 2))
        return false;
    if (rule->only_if && group_has_option(group, rule->only_if))
        return option_is_on(group, rule->only_if);
    if (text_is(rule->name, "step") && planner->evidence->sibling_is_near && planner->evidence->sibling_is_saved)
        return sibling_state(planner, rule->name); /* some optimizers keep it in the group */
    if (text_is(rule->name, "iter")) /* global weight decay needs it, and older releases did not save it */
        return sibling_state(planner, rule->name) ||
               (sibling_state(planner, "prev_iter") && !sibling_state(planner, "row_counter")) ||
               (planner->model->chosen && planner->model->chosen->fused &&
                planner->evidence->sibling == planner->param);
    return !(rule->only_if || rule->optional) || sibling_state(planner, rule->name);
}

/* A sibling whose state differs in dtype from its weight shows that this optimizer has a dtype of its own. */
static enum dtype dtype_for(const struct planner *planner, const struct state_rule *rule, bool *is_number)
{
    const struct entry *like = sibling_state(planner, rule->name),
                       *its_weight = like ? planner->evidence->sibling->weight : NULL;
    const struct entry *master = param_state(planner->param, MASTER), *weight = planner->param->weight;
    *is_number = like ? like->is_number : rule->type == TYPE_NUMBER;
    if (like && (rule->type != TYPE_PARAMETER || !its_weight || its_weight->tensor->dtype != like->tensor->dtype ||
                 planner->model->master_count))
        return like->tensor->dtype;
    if (rule->type != TYPE_PARAMETER)
        return rule->type == TYPE_FLOAT32 ? DT_FLOAT32 : DT_INT64;
    return master                                    ? master->tensor->dtype
           : planner->model->master_count || !weight ? DT_FLOAT32
                                                     : weight->tensor->dtype;
}

/* TorchRec names a table's states after the table: <...>.<table>.weight. */
static void name_state(const struct planner *planner, const struct optimizer_kind *kind, const char *name,
                       struct initial_state *state)
{
    const char *fqn = planner->param->fqn, *end = strrchr(fqn, '.'),
               *start = end ? memrchr(fqn, '.', (size_t)(end - fqn)) : NULL;
    const struct entry *own = first_state(planner->param, false);
    start = own ? own->state : start ? start + 1 : fqn;
    end = own ? text_last(own->state, '.') : end ? end + 1 : fqn;
    snprintf(state->name, sizeof state->name, "%.*s%s", kind->fused ? (int)(end - start) : 0, start, name);
}

/* A table cut into k column shards has k row-wise states, end to end. */
static int64_t column_shards(const struct entry *weight)
{
    struct error ignored;
    int64_t count = 0;
    if (weight && weight->stored->shape.ndim == 2 && tensor_pieces(weight->stored, &ignored) == 0)
        vec_each (piece, &weight->stored->pieces)
            count += piece->copy == 0 && piece->start[0] == 0 && piece_count(piece, 2) > 0;
    return max_i64(count, 1);
}

/* A parameter in no group may take an option from the groups only if they all agree on it. */
static bool find_option(const struct planner *planner, const char *name, double *number)
{
    struct value option = value_get(planner->evidence->group, name);
    for (size_t g = 0; planner->param->group == NONE && g < planner->model->groups.count; g++)
        if (!value_equal(option, value_get(planner->model->groups.at[g].options, name)))
            return false;
    return value_number(option, number);
}

static int plan_state(const struct planner *planner, const struct optimizer_kind *kind, const struct state_rule *rule,
                      struct initial_state *state, struct error *err)
{
    const struct param *param = planner->param;
    struct value group = planner->evidence->group;
    double initial = rule->initial;
    int8_t axes[MAX_AXES];
    if (!state_shape(rule->form, planner->param->shape, &state->shape, axes))
        return fail(err, EINVAL, "%s: has too few axes for %s", param->fqn, kind->name);
    if (rule->form == FORM_PER_SHARD)
        state->shape.dim[0] = param->weight ? max_i64(param->weight->shards, 1) : 1;
    if (rule->form == FORM_ROWS && kind->fused)
        state->shape.dim[0] *= column_shards(param->weight);
    if (rule->initial_option && !find_option(planner, rule->initial_option, &initial))
        return fail(err, EINVAL,
                    "%s: its %s starts at its group's '%s', which is not known; put it in a group that has it, in "
                    "param_groups.json",
                    param->fqn, rule->name, rule->initial_option);
    state->dtype = dtype_for(planner, rule, &state->is_number);
    if (!cast_from_double(state->value, state->dtype, initial) ||
        (rule->type == TYPE_PARAMETER && !cast_is_target(dtype_part(state->dtype))))
        return fail(err, EINVAL, "%s: is %s, which no optimizer trains", param->fqn, dtype_name(state->dtype));
    if (state->dtype != dtype_part(state->dtype)) /* torch starts both halves of a complex state alike */
        memcpy(state->value + dtype_size(state->dtype) / 2, state->value, dtype_size(state->dtype) / 2);
    if (rule->inexact_if && option_is_on(group, rule->inexact_if))
        state->inexact = "with dampening, a fresh SGD's first step sets its buffer to the gradient, which no saved "
                         "tensor reproduces";
    if (text_is(rule->name, "step") && planner->evidence->sibling_is_saved &&
        planner->model->from->traits.shares_step && planner->model->master_count)
        state->inexact = "ZeRO keeps one step for a whole group, so this parameter cannot start at step 0";
    return 0;
}

static int plan_kind(const struct planner *planner, const struct optimizer_kind *kind, bool only_iter,
                     initial_states *plan, struct error *err)
{
    if (kind->refusal)
        return fail(err, EINVAL, "%s: cannot be primed: %s", planner->param->fqn, kind->refusal);
    for (const struct state_rule *rule = kind->states; rule < kind->states + MOST_RULES && rule->name; rule++) {
        struct initial_state state;
        memset(&state, 0, sizeof state); /* plans are compared as bytes */
        name_state(planner, kind, rule->name, &state);
        if (!applies(planner, rule) || param_state(planner->param, state.name) ||
            (only_iter && rule->form != FORM_PER_SHARD))
            continue;
        if (plan_state(planner, kind, rule, &state, err) < 0)
            return -1;
        vec_push(plan, state);
    }
    return 0;
}

static int unknown_optimizer(const struct param *param, struct error *err)
{
    return fail(err, EINVAL, "%s: the checkpoint does not show which optimizer it has; name it with --optimizer",
                param->fqn);
}

/* Several optimizers may fit, as Adam and AdamW do. That is no guess if all would start with the same states. */
static int plan_candidates(const struct planner *planner, uint64_t kinds, bool only_iter, initial_states *plan,
                           struct error *err)
{
    initial_states other = {0};
    int rc = kinds ? 0 : unknown_optimizer(planner->param, err);
    for (bool first = true; rc == 0 && kinds; kinds &= kinds - 1, first = false) {
        other.count = 0;
        rc = plan_kind(planner, &OPTIMIZERS[__builtin_ctzll(kinds)], only_iter, first ? plan : &other, err);
        if (rc == 0 && !first &&
            (other.count != plan->count ||
             (other.count && memcmp(other.at, plan->at, other.count * sizeof *other.at) != 0)))
            rc = unknown_optimizer(planner->param, err);
    }
    vec_free(&other);
    return rc;
}

int plan_missing(const struct model *model, const struct param *param, const struct asking *asked, initial_states *plan,
                 struct error *err)
{
    /* Partly saved state is damage, and made-up values would hide it. */
    const struct entry *saved = first_state(param, true);
    if (saved ? !strchr(saved->state, '.') : !asked && param->group == NONE && !first_state(param, false))
        return 0;
    struct evidence evidence = evidence_for(model, param, asked ? asked->new_group : (struct value){0});
    struct planner planner = {.model = model, .param = param, .evidence = &evidence};
    uint64_t kinds = candidates(&evidence), chosen = model->chosen ? (uint64_t)1 << (model->chosen - OPTIMIZERS) : 0;
    if (saved && (!param->shape || !kinds))
        return 0;
    if (!saved && model->from->traits.lost_states)
        return fail(err, EIO,
                    "%s: its state may have been lost rather than never made, so it is not primed; see problems.txt",
                    param->fqn);
    if (!param->shape)
        return fail(err, EINVAL, "%s: nothing gives its shape%s", param->fqn,
                    fqn_is_id(param->fqn) ? "; name the ids with --names" : "");
    if (chosen && !saved && evidence.sibling_is_near && evidence.sibling_is_saved &&
        !fits_states(model->chosen, evidence.sibling, true))
        return fail(err, EINVAL, "%s: the states saved for %s are not those of --optimizer %s", param->fqn,
                    evidence.sibling->fqn, model->chosen->name);
    if (plan_candidates(&planner, chosen && !saved ? chosen : kinds, saved != NULL, plan, err) < 0) {
        plan->count = 0;
        return -1;
    }
    if (!saved && model->master_count && param->weight && !param_state(param, MASTER))
        vec_push(plan, (struct initial_state){
                           .name = MASTER, .dtype = DT_FLOAT32, .shape = *param->shape, .is_master = true});
    return 0;
}

static void list_missing(struct builder *builder, const struct param *param)
{
    initial_states plan = {0};
    struct error err;
    bool failed = plan_missing(builder->model, param, NULL, &plan, &err) < 0;
    if (failed || plan.count || param->missing_count || param->unplannable) {
        struct param *copy = builder_copy_param(builder, param, plan.count);
        copy->unplannable = failed ? arena_strdup(builder->arena, err.text) : NULL;
        copy->missing_count = 0;
        vec_each (state, &plan) {
            struct entry *entry = builder_new_state(builder, param, state->name);
            entry->tensor = tensor_constant(builder->arena, state->dtype, &state->shape, state->value);
            entry->origin = ORIGIN_MISSING;
            entry->is_number = state->is_number;
            entry_relate(entry, param->shape);
            copy->states[copy->state_count + copy->missing_count++] = entry;
        }
        builder_put_param(builder, copy->number, copy);
    }
    vec_free(&plan);
}

/* Whether the change to a parameter alters what the missing states of others are planned from. A new value does not. */
static bool changes_evidence(const struct builder *builder, int64_t number)
{
    const struct model *model = builder->model;
    const struct param *before = model_param_at(builder->base, number), *after = model_param_at(model, number);
    if (before->state_count == after->state_count && before->group == after->group)
        return false;
    const int64_t groups[] = {before->group, after->group, NONE};
    for (size_t i = 0; i < COUNT_OF(groups); i++) {
        const struct exemplars *exemplars = exemplars_of(model, groups[i]);
        if (exemplars->plain == number || exemplars->fused == number ||
            is_better_exemplar(model, after, exemplar_place(model, after, groups[i])))
            return true;
    }
    return false;
}

void builder_plan_missing(struct builder *builder, bool of_all)
{
    size_t touched = builder->touched.count;
    of_all |= !builder->model->master_count != !builder->base->master_count;
    for (size_t i = 0; i < touched && !of_all; i++)
        of_all = changes_evidence(builder, builder->touched.at[i]);
    if (!of_all) {
        for (size_t i = 0; i < touched; i++)
            list_missing(builder, model_param_at(builder->model, builder->touched.at[i]));
        return;
    }
    find_exemplars(builder->model);
    model_each_param(param, builder->model) list_missing(builder, param);
}

bool model_shows_optimizer(const struct model *model)
{
    return model->groups.count || exemplars_of(model, NONE)->plain != NONE;
}

/* Appends the kinds that one piece of evidence shows, unless they were named already or are too many to tell much. */
static void describe_kinds(struct value group, const struct param *sibling, uint64_t *seen, struct buffer *out)
{
    enum { MOST_NAMED = 3 };
    struct evidence evidence = {
        .group = group, .sibling = sibling, .sibling_is_near = sibling, .sibling_is_saved = true};
    uint64_t kinds = candidates(&evidence);
    if (kinds & *seen || __builtin_popcountll(kinds) > MOST_NAMED)
        return;
    *seen |= kinds;
    for (const char *separator = out->length ? "+" : ""; kinds; kinds &= kinds - 1, separator = "|")
        buffer_printf(out, "%s%s", separator, OPTIMIZERS[__builtin_ctzll(kinds)].name);
}

void describe_optimizers(const struct model *model, struct buffer *out)
{
    uint64_t seen = 0;
    for (size_t g = 0; g == 0 || g < model->groups.count; g++)
        describe_kinds(group_options(model, (int64_t)g), model_param_at(model, model->exemplars[g].plain), &seen, out);
    describe_kinds((struct value){0}, model_param_at(model, exemplars_of(model, NONE)->fused), &seen, out);
}

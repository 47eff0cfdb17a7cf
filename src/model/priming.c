#include "model/priming.h"

#include <stdio.h>

#include "base/checked.h"
#include "model/builder.h"
#include "model/evidence.h"
#include "tensor/cast.h"
#include "tensor/derive.h"

struct planner {
    const struct model *model;
    const struct param *param;
    const struct evidence *evidence;
    bool wants_iter; /* The user asks for `iter` even if only some releases of FBGEMM save it. */
};

static const struct entry *sibling_state(const struct planner *planner, const char *name)
{
    return state_called(planner->evidence->sibling, name);
}

/* Global weight decay and row-wise RMSprop need `iter`, although older releases did not save it. Adam, LAMB and the
 * counter mode also go by it, and their loaders may or may not ask for it. */
static bool has_iter(const struct planner *planner, const struct optimizer_kind *kind)
{
    bool has_prev_iter = sibling_state(planner, "prev_iter");
    return sibling_state(planner, "iter") || (has_prev_iter && !sibling_state(planner, "row_counter")) ||
           (planner->wants_iter && (has_prev_iter || optimizer_rule(kind, ".exp_avg_sq")));
}

static bool applies(const struct planner *planner, const struct optimizer_kind *kind, const struct state_rule *rule)
{
    struct value group = planner->evidence->group;
    if (rule->axes && (rule->axes == 2) != (planner->param->shape->ndim >= 2))
        return false;
    if (rule->only_if && group_has_option(group, rule->only_if))
        return option_is_on(group, rule->only_if);
    if (text_is(rule->name, "step") && planner->evidence->sibling_is_near && planner->evidence->sibling_is_saved)
        return sibling_state(planner, rule->name); /* some optimizers keep it in the group */
    if (rule->form == FORM_PER_SHARD)
        return has_iter(planner, kind);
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

/* Every group gets the constructor's value unless it has its own, and nothing records which groups do. The first is
 * the likeliest to have the constructor's. Returns whether all the groups of the parameter's optimizer agree. */
static bool find_constructor_option(const struct planner *planner, const char *name, double *number)
{
    const struct groups *groups = &planner->model->groups;
    int64_t own = planner->param->group;
    bool agree = true;
    for (size_t g = groups->count; own != NONE && g-- > 0;) {
        double other;
        if (groups->at[g].optimizer != groups->at[own].optimizer ||
            !value_number(value_get(groups->at[g].options, name), &other))
            continue;
        agree &= other == *number;
        *number = other;
    }
    return agree;
}

static const char *why_inexact(const struct planner *planner, const struct state_rule *rule)
{
    const struct model *model = planner->model;
    struct value group = planner->evidence->group;
    if (rule->inexact_if && option_is_on(group, rule->inexact_if))
        return "with dampening, a fresh SGD's first step sets its buffer to the gradient, which no saved tensor "
               "reproduces";
    /* Most schedulers put `initial_lr` in the group, and the others show only by their own saved state. */
    if (text_is(rule->initial_option, "lr") && (model->has_scheduler || group_has_option(group, "initial_lr")))
        return "it starts at the rate of the parameter's first gradient, and under a scheduler that is the saved rate "
               "only if the gradient comes at the next step";
    if (text_is(rule->name, "step") && planner->evidence->sibling_is_saved && model->from->traits.shares_step &&
        model->master_count)
        return "ZeRO keeps one step for a whole group, so this parameter cannot start at step 0";
    return NULL;
}

static int plan_state(const struct planner *planner, const struct optimizer_kind *kind, const struct state_rule *rule,
                      struct initial_state *state, struct error *err)
{
    const struct param *param = planner->param;
    double initial = rule->initial;
    int8_t axes[MAX_AXES];
    if (!state_shape(rule->form, param->shape, &state->shape, axes) || (kind->fused && param->shape->ndim < 2))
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
    state->inexact = why_inexact(planner, rule);
    if (rule->of_constructor && !find_constructor_option(planner, rule->initial_option, &initial))
        state->inexact = "it starts at the initial_accumulator_value that the optimizer was constructed with, whatever "
                         "its group says, and the groups disagree on that (the first group's would be taken)";
    state->dtype = dtype_for(planner, rule, &state->is_number);
    if (!cast_from_double(state->value, state->dtype, initial) ||
        (rule->type == TYPE_PARAMETER && !cast_is_target(dtype_part(state->dtype))))
        return fail(err, EINVAL, "%s: is %s, which no optimizer trains", param->fqn, dtype_name(state->dtype));
    if (state->dtype != dtype_part(state->dtype)) /* torch starts both halves of a complex state alike */
        memcpy(state->value + dtype_size(state->dtype) / 2, state->value, dtype_size(state->dtype) / 2);
    return 0;
}

static int plan_kind(const struct planner *planner, const struct optimizer_kind *kind, bool only_iter,
                     initial_states *plan, struct error *err)
{
    if (kind->refusal)
        return fail(err, EINVAL, "%s: cannot be primed: %s", planner->param->fqn, kind->refusal);
    for (const struct state_rule *rule = kind->states; rule->name; rule++) {
        struct initial_state state;
        memset(&state, 0, sizeof state); /* plans are compared as bytes */
        name_state(planner, kind, rule->name, &state);
        if (!applies(planner, kind, rule) || param_state(planner->param, state.name) ||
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
static int plan_candidates(const struct planner *planner, kind_set kinds, bool only_iter, initial_states *plan,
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

/* In a model with both tables and dense parameters, --optimizer is about those for which it can be meant. */
static const struct optimizer_kind *chosen_for(const struct model *model, const struct evidence *evidence,
                                               kind_set kinds)
{
    const struct optimizer_kind *chosen = model->chosen;
    return chosen && kinds && !evidence->is_undecided && chosen->fused != evidence->is_table ? NULL : chosen;
}

/* Plans all but the value of `iter`, for which tensors have to be read. */
static int plan_states(const struct model *model, const struct param *param, const struct asking *asked,
                       initial_states *plan, struct error *err)
{
    /* Partly saved state is damage, and made-up values would hide it. */
    const struct entry *saved = first_state(param, true);
    if (saved ? !strchr(saved->state, '.') : !asked && param->group == NONE && !first_state(param, false))
        return 0;
    struct evidence evidence = evidence_for(model, param, asked ? asked->new_group : (struct value){0});
    kind_set kinds = evidence_candidates(&evidence);
    const struct optimizer_kind *chosen = chosen_for(model, &evidence, kinds);
    struct planner planner = {.model = model,
                              .param = param,
                              .evidence = &evidence,
                              .wants_iter = model->step != NONE || (saved && kinds & kind_bit(chosen)) ||
                                            (asked && asked->state && text_has_suffix(asked->state, ".iter"))};
    if (saved && (!param->shape || !kinds))
        return 0;
    if (!saved && model->from->traits.lost_states)
        return fail(err, EIO,
                    "%s: its state may have been lost rather than never made, so it is not primed; see problems.txt",
                    param->fqn);
    /* FBGEMM makes all states at the start, so a table that has none in a group of its own needs none. */
    if (evidence.is_undecided && param->group != NONE && !(asked && chosen))
        return 0;
    if (evidence.is_undecided && !chosen)
        return fail(err, EINVAL,
                    "%s: the checkpoint does not show this table's optimizer. Under FBGEMM's SGD it has no state to "
                    "prime; name any other with --optimizer, which for a data-parallel table is the dense one",
                    param->fqn);
    if (!param->shape)
        return fail(err, EINVAL, "%s: nothing gives its shape%s", param->fqn,
                    fqn_is_id(param->fqn) ? "; name the ids with --names" : "");
    if (chosen && !saved && evidence.sibling_is_near && evidence.sibling_is_saved &&
        !(kinds_of_states(evidence.sibling, true) & kind_bit(chosen)))
        return fail(err, EINVAL, "%s: the states saved for %s are not those of --optimizer %s", param->fqn,
                    evidence.sibling->fqn, chosen->name);
    if (plan_candidates(&planner, chosen && !saved ? kind_bit(chosen) : kinds, saved != NULL, plan, err) < 0) {
        plan->count = 0;
        return -1;
    }
    if (!saved && model->master_count && param->weight && !param_state(param, MASTER))
        vec_push(plan, (struct initial_state){
                           .name = MASTER, .dtype = DT_FLOAT32, .shape = *param->shape, .is_master = true});
    return 0;
}

int plan_missing(const struct model *model, const struct param *param, const struct asking *asked, initial_states *plan,
                 struct error *err)
{
    struct iter_witnesses own = {0};
    size_t first = plan->count;
    int rc = plan_states(model, param, asked, plan, err);
    for (size_t i = first; rc == 0 && i < plan->count; i++) {
        struct initial_state *state = &plan->at[i];
        struct iter_count count;
        if (!text_has_suffix(state->name, ".iter"))
            continue;
        if (iter_find(model, asked && asked->witnesses ? asked->witnesses : &own, &count, err) < 0)
            return fail_in(err, "%s: its `iter` cannot be worked out", param->fqn);
        if (!cast_from_double(state->value, state->dtype, count.value))
            return fail(err, EINVAL, "%s: the count %g does not fit its `iter`", param->fqn, count.value);
        state->inexact = count.doubt;
        state->caveat = count.caveat;
    }
    return rc;
}

/* Whether a target can hold a step of its own for each parameter is for that target to say. */
static int plan_fresh_state(const struct planner *planner, const struct optimizer_kind *kind, const struct entry *entry,
                            struct initial_state *state, struct error *err)
{
    double initial;
    memset(state, 0, sizeof *state); /* plans are compared as bytes */
    snprintf(state->name, sizeof state->name, "%s", entry->state);
    if (plan_state(planner, kind, optimizer_rule(kind, entry->state), state, err) < 0)
        return -1;
    state->inexact = text_is(entry->state, "step") ? NULL : state->inexact;
    if (state->dtype == entry->tensor->dtype)
        return 0;
    cast_to_doubles(&initial, state->value, dtype_part(state->dtype), 1);
    state->dtype = entry->tensor->dtype;
    memset(state->value, 0, sizeof state->value);
    return cast_from_double(state->value, state->dtype, initial)
               ? 0
               : fail(err, EINVAL, "%s: is %s, which cannot hold %g", entry->path, dtype_name(state->dtype), initial);
}

int plan_fresh(const struct model *model, const struct param *param, initial_states *plan, struct error *err)
{
    struct evidence evidence = evidence_for(model, param, (struct value){0});
    struct planner planner = {.model = model, .param = param, .evidence = &evidence};
    kind_set possible = kinds_of_states(param, false), kinds = possible & kind_bit(model->chosen);
    kinds = kinds ? kinds : possible & evidence_candidates(&evidence);
    kinds = kinds ? kinds : kinds_of_states(param, true);
    for (size_t i = 0; i < param->state_count; i++) {
        struct initial_state first, other;
        if (text_is(param->states[i]->state, MASTER))
            continue;
        if (!kinds || !param->shape || strlen(param->states[i]->state) >= sizeof first.name)
            return unknown_optimizer(param, err);
        for (kind_set rest = kinds; rest; rest &= rest - 1) {
            if (plan_fresh_state(&planner, &OPTIMIZERS[__builtin_ctzll(rest)], param->states[i],
                                 rest == kinds ? &first : &other, err) < 0)
                return -1;
            if (rest != kinds && memcmp(first.value, other.value, sizeof first.value) != 0)
                return unknown_optimizer(param, err);
        }
        vec_push(plan, first);
    }
    return 0;
}

static const struct entry *missing_entry(struct builder *builder, const struct param *param,
                                         const struct initial_state *state)
{
    struct entry *entry = builder_new_state(builder, param, state->name);
    entry->tensor = tensor_constant(builder->arena, state->dtype, &state->shape, state->value);
    entry->origin = ORIGIN_MISSING;
    entry->is_number = state->is_number;
    entry_relate(entry, param->shape);
    return entry;
}

static const struct entry *find_addable(struct builder *builder, const struct param *param)
{
    initial_states plan = {0};
    struct error ignored;
    bool is_addable = state_called(param, "momentum1") &&
                      plan_states(builder->model, param, &(struct asking){.state = ".iter"}, &plan, &ignored) == 0 &&
                      plan.count == 1;
    const struct entry *entry = is_addable ? missing_entry(builder, param, plan.at) : NULL;
    vec_free(&plan);
    return entry;
}

static void list_missing(struct builder *builder, const struct param *param)
{
    initial_states plan = {0};
    struct error err;
    bool failed = plan_states(builder->model, param, NULL, &plan, &err) < 0;
    const struct entry *addable = plan.count ? NULL : find_addable(builder, param);
    if (failed || plan.count || addable || param->missing_count || param->unplannable || param->addable) {
        struct param *copy = builder_copy_param(builder, param, plan.count);
        copy->unplannable = failed ? arena_strdup(builder->arena, err.text) : NULL;
        copy->addable = addable;
        copy->missing_count = 0;
        vec_each (state, &plan)
            copy->states[copy->state_count + copy->missing_count++] = missing_entry(builder, param, state);
        builder_put_param(builder, copy->number, copy);
    }
    vec_free(&plan);
}

void builder_plan_missing(struct builder *builder, bool of_all)
{
    struct model *model = builder->model;
    size_t touched = builder->touched.count;
    of_all |= !model->master_count != !builder->base->master_count;
    for (size_t i = 0; i < touched && !of_all; i++)
        of_all = evidence_changes(model, model_param_at(builder->base, builder->touched.at[i]),
                                  model_param_at(model, builder->touched.at[i]));
    if (!of_all) {
        for (size_t i = 0; i < touched; i++)
            list_missing(builder, model_param_at(model, builder->touched.at[i]));
        return;
    }
    evidence_gather(model);
    if (builder->base == model->saved && !model->storage)
        builder_find_lost_states(builder);
    model_each_param (param, model)
        list_missing(builder, param);
}

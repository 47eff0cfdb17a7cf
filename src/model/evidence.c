#include "model/evidence.h"

#include "base/checked.h"
#include "model/groups.h"
#include "model/priming.h"

static bool is_real_state(const struct entry *entry)
{
    return !text_is(entry->state, MASTER);
}

const struct entry *first_state(const struct param *param, bool only_saved)
{
    for (size_t i = 0; i < param->state_count; i++)
        if (is_real_state(param->states[i]) && (!only_saved || param->states[i]->stored))
            return param->states[i];
    return NULL;
}

const struct entry *state_called(const struct param *param, const char *name)
{
    for (size_t i = 0; param && i < param->state_count; i++)
        if (text_is(text_last(param->states[i]->state, '.'), name))
            return param->states[i];
    return NULL;
}

bool have_same_states(const struct param *a, const struct param *b)
{
    for (size_t i = 0; a->state_count == b->state_count && i < a->state_count; i++)
        if (!param_state(b, a->states[i]->state))
            return false;
    return a->state_count == b->state_count;
}

struct exemplars *exemplars_of(const struct model *model, int64_t group)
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

/* Without groups, only the saved states show that there are several optimizers. */
static bool states_are_alike(const struct model *model, const param_list *params)
{
    const struct param *exemplar = model_param_at(model, exemplars_of(model, NONE)->plain);
    kind_set kinds = exemplar && !model->groups.count ? kinds_of_states(exemplar, false) : 0;
    for (size_t i = 0; kinds && i < params->count; i++) {
        const struct entry *state = first_state(params->at[i], false);
        if (!state || strchr(state->state, '.') || have_same_states(params->at[i], exemplar))
            continue;
        kind_set own = kinds_of_states(params->at[i], true);
        if (own && !(own & kinds))
            return false;
    }
    return true;
}

static bool has_scheduler(const struct model *model)
{
    for (size_t i = 0; i < model->saved->extras.count; i++)
        if (model_extra_at(model->saved, (int64_t)i)->topic == TOPIC_SCHEDULER)
            return true;
    return false;
}

void evidence_gather(struct model *model)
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
    model->states_alike = states_are_alike(model, &params);
    model->has_scheduler = has_scheduler(model);
    vec_free(&params);
}

bool evidence_changes(const struct model *model, const struct param *before, const struct param *after)
{
    if (before->state_count == after->state_count && before->group == after->group)
        return false;
    const int64_t groups[] = {before->group, after->group, NONE};
    for (size_t i = 0; i < COUNT_OF(groups); i++) {
        const struct exemplars *exemplars = exemplars_of(model, groups[i]);
        if (exemplars->plain == after->number || exemplars->fused == after->number ||
            is_better_exemplar(model, after, exemplar_place(model, after, groups[i])))
            return true;
    }
    return false;
}

static bool rule_fits(const struct state_rule *rule, const struct entry *state, const struct shape *parameter)
{
    if (!rule || !parameter || !state_is_known(state->state))
        return rule != NULL;
    enum state_form form = state_form_of(state->state, &state->tensor->shape, parameter);
    return form == rule->form || (form == FORM_UNKNOWN && rule->form == FORM_ROWS) || parameter->ndim < 2;
}

static bool fits_states(const struct optimizer_kind *kind, const struct param *param, bool whole)
{
    for (size_t i = 0; i < param->state_count; i++) {
        const struct entry *state = param->states[i];
        if (is_real_state(state) && !rule_fits(optimizer_rule(kind, state->state), state, param->shape))
            return false;
    }
    /* Where nothing gives the parameter's shape, its states may be those for any number of axes. */
    for (int ndim = 1; whole && ndim <= 2; ndim++) {
        bool has_all = true;
        for (const struct state_rule *rule = kind->states; rule->name; rule++)
            has_all &=
                !rule_is_required(rule, param->shape ? param->shape->ndim : ndim) || state_called(param, rule->name);
        if (has_all)
            return true;
    }
    return !whole;
}

kind_set kinds_of_states(const struct param *param, bool whole)
{
    kind_set kinds = 0;
    for (size_t i = 0; param && i < OPTIMIZER_COUNT; i++)
        kinds |= (kind_set)fits_states(&OPTIMIZERS[i], param, whole) << i;
    return kinds;
}

/* A fused optimizer's group holds no option but the rate. */
static bool has_only_rate(struct value group)
{
    for (size_t i = 0; i < value_length(group); i++) {
        const char *name = value_string(value_key(group, i));
        if (!name || !(is_member_key(name) || text_is(name, "lr") || text_is(name, "initial_lr")))
            return false;
    }
    return true;
}

static bool is_table(const struct model *model, const struct param *param)
{
    const struct entry *state = first_state(param, false);
    if (state)
        return strchr(state->state, '.') != NULL;
    /* Many models without TorchRec have a module called `embeddings`. */
    if (!strstr(param->fqn, "embedding_bags.") &&
        !(strstr(param->fqn, "embeddings.") && exemplars_of(model, NONE)->fused != NONE))
        return false;
    const struct exemplars *near = exemplars_of(model, param->group);
    return param->group == NONE || (near->plain == NONE && has_only_rate(group_options(model, param->group)));
}

/* Each table can have an optimizer of its own, so only its own states and those of its group show which. Any other
 * parameter is a pattern only for an optimizer that the user has named. */
static const struct param *sibling_of_table(const struct model *model, const struct param *param, bool *is_undecided)
{
    const struct exemplars *any = exemplars_of(model, NONE);
    bool has_states = first_state(param, false);
    if (first_state(param, true) || (has_states && kinds_of_states(param, true)))
        return param;
    if (has_states || (param->group != NONE && exemplars_of(model, param->group)->fused != NONE))
        return model_param_at(model, exemplars_of(model, param->group)->fused);
    *is_undecided = true;
    const struct param *pattern =
        model_param_at(model, model->chosen && model->chosen->fused ? any->fused : any->plain);
    return kinds_of_states(pattern, true) & kind_bit(model->chosen) ? pattern : NULL;
}

static const struct param *sibling_of_dense(const struct model *model, const struct param *param)
{
    int64_t near = exemplars_of(model, param->group)->plain;
    const struct param *sibling = model_param_at(model, near != NONE ? near : exemplars_of(model, NONE)->plain);
    if (param->group != NONE || !sibling)
        return sibling;
    if (first_state(param, false)) {
        bool is_alike =
            have_same_states(param, sibling) || kinds_of_states(param, false) & kinds_of_states(sibling, false);
        return is_alike ? sibling : param;
    }
    return model->states_alike || kinds_of_states(sibling, true) & kind_bit(model->chosen) ? sibling : NULL;
}

struct evidence evidence_for(const struct model *model, const struct param *param, struct value new_group)
{
    struct evidence evidence = {.group = group_options(model, param->group), .is_table = is_table(model, param)};
    if (param->group == NONE && (value_is_set(new_group) || model->groups_alike))
        evidence.group = value_is_set(new_group) ? new_group : group_options(model, 0);
    evidence.sibling =
        evidence.is_table ? sibling_of_table(model, param, &evidence.is_undecided) : sibling_of_dense(model, param);
    evidence.sibling_is_near =
        evidence.sibling && (param->group == NONE || evidence.sibling->group == param->group || evidence.is_table);
    evidence.sibling_is_saved = evidence.sibling && first_state(evidence.sibling, true);
    return evidence;
}

kind_set evidence_candidates(const struct evidence *evidence)
{
    bool whole = evidence->sibling_is_saved || evidence->is_table;
    kind_set by_states = kinds_of_states(evidence->sibling, whole), by_group = 0;
    for (size_t i = 0; i < OPTIMIZER_COUNT; i++) {
        by_group |= (kind_set)optimizer_fits_group(&OPTIMIZERS[i], evidence->group) << i;
        if (OPTIMIZERS[i].refusal && by_group >> i)
            return (kind_set)1 << i;
    }
    if (by_states & by_group)
        return by_states & by_group;
    return evidence->sibling_is_near ? by_states : by_group;
}

bool model_shows_optimizer(const struct model *model)
{
    return model->groups.count || exemplars_of(model, NONE)->plain != NONE;
}

bool param_may_be_stateless(const struct model *model, const struct param *param)
{
    return !first_state(param, false) && evidence_for(model, param, (struct value){0}).is_undecided;
}

/* Nearly every optimizer has a step, and the parts of a quantized state, such as `exp_avg.codes`, fit none. */
static bool states_tell(const struct param *param)
{
    for (size_t i = 0; i < param->state_count; i++) {
        const char *name = param->states[i]->state;
        if (is_real_state(param->states[i]) && !text_is(name, "step") && (!strchr(name, '.') || state_is_known(name)))
            return true;
    }
    return false;
}

/* Appends the kinds that one piece of evidence shows, unless they were named already or are too many to tell much. */
static void describe_kinds(struct value group, const struct param *sibling, kind_set *seen, struct buffer *out)
{
    enum { MOST_NAMED = 3 };
    bool tells = sibling && states_tell(sibling);
    struct evidence evidence = {
        .group = group, .sibling = tells ? sibling : NULL, .sibling_is_near = tells, .sibling_is_saved = true};
    kind_set kinds = evidence_candidates(&evidence);
    if (kinds & *seen || __builtin_popcountll(kinds) > MOST_NAMED)
        return;
    *seen |= kinds;
    for (const char *separator = out->length ? "+" : ""; kinds; kinds &= kinds - 1, separator = "|")
        buffer_printf(out, "%s%s", separator, OPTIMIZERS[__builtin_ctzll(kinds)].name);
}

void describe_optimizers(const struct model *model, struct buffer *out)
{
    kind_set seen = 0;
    for (size_t g = 0; g == 0 || g < model->groups.count; g++)
        describe_kinds(group_options(model, (int64_t)g), model_param_at(model, model->exemplars[g].plain), &seen, out);
    describe_kinds((struct value){0}, model_param_at(model, exemplars_of(model, NONE)->fused), &seen, out);
    model_each_param (param, model)
        if (state_called(param, "momentum1"))
            describe_kinds((struct value){0}, param, &seen, out);
}

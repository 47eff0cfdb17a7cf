/* Finds the parameters of which only some states were saved. An optimizer makes all of a parameter's states at once, so
 * that is damage. Only optimizers in the table are judged, since another may give each parameter different states. */
#include "base/checked.h"
#include "model/builder.h"
#include "model/evidence.h"

struct judge {
    struct builder *builder;
    struct map extra_words; /* the words in the paths of the extras, once they are needed */
    size_t extras_seen;
    struct arena arena;
};

/* A state that could not be put together, or that is no plain tensor, is under extra/ and is not lost. */
static bool is_among_extras(struct judge *judge, const char *name)
{
    const struct model *model = judge->builder->model;
    for (; judge->extras_seen < model->extras.count; judge->extras_seen++) {
        const struct entry *extra = model_extra_at(model, (int64_t)judge->extras_seen);
        /* A trainer's own `step` is no state. */
        if (!(extra->tensor && extra->tensor->shape.ndim) && !glob_matches("*[/.]state[/.]*[/.]*", extra->path))
            continue;
        for (char *rest = arena_strdup(&judge->arena, extra->path), *word; (word = strsep(&rest, "/."));)
            map_put(&judge->extra_words, word, judge);
    }
    return map_get(&judge->extra_words, name);
}

/* The optimizers of which the parameter should have every state. */
static kind_set expected_kinds(const struct param *param, const struct evidence *evidence)
{
    kind_set possible = kinds_of_states(param, false), complete = kinds_of_states(param, true);
    if (evidence->is_table)
        return complete ? 0 : possible;
    kind_set kinds = evidence_candidates(evidence) & possible;
    /* All may lack the same state. Many optimizers borrow some of Adam's options, but hardly any has `amsgrad`. */
    if (!kinds && group_has_option(evidence->group, "amsgrad"))
        return evidence_candidates(&(struct evidence){.group = evidence->group}) & possible;
    /* Outside the groups, a complete set of states may be that of a second optimizer. */
    bool may_be_another = param->group == NONE && complete && !(complete & kinds);
    return may_be_another || !evidence->sibling || evidence->sibling->optimizer != param->optimizer ? 0 : kinds;
}

static bool is_expected(const struct state_rule *rule, const struct param *param, const struct evidence *evidence)
{
    if (!rule || (rule->axes && !param->shape))
        return false;
    if (rule->only_if)
        return param->group != NONE && option_is_on(evidence->group, rule->only_if);
    if (text_is(rule->name, "step"))
        return state_called(evidence->sibling, "step");
    return rule_is_required(rule, param->shape ? param->shape->ndim : 0);
}

static bool all_expect(kind_set kinds, const char *state, const struct param *param, const struct evidence *evidence)
{
    for (; kinds; kinds &= kinds - 1)
        if (!is_expected(optimizer_rule(&OPTIMIZERS[__builtin_ctzll(kinds)], state), param, evidence))
            return false;
    return true;
}

/* Reports each lost state, and gives the name of the first. */
static const char *judge_param(struct judge *judge, const struct param *param)
{
    const struct model *model = judge->builder->model;
    struct evidence evidence = evidence_for(model, param, (struct value){0});
    kind_set kinds = expected_kinds(param, &evidence);
    const char *own = first_state(param, true)->state, *first = NULL;
    for (const struct state_rule *rule = kinds ? OPTIMIZERS[__builtin_ctzll(kinds)].states : NULL; rule && rule->name;
         rule++) {
        if (state_called(param, rule->name))
            continue;
        const char *state = arena_format(&judge->arena, "%.*s%s", (int)(text_last(own, '.') - own), own, rule->name);
        if (!all_expect(kinds, state, param, &evidence) || is_among_extras(judge, rule->name))
            continue;
        struct problem problem = {.severity = PROBLEM_DAMAGE, .path = path_of_state(&judge->arena, param->fqn, state)};
        problems_add_about(model->from->problems, problem,
                           "is lost: the parameter's other states were saved, and its optimizer cannot resume from "
                           "those alone");
        first = first ? first : rule->name;
    }
    return first;
}

void builder_find_lost_states(struct builder *builder)
{
    struct judge judge = {.builder = builder};
    const struct param *sound[2] = {0}; /* the last that lacked nothing, below two axes and from two up */
    /* A lost file has been reported already, and explains whatever is absent. */
    if (builder->model->from->traits.lost_states)
        return;
    model_each_param (param, builder->model->saved) {
        const struct param **alike = &sound[param->shape && param->shape->ndim >= 2];
        if (!first_state(param, true) || value_is_set(param_details(param)->nested_states) ||
            (*alike && (*alike)->group == param->group && have_same_states(param, *alike)))
            continue;
        const char *lost = judge_param(&judge, param);
        if (!lost) {
            *alike = param;
            continue;
        }
        struct param *copy = builder_copy_param(builder, model_param_at(builder->model, param->number), 0);
        copy->lost_state = lost;
        builder_put_param(builder, copy->number, copy);
    }
    map_free(&judge.extra_words);
    arena_free(&judge.arena);
}

/* Matches the template's groups with the source's by their members, and gives them the source's options. */
#include "base/checked.h"
#include "codec/pickle_build.h"
#include "codec/pickle_json.h"
#include "convert/fit.h"
#include "convert/schedule.h"
#include "model/groups.h"
#include "model/steps.h"
#include "tensor/cast.h"
#include "tensor/derive.h"

static const char DECOUPLED[] = "decoupled_weight_decay";
/* These say how the new job computes a step, or how it lays out its groups, and not what the step is. */
static const char *const JOB_OPTIONS[] = {"params",       "param_names",    "foreach", "fused",
                                          "capturable",   "differentiable", "name",    "moe",
                                          "sub_group_id", "set_grad_none",  NULL};
/* A scheduler leaves these in the groups, and is compared by itself. */
static const char *const SCHEDULER_OPTIONS[] = {"initial_lr",   "max_lr", "min_lr", "base_momentum",
                                                "max_momentum", "swa_lr", NULL};

/* An optimizer that lacks one of these options steps as if it had this value. */
static const struct {
    const char *name;
    bool is_on;
} IMPLIED[] = {
    {"amsgrad", false}, {"maximize", false}, {"nesterov", false}, {"bias_correction", true}, {"correct_bias", true}};

/* These have the same states and the same step, but for the options above. */
static const char *const ADAMS[] = {"adam", "adamw", "fused_adam", "cpu_adam", NULL};

static const char *kind_of(struct value options)
{
    for (size_t i = 0; i < OPTIMIZER_COUNT; i++)
        if (optimizer_fits_group(&OPTIMIZERS[i], options))
            return text_matches_any(OPTIMIZERS[i].name, ADAMS) ? ADAMS[0] : OPTIMIZERS[i].name;
    return NULL;
}

bool group_is_adam(struct value options)
{
    return text_is(kind_of(options), ADAMS[0]);
}

static const char *shown(struct arena *arena, struct value value)
{
    struct buffer text = {0};
    value_repr(&text, value);
    const char *kept = value_kind(value) == VALUE_ABSENT ? "absent" : arena_strdup(arena, buffer_text(&text));
    buffer_free(&text);
    return kept;
}

static void option_differs(struct fit *fit, struct report *report, const char *name, struct value ours,
                           struct value theirs)
{
    report_difference(report, (struct difference){"optimizer", name, shown(&fit->arena, value_get(ours, name)),
                                                  shown(&fit->arena, value_get(theirs, name))});
}

/* Looks at the options of `having` that the other side lacks. Between optimizers that are not known, any such option
 * may change the step. */
static void check_one_sided(struct fit *fit, struct report *report, struct value ours, struct value theirs,
                            struct value having)
{
    for (size_t i = 0; i < value_length(having); i++) {
        const char *name = value_string(value_key(having, i));
        if (!name || (group_has_option(ours, name) && group_has_option(theirs, name)) ||
            text_matches_any(name, JOB_OPTIONS) || text_matches_any(name, SCHEDULER_OPTIONS) || text_is(name, "step") ||
            text_is(name, DECOUPLED))
            continue;
        size_t row = 0;
        while (row < COUNT_OF(IMPLIED) && !text_is(IMPLIED[row].name, name))
            row++;
        if (row < COUNT_OF(IMPLIED) ? option_is_on(having, name) != IMPLIED[row].is_on
                                    : !kind_of(ours) || !kind_of(theirs))
            option_differs(fit, report, name, ours, theirs);
        else if (row == COUNT_OF(IMPLIED) && group_has_option(ours, name))
            report_note(report, "does not carry the option `%s`, which the template's groups lack", name);
        else if (row == COUNT_OF(IMPLIED))
            report_from_template(report, arena_format(&fit->arena, "the option `%s`", name));
    }
}

void check_decoupled(struct value options, struct report *report)
{
    if (group_has_option(options, DECOUPLED) && !option_is_on(options, DECOUPLED) &&
        option_is_on(options, "weight_decay"))
        report_inexact(report, "the source's optimizer adds its weight decay to the gradient, as Adam does, and the "
                               "new one may decouple it, as AdamW does");
}

static void check_kinds(struct fit *fit, struct report *report, struct value ours, struct value theirs)
{

    if (kind_of(ours) && kind_of(theirs) && !text_is(kind_of(ours), kind_of(theirs))) {
        report_difference(report, (struct difference){"optimizer", "kind", kind_of(ours), kind_of(theirs)});
        return;
    }
    if (group_has_option(ours, DECOUPLED) && group_has_option(theirs, DECOUPLED) &&
        option_is_on(ours, "weight_decay") && option_is_on(ours, DECOUPLED) != option_is_on(theirs, DECOUPLED))
        option_differs(fit, report, DECOUPLED, ours, theirs);
    if (!group_has_option(theirs, DECOUPLED))
        check_decoupled(ours, report);
    check_one_sided(fit, report, ours, theirs, ours);
    check_one_sided(fit, report, ours, theirs, theirs);
}

/* The template's options, each with the source's value if it has one. `first` is a member of the source's group. */
static struct value merge_options(struct fit *fit, struct value ours, struct value theirs, const struct param *first,
                                  bool counts)
{
    struct value merged = value_new_dict(fit->heap, NULL, 0);
    for (size_t i = 0; i < value_length(theirs); i++) {
        const char *name = value_string(value_key(theirs, i));
        struct value option = name && !text_matches_any(name, JOB_OPTIONS) ? value_get(ours, name) : (struct value){0};
        double step = value_kind(option) == VALUE_ABSENT ? fit->step : -1;
        if (text_is(name, "step") && counts)
            entry_number(param_state(first, "step"), &step);
        if (text_is(name, "step") && counts && step >= 0 && step < 0x1p53)
            option = value_new_int(fit->heap, (int64_t)step);
        value_append(
            fit->heap, merged,
            (struct value[]){value_key(theirs, i), value_kind(option) == VALUE_ABSENT ? value_at(theirs, i) : option},
            2);
    }
    return merged;
}

bool same_options(const struct model *model, int64_t a, int64_t b, struct pickle *heap)
{
    return a == b || value_equal(dict_with(heap, group_options(model, a), "param_names", (struct value){0}),
                                 dict_with(heap, group_options(model, b), "param_names", (struct value){0}));
}

/* Options that were saved for each parameter do not show how the parameters were grouped. Megatron's groups follow
 * how it spreads the experts. */
static bool shows_grouping(const struct model *model)
{
    vec_each (optimizer, &model->from->optimizers)
        if (optimizer->groups == GROUPS_FLAT)
            return false;
    return !saved_by_megatron(model);
}

static const char *group_text(struct arena *arena, const struct members *members, const struct param *param)
{
    if (!param || param->group == NONE)
        return "not trained";
    size_t count = members_count(members, (size_t)param->group);
    return arena_format(arena, "group %lld, of %zu", (long long)param->group, count);
}

struct matching {
    struct members ours, theirs;
    int64_t *group_of; /* for each of the source's parameters, the template's group that has it, counted from 1 */
    int64_t *taken_by; /* the same for each of the source's groups */
    bool is_strict;    /* both sides show their grouping, which must then be the same */
};

/* A torch optimizer may list a frozen parameter, and then has no state for it. ZeRO leaves it out of its groups. */
static bool is_frozen_in(const struct param *param, const struct model *model)
{
    for (size_t i = 0; i < param->state_count; i++)
        if (param->states[i]->stored || param->states[i]->changed_ns)
            return false;
    return model->from->traits.shares_step;
}

/* Returns the member of the source whose group this one takes its options from, or NULL. */
static const struct param *match_group(struct fit *fit, struct report *report, struct matching *matching, size_t group)
{
    const struct param *first = NULL;
    for (size_t i = 0; i < members_count(&matching->theirs, group); i++) {
        const struct param *param = members_at(&matching->theirs, group, i), *owner = fit->pairs[param->number].owner;
        bool fits = owner && owner->group != NONE;
        if (owner && !fits && is_frozen_in(param, fit->source)) {
            report_note(report, "has no state for the members of group %zu that were frozen in the source", group);
            continue;
        }
        if (fits && !first && !(matching->is_strict && matching->taken_by[owner->group])) {
            first = owner;
            matching->taken_by[owner->group] = (int64_t)group + 1;
        }
        fits = fits && first &&
               (matching->is_strict ? owner->group == first->group
                                    : same_options(fit->source, owner->group, first->group, fit->heap));
        if (owner && matching->group_of[owner->number])
            report_difference(report, (struct difference){"tie", param->fqn, owner->fqn, "a weight of its own"});
        else if (!fits && (owner || !param->weight)) /* A weight that the source lacks has been reported. */
            report_difference(report,
                              (struct difference){"group", param->fqn, group_text(&fit->arena, &matching->ours, owner),
                                                  group_text(&fit->arena, &matching->theirs, param)});
        if (owner)
            matching->group_of[owner->number] = (int64_t)group + 1;
    }
    return first;
}

/* An option that the template has as a tensor stays one. That tensor is among the extras. */
static void fit_tensor_options(struct fit *fit, struct model_parts *parts, const struct param_group *group)
{
    for (size_t i = 0; i < value_length(group->tensor_options); i++) {
        const char *name = value_string(value_key(group->tensor_options, i)),
                   *path = value_reference(value_at(group->tensor_options, i));
        uint8_t element[MAX_ELEMENT_BYTES];
        double number;
        vec_each (entry, &parts->entries)
            if (name && text_is(entry->root_path, path) && entry->tensor &&
                value_number(value_get(group->options, name), &number) &&
                cast_from_double(element, entry->tensor->dtype, number))
                entry->tensor = tensor_constant(&fit->arena, entry->tensor->dtype, &entry->tensor->shape, element);
    }
}

void fit_groups(struct fit *fit, struct model_parts *parts, struct report *report)
{
    const struct model *source = fit->source, *template = fit->template;
    struct matching matching = {.group_of = arena_alloc(&fit->arena, source->params.count, sizeof(int64_t)),
                                .taken_by = arena_alloc(&fit->arena, source->groups.count, sizeof(int64_t)),
                                .is_strict = shows_grouping(source) && shows_grouping(template)};
    members_find(source, &matching.ours);
    members_find(template, &matching.theirs);
    fit->source_group = arena_alloc(&fit->arena, template->groups.count, sizeof *fit->source_group);
    bool lacks_options = model_has_optimizer(source) && !source->groups.count && template->groups.count;
    if (lacks_options && source->from->traits.is_pytree)
        report_note(
            report,
            "has the template's rate and other options, since Orbax saves neither those nor the kind of optimizer");
    else if (lacks_options)
        report_inexact(
            report, "the source has states but no groups, so the rate and the other options would be the template's");
    for (size_t g = 0; g < template->groups.count; g++) {
        struct param_group group = template->groups.at[g];
        const struct param *first = source->groups.count ? match_group(fit, report, &matching, g) : NULL;
        fit->source_group[g] = first ? first->group : NONE;
        if (first) {
            struct value options = group_options(source, first->group);
            check_kinds(fit, report, options, group.options);
            group.options = merge_options(fit, options, group.options, first,
                                          !param_state(members_at(&matching.theirs, g, 0), "step"));
        }
        fit_tensor_options(fit, parts, &group);
        vec_push(&parts->groups, group);
    }
    vec_each (param, &matching.ours.all)
        if (template->groups.count && (*param)->group != NONE && !matching.group_of[(*param)->number] &&
            !(is_frozen_in(*param, template) && (*param)->state_count))
            report_difference(report,
                              (struct difference){"group", (*param)->fqn,
                                                  group_text(&fit->arena, &matching.ours, *param), "not trained"});
    if (model_has_optimizer(source) && !model_has_optimizer(template))
        report_inexact(report, "the template has no optimizer, so the source's would be lost");
    members_free(&matching.ours);
    members_free(&matching.theirs);
}

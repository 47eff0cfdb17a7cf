/* --reset-state GLOB and --lr-scale X */
#include <math.h>
#include <stdio.h>

#include "base/checked.h"
#include "codec/pickle_build.h"
#include "convert/scheduler.h"
#include "model/groups.h"
#include "model/optax.h"
#include "model/priming.h"
#include "model/steps.h"
#include "surgery/planner.h"
#include "tensor/cast.h"

static bool counts_steps(const struct param *param)
{
    return param_state(param, "exp_avg_sq") || param_state(param, "exp_inf");
}

/* Orbax does not save the kind of optimizer, but these states start at zero under all of optax's. */
static int plan_fresh_optax(const struct param *param, initial_states *fresh, struct error *err)
{
    for (size_t i = 0; i < param->state_count; i++) {
        struct initial_state state = {.dtype = param->states[i]->tensor->dtype};
        if (!text_matches_any(param->states[i]->state, (const char *const[]){"mu", "nu", "nu_max", "trace", NULL}))
            return fail(err, EINVAL, "what %s starts with is not known; give it with --set", param->states[i]->path);
        snprintf(state.name, sizeof state.name, "%s", param->states[i]->state);
        vec_push(fresh, state);
    }
    return 0;
}

/* Returns how many states it has reset. */
static int reset_param(struct planner *planner, const char *glob, const struct param *param, bool is_whole,
                       struct error *err)
{
    initial_states fresh = {0};
    bool is_named = is_whole;
    for (size_t i = 0; i < param->state_count; i++)
        is_named |= glob_matches(glob, param->states[i]->path) && !text_is(param->states[i]->state, MASTER);
    if (!is_named)
        return 0;
    int rc = check_states_are_plain(param, err) < 0   ? -1
             : planner->model->from->traits.is_pytree ? plan_fresh_optax(param, &fresh, err)
                                                      : plan_fresh(planner->model, param, &fresh, err);
    for (size_t i = 0; rc >= 0 && i < fresh.count; i++) {
        const struct entry *state = param_state(param, fresh.at[i].name);
        double number;
        if (!is_whole && !glob_matches(glob, state->path))
            continue;
        cast_to_doubles(&number, fresh.at[i].value, dtype_part(state->tensor->dtype), 1);
        planner_tensor(planner, state, recipe_of_fill(fresh.at[i].value, state->tensor->dtype));
        planner_report(planner, state->path, "reset to %g", number);
        rc = fresh.at[i].inexact && !planner->plan->inexact
                 ? fail(err, EINVAL, "%s: %s; --inexact resets it all the same", state->path, fresh.at[i].inexact)
                 : rc + 1;
    }
    vec_free(&fresh);
    return rc;
}

/* Adam corrects its moments by the count of steps, which Apex keeps in the group and Megatron for the whole run. */
static int reset_shared_steps(struct planner *planner, const bool *is_reset, struct error *err)
{
    const struct model *model = planner->model;
    bool *has_others = arena_alloc(planner->arena, model->groups.count, sizeof *has_others),
         *is_done = arena_alloc(planner->arena, model->groups.count, sizeof *is_done);
    model_each_param (param, model)
        if (param->group != NONE && counts_steps(param) && !is_reset[param->number])
            has_others[param->group] = true;
    model_each_param (param, model) {
        if (!is_reset[param->number] || !counts_steps(param))
            continue;
        bool is_in_group = group_has_option(group_options(model, param->group), "step");
        if ((!is_in_group || has_others[param->group]) && !param_state(param, "step") && !planner->plan->inexact)
            return fail(err, EINVAL,
                        "%s shares its count of steps with %s, so its moments would be corrected as old ones; %s"
                        "--inexact resets them all the same",
                        param->fqn, is_in_group ? "the rest of its group" : "the whole run",
                        is_in_group ? "reset the whole group, or " : "");
        if (!is_in_group || has_others[param->group] || is_done[param->group])
            continue;
        is_done[param->group] = true;
        planner_option(planner, (size_t)param->group, "step", value_new_int(planner->heap, 0));
        planner_report(planner, arena_format(planner->arena, "param_groups.json/%lld/step", (long long)param->group),
                       "reset to 0");
    }
    return 0;
}

/* optax keeps one count beside all the moments of a transformation. The schedule's count is another, and stays. */
static int reset_optax_counts(struct planner *planner, const bool *is_reset, struct error *err)
{
    const struct model *model = planner->model;
    entry_list counts = {0};
    const struct param **members = arena_alloc(planner->arena, 2 * model->extras.count, sizeof *members);
    for (size_t i = 0; i < model->extras.count; i++)
        if (optax_is_count(model_extra_at(model, (int64_t)i)))
            vec_push(&counts, model_extra_at(model, (int64_t)i));
    model_each_param (param, model) {
        const struct entry *mu = param_state(param, "mu"), *count = mu ? optax_count_of(mu, &counts) : NULL;
        if (count && param_state(param, "nu"))
            members[2 * count->number + is_reset[param->number]] = param;
    }
    int rc = 0;
    vec_each (count, &counts) {
        const struct param *kept = members[2 * (*count)->number], *reset = members[2 * (*count)->number + 1];
        if (reset && kept && !planner->plan->inexact)
            rc = fail(err, EINVAL,
                      "%s shares %s with %s, so its moments would be corrected as old ones; reset all, or --inexact "
                      "resets them all the same",
                      reset->fqn, (*count)->path, kept->fqn);
        if (!reset || kept)
            continue;
        planner_tensor(planner, *count, recipe_of_fill((uint8_t[MAX_ELEMENT_BYTES]){0}, (*count)->tensor->dtype));
        planner_report(planner, (*count)->path, "reset to 0");
    }
    vec_free(&counts);
    return rc;
}

int plan_reset_state(struct planner *planner, const char *glob, struct error *err)
{
    const struct model *model = planner->model;
    const struct param *named = find_param(model, glob);
    bool *is_whole = arena_alloc(planner->arena, model->params.count, sizeof *is_whole);
    bool matches = false;
    named = named ? named : find_implied_owner(planner, glob);
    model_each_param (param, model) {
        bool names_weight = named ? param == named : glob_names_weight(planner, glob, param);
        param_list names = {0};
        if (names_weight && param->weight && !param_is_optimized(param)) {
            /* A glob that takes in every state needs no names. */
            if (!glob_matches(glob, "optim/#0/step") && check_states_are_named(model, err) < 0)
                return -1;
            find_tie(planner, param, &names);
        }
        is_whole[(names.count ? names.at[0] : param)->number] |=
            names_weight || glob_names_folder(planner, glob, param);
        vec_free(&names);
    }
    model_each_param (param, model) {
        int count = reset_param(planner, glob, param, is_whole[param->number], err);
        if (count < 0)
            return -1;
        matches |= count || is_whole[param->number];
    }
    if (!matches)
        return no_such_name(planner, glob, err);
    return (model->from->traits.is_pytree ? reset_optax_counts : reset_shared_steps)(planner, is_whole, err);
}

/* The keys under which groups and schedulers keep rates. The lowest rate is among them, so the whole curve scales. */
static const char *const RATES[] = {
    "lr",      "initial_lr",  "max_lr",   "min_lr",         "init_lr",   "swa_lr",
    "base_lr", "base_lrs",    "_last_lr", "max_lrs",        "min_lrs",   "default_min_lr",
    "eta_min", "base_values", "lr_min",   "warmup_lr_init", "_init_lrs", NULL};
/* What is left alone. LambdaLR's functions give factors of the base rates, whatever they call their attributes. */
static const char *const SETTINGS[] = {"*args*",       "*config*", "*hyper_param*", "*hparams*", "*/trainer_state",
                                       "*lr_lambdas*", NULL};

struct scaling {
    struct planner *planner;
    double factor;
    const struct entry *extra;
    strings keys;
    struct map done; /* the paths of the tensors that have been scaled */
    size_t of_scheduler, visits;
};

static const char *scaled_text(struct scaling *scaling, double number)
{
    return arena_format(scaling->planner->arena, "%.15g to %.15g", number, number * scaling->factor);
}

static void scale_tensor(struct scaling *scaling, const struct entry *entry)
{
    uint8_t element[MAX_ELEMENT_BYTES];
    double number;
    if (!entry || !entry->tensor || !dtype_is_float(entry->tensor->dtype) || !entry_number(entry, &number) ||
        map_get(&scaling->done, entry->path))
        return;
    map_put(&scaling->done, entry->path, entry);
    cast_from_double(element, entry->tensor->dtype, number * scaling->factor);
    planner_tensor(scaling->planner, entry, recipe_of_fill(element, entry->tensor->dtype));
    planner_report(scaling->planner, entry->path, "%s", scaled_text(scaling, number));
}

static size_t scale_groups(struct scaling *scaling)
{
    struct planner *planner = scaling->planner;
    size_t count = 0;
    for (size_t g = 0; g < planner->model->groups.count; g++) {
        const struct param_group *group = &planner->model->groups.at[g];
        for (const char *const *key = RATES; *key; key++) {
            const char *tensor = value_reference(value_get(group->tensor_options, *key));
            double number;
            if (!value_number(value_get(group->options, *key), &number))
                continue;
            count++;
            planner_option(planner, g, *key, value_new_float(planner->heap, number * scaling->factor));
            planner_report(planner, arena_format(planner->arena, "param_groups.json/%zu/%s", g, *key), "%s",
                           scaled_text(scaling, number));
            scale_tensor(scaling, tensor ? model_find(planner->model, tensor) : NULL);
        }
    }
    return count;
}

static void scale_number(struct scaling *scaling, double number)
{
    struct planner *planner = scaling->planner;
    const char *path = scaling->extra->path;
    vec_each (key, &scaling->keys)
        path = arena_format(planner->arena, "%s/%s", path, *key);
    planner_value(planner, scaling->extra->path, &scaling->keys,
                  value_new_float(planner->heap, number * scaling->factor));
    planner_report(planner, path, "%s", scaled_text(scaling, number));
}

struct context {
    bool in_scheduler, in_groups, is_rate;
};

/* A position in a list takes its meaning from the key of the list. */
static struct context enter(struct context context, const char *key)
{
    int64_t position;
    context.in_scheduler |= strcasestr(key, "sched") != NULL;
    context.in_groups |= text_is(key, "param_groups");
    context.is_rate = text_to_count(key, &position) ? context.is_rate : text_matches_any(key, RATES);
    return context;
}

static int scale_value(struct scaling *scaling, struct value value, struct context context, struct error *err)
{
    double number;
    context.in_scheduler |= is_scheduler(cursor_at_value(value));
    if (context.is_rate && (context.in_scheduler || context.in_groups) && value_number(value, &number)) {
        scaling->of_scheduler += context.in_scheduler;
        if (number != 0)
            scale_number(scaling, number);
        return 0;
    }
    if (value_kind(value) == VALUE_OBJECT && value_is_set(value_field(value, "base_lrs")))
        return fail(err, EINVAL,
                    "%s holds a scheduler as a Python object, whose rates cannot be changed; save its "
                    "state_dict(), or --drop it",
                    scaling->extra->path);
    for (size_t i = 0;
         scaling->keys.count < MAX_NESTING && i < value_length(value) && scaling->visits++ < MAX_EXPANSION; i++) {
        struct value member = value_at(value, i);
        if (!context.in_scheduler && !context.in_groups && !value_length(member) && value_kind(member) != VALUE_OBJECT)
            continue;
        const char *key = member_name(scaling->planner->arena, value, i);
        vec_push(&scaling->keys, key);
        int rc = text_matches_any(key, SETTINGS) ? 0 : scale_value(scaling, member, enter(context, key), err);
        scaling->keys.count--;
        if (rc < 0)
            return -1;
    }
    return 0;
}

/* optax.inject_hyperparams saves the rate. If it has a state too, it is a schedule's, which each step works out anew.
 */
static bool is_constant_optax_rate(struct planner *planner, const struct entry *extra)
{
    static const char RATE[] = "/hyperparams/learning_rate";
    if (!planner->model->from->traits.is_pytree || !text_has_suffix(extra->path, RATE))
        return false;
    int stem = (int)(strlen(extra->path) - strlen(RATE));
    return !model_find(planner->model,
                       arena_format(planner->arena, "%.*s/hyperparams_states/learning_rate/count", stem, extra->path));
}

/* A state dict that was flattened is a folder, so the path is walked as the keys of a value are. */
static int scale_extra(struct scaling *scaling, const struct entry *extra, struct error *err)
{
    struct cursor cursor = cursor_at_extras(scaling->planner->model);
    struct context context = {0};
    for (char *rest = arena_strdup(scaling->planner->arena, text_after(extra->path, "extra/")), *key;
         (key = strsep(&rest, "/"));) {
        context.in_scheduler |= is_scheduler(cursor);
        context = enter(context, key);
        cursor = cursor_child(cursor, key);
    }
    scaling->extra = extra;
    scaling->visits = 0;
    if (!extra->tensor)
        return scale_value(scaling, extra->value, context, err);
    if ((context.is_rate && (context.in_scheduler || context.in_groups)) ||
        is_constant_optax_rate(scaling->planner, extra)) {
        scaling->of_scheduler += context.in_scheduler;
        scale_tensor(scaling, extra);
    }
    return 0;
}

/* Most schedulers leave `initial_lr` in the groups, even where their own state is not saved. */
static bool model_has_scheduler(const struct model *model)
{
    return model->has_scheduler || cursor_exists(scheduler_find(model)) ||
           group_has_option(group_options(model->saved, 0), "initial_lr");
}

int plan_lr_scale(struct planner *planner, const char *argument, struct error *err)
{
    const struct model *model = planner->model;
    char *end;
    struct scaling scaling = {.planner = planner, .factor = strtod(argument, &end)};
    if (end == argument || *end || !(scaling.factor > 0) || !isfinite(scaling.factor))
        return fail(err, EINVAL, "must be a number above 0, such as 0.5");
    if (scaling.factor == 1)
        return 0;
    size_t of_groups = scale_groups(&scaling);
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < model->extras.count; i++)
        if (!model_extra_at(model, (int64_t)i)->is_unlisted &&
            !text_matches_any(model_extra_at(model, (int64_t)i)->path, SETTINGS))
            rc = scale_extra(&scaling, model_extra_at(model, (int64_t)i), err);
    if (rc == 0 && !of_groups && !json_array_size(planner->surgery->steps))
        rc = fail(err, ENOENT, "the checkpoint holds no rate that a resumed job would use; set it in the new job");
    else if (rc == 0 && !scaling.of_scheduler && model_has_scheduler(model))
        planner_note(planner, "the run's scheduler has saved no rate, so it takes its own from the job's settings; "
                              "scale the rate there too, or the new one lasts one step");
    vec_free(&scaling.keys);
    map_free(&scaling.done);
    return rc;
}

const char *rate_warning(const struct model *model)
{
    return model_has_scheduler(model)
               ? "a rate that is written to param_groups.json lasts one step if the scheduler then restores its own, "
                 "as "
                 "most do; `ckptfs edit --lr-scale X` changes the groups and the scheduler together"
               : NULL;
}

const char *written_rate_warning(const struct model *model)
{
    bool differs = false;
    for (size_t g = 0; model->groups_replaced && g < model->groups.count && g < model->saved->groups.count; g++)
        differs |= !value_equal(value_get(model->groups.at[g].options, "lr"),
                                value_get(model->saved->groups.at[g].options, "lr"));
    return differs ? rate_warning(model) : NULL;
}

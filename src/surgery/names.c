/* --drop GLOB, --rename FROM:TO and --tie NAME=NAME */
#include "codec/pickle_write.h"
#include "convert/schedule.h"
#include "convert/ties.h"
#include "surgery/planner.h"

static void add_tie(struct planner *planner, const char *alias, const struct param *holder, bool leads)
{
    json_t *step = planner_step(planner, "tie", alias);
    json_object_set_new(step, "to", json_text(holder->fqn));
    if (leads)
        json_object_set_new(step, "leads", json_true());
}

static void drop_extra(void *context, const char *path)
{
    struct planner *planner = context;
    const struct entry *entry = model_find(planner->model, path);
    if (entry && entry->role == ROLE_EXTRA)
        json_object_set_new(planner_step(planner, "extra", NULL), "path", json_text(entry->path));
}

void plan_dropping(struct planner *planner, const struct param *param, const bool *dropped)
{
    param_list names = {0};
    const struct param *heir = NULL;
    if (param->weight && param_is_optimized(param))
        find_tie(planner, param, &names);
    vec_each (name, &names)
        heir = heir || dropped[(*name)->number] || param_is_optimized(*name) ? heir : *name;
    vec_free(&names);
    if (heir) {
        add_tie(planner, heir->fqn, param, true);
        planner_report(planner, param_path(planner, heir), "takes over the states of %s", param->fqn);
    }
    planner_step(planner, "drop", param->fqn);
    value_each_reference(param_details(param)->extra_state, drop_extra, planner);
    value_each_reference(param_details(param)->nested_states, drop_extra, planner);
    planner_report(planner, param_path(planner, param), "dropped%s",
                   param->state_count && !heir ? ", with its states" : "");
}

/* An optimizer cannot step with only some of a parameter's states. Without a master, it steps the weight. */
static int drop_states(struct planner *planner, const char *glob, const struct param *param, struct error *err)
{
    if (glob_names_folder(planner, glob, param)) {
        planner_step(planner, "freeze", param->fqn);
        value_each_reference(param_details(param)->nested_states, drop_extra, planner);
        planner_report(planner, path_of_state(planner->arena, param->fqn, NULL), "taken out of the optimizer");
        return 1;
    }
    for (size_t i = 0; i < param->state_count; i++) {
        const struct entry *state = param->states[i];
        if (!glob_matches(glob, state->path))
            continue;
        if (!text_is(state->state, MASTER))
            return fail(
                err, EINVAL,
                "the optimizer could not step %s without its %s; --reset-state starts a state afresh, and --drop "
                "optim/%s takes the parameter out of the optimizer",
                param->fqn, state->state, param->fqn);
        planner_tensor(planner, state, NULL);
        planner_report(planner, state->path, "dropped");
    }
    return 0;
}

int plan_drop(struct planner *planner, const char *glob, struct error *err)
{
    const struct model *model = planner->model;
    const struct param *named = find_param(model, glob);
    bool *dropped = arena_alloc(planner->arena, model->params.count, sizeof *dropped);
    bool drops_weights = false, keeps_optimizer = false;
    model_each_param (param, model) {
        dropped[param->number] = named ? param == named : glob_names_weight(planner, glob, param);
        drops_weights |= dropped[param->number] && param->weight;
    }
    if (drops_weights && check_states_are_named(model, err) < 0)
        return -1;
    model_each_param (param, model) {
        int leaves = dropped[param->number] ? 1 : drop_states(planner, glob, param, err);
        if (leaves < 0)
            return -1;
        if (dropped[param->number])
            plan_dropping(planner, param, dropped);
        keeps_optimizer |= !leaves && param_is_optimized(param);
    }
    if (!keeps_optimizer && !drops_weights && model->groups.count &&
        (json_array_size(planner->surgery->steps) || glob_matches(glob, "optim/"))) {
        planner_step(planner, "ungroup", NULL);
        planner_report(planner, "param_groups.json", "dropped");
    }
    for (size_t i = 0; i < model->extras.count; i++) {
        const char *path = model_extra_at(model, (int64_t)i)->path;
        if (!glob_matches(glob, path) && !text_is(text_after(glob, path), ".json") &&
            !text_is(text_after(glob, path), ".npy"))
            continue;
        drop_extra(planner, path);
        planner_report(planner, path, "dropped");
    }
    return json_array_size(planner->surgery->steps) ? 0 : no_such_name(planner, glob, err);
}

int plan_rename(struct planner *planner, const char *argument, struct error *err)
{
    const char *colon = strchr(argument, ':');
    if (!colon)
        return fail(err, EINVAL, "must be FROM:TO, where FROM is the start of a name, such as backbone.:model.");
    const char *from = arena_strndup(planner->arena, argument, (size_t)(colon - argument)), *to = colon + 1;
    bool matches = false;
    model_each_param (param, planner->model) {
        const char *rest = fqn_is_id(param->fqn) ? NULL : text_after(param->fqn, from);
        matches |= rest != NULL;
        if (!rest || text_is(from, to))
            continue;
        const char *fqn = arena_format(planner->arena, "%s%s", to, rest);
        if (!*fqn || fqn_is_id(fqn) || strlen(fqn) > MAX_KEY_BYTES)
            return fail(err, EINVAL, "%s would be called \"%.40s\", which is no name for a parameter", param->fqn, fqn);
        json_object_set_new(planner_step(planner, "rename", param->fqn), "to", json_text(fqn));
        planner_report(planner, param_path(planner, param), "renamed to %s", fqn);
    }
    return matches ? 0 : fail(err, ENOENT, "no name starts with %s; FROM is the start of an FQN, without model/", from);
}

/* torch lists a tied weight under the name that it meets first. */
static bool comes_first(const struct model *model, const struct param *a, const struct param *b)
{
    if (saved_by_megatron(model) && is_head(a->fqn) != is_head(b->fqn))
        return is_head(b->fqn); /* It builds the embedding first, in whatever order it saves. */
    if (is_usual_alias(a->fqn) != is_usual_alias(b->fqn) && !model->from->traits.weights_in_order)
        return is_usual_alias(b->fqn);
    if (model->from->traits.order_known && a->group != NONE && a->group == b->group)
        return a->position < b->position;
    return model->from->traits.weights_in_order && a->number < b->number;
}

static void tie_names(struct planner *planner, const param_list *losers, const param_list *keepers)
{
    const struct param *holder = keepers->at[0], *first = losers->at[0];
    bool leads = param_is_optimized(holder) && comes_first(planner->model, first, holder);
    for (size_t i = losers->count; i-- > 0;) { /* The one that may lead comes last, while the holder still holds. */
        add_tie(planner, losers->at[i]->fqn, holder, leads && i == 0);
        planner_report(planner, param_path(planner, losers->at[i]), "tied to %s, whose values and states count",
                       holder->fqn);
    }
    if (is_head(first->fqn) || is_head(holder->fqn))
        config_follow_tie(planner, true);
}

int plan_tie(struct planner *planner, const char *argument, struct error *err)
{
    const struct model *model = planner->model;
    const char *sign = strchr(argument, '=');
    if (!sign || sign == argument)
        return fail(err, EINVAL, "must be NAME=NAME, such as lm_head.weight=model.embed_tokens.weight");
    const char *name = arena_strndup(planner->arena, argument, (size_t)(sign - argument));
    const struct param *alias = find_param(model, name), *target = find_param(model, sign + 1);
    target = target ? target : find_implied_owner(planner, sign + 1);
    alias = alias ? alias : find_implied_owner(planner, name);
    if (!target || !target->weight)
        return no_such_name(planner, sign + 1, err);
    if (check_states_are_named(model, err) < 0)
        return -1;
    if (!alias) {
        name = text_after(name, "model/") ? text_after(name, "model/") : name;
        add_tie(planner, name, target, false);
        planner_report(planner, path_of_weight(planner->arena, name), "added, tied to %s", target->fqn);
        if (is_head(name))
            config_follow_tie(planner, true);
        return 0;
    }
    if (!alias->shape || !shape_equal(alias->shape, target->shape))
        return fail(err, EINVAL, "%s has shape %s and %s has %s; --resize one of them first", alias->fqn,
                    alias->shape ? shape_text(alias->shape).text : "none", target->fqn, shape_text(target->shape).text);
    param_list losers = {0}, keepers = {0};
    find_tie(planner, alias, &losers);
    find_tie(planner, target, &keepers);
    int rc = 0;
    if (losers.at[0] != keepers.at[0] && !keepers.at[0]->weight)
        rc = fail(err, EINVAL, "the states of %s are under %s, a name that has no weight in the files", target->fqn,
                  keepers.at[0]->fqn);
    else if (losers.at[0] != keepers.at[0])
        tie_names(planner, &losers, &keepers);
    vec_free(&losers);
    vec_free(&keepers);
    return rc;
}

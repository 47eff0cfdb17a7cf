/* --set PATH=FILE */
#include "base/checked.h"
#include "base/nearest.h"
#include "codec/pickle_build.h"
#include "codec/pickle_json.h"
#include "convert/cursor.h"
#include "export/form.h"
#include "model/groups.h"
#include "model/priming.h"
#include "overlay/change.h"
#include "store/disk.h"
#include "surgery/planner.h"
#include "tensor/cast.h"
#include "tensor/derive.h"

static void free_file(void *file)
{
    file_free(file);
}

static void release_tensor(void *tensor)
{
    tensor_release(tensor);
}

static int read_json(struct planner *planner, const char *name, struct value *value, struct error *err)
{
    struct buffer text = {0};
    *value = disk_read_text(name, &text, err) < 0
                 ? (struct value){0}
                 : value_parse_json(planner->heap, buffer_text(&text), text.length, name, err);
    buffer_free(&text);
    return value_kind(*value) == VALUE_ABSENT ? -1 : 0;
}

/* A .bin file needs `like`, which may be NULL. A single number may also be given as JSON. */
static struct tensor *read_tensor(struct planner *planner, const char *name, struct tensor *like, struct error *err)
{
    enum form form = form_of_name(name);
    struct value value;
    double number;
    if (form == FORM_COUNT && like && like->shape.ndim == 0) {
        if (read_json(planner, name, &value, err) < 0)
            return NULL;
        if (value_number(value, &number))
            return tensor_constant(planner->arena, DT_FLOAT64, &like->shape, &number);
    }
    if (form == FORM_COUNT || (form == FORM_BIN && !like)) {
        error_set(err, EINVAL, "%s: a tensor must be in a file that ends in .npy, .safetensors%s", name,
                  like ? ", .pt or .bin" : " or .pt, since nothing else gives its shape");
        return NULL;
    }
    struct file *file = file_new(NULL, name);
    struct tensor *tensor = arena_new(planner->arena, struct tensor), nothing = {.dtype = DT_UINT8};
    struct region region = region_whole(like ? like : &nothing);
    arena_defer(planner->arena, free_file, file);
    arena_defer(planner->arena, release_tensor, tensor);
    return file_check(file, err) < 0 || form_read(form, window_whole(file), &region, tensor, planner->arena, err) < 0 ||
                   tensor_check(tensor, err) < 0
               ? NULL
               : tensor;
}

/* It takes what a write to the entry's file would. */
static struct tensor *fitted(struct planner *planner, const struct entry *entry, struct tensor *value,
                             struct error *err)
{
    struct region whole = region_whole(entry->tensor), converted;
    if (!shape_equal(&value->shape, &entry->tensor->shape)) {
        error_set(err, EINVAL, "the value has shape %s, and %s has %s; put a --resize or a --drop of it first",
                  shape_text(&value->shape).text, entry->path, shape_text(&entry->tensor->shape).text);
        return NULL;
    }
    if (change_convert(&whole, value, planner->arena, &converted, err) < 0)
        return NULL;
    return tensor_cast(planner->arena, converted.tensor, converted.dtype);
}

static int set_entry(struct planner *planner, const struct entry *entry, struct tensor *value, struct error *err)
{
    value = fitted(planner, entry, value, err);
    if (!value)
        return -1;
    json_t *step = planner_tensor(planner, entry, recipe_of_value(planner, value));
    if (entry->origin == ORIGIN_MISSING && entry->is_number)
        json_object_set_new(step, "is_number", json_true());
    planner_report(planner, entry->path, "set");
    return 0;
}

/* A weight, its other names and its master are one value. The moments stay, as they do when torch copies into one. */
static int set_weight(struct planner *planner, const struct param *param, struct tensor *value, struct error *err)
{
    param_list names = {0};
    if (planner->model->master_count && check_states_are_named(planner->model, err) < 0)
        return -1;
    find_tie(planner, param, &names);
    const struct entry *master = param_state(names.at[0], MASTER);
    int rc = master && !(value = fitted(planner, master, value, err)) ? -1 : 0;
    struct tensor *rounded = value;
    for (size_t i = 0; rc == 0 && i < names.count; i++) {
        const struct entry *weight = names.at[i]->weight;
        if (weight)
            rounded = fitted(planner, weight, rounded->dtype == weight->tensor->dtype ? rounded : value, err);
        rc = !rounded ? -1 : weight ? set_entry(planner, weight, rounded, err) : 0;
    }
    vec_free(&names);
    return rc == 0 && master ? set_entry(planner, master, value, err) : rc;
}

static json_t *recipe_of_initial(struct planner *planner, const struct param *param, const struct initial_state *state)
{
    if (state->is_master)
        return recipe_of_value(planner, tensor_cast(planner->arena, param->weight->tensor, state->dtype));
    json_t *recipe = surgery_write_type(state->dtype, &state->shape);
    json_object_update_new(recipe, recipe_of_fill(state->value, state->dtype));
    return recipe;
}

/* Whether a parameter may have a step of its own is for the target of a conversion to say. */
static bool is_inexact(const struct initial_state *state)
{
    return state->inexact && !text_is(state->name, "step");
}

/* An optimizer that finds one of a parameter's states wants them all. */
static int prime_others(struct planner *planner, const struct param *param, const struct entry *given,
                        struct error *err)
{
    initial_states plan = {0};
    int rc = plan_missing(planner->model, param, &(struct asking){.state = given->state}, &plan, err);
    for (size_t i = 0; rc == 0 && i < plan.count; i++) {
        const struct initial_state *state = &plan.at[i];
        const struct entry entry = {.role = ROLE_STATE, .fqn = param->fqn, .state = state->name};
        if (text_is(state->name, given->state))
            continue;
        json_t *recipe = recipe_of_initial(planner, param, state);
        json_object_set_new(planner_tensor(planner, &entry, recipe), "is_number", json_boolean(state->is_number));
        planner_report(planner, path_of_state(planner->arena, param->fqn, state->name), "primed");
        if (is_inexact(state) && !planner->plan->inexact)
            rc = fail(err, EINVAL, "its %s is missing too, and %s; --inexact primes it all the same", state->name,
                      state->inexact);
    }
    vec_free(&plan);
    return rc;
}

static int set_tensor(struct planner *planner, const struct entry *entry, const char *file, struct error *err)
{
    const struct param *param = entry->role == ROLE_EXTRA ? NULL : model_param_at(planner->model, entry->number);
    struct tensor *value = read_tensor(planner, file, entry->tensor, err);
    if (!value || (param && entry->origin == ORIGIN_MISSING && prime_others(planner, param, entry, err) < 0))
        return -1;
    bool is_weight = param && (!entry->state || text_is(entry->state, MASTER));
    if (is_weight && set_weight(planner, param, value, err) < 0)
        return -1;
    return is_weight && entry->origin != ORIGIN_MISSING ? 0 : set_entry(planner, entry, value, err);
}

static size_t shared_ending(const char *a, const char *b)
{
    size_t words = 0, m = strlen(a), n = strlen(b);
    for (; m && n && a[m - 1] == b[n - 1]; m--, n--)
        words += a[m - 1] == '.';
    return words;
}

/* Trainers group their parameters by the number of axes, or by the ends of their names. */
static const struct param *most_alike(const struct model *model, const char *fqn, const struct shape *shape)
{
    const struct param *best = NULL;
    size_t most = 0;
    model_each_param (param, model) {
        if (!param->weight || !dtype_is_float(param->weight->tensor->dtype) ||
            (model->groups.count && param->group == NONE))
            continue;
        size_t likeness =
            1 + shared_ending(param->fqn, fqn) + ((param->shape->ndim > 1) == (shape->ndim > 1) ? MAX_KEY_BYTES : 0);
        best = likeness > most ? param : best;
        most = likeness > most ? likeness : most;
    }
    return best;
}

static void add_state(json_t *states, const char *name, json_t *recipe, bool is_number)
{
    json_array_append_new(
        states, json_pack("{s:o,s:o,s:b}", "state", json_text(name), "tensor", recipe, "is_number", is_number));
}

/* Priming needs the parameter in a model, so the step is tried first. Where it knows no exact values, the states stay
 * missing, and `ckptfs prime` says why. */
static int add_fresh_states(struct planner *planner, const char *fqn, json_t *states, struct error *err)
{
    const struct model *model = surgery_apply(planner->model, planner->surgery, 1, err);
    if (!model)
        return -1;
    initial_states plan = {0};
    bool is_known = plan_missing(model, model_param(model, fqn), NULL, &plan, &(struct error){0}) == 0;
    vec_each (state, &plan)
        is_known &= !is_inexact(state);
    for (size_t i = 0; is_known && i < plan.count; i++)
        add_state(states, plan.at[i].name, recipe_of_initial(planner, model_param(model, fqn), &plan.at[i]),
                  plan.at[i].is_number);
    vec_free(&plan);
    model_drop(model);
    return 0;
}

static int add_param(struct planner *planner, const char *fqn, const char *file, struct error *err)
{
    const struct model *model = planner->model;
    if (!*fqn || fqn_is_id(fqn) || strlen(fqn) > MAX_KEY_BYTES || model_param(model, fqn))
        return fail(err, EINVAL, "a new parameter cannot have that name");
    struct tensor *value = check_states_are_named(model, err) < 0 ? NULL : read_tensor(planner, file, NULL, err);
    if (!value)
        return -1;
    bool is_trained = dtype_is_float(value->dtype) && dtype_size(value->dtype) > 1;
    const struct param *like = is_trained ? most_alike(model, fqn, &value->shape) : NULL;
    const struct entry *master = param_state(like, MASTER);
    json_t *step = planner_step(planner, "add", fqn), *states = json_array();
    json_object_set_new(step, "states", states);
    if (like && master && like->group != NONE && cast_is_target(master->tensor->dtype)) {
        value = tensor_cast(planner->arena, value, master->tensor->dtype);
        add_state(states, MASTER, recipe_of_value(planner, value), false);
    }
    if (like && dtype_size(like->weight->tensor->dtype) > 1)
        value = tensor_cast(planner->arena, value, like->weight->tensor->dtype);
    json_object_set_new(step, "tensor", recipe_of_value(planner, value));
    if (like && like->group != NONE)
        json_object_set_new(step, "group", json_integer(like->group));
    if (add_fresh_states(planner, fqn, states, err) < 0)
        return -1;
    planner_report(planner, path_of_weight(planner->arena, fqn), "added as %s %s%s", dtype_name(value->dtype),
                   shape_text(&value->shape).text,
                   like && like->group != NONE
                       ? arena_format(planner->arena, ", in group %lld like %s", (long long)like->group, like->fqn)
                       : "");
    if (is_head(fqn) && value->shape.ndim > 1)
        config_follow_tie(planner, false);
    return 0;
}

static int set_groups(struct planner *planner, const char *file, struct error *err)
{
    struct buffer text = {0};
    json_t *groups =
        disk_read_text(file, &text, err) < 0 ? NULL : json_parse(buffer_text(&text), text.length, file, err);
    buffer_free(&text);
    if (!groups || change_check_groups(planner->model, groups, err) < 0) {
        json_decref(groups);
        return -1;
    }
    for (size_t g = 0; g < json_array_size(groups) && g < planner->model->groups.count; g++) {
        double before, after;
        if (value_number(value_get(group_options(planner->model, (int64_t)g), "lr"), &before) &&
            json_to_number(json_object_get(json_array_get(groups, g), "lr"), &after) && before != after &&
            rate_warning(planner->model))
            planner_note(planner, "%s", rate_warning(planner->model));
    }
    json_object_set_new(planner_step(planner, "groups", NULL), "groups", groups);
    planner_report(planner, "param_groups.json", "set");
    return 0;
}

static const char *without_suffix(struct arena *arena, const char *path)
{
    bool has_one = form_of_name(path) != FORM_COUNT || text_has_suffix(path, ".json");
    return has_one ? arena_strndup(arena, path, (size_t)(strrchr(path, '.') - path)) : path;
}

static const struct entry *entry_at(struct planner *planner, const char *path)
{
    const struct entry *entry = model_find(planner->model, path);
    return entry ? entry : model_find(planner->model, without_suffix(planner->arena, path));
}

/* A new key is often a typing error, or belongs one level down, as transformers 5 has rope_theta. */
static void note_likelier_key(struct planner *planner, struct cursor parent, const char *key)
{
    struct nearest nearest = {.word = key};
    const char *nested = NULL;
    strings names = {0};
    cursor_names(parent, planner->arena, &names);
    vec_each (name, &names) {
        nearest_consider(&nearest, *name);
        if (cursor_exists(cursor_child(cursor_child(parent, *name), key)))
            nested = arena_format(planner->arena, "%s/%s", *name, key);
    }
    vec_free(&names);
    if (nested || nearest.best)
        planner_note(planner, "%s is a new key, which a loader may ignore; did you mean %s?", key,
                     nested ? nested : nearest.best);
}

/* The name of a pipe tells nothing later on, so `status` shows what came through it. */
static void record_piped(struct planner *planner, const char *file, const char *text)
{
    struct surgery *surgery = planner->surgery;
    if (text_after(file, "/dev/") || text_after(file, "/proc/"))
        surgery->argument = arena_format(&surgery->pool->arena, "%.*s=%.200s", (int)strcspn(surgery->argument, "="),
                                         surgery->argument, text);
}

/* `rest` has the keys within the value, with a slash between two, or is NULL. */
static int set_value(struct planner *planner, const char *path, struct value old, const char *rest, const char *file,
                     struct error *err)
{
    struct value value;
    strings keys = {0};
    int rc = read_json(planner, file, &value, err);
    struct cursor cursor = cursor_at_value(old);
    for (char *names = arena_strdup(planner->arena, rest), *key; rc == 0 && (key = strsep(&names, "/"));) {
        bool may_be_new = !names && *key && value_is_dict(cursor.value);
        if (may_be_new && !cursor_exists(cursor_child(cursor, key)))
            note_likelier_key(planner, cursor, key);
        cursor = cursor_child(cursor, key);
        vec_push(&keys, key);
        if (!cursor_exists(cursor) && !may_be_new)
            rc = fail(err, ENOENT, "%s has no member \"%s\"; `ckptfs cat CKPT %s.json` shows it", path, key, path);
    }
    double number;
    if (rc == 0 && value_kind(cursor.value) == VALUE_FLOAT && value_number(value, &number))
        value = value_new_float(planner->heap, number); /* Tools such as jq write 1.0 as 1. */
    if (rc == 0) {
        planner_value(planner, path, &keys, value);
        planner_report(planner, rest ? arena_format(planner->arena, "%s/%s", path, rest) : path, "%s %.200s",
                       cursor_exists(cursor) ? "set to" : "added as", planner_json(planner, value));
        record_piped(planner, file, planner_json(planner, value));
    }
    vec_free(&keys);
    return rc;
}

static int set_extra(struct planner *planner, const char *path, const char *file, struct error *err)
{
    for (const char *end = path + strlen(path); end; end = memrchr(path, '/', (size_t)(end - path))) {
        const struct entry *extra = entry_at(planner, arena_strndup(planner->arena, path, (size_t)(end - path)));
        if (extra && !extra->tensor)
            return set_value(planner, extra->path,
                             text_is(extra->path, planner->config_path) ? planner->config : extra->value,
                             *end ? end + 1 : NULL, file, err);
    }
    return no_such_name(planner, path, err);
}

static int set_config(struct planner *planner, const char *rest, const char *file, struct error *err)
{
    const char *path = planner->config_is_args ? NULL : planner->config_path;
    if (*rest && !path)
        return fail(err, ENOENT, "the checkpoint has no config.json; set the whole of it, or give --hf-assets DIR");
    if (*rest)
        config_bring_in(planner);
    return set_value(planner, path ? path : "extra/config", path ? planner->config : (struct value){0},
                     *rest ? rest + 1 : NULL, file, err);
}

int plan_set(struct planner *planner, const char *argument, struct error *err)
{
    const char *sign = strchr(argument, '=');
    if (!sign || !sign[1])
        return fail(err, EINVAL, "must be PATH=FILE, such as model/lm_head.weight=head.npy");
    const char *path = arena_strndup(planner->arena, argument, (size_t)(sign - argument)), *file = sign + 1;
    const char *in_config = text_after(path, "config.json"), *fqn = text_after(path, "model/");
    const struct param *param = find_param(planner->model, path);
    const struct entry *entry = param ? param->weight : entry_at(planner, path);
    if (text_is(path, "param_groups.json"))
        return set_groups(planner, file, err);
    if (in_config && (!*in_config || *in_config == '/'))
        return set_config(planner, in_config, file, err);
    if (entry && entry->tensor)
        return set_tensor(planner, entry, file, err);
    if (fqn)
        return add_param(planner, without_suffix(planner->arena, fqn), file, err);
    if (text_after(path, "extra/"))
        return set_extra(planner, path, file, err);
    no_such_name(planner, path, err);
    if (!strchr(path, '/'))
        error_append(err, ". A new parameter is set as model/%s", path);
    return -1;
}

/* Finds the records of a model by their names. */
#include "model/builder.h"

#include "base/checked.h"

/* Most FQNs stand in paths as they are. The others are also filed by their form in a path, in this scope. */
static const char ESCAPED;

static void free_names(void *context)
{
    struct names *names = context;
    map_free(&names->params);
    map_free(&names->extras);
    path_tree_free(&names->tree);
}

/* Gives NULL if the name stands in a path as it is. */
static const char *escaped_form(const char *fqn, struct buffer *scratch)
{
    scratch->length = 0;
    path_add_name(scratch, fqn);
    return text_is(buffer_text(scratch), fqn) ? NULL : scratch->data;
}

static bool file_param(struct names *names, const char *fqn, const struct param *param, struct buffer *scratch)
{
    if (map_get(&names->params, fqn))
        return false;
    const char *escaped = escaped_form(fqn, scratch);
    map_put(&names->params, fqn, param);
    if (escaped)
        map_put_in(&names->params, &ESCAPED, arena_strdup(&names->pool->arena, escaped), param);
    return true;
}

static void file_former_names(struct names *names, const struct param *param, struct buffer *scratch)
{
    const struct param_details *details = param_details(param);
    if (details->former_fqn)
        file_param(names, details->former_fqn, param, scratch);
    if (details->former_optim_fqn)
        file_param(names, details->former_optim_fqn, param, scratch);
}

static void file_former_paths(struct names *names, const struct param *param)
{
    for (size_t i = 0; i < param->state_count; i++)
        if (text_after(param->states[i]->former_path, "extra/"))
            map_put(&names->extras, param->states[i]->former_path, param->states[i]);
}

const char *builder_index_names(struct builder *builder)
{
    enum { LOOK_AHEAD = 8 };
    struct model *model = builder->model;
    param_list detailed = {0};
    struct names *names = arena_new(builder->arena, struct names);
    struct buffer scratch = {0};
    const char *repeated = NULL;
    names->pool = pool_hold(builder->pool);
    arena_defer(builder->arena, free_names, names);
    map_reserve(&names->params, model->params.count);
    model_each_param (param, model) {
        const struct param *later = model_param_at(model, param->number + LOOK_AHEAD);
        if (later)
            map_prefetch(&names->params, later->fqn);
        if (!file_param(names, param->fqn, param, &scratch))
            repeated = param->fqn;
        if (param->details)
            vec_push(&detailed, param);
        file_former_paths(names, param);
    }
    vec_each (param, &detailed) /* A former name gives way to every present one. */
        file_former_names(names, *param, &scratch);
    vec_free(&detailed);
    for (size_t i = 0; i < model->extras.count; i++) {
        const struct entry *extra = model_extra_at(model, (int64_t)i);
        if (!extra)
            continue;
        map_put(&names->extras, extra->path, extra);
        if (extra->former_path)
            map_put(&names->extras, extra->former_path, extra);
        path_tree_add(&names->tree, text_after(extra->path, "extra/"), extra, !extra->is_unlisted);
    }
    buffer_free(&scratch);
    if (model->names)
        pool_drop(model->names->pool);
    model->names = names;
    return repeated;
}

/* The names lead to the records as they were when the names were indexed, of which only the number is still sure. */
static const struct param *current_param(const struct model *model, const struct param *named)
{
    return named ? model_param_at(model, named->number) : NULL;
}

const struct param *model_param(const struct model *model, const char *fqn)
{
    return current_param(model, map_get(&model->names->params, fqn));
}

static const struct param *named_in_path(const struct names *names, const char *name)
{
    const struct param *param = map_get_in(&names->params, &ESCAPED, name);
    if (param || !(param = map_get(&names->params, name)))
        return param;
    struct buffer scratch = {0};
    bool is_as_in_path = fqn_is_id(name) || !escaped_form(name, &scratch);
    buffer_free(&scratch);
    return is_as_in_path ? param : NULL;
}

const struct param *model_param_in_path(const struct model *model, const char *name)
{
    return current_param(model, named_in_path(model->names, name));
}

static const struct entry *find_by(const struct model *model, const struct names *names, const char *path)
{
    const char *weight = text_after(path, "model/"), *folder = text_after(path, "optim/");
    const char *slash = folder ? strchr(folder, '/') : NULL;
    const struct param *owner = weight ? current_param(model, named_in_path(names, weight)) : NULL;
    if (owner)
        return owner->weight;
    if (!slash) {
        const struct entry *extra = map_get(&names->extras, path);
        if (extra && extra->role == ROLE_STATE)
            return find_by(model, names, extra->path);
        return extra ? model_extra_at(model, extra->number) : NULL;
    }
    char *name = xstrndup(folder, (size_t)(slash - folder));
    const struct param *param = current_param(model, named_in_path(names, name));
    free(name);
    return param ? param_state_in_path(param, slash + 1) : NULL;
}

const struct entry *model_find(const struct model *model, const char *path)
{
    return find_by(model, model->names, path);
}

const struct entry *model_follow(const struct model *model, const char *root_path)
{
    return find_by(model, model->saved->names, root_path);
}

const struct path_tree *model_extras(const struct model *model)
{
    return &model->names->tree;
}

const struct param *model_next_param(const struct model *model, int64_t number)
{
    const struct param *param = NULL;
    while (!param && (size_t)++number < model->params.count)
        param = model_param_at(model, number);
    return param;
}

void model_entries(const struct model *model, entry_list *list)
{
    model_each_param (param, model) {
        if (param->weight)
            vec_push(list, param->weight);
        for (size_t i = 0; i < param->state_count + param->missing_count; i++)
            vec_push(list, param->states[i]);
    }
    for (size_t i = 0; i < model->extras.count; i++)
        if (model_extra_at(model, (int64_t)i) && !model_extra_at(model, (int64_t)i)->is_unlisted)
            vec_push(list, model_extra_at(model, (int64_t)i));
}

static int compare_positions(const void *left, const void *right)
{
    const struct param *a = *(const struct param *const *)left, *b = *(const struct param *const *)right;
    int order = compare_i64(a->group == NONE ? INT64_MAX : a->group, b->group == NONE ? INT64_MAX : b->group);
    return order ? order : compare_i64(a->position, b->position);
}

void model_optimized(const struct model *model, param_list *list)
{
    model_each_param (param, model)
        if (param_is_optimized(param))
            vec_push(list, param);
    vec_sort(list, compare_positions);
}

size_t model_overlay_changes(const struct model *model)
{
    return model->change_count + model->groups_replaced + model->from->edit_count;
}

bool model_has_optimizer(const struct model *model)
{
    return model->state_count || (model->groups.count && !model->lacks_groups);
}

const struct param_details *param_details(const struct param *param)
{
    static const struct param_details none;
    return param->details ? param->details : &none;
}

struct param_details *param_edit_details(struct param *param, struct arena *arena)
{
    struct param_details *details = arena_copy(arena, param_details(param), sizeof *details);
    details->number = param->number;
    param->details = details;
    return details;
}

void param_set_fqn(struct param *param, const char *fqn, struct arena *arena)
{
    param->fqn = fqn;
    if (!param->details)
        return;
    struct param_details *details = param_edit_details(param, arena);
    details->former_fqn = details->former_optim_fqn = NULL;
}

const struct entry *param_state(const struct param *param, const char *state)
{
    for (size_t i = 0; param && i < param->state_count; i++)
        if (text_is(param->states[i]->state, state))
            return param->states[i];
    return NULL;
}

const struct entry *param_state_in_path(const struct param *param, const char *name)
{
    for (size_t i = 0; i < param->state_count + param->missing_count; i++)
        if (entry_is_called(param->states[i], name))
            return param->states[i];
    return param->addable && entry_is_called(param->addable, name) ? param->addable : NULL;
}

bool param_is_optimized(const struct param *param)
{
    return param->position != NONE;
}

const struct entry *param_master(const struct model *model, const struct param *param)
{
    const struct entry *master = param_state(param, MASTER), *weight = param->weight;
    if (!master && weight)
        master = param_state(model_param_at(model, weight->tied_to), MASTER);
    return master && weight && shape_equal(&master->tensor->shape, &weight->tensor->shape) ? master : NULL;
}

static void drop_model(void *model)
{
    model_drop(model);
}

void model_keep(struct arena *arena, const struct model *model)
{
    arena_defer(arena, drop_model, (void *)model);
}

#include "model/groups.h"

#include "codec/pickle_build.h"
#include "codec/pickle_json.h"
#include "model/builder.h"

void members_find(const struct model *model, struct members *members)
{
    *members = (struct members){.starts = xcalloc(model->groups.count + 1, sizeof *members->starts)};
    model_optimized(model, &members->all);
    vec_each (param, &members->all)
        if ((*param)->group != NONE)
            members->starts[(*param)->group + 1]++;
    for (size_t group = 0; group < model->groups.count; group++)
        members->starts[group + 1] += members->starts[group];
}

void members_free(struct members *members)
{
    vec_free(&members->all);
    free(members->starts);
}

bool members_are_as_saved(const struct model *model)
{
    const struct model *saved = model->saved;
    struct members then, now;
    members_find(saved, &then);
    members_find(model, &now);
    bool same = saved->groups.count <= model->groups.count;
    for (size_t g = 0; same && g < saved->groups.count; g++) {
        same = members_count(&then, g) == members_count(&now, g);
        for (size_t i = 0; same && i < members_count(&then, g); i++)
            same = members_at(&then, g, i)->number == members_at(&now, g, i)->number;
    }
    members_free(&then);
    members_free(&now);
    return same;
}

struct value group_options(const struct model *model, int64_t group)
{
    return group >= 0 && (size_t)group < model->groups.count ? model->groups.at[group].options : (struct value){0};
}

bool is_member_key(const char *key)
{
    return text_is(key, "params") || text_is(key, "param_names");
}

struct value dict_with(struct pickle *heap, struct value dict, const char *key, struct value value)
{
    VEC(struct value) items = {0};
    bool has_value = value_kind(value) != VALUE_ABSENT, found = false;
    for (size_t i = 0; i < value_length(dict); i++) {
        bool is_key = text_is(value_string(value_key(dict, i)), key);
        found |= is_key;
        if (is_key && !has_value)
            continue;
        vec_push(&items, value_key(dict, i));
        vec_push(&items, is_key ? value : value_at(dict, i));
    }
    if (!found && has_value) {
        vec_push(&items, value_new_string(heap, key));
        vec_push(&items, value);
    }
    struct value copy = value_new_dict(heap, items.at, items.count);
    vec_free(&items);
    return copy;
}

void dict_add(struct pickle *heap, struct value dict, const char *key, struct value value)
{
    value_append(heap, dict, (struct value[]){value_new_string(heap, key), value}, 2);
}

struct value group_fqns(const struct members *members, size_t group, struct pickle *heap)
{
    VEC(struct value) names = {0};
    for (size_t i = 0; i < members_count(members, group); i++)
        vec_push(&names, value_new_string(heap, members_at(members, group, i)->fqn));
    struct value list = value_new_list(heap, names.at, names.count);
    vec_free(&names);
    return list;
}

struct value group_value(const struct model *model, const struct members *members, size_t group, struct value params,
                         struct pickle *heap)
{
    struct value options = model->groups.at[group].options, names = value_get(options, "param_names");
    if (value_is_set(names) && (model->is_renamed || value_length(names) != members_count(members, group)))
        options = dict_with(heap, options, "param_names", group_fqns(members, group, heap));
    return dict_with(heap, options, "params", params);
}

struct value groups_value(const struct model *model, struct pickle *heap)
{
    struct members members;
    VEC(struct value) groups = {0};
    members_find(model, &members);
    for (size_t group = 0; group < model->groups.count; group++)
        vec_push(&groups, group_value(model, &members, group, group_fqns(&members, group, heap), heap));
    struct value list = value_new_list(heap, groups.at, groups.count);
    vec_free(&groups);
    members_free(&members);
    return list;
}

/* The names go in as JSON directly, since a value is shown only up to a bound and a group may have millions. */
json_t *groups_to_json(const struct model *model)
{
    struct pickle *heap = pickle_new();
    struct members members;
    json_t *groups = json_array();
    members_find(model, &members);
    for (size_t group = 0; group < model->groups.count; group++) {
        json_t *shown = value_to_json(group_value(model, &members, group, value_new_none(heap), heap));
        json_t *names = json_array();
        for (size_t i = 0; i < members_count(&members, group); i++)
            json_array_append_new(names, json_text(members_at(&members, group, i)->fqn));
        json_object_set_new(shown, "params", names);
        json_array_append_new(groups, shown);
    }
    members_free(&members);
    pickle_free(heap);
    return groups;
}

bool groups_equal(const struct model *a, const struct model *b)
{
    struct pickle *heap = pickle_new();
    struct value ours = groups_value(a, heap);
    bool equal = value_equal(ours, groups_value(b, heap));
    pickle_free(heap);
    return equal;
}

/* Groups that a user has written are JSON, which cannot tell a tuple from a list or show an object. An option that
 * still looks as it did in a saved group therefore is that saved option. */

static bool looks_like(struct value saved, const json_t *shown)
{
    json_t *own = value_kind(saved) == VALUE_ABSENT ? NULL : value_to_json(saved);
    bool same = own && json_equal(own, shown);
    json_decref(own);
    return same;
}

/* The saved group in the same place is tried first. NULL if no saved group has the option with this value. */
static const struct param_group *saved_group_with(const struct groups *saved, size_t place, const char *key,
                                                  const json_t *shown)
{
    enum { MOST_TRIED = 64 };
    for (size_t i = 0; i < saved->count && i < MOST_TRIED; i++) {
        const struct param_group *group = &saved->at[(place + i) % saved->count];
        if (looks_like(value_get(group->options, key), shown))
            return group;
    }
    return NULL;
}

/* `before` is what the option was, which shows the form that the optimizer expects. Torch's own use tuples. */
static struct value new_option(struct pickle *heap, const char *key, const json_t *shown, struct value before)
{
    double number;
    if (json_has_object(shown))
        return value_new_opaque(heap, "an object that was written as JSON");
    if (json_is_string(shown) && !value_string(before) && json_to_number(shown, &number))
        return value_new_float(heap, number);
    return value_from_json(heap, shown, !is_member_key(key) && value_kind(before) != VALUE_LIST);
}

static struct param_group read_group(const struct groups *saved, size_t place, json_t *shown, struct pickle *heap)
{
    VEC(struct value) options = {0}, tensors = {0};
    struct value before = saved->count ? saved->at[place % saved->count].options : (struct value){0};
    const char *key;
    const json_t *option;
    json_object_foreach (shown, key, option) {
        bool is_params = text_is(key, "params");
        const struct param_group *same = is_params ? NULL : saved_group_with(saved, place, key, option);
        struct value name = value_new_string(heap, key);
        vec_push(&options, name);
        vec_push(&options, is_params ? value_new_none(heap)
                           : same    ? value_get(same->options, key)
                                     : new_option(heap, key, option, value_get(before, key)));
        if (same && value_is_set(value_get(same->tensor_options, key))) {
            vec_push(&tensors, name);
            vec_push(&tensors, value_get(same->tensor_options, key));
        }
    }
    struct param_group group = {.options = value_new_dict(heap, options.at, options.count),
                                .tensor_options = value_new_dict(heap, tensors.at, tensors.count)};
    vec_free(&options);
    vec_free(&tensors);
    return group;
}

static void place_param(struct builder *builder, const struct param *param, int64_t group, int64_t position)
{
    if (param->is_listed == (group != NONE) && param->group == group && param->position == position)
        return;
    struct param *copy = builder_copy_param(builder, param, 0);
    copy->is_listed = group != NONE;
    copy->group = group;
    copy->position = position;
    builder_put_param(builder, copy->number, copy);
}

int builder_replace_groups(struct builder *builder, const json_t *shown, struct error *err)
{
    const struct model *saved = builder->model->saved;
    builder->model->groups_replaced = shown != NULL;
    model_each_param (param, builder->model) {
        const struct param *was = model_param_at(saved, param->number);
        place_param(builder, param, shown ? NONE : was->group, shown ? param->position : was->position);
    }
    if (!shown) {
        builder_put_groups(builder, saved->groups);
        return 0;
    }
    struct pickle *heap = builder_heap(builder);
    struct param_group *groups = arena_alloc(builder->arena, json_array_size(shown), sizeof *groups);
    json_t *group, *name;
    size_t g, i;
    int64_t position = 0;

    builder_put_groups(builder, (struct groups){.pool = builder->pool, .at = groups, .count = json_array_size(shown)});
    json_array_foreach (shown, g, group) {
        groups[g] = read_group(&saved->groups, g, group, heap);
        json_array_foreach (json_object_get(group, "params"), i, name) {
            const struct param *param =
                json_is_string(name) ? model_param(builder->model, json_string_value(name)) : NULL;
            if (!param)
                return fail(err, EINVAL, "does not fit the checkpoint");
            groups[g].optimizer = i ? groups[g].optimizer : param->optimizer;
            place_param(builder, param, (int64_t)g, position++);
        }
    }
    return 0;
}

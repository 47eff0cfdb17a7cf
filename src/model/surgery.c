#include "model/surgery.h"

#include "base/checked.h"
#include "codec/pickle_build.h"
#include "codec/pickle_json.h"
#include "model/edit.h"
#include "model/groups.h"
#include "model/remake.h"
#include "model/surgeon.h"

void surgery_init(struct surgery *surgery, const char *option, const char *argument)
{
    *surgery = (struct surgery){.steps = json_array(), .pool = pool_new()};
    surgery->option = arena_strdup(&surgery->pool->arena, option);
    surgery->argument = arena_strdup(&surgery->pool->arena, argument);
}

void surgery_free(struct surgery *surgery)
{
    json_decref(surgery->steps);
    vec_free(&surgery->values);
    pool_drop(surgery->pool);
}

static void release_tensor(void *tensor)
{
    tensor_release(tensor);
}

void surgery_add_window(struct surgery *surgery, enum dtype dtype, const struct shape *shape, struct window window)
{
    struct arena *arena = &surgery->pool->arena;
    struct tensor *tensor = arena_new(arena, struct tensor);
    struct box box = box_whole(shape);
    tensor_init(tensor, dtype, shape);
    arena_defer(arena, release_tensor, tensor);
    tensor_add_piece(tensor, arena, &box, (struct source){.kind = SOURCE_WINDOW, .final = true, .window = window}, 0);
    vec_push(&surgery->values, tensor);
}

json_t *surgery_write_type(enum dtype dtype, const struct shape *shape)
{
    return json_pack("{s:s,s:o}", "dtype", dtype_name(dtype), "shape", json_ints(shape->dim, shape->ndim));
}

bool surgery_read_type(const json_t *object, enum dtype *dtype, struct shape *shape)
{
    *dtype = dtype_from_torch(json_get_text(object, "dtype"));
    shape->ndim = json_to_counts(json_object_get(object, "shape"), shape->dim, MAX_AXES);
    return *dtype != DT_NONE && shape_is_sane(shape);
}

void surgery_subjects(const json_t *steps, struct map *subjects)
{
    static const char *const keys[] = {"name", "to", "path"};
    for (size_t i = 0; i < json_array_size(steps); i++)
        for (size_t k = 0; k < COUNT_OF(keys); k++)
            if (json_get_text(json_array_get(steps, i), keys[k]))
                map_put(subjects, json_get_text(json_array_get(steps, i), keys[k]), steps);
}

bool is_model_config(struct value value)
{
    return value_string(value_get(value, "model_type")) || value_is_sequence(value_get(value, "architectures")) ||
           value_string(value_get(value, "_class_name"));
}

void model_edited_extras(const struct model *model, entry_list *list)
{
    const struct model *unedited = model->from->edit_count ? model->from->remade_from : NULL;
    for (size_t i = 0; unedited && i < unedited->extras.count; i++) {
        const struct entry *extra = model_extra_at(unedited, (int64_t)i), *now = model_find(model->saved, extra->path);
        if (!now || now->changed_ns)
            vec_push(list, extra);
    }
}

static int compare_places(const void *left, const void *right)
{
    const struct new_param *a = *(struct new_param *const *)left, *b = *(struct new_param *const *)right;
    return a->place != b->place ? compare_i64(a->place, b->place) : compare_i64(a->sequence, b->sequence);
}

static int compare_turns(const void *left, const void *right)
{
    const struct new_param *a = *(struct new_param *const *)left, *b = *(struct new_param *const *)right;
    int order = compare_i64(a->param.group, b->param.group);
    order = order ? order : compare_i64(a->turn, b->turn);
    order = order ? order : compare_i64(a->param.position, b->param.position);
    return order ? order : compare_places(left, right);
}

static void list_names_in_groups(struct surgeon *surgeon, struct new_param **list, size_t count)
{
    for (size_t first = 0, end, group = 0; group < surgeon->groups.count; group++, first = end) {
        struct value *options = &surgeon->groups.at[group].options;
        while (first < count && list[first]->param.group == NONE)
            first++;
        bool differs = false;
        for (end = first; end < count && list[end]->param.group == (int64_t)group; end++)
            differs |= !list[end]->source || !text_is(list[end]->source->fqn, list[end]->param.fqn);
        if (!value_is_set(value_get(*options, "param_names")) || !(differs || surgeon->moves_members))
            continue;
        struct value names = value_new_list(surgeon->heap, NULL, 0);
        for (size_t i = first; i < end; i++)
            value_append(surgeon->heap, names, (struct value[]){value_new_string(surgeon->heap, list[i]->param.fqn)},
                         1);
        *options = dict_with(surgeon->heap, *options, "param_names", names);
    }
}

static int add_params(struct surgeon *surgeon, struct remake *remake, struct error *err)
{
    VEC(struct new_param *) list = {0};
    const char **first_names = arena_alloc(&surgeon->scratch, surgeon->params.count, sizeof *first_names);
    vec_each (each, &surgeon->params)
        if (!(*each)->is_dropped)
            vec_push(&list, *each);
    vec_sort(&list, compare_turns);
    for (size_t i = 0; i < list.count; i++)
        if (param_is_optimized(&list.at[i]->param))
            list.at[i]->param.position = (int64_t)i;
    list_names_in_groups(surgeon, list.at, list.count);
    surgeon_follow_names(surgeon, list.at, list.count, &remake_parts(remake)->from);
    vec_sort(&list, compare_places);
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < list.count; i++) {
        const struct param *param = &list.at[i]->param;
        const char **first = &first_names[list.at[i]->tie];
        rc = remake_add(remake, &(struct recipe){.fqn = param->fqn, .sources = &param, .count = 1, .tied_to = *first},
                        err);
        *first = *first ? *first : param->fqn;
    }
    vec_free(&list);
    return rc;
}

/* No row of the overlay stands for an entry of the result, whatever was written before. */
static void add_the_rest(struct surgeon *surgeon, struct model_parts *parts)
{
    const struct model *base = surgeon->base;
    size_t kept = 0;
    vec_each (entry, &parts->entries)
        if (entry->role != ROLE_EXTRA)
            parts->entries.at[kept++] = *entry;
    parts->entries.count = kept;
    vec_each (extra, &surgeon->extras)
        if (extra->path)
            vec_push(&parts->entries, *extra);
    vec_each (entry, &parts->entries) {
        entry->pool = NULL;
        entry->change_path = NULL;
    }
    parts->groups.count = 0;
    vec_each (group, &surgeon->groups)
        vec_push(&parts->groups, *group);
    parts->from.edit_count++;
    parts->from.traits.order_known &= !surgeon->loses_order && members_are_as_saved(base);
    parts->from.traits.weights_in_order &= !surgeon->loses_order;
}

static void drop_pool(void *pool)
{
    pool_drop(pool);
}

static int operate(struct surgeon *surgeon, struct remake *remake, struct error *err)
{
    const struct model *base = surgeon->base;
    for (size_t i = 0; i < base->params.count; i++)
        surgeon_add_param(surgeon, model_param_at(base, (int64_t)i));
    for (size_t i = 0; i < base->extras.count; i++)
        vec_push(&surgeon->extras, *model_extra_at(base, (int64_t)i));
    for (size_t i = 0; i < base->groups.count; i++)
        vec_push(&surgeon->groups, base->groups.at[i]);
    for (size_t i = 0; i < json_array_size(surgeon->surgery->steps); i++) {
        const json_t *step = json_array_get(surgeon->surgery->steps, i);
        if (!json_object_get(step, "groups") && surgeon_apply_step(surgeon, step, err) < 0)
            return -1;
    }
    if (add_params(surgeon, remake, err) < 0)
        return -1;
    add_the_rest(surgeon, remake_parts(remake));
    return 0;
}

/* A step that replaces the groups comes first, and does what a write of param_groups.json does. */
static const struct model *with_groups(const struct model *base, const json_t *groups, struct error *err)
{
    if (!json_is_array(groups))
        return model_hold(base);
    struct editor *editor = editor_begin(base, NULL);
    int rc = editor_apply(editor, &(struct edit){.kind = EDIT_GROUPS, .groups = groups}, err);
    const struct model *model = editor_end(editor, 0);
    if (rc == 0)
        return model;
    model_drop(model);
    return NULL;
}

const struct model *surgery_apply(const struct model *base, const struct surgery *surgery, int64_t changed_ns,
                                  struct error *err)
{
    base = with_groups(base, json_object_get(json_array_get(surgery->steps, 0), "groups"), err);
    if (!base)
        return NULL;
    struct remake *remake = remake_begin(base, (struct remake_options){.keeps_keys = true, .keeps_order = true});
    struct surgeon surgeon = {.base = base,
                              .surgery = surgery,
                              .changed_ns = changed_ns,
                              .arena = remake_arena(remake),
                              .heap = remake_heap(remake)};
    struct model *model = NULL;
    arena_defer(surgeon.arena, drop_pool, pool_hold(surgery->pool));
    if (operate(&surgeon, remake, err) < 0) {
        remake_abandon(remake);
    } else {
        struct buffer config = {0};
        if (value_is_set(surgeon.config))
            value_write_json(&config, surgeon.config);
        model = (struct model *)remake_end(remake);
        model->groups_replaced = false;
        if (config.length)
            model->config = arena_strdup(surgeon.arena, buffer_text(&config));
        buffer_free(&config);
    }
    vec_free(&surgeon.params);
    vec_free(&surgeon.extras);
    vec_free(&surgeon.groups);
    arena_free(&surgeon.scratch);
    model_drop(base);
    return model;
}

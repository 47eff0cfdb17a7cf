#include "export/structures.h"

/* Appends the paths that it holds. False if it cannot be built from this view. */
static bool list_paths(const struct structures *structures, const json_t *template, strings *paths)
{
    const char *key;
    const json_t *member;
    size_t i;
    bool whole = !json_is_null(template) && !json_has_object(json_object_get(template, "value"));
    if (json_is_string(template)) {
        vec_push(paths, json_string_value(template));
        return map_get(&structures->members, json_string_value(template));
    }
    if (json_get_text(template, "path"))
        vec_push(paths, json_get_text(template, "path"));
    json_array_foreach (template, i, member)
        whole &= list_paths(structures, member, paths);
    json_object_foreach (json_object_get(template, "dict"), key, member)
        whole &= list_paths(structures, member, paths);
    return whole;
}

struct omissions {
    size_t count;
    const char *owner, *key; /* of the first */
};

static void omit(struct omissions *omitted, const char *owner, const char *key)
{
    if (omitted->count++ == 0)
        *omitted = (struct omissions){1, owner, key};
}

static json_t *buildable(struct export *export, const json_t *templates, const char *owner, struct omissions *omitted)
{
    const struct structures *structures = export->plan;
    json_t *kept = json_object(), *template;
    const char *key;
    json_object_foreach ((json_t *)templates, key, template) {
        strings paths = {0};
        if (list_paths(structures, template, &paths)) {
            json_object_set(kept, key, template);
            vec_each (path, &paths)
                map_put(&export->nested, *path, export);
        } else {
            omit(omitted, owner, key);
        }
        vec_free(&paths);
    }
    return kept;
}

static void plan_model(struct export *export, const json_t *saved, struct omissions *omitted)
{
    struct structures *structures = export->plan;
    json_t *kept = buildable(export, saved, "the model", omitted), *template;
    const char *key;
    json_object_foreach (kept, key, template)
        if (view_keeps(export->view, path_of_weight(&export->arena, key)))
            json_object_set(structures->model, view_renamed(export->view, key, &export->arena), template);
    json_decref(kept);
}

/* An option that the user has edited is no longer the tensor that was saved. */
static void plan_options(struct export *export, const json_t *saved, struct omissions *omitted)
{
    struct structures *structures = export->plan;
    const json_t *saved_groups = json_object_get(export->view->snapshot->catalog->facts, "groups");
    json_t *group, *value;
    const char *key;
    size_t g;
    json_array_foreach (export->view->groups, g, group) {
        json_t *kept = buildable(export, json_array_get(saved, g), "a group", omitted);
        json_object_foreach (group, key, value) {
            if (!json_equal(value, json_object_get(json_array_get(saved_groups, g), key)))
                json_object_del(kept, key);
            if (!json_object_get(kept, key) && json_has_object(value))
                omit(omitted, "a group", key);
        }
        json_array_append_new(structures->options, kept);
    }
}

static void free_plan(void *plan)
{
    map_free(&((struct structures *)plan)->members);
}

void structures_plan(struct export *export, unsigned carries)
{
    const struct view *view = export->view;
    const json_t *saved = json_object_get(view->snapshot->catalog->facts, "structures");
    struct structures *structures = export->plan = arena_new(&export->arena, struct structures);
    struct omissions omitted = {0};
    export->free_plan = free_plan;
    *structures = (struct structures){export_keep(export, json_object()), export_keep(export, json_object()),
                                      export_keep(export, json_array())};
    vec_each (member, &view->members)
        if (member_is_present(member))
            map_put(&structures->members, member->entry->path, member);
    if (carries & CARRIES_MODEL)
        plan_model(export, json_object_get(saved, "model"), &omitted);
    if (has_optimizer(view))
        plan_options(export, json_object_get(saved, "options"), &omitted);
    vec_each (parameter, &view->parameters) {
        const char *fqn = parameter->parameter->fqn;
        const json_t *templates = json_object_get(json_object_get(saved, "states"), fqn);
        if (templates && parameter->states.count)
            json_object_set_new(structures->states, fqn, buildable(export, templates, fqn, &omitted));
    }
    if (omitted.count)
        export_note(
            export,
            "cannot give %zu values the form that they were saved in, such as `%s` of %s, since they hold Python "
            "objects or tensors that the view leaves out; a loader may refuse or misread them",
            omitted.count, omitted.key, omitted.owner);
}

static void write_template(struct torch_writer *writer, const struct structures *structures, const json_t *template,
                           bool tuples)
{
    struct buffer *out = &writer->pickle;
    if (json_is_string(template)) {
        write_member(writer, map_get(&structures->members, json_string_value(template)));
    } else if (json_is_array(template)) {
        if (!tuples)
            pickle_op(out, OP_EMPTY_LIST);
        pickle_op(out, OP_MARK);
        for (size_t i = 0; i < json_array_size(template); i++)
            write_template(writer, structures, json_array_get(template, i), tuples);
        pickle_op(out, tuples ? OP_TUPLE : OP_APPENDS);
    } else if (json_object_get(template, "dict")) {
        pickle_open_dict(out);
        structures_write(writer, structures, json_object_get(template, "dict"), tuples);
        pickle_close_dict(out);
    } else {
        pickle_json(out, json_object_get(template, "value"), tuples);
    }
}

void structures_write(struct torch_writer *writer, const struct structures *structures, const json_t *templates,
                      bool tuples)
{
    const char *key;
    const json_t *template;
    json_object_foreach ((json_t *)templates, key, template) {
        pickle_string(&writer->pickle, key);
        write_template(writer, structures, template, tuples);
    }
}

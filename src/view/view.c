#include "view/view.h"

#include <fnmatch.h>

#include "base/checked.h"

static bool glob_matches(const char *glob, const char *path)
{
    const char *rest = text_after(path, glob);
    return (rest && (!*rest || *rest == '/')) || fnmatch(glob, path, 0) == 0;
}

bool globs_match(const strings *globs, const char *path)
{
    vec_each (glob, globs)
        if (glob_matches(*glob, path))
            return true;
    return false;
}

bool member_is_present(const struct member *member)
{
    return member->whole.tensor && member->entry->origin != ORIGIN_MISSING;
}

const char *view_renamed(const struct view *view, const char *fqn, struct arena *arena)
{
    vec_each (renaming, &view->spec.renamings)
        if (text_after(fqn, renaming->from) && !fqn_is_id(fqn))
            return arena_format(arena, "%s%s", renaming->to, fqn + strlen(renaming->from));
    return fqn;
}

bool view_keeps(const struct view *view, const char *path)
{
    const struct spec *spec = &view->spec;
    return (!spec->only.count || globs_match(&spec->only, path)) && !globs_match(&spec->skip, path);
}

static bool split_matches(struct view *view, const struct split *split, const char *fqn)
{
    return fnmatch(split->glob, fqn, 0) == 0 ||
           (text_after(split->glob, "model") && fnmatch(split->glob, path_of_weight(&view->arena, fqn), 0) == 0);
}

static int split_axis(struct view *view, const char *fqn)
{
    vec_each (split, &view->spec.splits)
        if (split_matches(view, split, fqn))
            return split->axis;
    return -1;
}

static const struct entry *source_of(const struct view *view, const struct entry *entry)
{
    if (!view->spec.masters || entry->role != ROLE_MODEL)
        return entry;
    const struct entry *master = parameter_state(map_get(&view->snapshot->by_fqn, entry->fqn), MASTER);
    if (!master && entry->tied_to)
        master = parameter_state(map_get(&view->snapshot->by_fqn, entry->tied_to), MASTER);
    return master && shape_equal(&master->tensor->shape, &entry->tensor->shape) ? master : entry;
}

static struct member make_member(struct view *view, const struct entry *entry)
{
    struct member member = {entry->path,          entry->fqn,      entry, source_of(view, entry),
                            .form = FORM_UNKNOWN, .split_axis = -1};
    if (entry->tensor)
        member.whole = region_whole(member.source->tensor);
    if (entry->role == ROLE_EXTRA || !entry->tensor)
        return member;
    member.fqn = view_renamed(view, entry->fqn, &view->arena);
    if (member.fqn != entry->fqn)
        member.path = entry->state ? path_of_state(&view->arena, member.fqn, entry->state)
                                   : path_of_weight(&view->arena, member.fqn);
    const struct shape *own = &entry->tensor->shape;
    member.parameter = entry->state ? parameter_shape(map_get(&view->snapshot->by_fqn, entry->fqn)) : own;
    member.form = !entry->state      ? FORM_POINT
                  : member.parameter ? state_form_of(entry->state, own, member.parameter)
                  : own->ndim        ? FORM_UNKNOWN
                                     : FORM_SCALAR;
    member.parameter = member.parameter ? member.parameter : own;
    member.split_axis = split_axis(view, entry->fqn);
    bool single = entry->state && (own->ndim == 0 || member.form == FORM_SCALAR);
    if (view->spec.dtype && dtype_is_float(member.whole.dtype) && !single)
        member.whole.dtype = view->spec.dtype;
    if (member.form != FORM_POINT && member.form != FORM_SCALAR && member.form != FORM_PER_SHARD && view->spec.ranks &&
        view->spec.mesh.at[0].kind == CUT_FLAT)
        member.form = FORM_UNKNOWN;
    if (member.form == FORM_UNKNOWN && view->spec.ranks)
        problems_add(&view->problems, PROBLEM_NOTE,
                     "%s: is left out of the ranks: a state of shape %s has no exact cut that follows its parameter's, "
                     "of shape %s",
                     member.path, shape_text(own).text, shape_text(member.parameter).text);
    return member;
}

static int add_members(struct view *view, struct error *err)
{
    vec_each (entry, &view->snapshot->entries)
        if (view_keeps(view, (*entry)->path))
            vec_push(&view->members, make_member(view, *entry));
    vec_each (member, &view->members) {
        if (map_get(&view->by_path, member->path))
            return fail(err, ENOENT, "rename gives two tensors the path %s", member->path);
        map_put(&view->by_path, member->path, member);
    }
    return 0;
}

/* A parameter stays unless the filters have taken all that there was of it. */
static int add_parameters(struct view *view, struct map *kept_names, struct error *err)
{
    struct map by_entry = {0}, taken = {0};
    int rc = 0;
    vec_each (member, &view->members)
        map_put(&by_entry, member->entry->path, member);
    vec_each (each, &view->snapshot->parameters) {
        const struct parameter *parameter = *each;
        struct view_parameter kept = {view_renamed(view, parameter->fqn, &view->arena), parameter->path, parameter,
                                      parameter->weight ? map_get(&by_entry, parameter->weight->path) : NULL};
        vec_each (state, &parameter->states)
            if (map_get(&by_entry, (*state)->path))
                vec_push(&kept.states, map_get(&by_entry, (*state)->path));
        if (!kept.weight && !kept.states.count &&
            !(parameter->states.count == 0 && !parameter->weight && view_keeps(view, parameter->path)))
            continue;
        if (kept.fqn != parameter->fqn)
            kept.path = path_of_state(&view->arena, kept.fqn, NULL);
        if (map_get(&taken, kept.fqn))
            rc = fail(err, ENOENT, "rename gives two parameters the name %s", kept.fqn);
        map_put(&taken, kept.fqn, kept.fqn);
        map_put(kept_names, parameter->fqn, kept.fqn);
        vec_push(&view->parameters, kept);
    }
    map_free(&by_entry);
    map_free(&taken);
    return rc;
}

static void add_groups(struct view *view, const struct map *kept_names)
{
    json_t *group, *name;
    size_t g, i;
    view->groups = json_deep_copy(view->snapshot->groups);
    json_array_foreach (view->groups, g, group) {
        json_t *names = json_array(), *given = json_object_get(group, "param_names");
        json_array_foreach (json_object_get(group, "params"), i, name) {
            const char *kept = json_is_string(name) ? map_get(kept_names, json_string_value(name)) : NULL;
            if (kept)
                json_array_append_new(names, json_text(kept));
        }
        if (given && (view->spec.renamings.count || json_array_size(given) != json_array_size(names)))
            json_object_set_new(group, "param_names", json_deep_copy(names));
        json_object_set_new(group, "params", names);
    }
}

/* A glob that matches nothing is far more often a slip than a wish. */
static void note_idle_terms(struct view *view)
{
    const strings *lists[] = {&view->spec.only, &view->spec.skip};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        vec_each (glob, lists[i]) {
            bool used = false;
            vec_each (entry, &view->snapshot->entries)
                used = used || glob_matches(*glob, (*entry)->path);
            if (!used)
                problems_add(&view->problems, PROBLEM_NOTE,
                             "%s=%s matches nothing; it is matched against whole paths, such as model/<fqn>",
                             i ? "skip" : "only", *glob);
        }
    }
    vec_each (split, &view->spec.splits) {
        bool used = false;
        vec_each (member, &view->members)
            used = used || (member->entry->role != ROLE_EXTRA && split_matches(view, split, member->entry->fqn));
        if (!used)
            problems_add(&view->problems, PROBLEM_NOTE, "split=%s:%d matches no parameter", split->glob, split->axis);
    }
}

struct view *view_make(struct snapshot *snapshot, struct spec *spec, struct error *err)
{
    struct view *view = xcalloc(1, sizeof *view);
    struct map kept_names = {0};
    view->snapshot = snapshot_hold(snapshot);
    view->spec = *spec;
    *spec = (struct spec){0};
    problems_init(&view->problems);
    int rc = add_members(view, err) < 0 ? -1 : add_parameters(view, &kept_names, err);
    add_groups(view, &kept_names);
    note_idle_terms(view);
    map_free(&kept_names);
    if (rc < 0)
        view_free(view);
    return rc < 0 ? NULL : view;
}

void view_free(struct view *view)
{
    if (!view)
        return;
    vec_each (parameter, &view->parameters)
        vec_free(&parameter->states);
    vec_free(&view->parameters);
    vec_free(&view->members);
    map_free(&view->by_path);
    json_decref(view->groups);
    problems_free(&view->problems);
    spec_free(&view->spec);
    arena_free(&view->arena);
    snapshot_drop(view->snapshot);
    free(view);
}

/* Chooses the keys of the dcp/ export. They follow a layout: that of --like, else a DCP source's own, else
 * model.* and optimizer.*. */
#include "base/checked.h"
#include "export/dcp.h"

struct chooser {
    struct export *export;
    struct dcp_plan *plan;
    const struct catalog *own, *layout; /* the layout is NULL for the default */
    struct map layout_keys;             /* by the path of the entry that each became */
    struct map optimizer_of, taken;
    const json_t *model, *optimizers;
};

static json_t *steps_from(struct chooser *chooser, const json_t *container)
{
    return export_keep(chooser->export, json_deep_copy(json_object_get(container, "steps")));
}

static json_t *one_deeper(struct chooser *chooser, const json_t *steps, json_t *step)
{
    json_t *deeper = export_keep(chooser->export, json_deep_copy(steps));
    json_array_append_new(deeper, step);
    return deeper;
}

static const char *folder_of(const json_t *container)
{
    const char *folder = json_get_text(container, "folder");
    return folder ? folder : "";
}

static void add(struct chooser *chooser, struct out_key key)
{
    struct buffer joined = {0};
    const json_t *step;
    size_t i;
    json_array_foreach (key.key ? NULL : key.steps, i, step) {
        buffer_fill(&joined, '.', i > 0);
        if (json_is_string(step))
            buffer_puts(&joined, json_string_value(step));
        else
            buffer_int(&joined, json_integer_value(step));
    }
    key.key = key.key ? key.key : arena_strdup(&chooser->export->arena, buffer_text(&joined));
    buffer_free(&joined);
    const char *place = arena_format(&chooser->export->arena, "%s/%s", key.folder, key.key);
    if (map_get(&chooser->taken, place)) {
        export_note(chooser->export, "leaves out %s: the key %s is taken", key.member ? key.member->path : "an item",
                    key.key);
        return;
    }
    map_put(&chooser->taken, place, chooser);
    vec_push(&chooser->plan->keys, key);
}

static struct out_key repeat_key(struct chooser *chooser, const struct dcp_key *known)
{
    return (struct out_key){known->folder, known->key,
                            known->steps_json ? export_keep(chooser->export, json_from_text(known->steps_json)) : NULL};
}

static const json_t *optimizer_for(const struct chooser *chooser, const char *fqn)
{
    const json_t *optimizer = map_get(&chooser->optimizer_of, fqn);
    return optimizer ? optimizer : json_array_get(chooser->optimizers, 0);
}

/* As the optimizer's own state dict has it: a name or an id. NULL if it has ids, and none for this. */
static json_t *saved_name(struct chooser *chooser, const json_t *optimizer, const char *fqn)
{
    json_t *names = json_object_get(optimizer, "saved_names"), *name = json_object_get(names, fqn);
    bool by_id = json_is_integer(json_object_iter_value(json_object_iter(names)));
    return name ? name : by_id ? NULL : export_keep(chooser->export, json_text(fqn));
}

static void add_new_state(struct chooser *chooser, const struct member *member)
{
    struct arena *arena = &chooser->export->arena;
    const json_t *optimizer = optimizer_for(chooser, member->fqn), *saved = saved_name(chooser, optimizer, member->fqn);
    const char *style = json_get_text(optimizer, "keys"), *state = member->entry->state;
    if (!saved) {
        export_note(chooser->export, "leaves out %s: the optimizer's keys are ids, and it has none", member->path);
        return;
    }
    const char *name =
        json_is_string(saved) ? json_string_value(saved) : arena_format(arena, "%lld", json_integer_value(saved));
    json_t *steps = steps_from(chooser, optimizer);
    if (text_is(style, "flat"))
        json_array_append_new(steps, json_sprintf("state.%s.%s", name, state));
    else if (text_is(style, "prefixed"))
        json_array_append_new(
            steps, json_sprintf("optimizer.state.%s.%s", text_is(state, MASTER) ? "fp32_param" : state, name));
    else
        json_array_extend(
            steps, export_keep(chooser->export, json_pack("[s,o,o]", "state", json_text(name), json_text(state))));
    /* A loader that wants a number takes only that; one that wants a tensor takes either. */
    add(chooser, (struct out_key){folder_of(optimizer), NULL, steps, member, member->entry->is_number});
}

static void add_member(struct chooser *chooser, const struct member *member)
{
    const struct dcp_key *known = map_get(&chooser->layout_keys, member->path);
    if (known) {
        struct out_key key = repeat_key(chooser, known);
        key.member = member;
        key.as_number = known->bytes.window.file && member->whole.tensor->shape.ndim == 0;
        add(chooser, key);
    } else if (member->entry->role == ROLE_MODEL) {
        json_t *steps = steps_from(chooser, chooser->model);
        json_array_append_new(steps, json_text(member->fqn));
        add(chooser, (struct out_key){folder_of(chooser->model), NULL, steps, member});
    } else {
        add_new_state(chooser, member);
    }
}

/* DCP flattens dicts, and keeps lists of plain values whole. */
static void add_value(struct chooser *chooser, const char *folder, json_t *steps, const json_t *value, bool tuples)
{
    const char *name;
    const json_t *member;
    if (!json_is_object(value))
        add(chooser, (struct out_key){folder, NULL, steps, .value = value, .as_tuples = tuples});
    json_object_foreach ((json_t *)value, name, member)
        add_value(chooser, folder, one_deeper(chooser, steps, json_string(name)), member,
                  tuples && option_is_tuple(name));
}

static void add_group(struct chooser *chooser, const json_t *optimizer, json_t *group, size_t number)
{
    const char *option;
    const json_t *value, *name;
    size_t i;
    if (text_is(json_get_text(optimizer, "groups_as"), "nested")) {
        json_t *steps = steps_from(chooser, optimizer);
        json_array_extend(steps, export_keep(chooser->export, json_pack("[s,I]", "param_groups", (json_int_t)number)));
        add_value(chooser, folder_of(optimizer), steps, group, true);
        return;
    }
    json_array_foreach (json_object_get(group, "params"), i, name) {
        json_object_foreach (group, option, value) {
            if (text_is(option, "params") || !json_is_string(name))
                continue;
            json_t *steps = steps_from(chooser, optimizer);
            json_array_append_new(steps, json_sprintf("param_groups.%s.%s", json_string_value(name), option));
            add(chooser, (struct out_key){folder_of(optimizer), NULL, steps, .value = value,
                                          .as_tuples = option_is_tuple(option)});
        }
    }
}

/* The group of the --like checkpoint that has this one's first parameter; else the one in its place. */
static json_t *like_group(const struct chooser *chooser, const json_t *group, size_t number)
{
    const struct catalog *like = chooser->export->options->like;
    const json_t *groups = like ? json_object_get(like->facts, "groups") : NULL,
                 *first = json_array_get(json_object_get(group, "params"), 0), *name;
    json_t *candidate;
    size_t g, i;
    json_array_foreach (groups, g, candidate)
        json_array_foreach (json_object_get(candidate, "params"), i, name)
            if (json_equal(name, first))
                return candidate;
    return json_array_get(groups, number < json_array_size(groups) ? number : 0);
}

static void add_groups(struct chooser *chooser, const json_t *groups)
{
    const json_t *optimizer, *name;
    size_t o, i;
    json_array_foreach (chooser->optimizers, o, optimizer) {
        json_t *own = export_keep(chooser->export, json_array());
        for (size_t g = 0; g < json_array_size(groups); g++) {
            const json_t *names = json_object_get(json_array_get(groups, g), "params");
            const char *first = json_string_value(json_array_get(names, 0));
            if (optimizer != optimizer_for(chooser, first ? first : ""))
                continue;
            json_t *group = json_deep_copy(json_array_get(groups, g)), *saved = json_array();
            json_object_update_missing(group, like_group(chooser, group, g));
            json_array_foreach (names, i, name)
                json_array_append(saved, saved_name(chooser, optimizer, json_string_value(name)));
            json_object_set_new(group, "params", saved);
            json_array_append_new(own, group);
        }
        bool whole = text_is(json_get_text(optimizer, "groups_as"), "whole");
        json_t *steps = steps_from(chooser, optimizer);
        json_array_append_new(steps, json_string("param_groups"));
        if (whole && json_array_size(own))
            add(chooser, (struct out_key){folder_of(optimizer), NULL, steps, .value = own});
        for (size_t g = 0; !whole && g < json_array_size(own); g++)
            add_group(chooser, optimizer, json_array_get(own, g), g);
    }
}

enum key_use { USE_OTHER, USE_GROUPS, USE_WHOLE_OPTIMIZER };

static enum key_use use_of(const struct catalog *catalog, const struct dcp_key *key)
{
    const json_t *optimizer, *step;
    size_t o, i;
    json_array_foreach (json_object_get(catalog->facts, "optimizers"), o, optimizer) {
        const char *rest = text_is(json_get_text(optimizer, "folder"), key->folder) &&
                                   !text_is(json_get_text(optimizer, "keys"), "prefixed")
                               ? key->key
                               : NULL;
        json_array_foreach (json_object_get(optimizer, "steps"), i, step) {
            rest = text_after(rest, json_string_value(step));
            rest = rest && *rest ? text_after(rest, ".") : rest;
        }
        if (text_is(rest, "") || (text_is(rest, "state") && key->bytes.window.file))
            return USE_WHOLE_OPTIMIZER; /* without a tensor in it, old planners save it as one item */
        if (text_is(rest, "param_groups") || text_after(rest, "param_groups."))
            return USE_GROUPS;
    }
    return USE_OTHER;
}

/* The place in `steps` that follows the container's own, or 0 if they lead elsewhere. */
static size_t place_below(const json_t *container, const struct dcp_key *key, const json_t *steps)
{
    const json_t *own = json_object_get(container, "steps");
    bool within = text_is(folder_of(container), key->folder);
    for (size_t i = 0; i < json_array_size(own); i++)
        within &= json_equal(json_array_get(own, i), json_array_get(steps, i));
    return within ? json_array_size(own) + 1 : 0;
}

/* A module's extra state, and a parameter's plain values, follow their owner's new name. */
static void rename_owner(struct chooser *chooser, const struct dcp_key *known, struct out_key *key)
{
    const json_t *facts = chooser->own->facts, *optimizer;
    const json_t *model = json_object_get(facts, "model");
    size_t o, after = model && strstr(known->key, "_extra_state") ? place_below(model, known, key->steps) : 0;
    json_array_foreach (json_object_get(facts, "optimizers"), o, optimizer) {
        size_t table = place_below(optimizer, known, key->steps);
        if (table && text_is(json_string_value(json_array_get(key->steps, table - 1)), "state"))
            after = table + 1;
    }
    const char *name = after ? json_string_value(json_array_get(key->steps, after - 1)) : NULL;
    const char *renamed = name ? view_renamed(chooser->export->view, name, &chooser->export->arena) : NULL;
    if (renamed != name) {
        json_array_set_new((json_t *)key->steps, after - 1, json_text(renamed));
        key->key = NULL;
    }
}

/* The source's items that are neither weights nor states. */
static void add_other_items(struct chooser *chooser, bool keep_groups)
{
    const struct view *view = chooser->export->view;
    vec_each (known, &chooser->own->dcp_keys) {
        const struct entry *entry = known->path ? snapshot_find(view->snapshot, known->path) : NULL;
        const struct member *member = entry ? map_get(&view->by_path, entry->path) : NULL;
        struct out_key key = repeat_key(chooser, known);
        if ((entry && (entry->role != ROLE_EXTRA || !member)) ||
            (!keep_groups && use_of(chooser->own, known) != USE_OTHER))
            continue;
        rename_owner(chooser, known, &key);
        key.folder = chooser->layout == chooser->own ? key.folder : "";
        if (known->bytes.window.file && !(entry && entry->changed_ns))
            key.bytes = &known->bytes;
        else if (member && member->whole.tensor)
            key.member = member;
        else
            continue;
        add(chooser, key);
    }
}

/* Adds what a template holds under extra/; its states have their keys already. */
static void add_template(struct chooser *chooser, const char *folder, json_t *steps, const json_t *template)
{
    const char *path = json_is_string(template) ? json_string_value(template) : json_get_text(template, "path"), *name;
    const struct member *member = path ? map_get(&chooser->export->view->by_path, path) : NULL;
    const json_t *inner;
    size_t i;
    if (member && member->entry->role == ROLE_EXTRA && !json_has_object(json_object_get(template, "value"))) {
        map_put(&chooser->export->nested, member->path, member);
        if (member->whole.tensor)
            add(chooser, (struct out_key){folder, NULL, steps, member});
        else
            add_value(chooser, folder, steps, json_object_get(template, "value"), false);
    }
    json_array_foreach (template, i, inner)
        add_template(chooser, folder, one_deeper(chooser, steps, json_integer((json_int_t)i)), inner);
    json_object_foreach (json_object_get(template, "dict"), name, inner)
        add_template(chooser, folder, one_deeper(chooser, steps, json_string(name)), inner);
}

/* For a source that is not DCP: the rest of its model's and its optimizer's state dicts. */
static void add_structures(struct chooser *chooser)
{
    const struct view *view = chooser->export->view;
    const json_t *structures = json_object_get(chooser->own->facts, "structures"), *template;
    const char *key;
    json_object_foreach (json_object_get(structures, "model"), key, template)
        add_template(chooser, folder_of(chooser->model),
                     one_deeper(chooser, json_object_get(chooser->model, "steps"),
                                json_text(view_renamed(view, key, &chooser->export->arena))),
                     template);
    vec_each (parameter, &view->parameters) {
        const json_t *optimizer = optimizer_for(chooser, parameter->fqn);
        json_t *name = saved_name(chooser, optimizer, parameter->fqn);
        if (!parameter->states.count || !json_is_string(name) || !text_is(json_get_text(optimizer, "keys"), "nested"))
            continue;
        json_object_foreach (json_object_get(json_object_get(structures, "states"), parameter->parameter->fqn), key,
                             template) {
            json_t *steps = steps_from(chooser, optimizer);
            json_array_extend(steps, export_keep(chooser->export, json_pack("[s,O,s]", "state", name, key)));
            add_template(chooser, folder_of(optimizer), steps, template);
        }
    }
}

static void read_layout(struct chooser *chooser)
{
    struct export *export = chooser->export;
    const json_t *facts = chooser->layout ? chooser->layout->facts : NULL, *groups = json_object_get(facts, "groups"),
                 *optimizer, *name;
    chooser->model = json_object_get(facts, "model");
    chooser->optimizers = json_object_get(facts, "optimizers");
    if (!chooser->model)
        chooser->model = export_keep(export, json_pack("{s:[s]}", "steps", "model"));
    if (!json_array_size(chooser->optimizers)) { /* beside the model */
        json_t *steps = steps_from(chooser, chooser->model);
        json_array_remove(steps, json_array_size(steps) - 1);
        json_array_append_new(steps, json_string("optimizer"));
        chooser->optimizers =
            export_keep(export, json_pack("[{s:O,s:s,s:s,s:s}]", "steps", steps, "folder", folder_of(chooser->model),
                                          "keys", "nested", "groups_as", "nested"));
    }
    size_t g = 0, o, i;
    json_array_foreach (chooser->optimizers, o, optimizer)
        for (json_int_t left = json_integer_value(json_object_get(optimizer, "group_count")); left > 0; left--, g++)
            json_array_foreach (json_object_get(json_array_get(groups, g), "params"), i, name)
                map_put(&chooser->optimizer_of, json_string_value(name), optimizer);
    for (size_t k = 0; chooser->layout && k < chooser->layout->dcp_keys.count; k++)
        if (chooser->layout->dcp_keys.at[k].path)
            map_put(&chooser->layout_keys, chooser->layout->dcp_keys.at[k].path, &chooser->layout->dcp_keys.at[k]);
}

static void note_unmatched(struct chooser *chooser)
{
    const char *first = NULL;
    size_t count = 0;
    vec_each (key, &chooser->layout->dcp_keys)
        if (!map_get(&chooser->taken, arena_format(&chooser->export->arena, "%s/%s", key->folder, key->key)) &&
            count++ == 0)
            first = key->key;
    if (count)
        export_note(chooser->export, "lacks %zu keys that the --like checkpoint has, such as %s", count, first);
}

/* A loader takes the options by the group's position, whichever parameters that has. */
static void note_other_grouping(struct export *export, const json_t *ours, const json_t *theirs)
{
    struct map group_of = {0};
    const json_t *group, *name;
    const char *stray = NULL;
    size_t g, i;
    json_array_foreach (theirs, g, group)
        json_array_foreach (json_object_get(group, "params"), i, name)
            map_put(&group_of, json_string_value(name), group);
    json_array_foreach (ours, g, group) {
        json_array_foreach (json_object_get(group, "params"), i, name) {
            const json_t *other = map_get(&group_of, json_string_value(name));
            stray = !stray && other && other != json_array_get(theirs, g) ? json_string_value(name) : stray;
        }
    }
    if (stray)
        export_note(export,
                    "puts %s in another group than the --like checkpoint does, so the trainer may give it that other "
                    "group's options; set the options again after loading, or edit param_groups.json",
                    stray);
    map_free(&group_of);
}

void dcp_choose_keys(struct export *export, struct dcp_plan *plan)
{
    const struct view *view = export->view;
    const struct catalog *own = view->snapshot->catalog, *like = export->options->like;
    struct chooser chooser = {export, plan, own, like ? like : own->dcp_keys.count ? own : NULL};
    read_layout(&chooser);
    bool keep_groups = !like && own->dcp_keys.count && json_equal(view->groups, json_object_get(own->facts, "groups"));
    vec_each (key, &own->dcp_keys)
        keep_groups = keep_groups && !(use_of(own, key) == USE_WHOLE_OPTIMIZER && has_states(view));
    vec_each (member, &view->members)
        if (member->entry->role != ROLE_EXTRA && member_is_present(member))
            add_member(&chooser, member);
    if (!keep_groups && has_optimizer(view))
        add_groups(&chooser,
                   like && !json_array_size(view->groups) ? json_object_get(like->facts, "groups") : view->groups);
    add_other_items(&chooser, keep_groups);
    if (!own->dcp_keys.count)
        add_structures(&chooser);
    if (like)
        note_unmatched(&chooser);
    if (like && has_optimizer(view))
        note_other_grouping(export, view->groups, json_object_get(like->facts, "groups"));
    map_free(&chooser.layout_keys);
    map_free(&chooser.optimizer_of);
    map_free(&chooser.taken);
}

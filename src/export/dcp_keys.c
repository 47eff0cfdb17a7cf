/* Chooses the keys of the dcp/ export. They follow a template: the --like checkpoint, else a source that was itself
 * saved under flat keys, else `model.*` and `optimizer.*`. dcp.load unpickles its items freely. */
#include "base/checked.h"
#include "codec/pickle_json.h"
#include "export/dcp.h"

struct chooser {
    struct export *export;
    struct pickle *heap;
    struct dcp_plan *plan;
    const struct model *model, *template; /* the template is NULL for the default keys */
    struct map template_keys;             /* by the path of the entry that each became */
    struct map taken;
    struct container weights;
    VEC(struct saved_optimizer) optimizers;
};

/* A container, or any place below one. */
static struct container below(struct chooser *chooser, struct container place, struct value step)
{
    VEC(struct value) steps = {0};
    for (size_t i = 0; i < value_length(place.steps); i++)
        vec_push(&steps, value_at(place.steps, i));
    vec_push(&steps, step);
    place.steps = value_new_tuple(chooser->heap, steps.at, steps.count);
    vec_free(&steps);
    return place;
}

static struct container below_name(struct chooser *chooser, struct container place, const char *name)
{
    return below(chooser, place, value_new_string(chooser->heap, name));
}

static const char *folder_of(struct container place)
{
    return place.folder ? place.folder : "";
}

static const char *joined(struct chooser *chooser, struct value steps)
{
    struct buffer text = {0};
    for (size_t i = 0; i < value_length(steps); i++) {
        buffer_fill(&text, '.', i > 0);
        value_key_text(&text, value_at(steps, i));
    }
    const char *kept = arena_strdup(&chooser->export->arena, buffer_text(&text));
    buffer_free(&text);
    return kept;
}

static const char *full_name(struct chooser *chooser, const char *folder, const char *key)
{
    return arena_format(&chooser->export->arena, "%s/%s", folder, key);
}

/* A key without a name gets the one that its steps give. */
static void add(struct chooser *chooser, struct out_key key)
{
    key.key = key.key ? key.key : joined(chooser, key.steps);
    const char *name = full_name(chooser, key.folder, key.key);
    if (key.entry)
        export_carry(chooser->export, key.entry);
    if (map_get(&chooser->taken, name)) {
        export_note(chooser->export, "leaves out %s: the key %s is taken", key.entry ? key.entry->path : "an item",
                    key.key);
        return;
    }
    map_put(&chooser->taken, name, chooser);
    vec_push(&chooser->plan->keys, key);
}

static struct out_key key_at(struct container place)
{
    return (struct out_key){.folder = folder_of(place), .steps = place.steps};
}

static struct out_key repeat_key(const struct flat_key *known)
{
    return (struct out_key){.folder = known->folder, .key = known->key, .steps = known->steps};
}

/* A loader that wants a number takes only that; one that wants a tensor takes either. */
static void add_entry(struct chooser *chooser, struct container place, const struct entry *entry)
{
    const struct flat_key *known = map_get(&chooser->template_keys, entry->path);
    bool is_known = known && entry->role != ROLE_EXTRA;
    struct out_key key = is_known ? repeat_key(known) : key_at(place);
    key.entry = entry;
    key.as_number = is_known ? known->bytes.window.file && entry->tensor->shape.ndim == 0 : entry->is_number;
    add(chooser, key);
}

/* DCP opens every dict, and a list only if there is a tensor or a dict somewhere in it. */
static bool is_flattened(const struct chooser *chooser, struct value value, int depth)
{
    const struct entry *entry = value_reference(value) ? referent_of(chooser->model, value_reference(value)) : NULL;
    value = entry ? entry->value : value;
    if ((entry && entry->tensor) || depth > MAX_NESTING)
        return depth <= MAX_NESTING && !entry->is_number;
    for (size_t i = 0; value_kind(value) == VALUE_LIST && i < value_length(value); i++)
        if (is_flattened(chooser, value_at(value, i), depth + 1))
            return true;
    return value_kind(value) == VALUE_DICT;
}

/* The value must have been accepted by export_carry_value(). */
static void add_value(struct chooser *chooser, struct container place, struct value value)
{
    const struct entry *entry = value_reference(value) ? referent_of(chooser->model, value_reference(value)) : NULL;
    if (entry && entry->tensor) {
        add_entry(chooser, place, entry);
        return;
    }
    value = entry ? entry->value : value;
    if (chooser->plan->keys.count > MAX_ITEMS || !is_flattened(chooser, value, (int)value_length(place.steps))) {
        struct out_key key = key_at(place);
        key.value = value;
        add(chooser, key);
        return;
    }
    for (size_t i = 0; i < value_length(value) && chooser->plan->keys.count <= MAX_ITEMS; i++)
        add_value(chooser,
                  value_is_dict(value)
                      ? below_name(chooser, place, key_text(&chooser->export->arena, value_key(value, i)))
                      : below(chooser, place, value_new_int(chooser->heap, (int64_t)i)),
                  value_at(value, i));
}

static const struct param *in_template(const struct chooser *chooser, const char *fqn)
{
    const struct param *param = chooser->template ? model_param(chooser->template, fqn) : NULL;
    return param && param_is_optimized(param) ? param : NULL;
}

static const struct saved_optimizer *optimizer_for(const struct chooser *chooser, const char *fqn)
{
    const struct param *param = in_template(chooser, fqn);
    return &chooser->optimizers.at[param ? param->optimizer : 0];
}

/* The name or id under which the optimizer's state dict has a parameter; absent if it has ids, and none for this. */
static struct value saved_name(struct chooser *chooser, const char *fqn)
{
    const struct param *param = in_template(chooser, fqn);
    if (param && value_is_set(param->saved_name))
        return param->saved_name;
    return optimizer_for(chooser, fqn)->by_id ? (struct value){0} : value_new_string(chooser->heap, fqn);
}

static struct container place_of_state(struct chooser *chooser, const char *fqn, const char *name, const char *state)
{
    const struct saved_optimizer *optimizer = optimizer_for(chooser, fqn);
    struct arena *arena = &chooser->export->arena;
    if (optimizer->keys == KEYS_FLAT)
        return below_name(chooser, optimizer->container, arena_format(arena, "state.%s.%s", name, state));
    if (optimizer->keys == KEYS_PREFIXED)
        return below_name(
            chooser, optimizer->container,
            arena_format(arena, "optimizer.state.%s.%s", text_is(state, MASTER) ? "fp32_param" : state, name));
    return below_name(chooser, below_name(chooser, below_name(chooser, optimizer->container, "state"), name), state);
}

/* A source with flat keys keeps its plain states as items of their own, which add_other_items() copies. */
static void add_states(struct chooser *chooser, const struct param *param)
{
    struct value name = saved_name(chooser, param->fqn);
    const char *text = value_is_set(name) ? key_text(&chooser->export->arena, name) : NULL;
    if (text && !chooser->model->from->keys.count) {
        struct value states = states_value(chooser->export, param, UNPICKLER_FREE);
        for (size_t i = 0; i < value_length(states); i++)
            add_value(
                chooser,
                place_of_state(chooser, param->fqn, text, key_text(&chooser->export->arena, value_key(states, i))),
                value_at(states, i));
        return;
    }
    for (size_t i = 0; i < param->state_count; i++) {
        const struct entry *state = param->states[i];
        if (map_get(&chooser->template_keys, state->path))
            add_entry(chooser, chooser->weights, state);
        else if (text)
            add_entry(chooser, place_of_state(chooser, param->fqn, text, state->state), state);
        else
            export_leave_out(chooser->export, state, ": the optimizer's keys are ids, and it has none");
    }
}

static void add_weight(struct chooser *chooser, const struct param *param)
{
    struct container place = below_name(chooser, chooser->weights, param->fqn);
    if (param->weight)
        add_entry(chooser, place, param->weight);
    else if (value_kind(param->extra_state) != VALUE_ABSENT && !chooser->model->from->keys.count &&
             export_carry_value(chooser->export, param->extra_state, UNPICKLER_FREE, "the model",
                                value_new_string(chooser->heap, param->fqn)))
        add_value(chooser, place, param->extra_state);
}

/* The group of the --like checkpoint that has this parameter; else the one in the same place, or its first. */
static const struct param_group *like_group(const struct chooser *chooser, const char *fqn, size_t number)
{
    const struct model *like = chooser->export->like;
    const struct param *param = like ? in_template(chooser, fqn) : NULL;
    if (!like || !like->groups.count)
        return NULL;
    return &like->groups.at[param && param->group != NONE ? (size_t)param->group
                            : number < like->groups.count ? number
                                                          : 0];
}

/* A group as the target's optimizer would have saved it. Options that only the --like checkpoint has are taken from it.
 * A tensor option becomes its number there, since a loader takes a number in place of either. */
static struct value group_for(struct chooser *chooser, const struct model *source, const struct members *members,
                              size_t number)
{
    struct pickle *heap = chooser->heap;
    struct value params = value_new_list(heap, NULL, 0);
    for (size_t i = 0; i < members_count(members, number); i++) {
        struct value name = saved_name(chooser, members_at(members, number, i)->fqn);
        value_append(heap, params, &name, value_is_set(name));
    }
    struct value group = group_value(source, members, number, params, heap);
    const struct param_group *like =
        like_group(chooser, members_count(members, number) ? members_at(members, number, 0)->fqn : "", number);
    for (size_t i = 0; like && i < value_length(like->options); i++) {
        const char *option = value_string(value_key(like->options, i));
        if (option && !group_has_option(group, option))
            group = dict_with(heap, group, option, value_at(like->options, i));
    }
    struct value tensors = chooser->export->like ? (struct value){0} : source->groups.at[number].tensor_options;
    return writable_group(chooser->export, group, tensors, UNPICKLER_FREE);
}

static void add_flat_group(struct chooser *chooser, struct container optimizer, struct value group)
{
    struct value params = value_get(group, "params");
    for (size_t i = 0; i < value_length(params); i++) {
        for (size_t k = 0; k < value_length(group); k++) {
            const char *name = value_string(value_at(params, i)), *option = value_string(value_key(group, k));
            if (!name || !option || text_is(option, "params"))
                continue;
            const char *step = arena_format(&chooser->export->arena, "param_groups.%s.%s", name, option);
            add_value(chooser, below_name(chooser, optimizer, step), value_at(group, k));
        }
    }
}

static void add_groups(struct chooser *chooser, const struct model *source)
{
    struct members members;
    struct value *lists = xcalloc(chooser->optimizers.count, sizeof *lists);
    members_find(source, &members);
    for (size_t o = 0; o < chooser->optimizers.count; o++)
        lists[o] = value_new_list(chooser->heap, NULL, 0);
    for (size_t g = 0; g < source->groups.count; g++) {
        const char *first = members_count(&members, g) ? members_at(&members, g, 0)->fqn : "";
        struct value group = group_for(chooser, source, &members, g);
        value_append(chooser->heap, lists[optimizer_for(chooser, first) - chooser->optimizers.at], &group, 1);
    }
    vec_each (optimizer, &chooser->optimizers) {
        struct value groups = lists[optimizer - chooser->optimizers.at];
        struct container place = below_name(chooser, optimizer->container, "param_groups");
        struct out_key whole = key_at(place);
        whole.value = groups;
        for (size_t g = 0; optimizer->groups == GROUPS_FLAT && g < value_length(groups); g++)
            add_flat_group(chooser, optimizer->container, value_at(groups, g));
        if (value_length(groups) && optimizer->groups == GROUPS_WHOLE)
            add(chooser, whole);
        else if (value_length(groups) && optimizer->groups == GROUPS_NESTED)
            add_value(chooser, place, groups);
    }
    members_free(&members);
    free(lists);
}

/* The rest is about the source's own flat keys. */

/* What follows a container in a key, or NULL if the key lies elsewhere. */
static const char *key_within(struct chooser *chooser, struct container container, const struct flat_key *key)
{
    const char *rest =
        text_is(container.folder, key->folder) ? text_after(key->key, joined(chooser, container.steps)) : NULL;
    return rest && *rest && value_length(container.steps) ? text_after(rest, ".") : rest;
}

enum key_use { USE_OTHER, USE_GROUPS, USE_WHOLE_OPTIMIZER };

static enum key_use use_of(struct chooser *chooser, const struct model *model, const struct flat_key *key)
{
    vec_each (optimizer, &model->from->optimizers) {
        const char *rest = optimizer->keys == KEYS_PREFIXED ? NULL : key_within(chooser, optimizer->container, key);
        /* Old planners save a state dict without a tensor in it as one item. */
        if (text_is(rest, "") || (text_is(rest, "state") && key->bytes.window.file))
            return USE_WHOLE_OPTIMIZER;
        if (text_is(rest, "param_groups") || text_after(rest, "param_groups."))
            return USE_GROUPS;
    }
    return USE_OTHER;
}

/* A module's extra state, and a parameter's plain states, follow the new name of their owner. */
static void follow_renaming(struct chooser *chooser, const struct flat_key *known, struct out_key *key)
{
    const struct provenance *from = chooser->model->from;
    size_t place = strstr(known->key, "_extra_state") && key_within(chooser, from->weights, known)
                       ? value_length(from->weights.steps)
                       : SIZE_MAX;
    vec_each (optimizer, &from->optimizers)
        if (optimizer->keys == KEYS_NESTED && text_after(key_within(chooser, optimizer->container, known), "state."))
            place = value_length(optimizer->container.steps) + 1;
    const char *name = value_string(value_at(known->steps, place));
    const struct param *saved = name ? model_param(chooser->model->saved, name) : NULL;
    const struct param *now = saved ? model_param_at(chooser->model, saved->number) : NULL;
    if (!now || text_is(now->fqn, saved->fqn))
        return;
    struct container renamed = {0};
    for (size_t i = 0; i < value_length(known->steps); i++)
        renamed =
            i == place ? below_name(chooser, renamed, now->fqn) : below(chooser, renamed, value_at(known->steps, i));
    key->steps = renamed.steps;
    key->key = NULL;
}

/* Adds the source's items that are neither weights nor states. */
static void add_other_items(struct chooser *chooser, bool keeps_groups)
{
    const struct model *model = chooser->model;
    vec_each (known, &model->from->keys) {
        const struct entry *entry = known->path ? model_follow(model, known->path) : NULL;
        if (known->rank != NONE || (known->path && (!entry || entry->role != ROLE_EXTRA)) ||
            (!keeps_groups && use_of(chooser, model, known) != USE_OTHER))
            continue;
        /* An item that the --like checkpoint has under other keys must not be there twice. */
        if (entry && chooser->export->like && !map_get(&chooser->template_keys, entry->path) &&
            map_get(&chooser->export->accounted, entry->root_path))
            continue;
        struct out_key key = repeat_key(known);
        if (model->is_renamed)
            follow_renaming(chooser, known, &key);
        key.folder = chooser->template == model->saved ? key.folder : "";
        if (known->bytes.window.file && !(entry && entry->changed_ns))
            key.bytes = &known->bytes;
        else if (entry && entry->tensor)
            key.entry = entry;
        else
            continue;
        add(chooser, key);
    }
    for (size_t i = 0; model->from->keys.count && i < model->extras.count; i++)
        if (model_extra_at(model, (int64_t)i) &&
            (model_extra_at(model, (int64_t)i)->has_flat_key || chooser->export->has_source_layout))
            export_carry(chooser->export, model_extra_at(model, (int64_t)i));
}

static bool is_extra_key(struct chooser *chooser, const struct flat_key *known)
{
    const struct model *template = chooser->template;
    const struct entry *entry = known->path ? model_find(template, known->path) : NULL;
    return (!entry || entry->role == ROLE_EXTRA) && use_of(chooser, template, known) == USE_OTHER;
}

/* A conversion has exactly the template's other keys. The ranks keep their own values of any that differ there. */
static void add_template_items(struct chooser *chooser)
{
    struct conversion *conversion = chooser->export->conversion;
    const struct provenance *from = chooser->template->from;
    struct map of_ranks = {0};
    for (size_t i = from->keys.count; i-- > 0;)
        if (from->keys.at[i].rank != NONE &&
            !map_get(&chooser->taken, full_name(chooser, from->keys.at[i].folder, from->keys.at[i].key)))
            map_put(&of_ranks, full_name(chooser, from->keys.at[i].folder, from->keys.at[i].key), from);
    vec_each (known, &from->keys) {
        struct out_key key = repeat_key(known);
        bool differs = map_get(&of_ranks, full_name(chooser, known->folder, known->key));
        key.owner = known->rank + 1;
        if (differs != (known->rank != NONE) || !is_extra_key(chooser, known) ||
            !dcp_carry_key(chooser->export, &conversion->fit, &conversion->report, known, &key))
            continue;
        chooser->plan->owners = max_i64(chooser->plan->owners, key.owner);
        vec_push(&chooser->plan->keys, key);
    }
    map_free(&of_ranks);
    struct value more = chooser->export->more_items;
    for (size_t i = 0; i < value_length(more); i++)
        add_value(chooser, below(chooser, (struct container){0}, value_key(more, i)), value_at(more, i));
}

static void free_like(void *context)
{
    struct conversion *like = context;
    report_free(&like->report);
    fit_free(&like->fit);
}

/* Adds the keys that only the --like checkpoint has, where the source has their values under other keys, as across
 * torch 2.3, or where they are an added rank's own. */
static void add_like_items(struct chooser *chooser)
{
    struct export *export = chooser->export;
    struct conversion *like = arena_new(&export->arena, struct conversion);
    struct map own = {0};
    strings added = {0};
    fit_begin(&like->fit, chooser->model, chooser->template);
    arena_defer(&export->arena, free_like, like);
    vec_each (known, &chooser->model->from->keys)
        map_put(&own, known->key, known);
    vec_each (known, &chooser->template->from->keys) {
        struct out_key key = repeat_key(known);
        struct report trial = {0};
        if (known->rank == NONE && !map_get(&own, known->key) &&
            !map_get(&chooser->taken, full_name(chooser, known->folder, known->key)) && is_extra_key(chooser, known) &&
            dcp_carry_key(export, &like->fit, &trial, known, &key) && !trial.refusal && !trial.inexact.count &&
            (trial.kept ? strstr(known->key, "rank") != NULL : trial.taken.count > 0)) {
            dcp_carry_key(export, &like->fit, &like->report, known, &key);
            add(chooser, key);
            if (trial.kept)
                vec_push(&added, known->key);
        }
        report_free(&trial);
    }
    for (size_t i = 0; i < chooser->model->extras.count; i++) {
        const struct entry *extra = model_extra_at(chooser->model, (int64_t)i);
        if (extra && map_get(&like->report.taken, extra->root_path))
            export_carry(export, extra);
    }
    struct buffer names = {0};
    list_some(&names, &added);
    if (added.count)
        export_note(export, "takes from the --like checkpoint what the added ranks need: %s", buffer_text(&names));
    buffer_free(&names);
    vec_free(&added);
    map_free(&own);
}

/* A value that the overlay has replaced is the same for all ranks. So is one of which the view has dropped the ranks'.
 */
static void add_rank_value(struct chooser *chooser, const struct flat_key *known, struct map *shared)
{
    const struct entry *own = known->path ? model_follow(chooser->model, known->path) : NULL;
    struct out_key *common = map_get(shared, full_name(chooser, known->folder, known->key)), key = repeat_key(known);
    if (common ? (common->entry && common->entry->changed_ns) || (known->path && !own) : !own)
        return;
    key.owner = known->rank + 1;
    key.entry = known->bytes.window.file ? NULL : own;
    key.bytes = known->bytes.window.file ? &known->bytes : NULL;
    if (!key.bytes && !(own && own->tensor))
        return;
    if (common)
        common->owner = NONE;
    chooser->plan->owners = max_i64(chooser->plan->owners, key.owner);
    vec_push(&chooser->plan->keys, key);
}

/* Where each rank saved a value of its own under one key, each must load its own again. */
static void add_rank_values(struct chooser *chooser)
{
    struct export *export = chooser->export;
    const struct provenance *from = chooser->model->from;
    struct dcp_plan *plan = chooser->plan;
    if (!from->keys.count || from->keys.at[from->keys.count - 1].rank == NONE)
        return;
    if (export->like || chooser->model->is_renamed) {
        export_refuse_inexact(
            export, "each rank saved its own value of %s, and under other keys all ranks would load the first rank's",
            from->keys.at[from->keys.count - 1].key);
        return;
    }
    struct out_key *common = arena_copy(&export->arena, plan->keys.at, plan->keys.count * sizeof *common);
    size_t count = plan->keys.count, kept = 0;
    struct map shared = {0};
    for (size_t i = 0; i < count; i++)
        map_put(&shared, full_name(chooser, common[i].folder, common[i].key), &common[i]);
    vec_each (known, &from->keys)
        if (known->rank != NONE)
            add_rank_value(chooser, known, &shared);
    for (size_t i = 0; i < plan->keys.count; i++)
        if (i >= count || common[i].owner != NONE)
            plan->keys.at[kept++] = plan->keys.at[i];
    plan->keys.count = kept;
    map_free(&shared);
    if (plan->owners)
        export_note(export,
                    "has metadata for each of %lld ranks, since they saved different values. For more ranks, use the "
                    "view dim0=N: an added rank then repeats the values of a saved one",
                    (long long)max_i64(plan->owners, export->view->spec.ranks));
}

static bool can_keep_groups(struct chooser *chooser)
{
    const struct model *model = chooser->model;
    if (chooser->template != model->saved || dcp_is_converted(chooser->export) || !groups_equal(model, model->saved))
        return false;
    vec_each (key, &model->from->keys)
        if (model->state_count && key->bytes.window.file && use_of(chooser, model, key) == USE_WHOLE_OPTIMIZER)
            return false;
    return true;
}

static void read_template(struct chooser *chooser)
{
    const struct provenance *from = chooser->template ? chooser->template->from : NULL;
    chooser->weights =
        from && value_is_set(from->weights.steps) ? from->weights : below_name(chooser, (struct container){0}, "model");
    chooser->weights.steps = value_copy(chooser->heap, chooser->weights.steps);
    for (size_t i = 0; from && i < from->optimizers.count; i++) {
        struct saved_optimizer optimizer = from->optimizers.at[i];
        optimizer.container.steps = value_copy(chooser->heap, optimizer.container.steps);
        vec_push(&chooser->optimizers, optimizer);
    }
    if (!chooser->optimizers.count) { /* A new optimizer goes beside the model. */
        struct container parent = {.folder = chooser->weights.folder};
        for (size_t i = 0; i + 1 < value_length(chooser->weights.steps); i++)
            parent = below(chooser, parent, value_at(chooser->weights.steps, i));
        vec_push(&chooser->optimizers, (struct saved_optimizer){.container = below_name(chooser, parent, "optimizer")});
    }
    for (size_t i = 0; from && i < from->keys.count; i++)
        if (from->keys.at[i].path && from->keys.at[i].rank == NONE)

            map_put(&chooser->template_keys, from->keys.at[i].path, &from->keys.at[i]);
}

static void note_unmatched(struct chooser *chooser)
{
    struct tally lacking = {0};
    vec_each (key, &chooser->template->from->keys)
        if (!map_get(&chooser->taken, full_name(chooser, key->folder, key->key)) && lacking.count++ == 0)
            lacking.first = key->key;
    if (lacking.count)
        export_note(chooser->export, "lacks %zu keys that the --like checkpoint has, such as %s", lacking.count,
                    lacking.first);
}

/* A loader takes the options by the group's position, whichever parameters that group has. */
static void note_other_grouping(struct chooser *chooser, const param_list *optimized)
{
    vec_each (param, optimized) {
        const struct param *theirs = in_template(chooser, (*param)->fqn);
        if (!theirs || theirs->group == NONE || (*param)->group == NONE || theirs->group == (*param)->group)
            continue;
        export_note(chooser->export,
                    "puts %s in another group than the --like checkpoint does, so the trainer may give it that other "
                    "group's options; set the options again after loading, or edit param_groups.json",
                    (*param)->fqn);
        return;
    }
}

void dcp_choose_keys(struct export *export, struct dcp_plan *plan)
{
    const struct model *model = export->model, *like = export->like;
    struct chooser chooser = {.export = export, .heap = export->values, .plan = plan, .model = model};
    param_list optimized = {0};
    chooser.template = like ? like : model->from->keys.count || dcp_is_converted(export) ? model->saved : NULL;
    read_template(&chooser);
    model_optimized(model, &optimized);
    vec_each (param, &optimized)
        if ((*param)->state_count)
            add_states(&chooser, *param);
    model_each_param (param, model)
        add_weight(&chooser, param);
    bool keeps_groups = can_keep_groups(&chooser);
    if (!keeps_groups && model_has_optimizer(model))
        add_groups(&chooser, like && !model->groups.count ? like : model);
    if (dcp_is_converted(export)) {
        add_template_items(&chooser);
    } else {
        if (like)
            add_like_items(&chooser);
        add_other_items(&chooser, keeps_groups);
        add_rank_values(&chooser);
    }
    if (plan->keys.count > MAX_ITEMS)
        export_refuse(export, "it would be past the limit of 4 Mi keys; use a view that leaves some out");
    if (like)
        note_unmatched(&chooser);
    if (like && model_has_optimizer(model))
        note_other_grouping(&chooser, &optimized);
    vec_free(&optimized);
    vec_free(&chooser.optimizers);
    map_free(&chooser.template_keys);
    map_free(&chooser.taken);
}

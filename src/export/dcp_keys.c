/* Chooses the keys of the dcp/ export. They follow a template: the --like checkpoint, else a source that was itself
 * saved under flat keys, else `model.*` and `optimizer.*`. dcp.load unpickles its items freely. */
#include "codec/pickle_json.h"
#include "convert/schedule.h"
#include "export/dcp_chooser.h"

struct container container_below(struct chooser *chooser, struct container place, struct value step)
{
    VEC(struct value) steps = {0};
    for (size_t i = 0; i < value_length(place.steps); i++)
        vec_push(&steps, value_at(place.steps, i));
    vec_push(&steps, step);
    place.steps = value_new_tuple(chooser->heap, steps.at, steps.count);
    vec_free(&steps);
    return place;
}

struct container container_below_name(struct chooser *chooser, struct container place, const char *name)
{
    return container_below(chooser, place, value_new_string(chooser->heap, name));
}

static const char *folder_of(struct container place)
{
    return place.folder ? place.folder : "";
}

const char *joined_steps(struct chooser *chooser, struct value steps)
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

const char *full_key_name(struct chooser *chooser, const char *folder, const char *key)
{
    return arena_format(&chooser->export->arena, "%s/%s", folder, key);
}

void chooser_add(struct chooser *chooser, struct out_key key)
{
    key.key = key.key ? key.key : joined_steps(chooser, key.steps);
    const char *name = full_key_name(chooser, key.folder, key.key);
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

struct out_key repeat_key(const struct flat_key *known)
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
    chooser_add(chooser, key);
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

void chooser_add_value(struct chooser *chooser, struct container place, struct value value)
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
        chooser_add(chooser, key);
        return;
    }
    for (size_t i = 0; i < value_length(value) && chooser->plan->keys.count <= MAX_ITEMS; i++)
        chooser_add_value(
            chooser,
            value_is_dict(value)
                ? container_below_name(chooser, place, key_text(&chooser->export->arena, value_key(value, i)))
                : container_below(chooser, place, value_new_int(chooser->heap, (int64_t)i)),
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
        return container_below_name(chooser, optimizer->container, arena_format(arena, "state.%s.%s", name, state));
    if (optimizer->keys == KEYS_PREFIXED)
        return container_below_name(
            chooser, optimizer->container,
            arena_format(arena, "optimizer.state.%s.%s", text_is(state, MASTER) ? "fp32_param" : state, name));
    return container_below_name(
        chooser, container_below_name(chooser, container_below_name(chooser, optimizer->container, "state"), name),
        state);
}

/* Megatron's loader takes such a state from a bucket, a grid or a group, which the export repeats as it was saved. */
static bool is_within_other_items(struct chooser *chooser, const struct entry *state)
{
    return chooser->template == chooser->model->saved && chooser->model->from->keys.count && state->stored &&
           optimizer_for(chooser, state->fqn)->keys == KEYS_PREFIXED && !state->has_flat_key &&
           chooser->model->from->traits.shares_step;
}

static void carry_within(struct chooser *chooser, const struct entry *state)
{
    const struct export *export = chooser->export;
    /* Between two saves of Megatron-Core, the step goes over with the rest of common.pt. */
    bool is_carried = dcp_is_converted(export) && text_is(state->state, "step") && saved_by_megatron(export->source) &&
                      !value_is_set(megatron_args(export->source));
    export_carry(chooser->export, state);
    if (!is_carried && (state->changed_ns || state->tensor != state->stored))
        export_refuse(chooser->export,
                      "%s has changed, but has no key of its own in this layout; use `ckptfs convert --to megatron`",
                      state->path);
}

/* A source with flat keys keeps its plain states as items of their own, which add_other_items() copies. A pytree
 * has none, and its moments may have names by which a reference would not find them. */
static void add_states(struct chooser *chooser, const struct param *param)
{
    struct value name = saved_name(chooser, param->fqn);
    const char *text = value_is_set(name) ? key_text(&chooser->export->arena, name) : NULL;
    if (text && !chooser->model->from->keys.count && !chooser->model->from->traits.is_pytree) {
        struct value states = states_value(chooser->export, param, UNPICKLER_FREE);
        for (size_t i = 0; i < value_length(states); i++)
            chooser_add_value(
                chooser,
                place_of_state(chooser, param->fqn, text, key_text(&chooser->export->arena, value_key(states, i))),
                value_at(states, i));
        return;
    }
    for (size_t i = 0; i < param->state_count; i++) {
        const struct entry *state = param->states[i];
        if (map_get(&chooser->template_keys, state->path))
            add_entry(chooser, chooser->weights, state);
        else if (is_within_other_items(chooser, state))
            carry_within(chooser, state);
        else if (text)
            add_entry(chooser, place_of_state(chooser, param->fqn, text, state->state), state);
        else
            export_leave_out(chooser->export, state, ": the optimizer's keys are ids, and it has none");
    }
}

static void add_weight(struct chooser *chooser, const struct param *param)
{
    struct container place = container_below_name(chooser, chooser->weights, param->fqn);
    if (param->weight)
        add_entry(chooser, place, param->weight);
    else if (value_kind(param_details(param)->extra_state) != VALUE_ABSENT && !chooser->model->from->keys.count &&
             export_carry_value(chooser->export, param_details(param)->extra_state, UNPICKLER_FREE, "the model",
                                value_new_string(chooser->heap, param->fqn)))
        chooser_add_value(chooser, place, param_details(param)->extra_state);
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
            chooser_add_value(chooser, container_below_name(chooser, optimizer, step), value_at(group, k));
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
        struct container place = container_below_name(chooser, optimizer->container, "param_groups");
        struct out_key whole = key_at(place);
        whole.value = groups;
        for (size_t g = 0; optimizer->groups == GROUPS_FLAT && g < value_length(groups); g++)
            add_flat_group(chooser, optimizer->container, value_at(groups, g));
        if (value_length(groups) && optimizer->groups == GROUPS_WHOLE)
            chooser_add(chooser, whole);
        else if (value_length(groups) && optimizer->groups == GROUPS_NESTED)
            chooser_add_value(chooser, place, groups);
    }
    members_free(&members);
    free(lists);
}

static void read_template(struct chooser *chooser)
{
    const struct provenance *from = chooser->template ? chooser->template->from : NULL;
    chooser->weights = from && value_is_set(from->weights.steps)
                           ? from->weights
                           : container_below_name(chooser, (struct container){0}, "model");
    chooser->weights.steps = value_copy(chooser->heap, chooser->weights.steps);
    for (size_t i = 0; from && i < from->optimizers.count; i++) {
        struct saved_optimizer optimizer = from->optimizers.at[i];
        optimizer.container.steps = value_copy(chooser->heap, optimizer.container.steps);
        vec_push(&chooser->optimizers, optimizer);
    }
    if (!chooser->optimizers.count) { /* A new optimizer goes beside the model. */
        struct container parent = {.folder = chooser->weights.folder};
        for (size_t i = 0; i + 1 < value_length(chooser->weights.steps); i++)
            parent = container_below(chooser, parent, value_at(chooser->weights.steps, i));
        vec_push(&chooser->optimizers,
                 (struct saved_optimizer){.container = container_below_name(chooser, parent, "optimizer")});
    }
    for (size_t i = 0; from && i < from->keys.count; i++)
        if (provenance_keys(from)->at[i].path && provenance_keys(from)->at[i].rank == NONE)

            map_put(&chooser->template_keys, provenance_keys(from)->at[i].path, &provenance_keys(from)->at[i]);
}

static void note_unmatched(struct chooser *chooser)
{
    struct tally lacking = {0};
    vec_each (key, provenance_keys(chooser->template->from))
        if (!map_get(&chooser->taken, full_key_name(chooser, key->folder, key->key)) && lacking.count++ == 0)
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
    bool keeps_groups = chooser_can_keep_groups(&chooser);
    if (!keeps_groups && model_has_optimizer(model))
        add_groups(&chooser, like && !model->groups.count ? like : model);
    chooser_add_items(&chooser, keeps_groups);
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

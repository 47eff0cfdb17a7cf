/* Chooses the keys of the dcp/ export that are neither weights, states nor groups. */
#include "base/checked.h"
#include "export/dcp_chooser.h"

/* What follows a container in a key, or NULL if the key lies elsewhere. */
static const char *key_within(struct chooser *chooser, struct container container, const struct flat_key *key)
{
    const char *rest =
        text_is(container.folder, key->folder) ? text_after(key->key, joined_steps(chooser, container.steps)) : NULL;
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
        renamed = i == place ? container_below_name(chooser, renamed, now->fqn)
                             : container_below(chooser, renamed, value_at(known->steps, i));
    key->steps = renamed.steps;
    key->key = NULL;
}

/* Adds the source's items that are neither weights nor states. */
static void add_other_items(struct chooser *chooser, bool keeps_groups)
{
    const struct model *model = chooser->model;
    vec_each (known, provenance_keys(model->from)) {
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
        else if (entry && entry->changed_ns)
            key.value = entry->value;
        else
            continue;
        chooser_add(chooser, key);
    }
    for (size_t i = 0; model->from->keys.count && i < model->extras.count; i++)
        if (model_extra_at(model, (int64_t)i) &&
            (model_extra_at(model, (int64_t)i)->has_flat_key || chooser->export->has_source_layout))
            export_carry(chooser->export, model_extra_at(model, (int64_t)i));
}

static bool is_extra_key(struct chooser *chooser, const struct flat_key *known)
{
    const struct export *export = chooser->export;
    const struct model *template = export->conversion ? export->conversion->fit.template : chooser->template;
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
        if (provenance_keys(from)->at[i].rank != NONE &&
            !map_get(&chooser->taken,
                     full_key_name(chooser, provenance_keys(from)->at[i].folder, provenance_keys(from)->at[i].key)))
            map_put(&of_ranks,
                    full_key_name(chooser, provenance_keys(from)->at[i].folder, provenance_keys(from)->at[i].key),
                    from);
    vec_each (known, provenance_keys(from)) {
        struct out_key key = repeat_key(known);
        bool differs = map_get(&of_ranks, full_key_name(chooser, known->folder, known->key));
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
        chooser_add_value(chooser, container_below(chooser, (struct container){0}, value_key(more, i)),
                          value_at(more, i));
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
    vec_each (known, provenance_keys(chooser->model->from))
        map_put(&own, known->key, known);
    vec_each (known, provenance_keys(chooser->template->from)) {
        struct out_key key = repeat_key(known);
        struct report trial = {0};
        if (known->rank == NONE && !map_get(&own, known->key) &&
            !map_get(&chooser->taken, full_key_name(chooser, known->folder, known->key)) &&
            is_extra_key(chooser, known) && dcp_carry_key(export, &like->fit, &trial, known, &key) && !trial.refusal &&
            !trial.inexact.count && (trial.kept ? strstr(known->key, "rank") != NULL : trial.taken.count > 0)) {
            dcp_carry_key(export, &like->fit, &like->report, known, &key);
            chooser_add(chooser, key);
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
    struct out_key *common = map_get(shared, full_key_name(chooser, known->folder, known->key)),
                   key = repeat_key(known);
    if (common ? (common->entry && common->entry->changed_ns) || (known->path && !own) : !own)
        return;
    key.owner = known->rank + 1;
    key.entry = known->bytes.window.file ? NULL : own;
    key.bytes = known->bytes.window.file ? &known->bytes : NULL;
    if (own && own->changed_ns && key.bytes) {
        key.bytes = NULL;
        key.entry = own->tensor ? own : NULL;
        key.value = own->value;
    } else if (!key.bytes && !(own && own->tensor)) {
        return;
    }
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
    if (!from->keys.count || provenance_keys(from)->at[from->keys.count - 1].rank == NONE)
        return;
    if (export->like || chooser->model->is_renamed) {
        export_refuse_inexact(
            export, "each rank saved its own value of %s, and under other keys all ranks would load the first rank's",
            provenance_keys(from)->at[from->keys.count - 1].key);
        return;
    }
    struct out_key *common = arena_copy(&export->arena, plan->keys.at, plan->keys.count * sizeof *common);
    size_t count = plan->keys.count, kept = 0;
    struct map shared = {0};
    for (size_t i = 0; i < count; i++)
        map_put(&shared, full_key_name(chooser, common[i].folder, common[i].key), &common[i]);
    vec_each (known, provenance_keys(from))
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

bool chooser_can_keep_groups(struct chooser *chooser)
{
    const struct model *model = chooser->model;
    if (chooser->template != model->saved || dcp_is_converted(chooser->export) || model->from->remade_from ||
        !groups_equal(model, model->saved))
        return false;
    vec_each (key, provenance_keys(model->from))
        if (model->state_count && key->bytes.window.file && use_of(chooser, model, key) == USE_WHOLE_OPTIMIZER)
            return false;
    return true;
}

void chooser_add_items(struct chooser *chooser, bool keeps_groups)
{
    if (dcp_is_converted(chooser->export)) {
        add_template_items(chooser);
        return;
    }
    if (chooser->export->like)
        add_like_items(chooser);
    add_other_items(chooser, keeps_groups);
    add_rank_values(chooser);
}

/* A checkpoint spells its parameters' names in more places than the tree shows. These follow a surgery here. */
#include "codec/pickle_build.h"
#include "codec/pickle_write.h"
#include "model/surgeon.h"

static const char *replace_words(struct arena *arena, const char *text, const char *from, const char *to)
{
    size_t length = strlen(from);
    for (const char *at = text; length && (at = strstr(at, from)); at++)
        if ((at == text || at[-1] == '.') && (from[length - 1] == '.' || !at[length] || at[length] == '.'))
            return arena_format(arena, "%.*s%s%s", (int)(at - text), text, to, at + length);
    return NULL;
}

/* Gives a saved key for another name, or NULL if the key does not show the old one. A wrapper's name may stand in the
 * middle of a key, so then only the start of the name, up to the last word that differs, is looked for. */
static const char *respelt(struct arena *arena, const char *key, const char *from, const char *to)
{
    const char *whole = replace_words(arena, key, from, to);
    size_t old = strlen(from), new = strlen(to), shared = 0;
    for (size_t i = 1; i <= old && i <= new &&from[old - i] == to[new - i]; i++)
        shared = from[old - i] == '.' ? i - 1 : shared;
    return whole || !shared ? whole
                            : replace_words(arena, key, arena_strndup(arena, from, old - shared),
                                            arena_strndup(arena, to, new - shared));
}

static bool has_ids(const struct provenance *from, const struct param *param)
{
    return (size_t)param->optimizer < from->optimizers.count && from->optimizers.at[param->optimizer].by_id;
}

static void follow_saved_names(struct surgeon *surgeon, struct new_param **list, size_t count)
{
    const struct provenance *from = surgeon->base->from;
    int64_t *next_ids = arena_alloc(&surgeon->scratch, from->optimizers.count + 1, sizeof *next_ids);
    for (size_t i = 0; i < count; i++) {
        struct param *param = &list[i]->param;
        const char *name = value_string(param->saved_name);
        if (has_ids(from, param) && surgeon->moves_members && param->group != NONE) {
            param->saved_name = value_new_int(surgeon->heap, next_ids[param->optimizer]++);
        } else if (name && list[i]->source) {
            name = respelt(&surgeon->scratch, name, list[i]->source->fqn, param->fqn);
            if (!text_is(list[i]->source->fqn, param->fqn))
                param->saved_name = name ? value_new_string(surgeon->heap, name) : (struct value){0};
        }
    }
}

typedef VEC(struct flat_key) key_list;

/* A key that cannot be spelt for the new name is left out, and the export then makes one up from the FQN. */
static void add_key(struct surgeon *surgeon, struct flat_key key, const struct new_param *heir, key_list *keys)
{
    const struct entry *old = model_find(surgeon->base, key.path);
    const struct param *param = &heir->param;
    const char *from = heir->source->fqn;
    bool is_state = old && old->role == ROLE_STATE, is_weight = old && old->role == ROLE_MODEL;
    if (heir->is_dropped || (is_state && !param_state(param, old->state)) ||
        (is_state && surgeon->moves_members && has_ids(surgeon->base->from, param)) ||
        (!is_weight && value_is_set(param_details(heir->source)->nested_states) &&
         !value_is_set(param_details(param)->nested_states)))
        return;
    if (text_is(from, param->fqn)) {
        vec_push(keys, key);
        return;
    }
    size_t count = value_length(key.steps), changed = 0;
    struct value *steps = arena_alloc(&surgeon->scratch, count, sizeof *steps);
    for (size_t i = count; i-- > 0;) {
        const char *step = value_string(value_at(key.steps, i));
        step = step && !changed ? respelt(&surgeon->scratch, step, from, param->fqn) : NULL;
        steps[i] = step ? value_new_string(surgeon->heap, step) : value_at(key.steps, i);
        changed += step != NULL;
    }
    key.key = respelt(surgeon->arena, key.key, from, param->fqn);
    key.steps = count ? value_new_tuple(surgeon->heap, steps, count) : key.steps;
    key.path = is_state    ? path_of_state(surgeon->arena, param->fqn, old->state)
               : is_weight ? path_of_weight(surgeon->arena, param->fqn)
                           : key.path;
    if (key.key && (changed || !count))
        vec_push(keys, key);
}

struct ownership {
    struct map owners; /* by the paths of the extras that belong to a parameter */
    const struct param *param;
};

static void own(void *context, const char *path)
{
    struct ownership *ownership = context;
    map_put(&ownership->owners, path, ownership->param);
}

static void follow_keys(struct surgeon *surgeon, struct provenance *from)
{
    const struct model *base = surgeon->base;
    struct ownership ownership = {0};
    key_list keys = {0};
    /* The parameters that were made from one of the base's are chained, by their numbers. */
    size_t *next = arena_alloc(&surgeon->scratch, surgeon->params.count, sizeof *next);
    for (size_t i = base->params.count; i < surgeon->params.count; i++) {
        const struct param *source = surgeon->params.at[i]->source;
        if (source) {
            next[i] = next[source->number];
            next[source->number] = i;
        }
    }
    model_each_param (param, base) {
        ownership.param = param;
        value_each_reference(param_details(param)->extra_state, own, &ownership);
        value_each_reference(param_details(param)->nested_states, own, &ownership);
    }
    vec_each (key, provenance_keys(base->from)) {
        const struct entry *entry = key->path ? model_find(base, key->path) : NULL;
        const struct param *owner = !entry                      ? NULL
                                    : entry->role == ROLE_EXTRA ? map_get(&ownership.owners, key->path)
                                                                : model_param_at(base, entry->number);
        if (!owner) {
            vec_push(&keys, *key);
            continue;
        }
        size_t heir = (size_t)owner->number;
        do
            add_key(surgeon, *key, surgeon->params.at[heir], &keys);
        while ((heir = next[heir]));
    }
    flat_keys *kept = arena_new(surgeon->arena, flat_keys);
    kept->at = arena_copy(surgeon->arena, keys.at, keys.count * sizeof *keys.at);
    kept->count = keys.count;
    from->keys = (struct key_source){.count = keys.count, .context = kept};
    vec_free(&keys);
    map_free(&ownership.owners);
}

static bool cut_last_word(char *name)
{
    char *dot = strrchr(name, '.');
    if (dot)
        *dot = '\0';
    return dot;
}

/* The modules above a new name get the versions of those above the old one. A module that is gone does no harm. */
static void follow_modules(struct surgeon *surgeon, struct new_param **list, size_t count, struct provenance *from)
{
    struct value before = from->module_metadata;
    struct map saved = {0}, added = {0};
    VEC(struct value) items = {0};
    for (size_t i = 0; i < value_length(before); i++)
        if (value_string(value_key(before, i)))
            map_put(&saved, value_string(value_key(before, i)),
                    arena_copy(&surgeon->scratch, (struct value[]){value_at(before, i)}, sizeof(struct value)));
    for (size_t i = 0; saved.count && i < count; i++) {
        char *old = arena_strdup(&surgeon->scratch, list[i]->source ? list[i]->source->fqn : ""),
             *new = arena_strdup(&surgeon->scratch, list[i]->param.fqn);
        while (cut_last_word(old) && cut_last_word(new) && !text_is(old, new) && !map_get(&added, new)) {
            const struct value *version = map_get(&saved, old);
            if (!version)
                continue;
            map_put(&added, arena_strdup(&surgeon->scratch, new), version);
            vec_push(&items, value_new_string(surgeon->heap, new));
            vec_push(&items, *version);
        }
    }
    for (size_t i = 0; added.count && i < value_length(before); i++) {
        const char *module = value_string(value_key(before, i));
        if (module && map_get(&added, module))
            continue;
        vec_push(&items, value_key(before, i));
        vec_push(&items, value_at(before, i));
    }
    if (added.count)
        from->module_metadata = value_new_like(surgeon->heap, before, items.at, items.count);
    vec_free(&items);
    map_free(&added);
    map_free(&saved);
}

void surgeon_follow_names(struct surgeon *surgeon, struct new_param **list, size_t count, struct provenance *from)
{
    follow_saved_names(surgeon, list, count);
    follow_keys(surgeon, from);
    follow_modules(surgeon, list, count, from);
}

#include "catalog/naming.h"

#include <inttypes.h>

#include "base/checked.h"
#include "catalog/namer.h"
#include "codec/pickle_json.h"

struct placer {
    struct namer *namer;
    entries *named;
    struct map paths, states_by_fqn;
};

/* A container with tensors of its own is a state dict, and what is nested in it (extra state) is no weight. */
static void collect_weights(struct namer *namer, struct item *container)
{
    bool direct = false;
    item_each (item, container)
        direct |= item->tensor || item->lost;
    item_each (item, container) {
        struct buffer name = {0};
        if (!container->parent && is_optimizer_key(item->name) && namer->optimizers.count)
            continue;
        if (!direct || item->in_parts)
            collect_weights(namer, item);
        namer->lost_model |= item->lost && !strstr(item->name, "_extra_state");
        item_dotted(item, namer->model, &name);
        if (item->tensor && !map_get(&namer->weights_by_saved_name, buffer_text(&name))) {
            vec_push(&namer->weights, (struct weight){item, arena_strdup(&namer->saved->arena, name.data)});
            map_put(&namer->weights_by_saved_name, namer->weights.at[namer->weights.count - 1].saved_name, item);
        }
        buffer_free(&name);
    }
}

/* Equal for two names of one stored view; NULL where the pieces cannot show that. */
static const char *storage_identity(struct arena *arena, const struct tensor *tensor)
{
    const struct piece *piece = tensor->pieces.at;
    if (!tensor->pieces.count || piece->source.kind != SOURCE_WINDOW || piece_count(piece, tensor->shape.ndim) == 0)
        return NULL;
    const struct source *source = &piece->source;
    return arena_format(arena, "%zu %" PRIu64 " %" PRIu64 " %d %d %s %s", source->window.file->number,
                        source->window.offset, source->skip, tensor->dtype, source->fixes,
                        shape_text(&tensor->shape).text,
                        ints_text(source->strides, source->strides ? tensor->shape.ndim : 0).text);
}

static void name_weights(struct namer *namer)
{
    struct arena *arena = &namer->saved->arena;
    struct map storages = {0};
    strings names = {0};
    if (namer->model)
        collect_weights(namer, namer->model);
    vec_each (part, &namer->saved->parts)
        namer->lost_model |=
            (*part)->incomplete && (namer->model ? *part == namer->model_part : (*part)->role == PART_MAIN);
    vec_each (weight, &namer->weights)
        vec_push(&names, weight->saved_name);
    shorten_names(arena, names.at, names.count);
    for (size_t i = 0; i < names.count; i++) {
        struct weight *weight = &namer->weights.at[i];
        const char *identity = storage_identity(arena, weight->item->tensor);
        weight->fqn = names.at[i];
        weight->tied_to = identity ? map_get(&storages, identity) : NULL;
        if (identity && !weight->tied_to)
            map_put(&storages, identity, weight->fqn);
        map_put(&namer->weights_by_saved_name, weight->saved_name, weight);
        map_put(&namer->weights_by_fqn, weight->fqn, weight);
    }
    map_free(&storages);
    vec_free(&names);
}

static const char *saved_key_of(struct arena *arena, const struct item *item)
{
    struct buffer key = {0};
    item_dotted(item, NULL, &key);
    const char *text = item->key ? item->key : arena_strdup(arena, buffer_text(&key));
    buffer_free(&key);
    return text;
}

static void place(struct placer *placer, struct item *item, struct entry entry)
{
    struct arena *arena = &placer->namer->saved->arena;
    if (map_get(&placer->paths, entry.path) && entry.role != ROLE_EXTRA)
        return; /* it goes under extra/ instead */
    if (map_get(&placer->paths, entry.path))
        entry.path = arena_format(arena, "%s~%zu", entry.path, placer->named->count);
    entry.saved_key = saved_key_of(arena, item);
    entry.fqn = entry.fqn ? entry.fqn : *entry.saved_key ? entry.saved_key : item->name;
    item->path = entry.path;
    map_put(&placer->paths, entry.path, item);
    vec_push(placer->named, entry);
}

static struct tensor *tensor_of_number(struct saved *saved, struct value value)
{
    union {
        int64_t whole;
        double real;
    } number = {0};
    bool is_whole = value_whole_number(value, &number.whole);
    if (!is_whole)
        value_number(value, &number.real);
    struct tensor *tensor = saved_new_tensor(saved, is_whole ? DT_INT64 : DT_FLOAT64, &(struct shape){0});
    tensor_add_piece(tensor, &saved->arena, &(struct box){0}, source_of_constant(&number, tensor->dtype), 0);
    return tensor;
}

static void place_states(struct placer *placer, const struct optimizer *optimizer)
{
    struct saved *saved = placer->namer->saved;
    vec_each (each, &optimizer->owners) {
        const struct owner *owner = *each;
        map_put(&placer->states_by_fqn, owner->fqn, owner);
        vec_each (state, &owner->states) {
            struct tensor *tensor =
                state->item->tensor ? state->item->tensor : tensor_of_number(saved, state->item->value);
            place(placer, state->item,
                  (struct entry){.path = path_of_state(&saved->arena, owner->fqn, state->name),
                                 .role = ROLE_STATE,
                                 .fqn = owner->fqn,
                                 .state = state->name,
                                 .tensor = tensor,
                                 .named_by = optimizer->named_by,
                                 .is_number =
                                     tensor->pieces.count && tensor->pieces.at[0].source.kind == SOURCE_CONSTANT});
        }
    }
}

static void place_weights(struct placer *placer)
{
    struct arena *arena = &placer->namer->saved->arena;
    vec_each (weight, &placer->namer->weights) {
        const struct item *master = map_get(&placer->paths, path_of_state(arena, weight->fqn, MASTER));
        place(placer, weight->item,
              (struct entry){.path = path_of_weight(arena, weight->fqn),
                             .role = ROLE_MODEL,
                             .fqn = weight->fqn,
                             .tensor = weight->item->tensor,
                             .tied_to = weight->tied_to,
                             .is_master = master && master->tensor == weight->item->tensor});
    }
}

/* A folder must not look like the file of a tensor or a value beside it. */
static void add_folder_name(struct buffer *path, const char *name)
{
    static const char *const like_files[] = {"*.npy", "*.bin", "*.safetensors", "*.pt", "*.json", NULL};
    size_t start = path->length;
    path_add_name(path, name);
    if (text_matches_any(buffer_text(path) + start, like_files))
        buffer_char(path, '~');
}

static void place_extras(struct placer *placer, struct item *item, struct buffer *path)
{
    struct arena *arena = &placer->namer->saved->arena;
    size_t length = path->length;
    if ((item->tensor || item->value.ref) && !item->path) {
        struct buffer json = {0};
        buffer_char(path, '/');
        path_add_name(path, item->parent ? item->name : *item->name ? text_last(item->name, '/') : "value");
        json_t *shown = value_to_json(item->value);
        json_write_pretty(&json, shown);
        json_decref(shown);
        place(placer, item,
              (struct entry){.path = arena_strdup(arena, buffer_text(path)),
                             .role = ROLE_EXTRA,
                             .tensor = item->tensor,
                             .json = item->tensor ? NULL : arena_strdup(arena, buffer_text(&json))});
        buffer_free(&json);
        path->length = length;
    }
    if (item->first && item->parent) {
        buffer_char(path, '/');
        add_folder_name(path, item->name);
    }
    item_each (child, item)
        place_extras(placer, child, path);
    path->length = length;
}

static void place_part(struct placer *placer, const struct part *part)
{
    struct buffer path = {0};
    bool is_first = part == placer->namer->saved->parts.at[0];
    char *label = xstrdup(is_first && part->role != PART_SIDE ? "" : part->label), *rest = label;
    buffer_puts(&path, "extra");
    for (char *name; *label && (name = strsep(&rest, "/")) && (rest || part->root->first);) {
        buffer_char(&path, '/');
        add_folder_name(&path, name);
    }
    place_extras(placer, part->root, &path);
    free(label);
    buffer_free(&path);
}

static json_t *describe_container(const struct item *item, const struct part *part, const struct saved *saved)
{
    json_t *steps = json_array();
    const char *folder = NULL;
    for (const struct item *step = item; step->parent; step = step->parent)
        json_array_insert_new(steps, 0, json_text(step->name));
    vec_each (key, &saved->dcp_keys)
        if (!folder && text_is(key->folder, part->label))
            folder = key->folder;
    return json_pack("{s:o,s:o}", "folder", json_text(folder), "steps", steps);
}

static void describe_optimizer(struct namer *namer, struct optimizer *optimizer, json_t *facts)
{
    static const char *const styles[] = {"nested", "flat", "prefixed"};
    json_t *description = describe_container(optimizer->item, optimizer->part, namer->saved),
           *saved_names = json_object(), *group, *param;
    size_t g, i;
    vec_each (owner, &optimizer->owners)
        if (optimizer->by_id || !text_is((*owner)->fqn, (*owner)->saved_name))
            json_object_set_new(saved_names, (*owner)->fqn,
                                optimizer->by_id ? json_integer((*owner)->id) : json_text((*owner)->saved_name));
    json_array_foreach (optimizer->groups, g, group) {
        json_t *names = json_array();
        json_array_foreach (json_object_get(group, "params"), i, param) {
            const struct owner *owner = owner_of_param(namer, optimizer, param);
            if (owner)
                json_array_append_new(names, json_text(owner->fqn));
        }
        json_object_set_new(group, "params", names);
        json_array_append(json_object_get(facts, "groups"), group);
    }
    json_object_update_new(description,
                           json_pack("{s:s,s:s,s:I,s:o}", "keys", styles[optimizer->style], "groups_as",
                                     optimizer->groups_as, "group_count",
                                     (json_int_t)json_array_size(optimizer->groups), "saved_names", saved_names));
    json_array_append_new(json_object_get(facts, "optimizers"), description);
    json_object_set_new(facts, "named_by", json_integer(optimizer->named_by));
}

static bool overlaps_earlier(const struct placer *placer, const struct optimizer *optimizer)
{
    vec_each (owner, &optimizer->owners)
        if (map_get(&placer->states_by_fqn, (*owner)->fqn))
            return true;
    return false;
}

static json_t *place_all(struct namer *namer, entries *named)
{
    struct saved *saved = namer->saved;
    struct placer placer = {namer, named};
    json_t *facts = json_pack("{s:s?,s:I,s:[],s:[]}", "format", saved->format, "world_size",
                              (json_int_t)saved->world_size, "groups", "optimizers");
    vec_each (optimizer, &namer->optimizers) {
        if (overlaps_earlier(&placer, optimizer)) {
            problems_add(
                saved->problems, PROBLEM_NOTE,
                "two optimizers have the same parameters, so the later is under extra/; pick it with --optim-key");
            unplace(optimizer->item);
            continue;
        }
        place_states(&placer, optimizer);
        optimizer->is_placed = true;
        describe_optimizer(namer, optimizer, facts);
    }
    place_weights(&placer);
    vec_each (part, &saved->parts) {
        namer->lost_optimizer |= (*part)->incomplete && (*part)->role == PART_OPTIMIZER;
        place_part(&placer, *part);
    }
    if (namer->model)
        json_object_set_new(facts, "model", describe_container(namer->model, namer->model_part, saved));
    json_object_set_new(facts, "structures", describe_structures(namer));
    bool order_known = !saved->order_unreliable && json_array_size(json_object_get(facts, "optimizers")) == 1 &&
                       json_array_size(json_object_get(facts, "groups"));
    json_object_update_new(facts, json_pack("{s:b,s:b,s:b}", "order_known", order_known, "lost_model",
                                            namer->lost_model, "lost_optimizer", namer->lost_optimizer));
    map_free(&placer.paths);
    map_free(&placer.states_by_fqn);
    return facts;
}

int name_items(struct saved *saved, const struct naming_options *options, entries *named, json_t **facts,
               struct error *err)
{
    struct namer namer = {saved, options, .lost_optimizer = saved->lost_optimizer};
    int rc = find_containers(&namer, err);
    if (rc == 0) {
        name_weights(&namer);
        vec_each (optimizer, &namer.optimizers)
            collect_owners(&namer, optimizer);
        rc = name_owners(&namer, err);
    }
    if (rc == 0)
        *facts = place_all(&namer, named);
    vec_each (optimizer, &namer.optimizers) {
        vec_each (owner, &optimizer->owners)
            vec_free(&(*owner)->states);
        vec_free(&optimizer->owners);
        json_decref(optimizer->groups);
    }
    vec_free(&namer.optimizers);
    vec_free(&namer.weights);
    map_free(&namer.weights_by_saved_name);
    map_free(&namer.weights_by_fqn);
    map_free(&namer.owners);
    return rc;
}

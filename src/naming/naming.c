#include "naming/naming.h"

#include <inttypes.h>

#include "base/checked.h"
#include "codec/pickle_build.h"
#include "format/module.h"
#include "model/groups.h"
#include "naming/namer.h"

struct placer {
    struct namer *namer;
    struct model_parts *parts;
    struct map paths, numbers; /* the items by their paths, and the parameters' numbers by their FQNs */
    int64_t position;          /* of the next parameter of the optimizers */
};

/* A container with tensors of its own is a state dict, and what is nested in it (extra state) is no weight. */
static void collect_weights(struct namer *namer, struct item *container)
{
    bool direct = false;
    item_each (item, container)
        direct |= item->tensor || item->lost || item->in_parts;
    item_each (item, container) {
        struct buffer name = {0};
        if (!container->parent && is_optimizer_key(item->name) && namer->optimizers.count)
            continue;
        if (!direct || item->in_parts)
            collect_weights(namer, item);
        namer->lost_model |= item->lost && !strstr(item->name, "_extra_state");
        item_dotted(item, namer->model, &name);
        if (item->not_dense && !namer->not_dense_weight)
            namer->not_dense_weight =
                arena_format(&namer->saved->arena, "%s (%s)", buffer_text(&name), item->not_dense);
        if (item->tensor && !map_get(&namer->weights_by_saved_name, buffer_text(&name))) {
            vec_push(&namer->weights, (struct weight){item, arena_strdup(&namer->saved->arena, name.data)});
            map_put(&namer->weights_by_saved_name, namer->weights.at[namer->weights.count - 1].saved_name, item);
        }
        buffer_free(&name);
    }
}

const char *storage_identity(struct arena *arena, const struct tensor *tensor)
{
    const struct piece *piece = tensor->pieces.at;
    if (!tensor->pieces.count || piece->source.kind != SOURCE_WINDOW || piece_count(piece, tensor->shape.ndim) == 0)
        return NULL;
    const struct source *source = &piece->source;
    return arena_format(arena, "%zu %" PRIu64 " %" PRIu32 " %" PRIu64 " %d %d %s %s", source->window.file->number,
                        source->window.offset, source->inner.offset, source->skip, tensor->dtype, source->fixes,
                        shape_text(&tensor->shape).text,
                        ints_text(source->strides, source->strides ? tensor->shape.ndim : 0).text);
}

static void name_weights(struct namer *namer)
{
    struct arena *arena = &namer->saved->arena;
    strings names = {0}, former = {0};
    if (namer->model)
        collect_weights(namer, namer->model);
    vec_each (part, &namer->saved->parts)
        namer->lost_model |=
            (*part)->incomplete && (namer->model ? *part == namer->model_part : (*part)->role == PART_MAIN);
    vec_each (weight, &namer->weights) {
        vec_push(&names, weight->saved_name);
        vec_push(&former, weight->item->former_name ? weight->item->former_name : weight->saved_name);
    }
    shorten_names_as_before(arena, former.at, former.count);
    shorten_names(arena, names.at, names.count);
    for (size_t i = 0; i < names.count; i++) {
        struct weight *weight = &namer->weights.at[i];
        const char *identity = storage_identity(arena, weight->item->tensor);
        weight->fqn = names.at[i];
        weight->former_fqn = text_is(former.at[i], weight->fqn) ? NULL : former.at[i];
        weight->tied_to = identity ? map_get(&namer->weights_by_storage, identity) : NULL;
        if (identity && !weight->tied_to)
            map_put(&namer->weights_by_storage, identity, weight->fqn);
        map_put(&namer->weights_by_saved_name, weight->saved_name, weight);
        map_put(&namer->weights_by_fqn, weight->fqn, weight);
    }
    vec_free(&former);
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

/* The parameter is valid until the next one is made. */
static struct param *param_named(struct placer *placer, const char *fqn)
{
    struct model_parts *parts = placer->parts;
    const size_t *number = map_get(&placer->numbers, fqn), next = parts->params.count;
    if (number)
        return &parts->params.at[*number];
    map_put(&placer->numbers, fqn, arena_copy(&placer->namer->saved->arena, &next, sizeof next));
    vec_push(&parts->params, (struct param){.number = (int64_t)next, .fqn = fqn, .group = NONE, .position = NONE});
    return &parts->params.at[next];
}

/* A weight or state whose path is taken is not placed, and so goes under extra/ later. */
static void place(struct placer *placer, struct item *item, struct entry entry)
{
    struct arena *arena = &placer->namer->saved->arena;
    if (map_get(&placer->paths, entry.path) && entry.role != ROLE_EXTRA)
        return;
    if (map_get(&placer->paths, entry.path))
        entry.path = arena_format(arena, "%s~%zu", entry.path, placer->parts->entries.count);
    entry.saved_key = saved_key_of(arena, item);
    entry.fqn = entry.fqn ? entry.fqn : *entry.saved_key ? entry.saved_key : item->name;
    entry.topic = entry.role == ROLE_EXTRA ? topic_of(&entry) : TOPIC_OTHER;
    for (const struct item *above = item; above; above = above->parent) {
        entry.has_flat_key |= above->key && placer->namer->saved->dcp_keys.count;
        entry.is_unlisted |= above->is_unlisted && entry.role == ROLE_EXTRA;
    }
    item->path = entry.path;
    map_put(&placer->paths, entry.path, item);
    vec_push(&placer->parts->entries, entry);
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

/* A reader may have made the tensor of a Python number already. */
static bool is_number(const struct tensor *tensor)
{
    return !tensor->shape.ndim && (tensor->dtype == DT_INT64 || tensor->dtype == DT_FLOAT64) && tensor->pieces.count &&
           tensor->pieces.at[0].source.kind == SOURCE_CONSTANT;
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

/* Appends the folder under extra/ that an item's children go in. */
static void add_folder_of(struct buffer *path, const struct namer *namer, const struct part *part,
                          const struct item *item)
{
    if (item->parent) {
        add_folder_of(path, namer, part, item->parent);
        buffer_char(path, '/');
        add_folder_name(path, item->name);
        return;
    }
    bool is_first = part == namer->saved->parts.at[0];
    char *label = xstrdup(is_first && part->role != PART_SIDE ? "" : part->label), *rest = label;
    buffer_puts(path, "extra");
    for (char *name; *label && (name = strsep(&rest, "/")) && (rest || part->root->first);) {
        buffer_char(path, '/');
        add_folder_name(path, name);
    }
    free(label);
}

/* Release 0.1 showed the states of a pickled optimizer under extra/. */
static const char *former_object_path(struct namer *namer, const struct part *part, const struct item *state)
{
    struct buffer path = {0};
    add_folder_of(&path, namer, part, state->parent);
    buffer_char(&path, '/');
    path_add_name(&path, state->name);
    const char *text = arena_strdup(&namer->saved->arena, buffer_text(&path));
    buffer_free(&path);
    return text;
}

/* Release 0.1 named a part of a tensor subclass after its place in the pickle. */
static const char *former_state_path(struct arena *arena, const char *fqn, const struct saved_state *state)
{
    const struct item *item = state->item;
    if (!item->parent->in_parts)
        return NULL;
    int stem = (int)(strlen(state->name) - strlen(item->name));
    return path_of_state(arena, fqn, arena_format(arena, "%.*s$args.3.%s", stem, state->name, item->name));
}

/* Release 0.1 took a pickled module's non-persistent buffers for weights. */
static const char *former_extra_path(struct namer *namer, const struct item *item)
{
    bool is_buffer = item->parent && item->parent->parent && item->parent->parent == namer->model &&
                     text_is(item->parent->name, MODULE_ATTRIBUTES);
    const char *fqn = is_buffer ? shorten_like_weights(namer, item->name) : NULL;
    return fqn ? path_of_weight(&namer->saved->arena, fqn) : NULL;
}

static void place_owner(struct placer *placer, const struct optimizer *optimizer, const struct owner *owner)
{
    struct saved *saved = placer->namer->saved;
    struct param *param = param_named(placer, owner->fqn);
    const char *former = owner->numbered && owner->numbered != owner->fqn ? owner->numbered : owner->former_fqn;
    if (former || param->details)
        param_edit_details(param, &saved->arena)->former_optim_fqn = former;
    param->is_listed = owner->group != NONE;
    param->group = param->is_listed ? (int64_t)placer->parts->groups.count + owner->group : NONE;
    param->position = placer->position++;
    param->optimizer = (int32_t)placer->parts->from.optimizers.count;
    if (owner->item && owner->item->cut)
        param_edit_details(param, &saved->arena)->cut = *owner->item->cut;
    if (optimizer->by_id)
        param->saved_name = value_new_int(saved->values, owner->id);
    else if (!text_is(owner->fqn, owner->saved_name))
        param->saved_name = value_new_string(saved->values, owner->saved_name);
    vec_each (state, &owner->states) {
        struct tensor *tensor = state->item->tensor ? state->item->tensor : tensor_of_number(saved, state->item->value);
        place(placer, state->item,
              (struct entry){.path = path_of_state(&saved->arena, owner->fqn, state->name),
                             .former_path = optimizer->is_object
                                                ? former_object_path(placer->namer, optimizer->part, state->item)
                                                : former_state_path(&saved->arena, owner->fqn, state),
                             .role = ROLE_STATE,
                             .number = param->number,
                             .fqn = owner->fqn,
                             .state = state->name,
                             .tensor = tensor,
                             .tied_to = NONE,
                             .named_by = optimizer->named_by,
                             .is_number = is_number(tensor)});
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
                             .number = param_named(placer, weight->fqn)->number,
                             .fqn = weight->fqn,
                             .tensor = weight->item->tensor,
                             .tied_to = weight->tied_to ? param_named(placer, weight->tied_to)->number : NONE,
                             .is_master = master && master->tensor == weight->item->tensor});
    }
}

static void place_extras(struct placer *placer, struct item *item, struct buffer *path)
{
    struct arena *arena = &placer->namer->saved->arena;
    size_t length = path->length;
    if ((item->tensor || item_has_value(item)) && !item->path) {
        buffer_char(path, '/');
        path_add_name(path, item->parent ? item->name : *item->name ? text_last(item->name, '/') : "value");
        place(placer, item,
              (struct entry){.path = arena_strdup(arena, buffer_text(path)),
                             .former_path = former_extra_path(placer->namer, item),
                             .role = ROLE_EXTRA,
                             .tensor = item->tensor,
                             .value = item->tensor ? (struct value){0} : item->value,
                             .tied_to = NONE});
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
    add_folder_of(&path, placer->namer, part, part->root);
    place_extras(placer, part->root, &path);
    buffer_free(&path);
}

static struct container container_of(struct saved *saved, const struct item *item, const struct part *part)
{
    struct container container = {0};
    struct value steps[2 * MAX_NESTING + 2];
    size_t first = COUNT_OF(steps);
    for (const struct item *step = item; step->parent && first > 0; step = step->parent) {
        int64_t position;
        bool is_position = value_is_sequence(step->parent->container) && text_to_count(step->name, &position);
        steps[--first] =
            is_position ? value_new_int(saved->values, position) : value_new_string(saved->values, step->name);
    }
    container.steps = value_new_tuple(saved->values, steps + first, COUNT_OF(steps) - first);
    vec_each (key, &saved->dcp_keys)
        if (!container.folder && text_is(key->folder, part->label))
            container.folder = key->folder;
    return container;
}

static bool overlaps_earlier(const struct placer *placer, const struct optimizer *optimizer)
{
    vec_each (owner, &optimizer->owners) {
        const size_t *number = map_get(&placer->numbers, (*owner)->fqn);
        if (number && param_is_optimized(&placer->parts->params.at[*number]))
            return true;
    }
    return false;
}

static void place_optimizer(struct placer *placer, struct optimizer *optimizer)
{
    struct saved *saved = placer->namer->saved;
    struct provenance *from = &placer->parts->from;
    if (overlaps_earlier(placer, optimizer)) {
        problems_add(saved->problems, PROBLEM_NOTE,
                     "two optimizers have the same parameters, so the later is under extra/; pick it with --optim-key");
        unplace(optimizer->item);
        return;
    }
    vec_each (owner, &optimizer->owners)
        if ((*owner)->group != NONE || (*owner)->states.count)
            place_owner(placer, optimizer, *owner);
    vec_each (group, &optimizer->groups)
        vec_push(&placer->parts->groups,
                 (struct param_group){
                     .options = dict_with(saved->values, group->options, "params", value_new_none(saved->values)),
                     .optimizer = (int64_t)from->optimizers.count});
    vec_push(&from->optimizers,
             (struct saved_optimizer){.container = container_of(saved, optimizer->item, optimizer->part),
                                      .keys = optimizer->style,
                                      .groups = optimizer->groups_style,
                                      .by_id = optimizer->by_id});
    if (from->traits.named_by != NAMED_NONE)
        from->traits.named_by = optimizer->named_by;
    optimizer->is_placed = true;
}

/* Records the lists, dicts and plain values of the state dicts, once every item has its path. */
static void record_structures(struct placer *placer)
{
    struct namer *namer = placer->namer;
    struct param_group *group = placer->parts->groups.at;
    vec_each (optimizer, &namer->optimizers) {
        if (!optimizer->is_placed)
            continue;
        vec_each (owner, &optimizer->owners) {
            struct param *param = map_get(&placer->numbers, (*owner)->fqn) ? param_named(placer, (*owner)->fqn) : NULL;
            struct value nested = param ? nested_states_of(namer, *owner) : (struct value){0};
            if (param && (nested.ref || param->details))
                param_edit_details(param, &namer->saved->arena)->nested_states = nested;
        }
        vec_each (saved, &optimizer->groups)
            group++->tensor_options = tensor_options_of(namer, saved->item);
    }
    item_each (item, namer->model) {
        const char *fqn = !item->tensor && text_is(text_last(item->name, '.'), "_extra_state")
                              ? shorten_like_weights(namer, item->name)
                              : NULL;
        if (fqn && !map_get(&placer->numbers, fqn))
            param_edit_details(param_named(placer, fqn), &namer->saved->arena)->extra_state =
                item_template(namer, item);
    }
}

static void record_provenance(struct namer *namer, struct model_parts *parts)
{
    struct saved *saved = namer->saved;
    struct provenance *from = &parts->from;
    from->traits = (struct traits){
        .format = saved->format,
        .world_size = saved->world_size,
        .ranks = max_i64(saved->world_size, 1),
        .not_dense_weight = namer->not_dense_weight,
        .not_dense_state = namer->not_dense_state,
        .lost_weights = namer->lost_model,
        .lost_states = namer->lost_optimizer,
        .order_known = !saved->order_unreliable && from->optimizers.count == 1 && parts->groups.count,
        .weights_in_order = namer->model && namer->model_part->ordered,
        .trained_key = key_of_trained_weights(namer),
        .shares_step = saved->shares_step,
        .counts_in_ints = saved->counts_in_ints,
        .assets_in_parent = saved->assets_in_parent,
        .is_pytree = saved->is_pytree,
        .named_by = from->traits.named_by,
    };
    vec_each (entry, &parts->entries)
        for (size_t i = 0; entry->tensor && i < entry->tensor->pieces.count; i++)
            from->traits.ranks = max_i64(from->traits.ranks, entry->tensor->pieces.at[i].rank + 1);
    if (namer->model) {
        from->weights = container_of(saved, namer->model, namer->model_part);
        from->module_metadata = module_metadata_of(namer);
        from->file_metadata = namer->model_part->metadata;
    }
    vec_each (key, &saved->dcp_keys)
        vec_push(&parts->keys, (struct flat_key){.folder = key->folder,
                                                 .key = key->key,
                                                 .steps = key->steps,
                                                 .path = key->item->path == IN_GROUPS ? NULL : key->item->path,
                                                 .bytes = key->bytes,
                                                 .rank = NONE});
    vec_each (own, &saved->dcp_rank_keys) {
        struct flat_key key = parts->keys.at[own->key];
        key.path = own->item->path;
        key.bytes = own->bytes;
        key.rank = own->rank;
        vec_push(&parts->keys, key);
    }
}

static void place_all(struct namer *namer, struct model_parts *parts)
{
    struct placer placer = {.namer = namer, .parts = parts};
    vec_each (weight, &namer->weights) { /* The parameters are numbered in the model's order. */
        struct param *param = param_named(&placer, weight->fqn);
        if (weight->former_fqn || param->details)
            param_edit_details(param, &namer->saved->arena)->former_fqn = weight->former_fqn;
    }
    vec_each (optimizer, &namer->optimizers)
        place_optimizer(&placer, optimizer);
    place_weights(&placer);
    vec_each (part, &namer->saved->parts) {
        namer->lost_optimizer |= (*part)->incomplete && (*part)->role == PART_OPTIMIZER;
        place_part(&placer, *part);
    }
    record_structures(&placer);
    record_provenance(namer, parts);
    map_free(&placer.paths);
    map_free(&placer.numbers);
}

static int name_all(struct namer *namer, struct model_parts *parts, struct error *err)
{
    if (find_containers(namer, err) < 0)
        return -1;
    name_weights(namer);
    vec_each (optimizer, &namer->optimizers)
        collect_owners(namer, optimizer);
    if (name_owners(namer, err) < 0)
        return -1;
    place_all(namer, parts);
    return 0;
}

int name_items(struct saved *saved, const struct naming_options *options, struct model_parts *parts, struct error *err)
{
    struct namer namer = {.saved = saved, .options = options, .lost_optimizer = saved->lost_optimizer};
    int rc = name_all(&namer, parts, err);
    vec_each (optimizer, &namer.optimizers) {
        vec_each (owner, &optimizer->owners)
            vec_free(&(*owner)->states);
        vec_free(&optimizer->owners);
        vec_free(&optimizer->groups);
    }
    vec_free(&namer.optimizers);
    vec_free(&namer.weights);
    map_free(&namer.weights_by_saved_name);
    map_free(&namer.weights_by_fqn);
    map_free(&namer.weights_by_storage);
    map_free(&namer.optimizers_by_item);
    map_free(&namer.owners);
    return rc;
}

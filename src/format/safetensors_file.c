/* __metadata__ may hold, each as JSON inside a string:
 *   DCP_SHARDING_INFO   {name: {saved_offsets}}, from DCP's HuggingFaceStorageWriter
 *   non_tensor_keys     [name], from ColossalAI: those tensors are the bytes of a pickle
 *   optimizer_states    {state: true}, with param_groups, from our own optim.safetensors: names are <fqn>.<state>
 *   param_groups_pickle the same groups exactly, as a pickle in hexadecimal, which is not JSON
 * and {dropped name: kept name} for the ties that safetensors' save_model leaves out. */
#include "format/safetensors_file.h"

#include <inttypes.h>

#include "codec/safetensors.h"
#include "format/claims.h"
#include "format/unfold.h"

struct reading {
    struct saved *saved;
    struct part *part;
    int rank;
    struct safetensors image;
    struct value offsets, states;
    struct map metadata, offsets_by_name, state_names, pickled; /* Each gives a struct value. */
    struct arena arena;
};

/* The result is absent if the metadata lacks the key, or its text is not JSON. */
static struct value embedded(const struct safetensors *image, const char *key)
{
    struct error ignored;
    const char *text = value_string(value_get(image->metadata, key));
    return text ? value_parse_json(image->heap, text, strlen(text), key, &ignored) : (struct value){0};
}

/* Indexes a dict by its keys, or a list by its items. */
static void index_names(struct reading *reading, struct value table, struct map *map)
{
    for (size_t i = 0; i < value_length(table); i++) {
        struct value member = value_at(table, i);
        const char *name = value_string(value_is_dict(table) ? value_key(table, i) : member);
        if (name)
            map_put(map, name, arena_copy(&reading->arena, &member, sizeof member));
    }
}

static struct item *state_item(struct reading *reading, const char *owner, size_t length, const char *state)
{
    struct saved *saved = reading->saved;
    struct item *table = saved_child(saved, reading->part->root, "state");
    return saved_child(saved, saved_child(saved, table, arena_strndup(&saved->arena, owner, length)), state);
}

static struct item *item_for(struct reading *reading, const char *name)
{
    const char *id = text_after(name, "state.");
    size_t digits = id ? strspn(id, "0123456789") : 0;
    if (digits && id[digits] == '.' && reading->part->role == PART_OPTIMIZER)
        return state_item(reading, id, digits, id + digits + 1);
    const char *dot = reading->states.ref ? strchr(name, '.') : NULL;
    while (dot && !map_get(&reading->state_names, dot + 1))
        dot = strchr(dot + 1, '.');
    if (!dot)
        return saved_child(reading->saved, reading->part->root, name);
    struct item *item = state_item(reading, name, (size_t)(dot - name), dot + 1);
    item->key = arena_strdup(&reading->saved->arena, name);
    return item;
}

static int claim_pickle(struct reading *reading, struct item *item, const struct array *array, struct error *err)
{
    struct torchsave save;
    int rc = torchsave_open(&save, array->storage, false, err);
    if (rc == 0) {
        struct unfolder unfolder;
        unfolder_begin(&unfolder, reading->saved, &save, reading->rank);
        rc = unfold(&unfolder, save.root, item, err);
        unfolder_end(&unfolder);
    }
    torchsave_close(&save);
    return rc;
}

static void claim_placed(struct reading *reading, struct item *item, const char *name, const struct array *array)
{
    const struct value *sharding = map_get(&reading->offsets_by_name, name);
    struct value offsets = sharding ? value_get(*sharding, "saved_offsets") : (struct value){0};
    int64_t start[MAX_AXES];
    bool placed = value_ints(offsets, start, MAX_AXES) == array->shape.ndim;
    for (int axis = 0; placed && axis < array->shape.ndim; axis++)
        placed = start[axis] >= 0 && start[axis] <= MAX_TENSOR_BYTES;
    enum placement placement = placed ? PLACED_SHARD : offsets.ref ? PLACED_UNKNOWN : PLACED_WHOLE;
    claim_array(reading->saved, item, reading->rank, array, placement, NULL, placed ? start : NULL);
}

static int claim_tensor(struct reading *reading, const char *name, const char *stored_name, struct error *err)
{
    struct saved *saved = reading->saved;
    const char *file = reading->image.data.file->name, *packed;
    if (strlen(name) > MAX_KEY_BYTES)
        return fail_file(err, PAST_LIMIT, file, "a key is past the limit of %d bytes", MAX_KEY_BYTES);
    struct item *item = item_for(reading, name);
    struct array array;
    if (saved_check_size(saved, 1, file, err) < 0)
        return -1;
    if (safetensors_array(&reading->image, stored_name, &array, err) == 0) {
        if (!map_get(&reading->pickled, name)) {
            claim_placed(reading, item, name, &array);
            return 0;
        }
        if (claim_pickle(reading, item, &array, err) == 0)
            return 0;
    } else if (err->code != PAST_LIMIT && (packed = safetensors_packed(&reading->image, stored_name, &array))) {
        saved_note_not_dense(saved, item, packed);
        item->container = value_new_opaque(saved->values, packed);
        claim_array(saved, saved_child(saved, item, "$bytes"), reading->rank, &array, PLACED_WHOLE, NULL, NULL);
        return 0;
    }
    item->lost = true;
    saved_note_loss(saved, err);
    return err->code == PAST_LIMIT ? -1 : 0;
}

/* Returns -1 if the file has no such tensor, or it has no axes. */
static int64_t rows_of(const struct reading *reading, const char *name)
{
    struct array array;
    struct error ignored;
    return safetensors_array(&reading->image, name, &array, &ignored) == 0 && array.shape.ndim ? array.shape.dim[0]
                                                                                               : -1;
}

/* Whether the file shows that a dropped name is only a part of the kept tensor: it is one projection of a fused weight,
 * or its layer's own bias has another length. */
static bool is_part_of(const struct reading *reading, const char *name, const char *kept)
{
    static const char *const fused[] = {"*qkv*", "*query_key_value*", "*gate_up*", "*flat_param*", NULL};
    if (text_matches_any(kept, fused) && !text_matches_any(name, fused))
        return true;
    struct array array;
    struct error ignored;
    char *bias = xformat("%.*sbias", (int)(text_last(name, '.') - name), name);
    int64_t length = text_has_suffix(name, ".weight") ? rows_of(reading, bias) : -1;
    free(bias);
    if (length < 0 || safetensors_array(&reading->image, kept, &array, &ignored) < 0 || array.shape.ndim > 2)
        return false;
    /* Some layers keep their weight transposed. */
    return array.shape.ndim && length != array.shape.dim[0] && length != array.shape.dim[array.shape.ndim - 1];
}

/* save_model drops every name that shares storage with a kept one, and records neither its shape nor its offset. Only
 * the tie of an embedding is so usual as to be taken for whole without a word. */
static int claim_tie(struct reading *reading, const char *name, const char *kept, struct error *err)
{
    static const char *const embeddings[] = {"*emb*",    "*head*",          "*wte*", "*shared*",
                                             "*output*", "*decoder.weight", NULL};
    struct problem note = {.severity = PROBLEM_NOTE, .file = reading->image.data.file->name};
    if (strlen(name) <= MAX_KEY_BYTES && is_part_of(reading, name, kept)) {
        item_for(reading, name)->not_dense = "a part of another tensor";
        problems_add_about(reading->saved->problems, note,
                           "%s is a part of %s, but the file does not say which, so it is not shown", name, kept);
        return 0;
    }
    if (!text_matches_any(name, embeddings) || !text_matches_any(kept, embeddings))
        problems_add_about(
            reading->saved->problems, note,
            "%s is shown as tied to %s; if it was only a part or a view of that, the file would not say so", name,
            kept);
    return claim_tensor(reading, name, kept, err);
}

/* JSON has no tuples, and our exports spell NaN and the infinities as text. Of a group's options, only its members and
 * their names were lists. `depth` is 0 for the list of groups. */
static struct value groups_from_json(struct pickle *heap, struct value json, bool tuples, int depth)
{
    const char *text = value_string(json);
    if (tuples && (text_is(text, "NaN") || text_is(text, "Infinity") || text_is(text, "-Infinity")))
        return value_new_float(heap, strtod(text, NULL));
    bool is_dict = value_is_dict(json);
    if (!is_dict && !value_is_sequence(json))
        return value_copy(heap, json);
    VEC(struct value) items = {0};
    for (size_t i = 0; i < value_length(json); i++) {
        const char *key = value_string(value_key(json, i));
        bool is_option = is_dict && depth == 1 ? !text_is(key, "params") && !text_is(key, "param_names") : tuples;
        if (is_dict)
            vec_push(&items, value_key(json, i));
        vec_push(&items, groups_from_json(heap, value_at(json, i), is_option, depth + 1));
    }
    struct value value = is_dict  ? value_new_dict(heap, items.at, items.count)
                         : tuples ? value_new_tuple(heap, items.at, items.count)
                                  : value_new_list(heap, items.at, items.count);
    vec_free(&items);
    return value;
}

static int groups_from_pickle(struct reading *reading, const char *hex, struct value *groups, struct error *err)
{
    const char *file = reading->image.data.file->name;
    size_t digits = strspn(hex, "0123456789abcdefABCDEF");
    if (hex[digits] || digits % 2)
        return fail_file(err, EINVAL, file, "its param_groups_pickle is not hexadecimal; restore it from a copy");
    uint8_t *bytes = xmalloc(digits / 2);
    for (size_t i = 0; i < digits / 2; i++)
        bytes[i] = (uint8_t)strtoul((char[]){hex[2 * i], hex[2 * i + 1], '\0'}, NULL, 16);
    struct pickle *pickle = pickle_parse_bytes(bytes, digits / 2, file, err);
    free(bytes);
    if (!pickle)
        return -1;
    struct pickle_walk walk;
    pickle_walk_begin(&walk, pickle, file, reading->saved->values);
    int rc = pickle_walk_copy(&walk, pickle_root(pickle), 0, groups, err);
    pickle_walk_end(&walk);
    pickle_free(pickle);
    return rc;
}

static int claim_groups(struct reading *reading, struct error *err)
{
    struct saved *saved = reading->saved;
    const char *hex = value_string(value_get(reading->image.metadata, "param_groups_pickle"));
    struct value json = hex ? (struct value){0} : embedded(&reading->image, "param_groups");
    if (!hex && !json.ref)
        return 0;
    struct item *item = saved_child(saved, reading->part->root, "param_groups");
    struct value groups = json.ref ? groups_from_json(saved->values, json, false, 0) : (struct value){0};
    if (hex && groups_from_pickle(reading, hex, &groups, err) < 0) {
        item->lost = true;
        return -1;
    }
    claim_value(saved, item, reading->rank,
                value_equal(groups, claims_first_value(item)) ? claims_first_value(item) : groups);
    return 0;
}

static bool is_consumed(const struct reading *reading, const char *key)
{
    bool is_groups = text_is(key, "param_groups") || text_is(key, "param_groups_pickle");
    return text_is(key, "DCP_SHARDING_INFO") || text_is(key, "DCP_VERSION") || text_is(key, "non_tensor_keys") ||
           (reading->states.ref && (is_groups || text_is(key, "optimizer_states")));
}

static void keep_metadata(struct reading *reading, const char *key, struct value text)
{
    struct saved *saved = reading->saved;
    struct part *part = reading->part;
    if (map_get_in(&saved->children, part, key))
        return;
    map_put_in(&saved->children, part, arena_strdup(&saved->arena, key), part);
    if (!part->metadata.ref)
        part->metadata = value_new_dict(saved->values, NULL, 0);
    struct value pair[] = {value_new_string(saved->values, key), text};
    value_append(saved->values, part->metadata, pair, 2);
}

static int claim_all(struct reading *reading, struct error *err)
{
    const struct safetensors *image = &reading->image;
    vec_each (name, &image->names)
        if (claim_tensor(reading, *name, *name, err) < 0)
            return -1;
    for (size_t i = 0; i < value_length(image->metadata); i++) {
        const char *key = value_string(value_key(image->metadata, i));
        const struct value *text = key ? map_get(&reading->metadata, key) : NULL;
        if (!text || value_kind(*text) != VALUE_STRING || text->ref != value_at(image->metadata, i).ref)
            continue;
        const char *kept = value_string(*text);
        bool is_tie = kept && strchr(key, '.') && safetensors_has(image, kept) && !safetensors_has(image, key);
        if (is_tie && claim_tie(reading, key, kept, err) < 0)
            return -1;
        if (!is_tie && !is_consumed(reading, key))
            keep_metadata(reading, key, *text);
    }
    if (reading->states.ref && claim_groups(reading, err) < 0)
        return -1;
    const struct file *file = image->data.file;
    if (!image->complete)
        return fail_file(err, EIO, file->name,
                         "is cut short at %" PRId64 " of %" PRIu64 " bytes; restore it from a copy", file->stamp.size,
                         image->data.offset + image->data.length);
    return 0;
}

int claim_safetensors(struct saved *saved, struct part *part, struct file *file, int rank, bool *placed,
                      struct error *err)
{
    struct reading reading = {.saved = saved, .part = part, .rank = rank};
    int rc = safetensors_open(&reading.image, window_whole(file), err);
    reading.offsets = embedded(&reading.image, "DCP_SHARDING_INFO");
    reading.states = embedded(&reading.image, "optimizer_states");
    index_names(&reading, reading.image.metadata, &reading.metadata);
    index_names(&reading, reading.offsets, &reading.offsets_by_name);
    index_names(&reading, reading.states, &reading.state_names);
    index_names(&reading, embedded(&reading.image, "non_tensor_keys"), &reading.pickled);
    *placed = reading.offsets.ref;
    part->incomplete |= rc < 0;
    if (rc == 0)
        rc = claim_all(&reading, err);
    arena_free(&reading.arena);
    map_free(&reading.metadata);
    map_free(&reading.offsets_by_name);
    map_free(&reading.state_names);
    map_free(&reading.pickled);
    safetensors_close(&reading.image);
    return rc;
}

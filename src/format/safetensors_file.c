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
    json_t *offsets, *states;
    struct map pickled;
};

static json_t *embedded(const struct safetensors *image, const char *key)
{
    return json_from_text(json_get_text(image->metadata, key));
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
    const char *dot = reading->states ? strchr(name, '.') : NULL;
    while (dot && !json_object_get(reading->states, dot + 1))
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

static int claim_tensor(struct reading *reading, const char *name, const char *stored_name, struct error *err)
{
    const char *file = reading->image.data.file->name;
    if (strlen(name) > MAX_KEY_BYTES)
        return fail_file(err, PAST_LIMIT, file, "a key is past the limit of %d bytes", MAX_KEY_BYTES);
    struct item *item = item_for(reading, name);
    const json_t *offsets = json_object_get(json_object_get(reading->offsets, name), "saved_offsets");
    struct array array;
    int64_t start[MAX_AXES];
    if (saved_check_size(reading->saved, 1, file, err) < 0)
        return -1;
    if (safetensors_array(&reading->image, stored_name, &array, err) < 0 ||
        (map_get(&reading->pickled, name) && claim_pickle(reading, item, &array, err) < 0)) {
        item->lost = true;
        saved_note_loss(reading->saved, err);
        return err->code == PAST_LIMIT ? -1 : 0;
    }
    bool placed = json_to_counts(offsets, start, MAX_AXES) == array.shape.ndim;
    for (int axis = 0; placed && axis < array.shape.ndim; axis++)
        placed = start[axis] <= MAX_TENSOR_BYTES;
    if (!map_get(&reading->pickled, name))
        claim_array(reading->saved, item, reading->rank, &array,
                    placed    ? PLACED_SHARD
                    : offsets ? PLACED_UNKNOWN
                              : PLACED_WHOLE,
                    NULL, placed ? start : NULL);
    return 0;
}

/* JSON has no tuples, and our exports spell NaN and the infinities as text. Of a group's options, only its members and
 * their names were lists. `depth` is 0 for the list of groups. */
static struct value groups_from_json(struct pickle *heap, const json_t *json, bool tuples, int depth)
{
    double number;
    if (json_is_string(json) && tuples && json_to_number(json, &number))
        return value_new_float(heap, number);
    if (!json_is_array(json) && !json_is_object(json))
        return value_from_json(heap, json, tuples);
    VEC(struct value) items = {0};
    const char *key;
    const json_t *member;
    size_t index;
    json_array_foreach (json, index, member)
        vec_push(&items, groups_from_json(heap, member, tuples, depth + 1));
    json_object_foreach ((json_t *)json, key, member) {
        bool is_option = depth == 1 ? !text_is(key, "params") && !text_is(key, "param_names") : tuples;
        vec_push(&items, value_new_string(heap, key));
        vec_push(&items, groups_from_json(heap, member, is_option, depth + 1));
    }
    struct value value = json_is_object(json) ? value_new_dict(heap, items.at, items.count)
                         : tuples             ? value_new_tuple(heap, items.at, items.count)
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
    const char *hex = json_get_text(reading->image.metadata, "param_groups_pickle");
    json_t *json = hex ? NULL : embedded(&reading->image, "param_groups");
    if (!hex && !json)
        return 0;
    struct item *item = saved_child(saved, reading->part->root, "param_groups");
    struct value groups = json ? groups_from_json(saved->values, json, false, 0) : (struct value){0};
    json_decref(json);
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
           (reading->states && (is_groups || text_is(key, "optimizer_states")));
}

static void keep_metadata(struct reading *reading, const char *key, const json_t *text)
{
    struct saved *saved = reading->saved;
    struct part *part = reading->part;
    if (map_get_in(&saved->children, part, key))
        return;
    map_put_in(&saved->children, part, arena_strdup(&saved->arena, key), part);
    if (!part->metadata.ref)
        part->metadata = value_new_dict(saved->values, NULL, 0);
    struct value pair[] = {value_new_string(saved->values, key), value_from_json(saved->values, text, false)};
    value_append(saved->values, part->metadata, pair, 2);
}

static int claim_all(struct reading *reading, struct error *err)
{
    const struct safetensors *image = &reading->image;
    const char *name;
    const json_t *value;
    json_object_foreach (image->header, name, value)
        if (claim_tensor(reading, name, name, err) < 0)
            return -1;
    json_object_foreach (image->metadata, name, value) {
        const char *kept = json_string_value(value);
        bool is_tie =
            kept && strchr(name, '.') && json_object_get(image->header, kept) && !json_object_get(image->header, name);
        if (is_tie && claim_tensor(reading, name, kept, err) < 0)
            return -1;
        if (!is_tie && !is_consumed(reading, name))
            keep_metadata(reading, name, value);
    }
    if (reading->states && claim_groups(reading, err) < 0)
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
    json_t *pickled = embedded(&reading.image, "non_tensor_keys");
    reading.offsets = embedded(&reading.image, "DCP_SHARDING_INFO");
    reading.states = embedded(&reading.image, "optimizer_states");
    for (size_t i = 0; i < json_array_size(pickled); i++)
        if (json_is_string(json_array_get(pickled, i)))
            map_put(&reading.pickled, json_string_value(json_array_get(pickled, i)), pickled);
    *placed = reading.offsets != NULL;
    part->incomplete |= rc < 0;
    if (rc == 0)
        rc = claim_all(&reading, err);
    json_decref(pickled);
    json_decref(reading.offsets);
    json_decref(reading.states);
    map_free(&reading.pickled);
    safetensors_close(&reading.image);
    return rc;
}

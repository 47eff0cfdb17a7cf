/* __metadata__ may hold, each as JSON inside a string:
 *   DCP_SHARDING_INFO   {name: {saved_offsets}}, from DCP's HuggingFaceStorageWriter
 *   non_tensor_keys     [name], from ColossalAI: those tensors are the bytes of a pickle
 *   optimizer_states    {state: true}, with param_groups, from our own optim.safetensors: names are <fqn>.<state>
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
    }
    json_t *groups = reading->states ? embedded(image, "param_groups") : NULL;
    if (groups)
        claim_value(reading->saved, saved_child(reading->saved, reading->part->root, "param_groups"), reading->rank,
                    groups);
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

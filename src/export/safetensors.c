/* safetensors files, and the two exports that are one such file each. */
#include "export/safetensors.h"

#include "codec/safetensors.h"

/* The widest elements go first, so that every tensor is aligned for mapping. */
static void build_image(const struct export *export, const struct export_file *file, struct vfile *out)
{
    (void)export;
    const struct image *image = file->subject;
    struct safetensors_writer writer = {0};
    entry_list ordered = {0};
    for (size_t size = 8; size > 0; size /= 2) {
        for (size_t i = file->first; i < file->first + file->count; i++) {
            const struct entry *entry = image->tensors.at[i].entry;
            if (dtype_size(entry->tensor->dtype) != size)
                continue;
            safetensors_write_tensor(&writer, image->tensors.at[i].key, entry->tensor->dtype, &entry->tensor->shape);
            vec_push(&ordered, entry);
        }
    }
    safetensors_write_header(&writer, image->metadata, &out->bytes);
    vec_each (entry, &ordered) {
        struct region region = region_whole((*entry)->tensor);
        vfile_add_region(out, &region, region.dtype, (*entry)->path);
    }
    vec_free(&ordered);
}

static void free_image(void *context)
{
    struct image *image = context;
    vec_free(&image->tensors);
    map_free(&image->keys);
    json_decref(image->metadata);
}

struct image *image_new(struct export *export, bool of_weights)
{
    struct image *image = arena_new(&export->arena, struct image);
    struct value saved = export->model->from->file_metadata;
    arena_defer(&export->arena, free_image, image);
    image->metadata = json_object();
    for (size_t i = 0; of_weights && i < value_length(saved); i++) {
        size_t length;
        const char *key = value_string(value_key(saved, i)), *text = value_bytes(value_at(saved, i), &length);
        if (key && text)
            json_object_set_new(image->metadata, key, json_stringn(text, length));
    }
    return image;
}

void image_add(struct export *export, struct image *image, const char *key, const struct entry *entry)
{
    if (!safetensors_holds(entry->tensor->dtype, entry->tensor->shape.ndim)) {
        export_leave_out(export, entry, ": safetensors has no %s", dtype_name(entry->tensor->dtype));
    } else if (map_get(&image->keys, key) || text_is(key, "__metadata__")) {
        export_leave_out(export, entry, ": the key %s is taken", key);
    } else {
        export_carry(export, entry);
        vec_push(&image->tensors, (struct image_tensor){.key = key, .entry = entry});
        map_put(&image->keys, key, entry);
    }
}

struct export_file *image_add_file(struct export *export, const struct image *image, const char *name, size_t first,
                                   size_t count)
{
    struct export_file *file = export_add(export, name, build_image, image);
    file->first = first;
    file->count = count;
    return file;
}

void plan_model_safetensors(struct export *export)
{
    struct image *image = image_new(export, true);
    model_each_param (param, export->model)
        if (param->weight)
            image_add(export, image, param->fqn, param->weight);
    image_add_file(export, image, "model.safetensors", 0, image->tensors.count);
}

/* Takes over the value. */
static void embed(json_t *metadata, const char *key, json_t *value)
{
    struct buffer text = {0};
    json_write(&text, value);
    json_object_set_new(metadata, key, json_string(buffer_text(&text)));
    json_decref(value);
    buffer_free(&text);
}

/* JSON shows the groups to any reader. Their exact form goes beside it as the hex of a pickle, which only ckptfs reads.
 */
static void embed_groups(struct export *export, json_t *metadata)
{
    struct value groups = groups_value(export->model, export->values);
    struct buffer pickle = {0}, hex = {0};
    embed(metadata, "param_groups", groups_to_json(export->model));
    if (!export_carry_value(export, groups, UNPICKLER_FREE, "the optimizer",
                            value_new_string(export->values, "param_groups")))
        return;
    pickle_begin(&pickle);
    pickle_value(&pickle, groups, UNPICKLER_FREE, NULL, NULL);
    pickle_op(&pickle, OP_STOP);
    for (size_t i = 0; i < pickle.length; i++)
        buffer_printf(&hex, "%02x", (unsigned char)pickle.data[i]);
    json_object_set_new(metadata, "param_groups_pickle", json_string(buffer_text(&hex)));
    buffer_free(&pickle);
    buffer_free(&hex);
}

const char *obstacle_to_optim_safetensors(const struct model *model)
{
    return model->state_count ? NULL : "the optimizer has no states; `ckptfs prime` makes any that are missing";
}

/* The metadata says where a name ends and a state's begins, and carries the groups. */
void plan_optim_safetensors(struct export *export)
{
    struct image *image = image_new(export, false);
    json_t *states = json_object();
    param_list optimized = {0};
    model_optimized(export->model, &optimized);
    vec_each (param, &optimized) {
        for (size_t i = 0; i < (*param)->state_count; i++) {
            const struct entry *state = (*param)->states[i];
            image_add(export, image, arena_format(&export->arena, "%s.%s", state->fqn, state->state), state);
            json_object_set_new(states, state->state, json_true());
        }
    }
    vec_free(&optimized);
    embed(image->metadata, "optimizer_states", states);
    embed_groups(export, image->metadata);
    image_add_file(export, image, "optim.safetensors", 0, image->tensors.count);
}

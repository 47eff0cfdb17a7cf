/* hf/, the folder that from_pretrained loads: safetensors shards, their index, and the assets. */
#include "export/hf_assets.h"
#include "export/resume.h"
#include "export/safetensors.h"

#define LARGEST_SHARD 5000000000ULL

static void add_shards(struct export *export, const struct image *image, const char *stem)
{
    enum { HEADER_SHARE = 512, LONGEST_ESCAPE = 6 };
    VEC(size_t) starts = {0};
    uint64_t total = 0, in_shard = 0;
    vec_push(&starts, 0);
    vec_each (tensor, &image->tensors) {
        uint64_t bytes = tensor_bytes(tensor->entry->tensor),
                 cost = bytes + HEADER_SHARE + LONGEST_ESCAPE * strlen(tensor->key);
        if (in_shard && in_shard + cost > LARGEST_SHARD) {
            vec_push(&starts, (size_t)(tensor - image->tensors.at));
            in_shard = 0;
        }
        in_shard += cost;
        total += bytes;
    }
    if (export->conversion && starts.count == 1) { /* as save_pretrained names it */
        image_add_file(export, image, arena_format(&export->arena, "hf/%s.safetensors", stem), 0, image->tensors.count)
            ->completes = true;
        vec_free(&starts);
        return;
    }
    json_t *index = json_pack("{s:{s:I},s:{}}", "metadata", "total_size", (json_int_t)total, "weight_map");
    for (size_t s = 0; s < starts.count; s++) {
        const char *name = arena_format(&export->arena, "hf/%s-%05zu-of-%05zu.safetensors", stem, s + 1, starts.count);
        size_t end = s + 1 < starts.count ? starts.at[s + 1] : image->tensors.count;
        image_add_file(export, image, name, starts.at[s], end - starts.at[s]);
        for (size_t i = starts.at[s]; i < end; i++)
            json_object_set_new(json_object_get(index, "weight_map"), image->tensors.at[i].key,
                                json_string(text_last(name, '/')));
    }
    struct buffer text = {0};
    json_write_pretty(&text, index);
    export_add_text(export, arena_format(&export->arena, "hf/%s.safetensors.index.json", stem), buffer_text(&text));
    json_decref(index);
    buffer_free(&text);
    vec_free(&starts);
}

/* In training, PEFT puts the adapter's name into the names of its weights, and it saves them without. Returns NULL for
 * a weight that lacks the name, which belongs to the base model. */
static const char *without_adapter_name(struct arena *arena, const char *fqn)
{
    static const char *const marks[] = {".modules_to_save.default", ".default", NULL};
    for (const char *const *mark = marks; *mark; mark++)
        for (const char *at = fqn, *rest; (at = strstr(at, *mark)); at++)
            if (rest = at + strlen(*mark), !*rest || *rest == '.')
                return arena_format(arena, "%.*s%s", (int)(at - fqn), fqn, rest);
    return NULL;
}

/* PEFT opens one file only. A sharded trainer saves the base model's weights too, which an adapter's file leaves out.
 */
static void add_adapter(struct export *export, struct image *image)
{
    const struct entry *config = model_find(export->source->saved, "extra/adapter_config");
    const char *biases = config ? value_string(value_get(config->value, "bias")) : NULL;
    bool has_training_names = false, trains_biases = biases && !text_is(biases, "none") && !export->source->state_count;
    model_each_param (param, export->model)
        has_training_names |= param->weight && without_adapter_name(&export->arena, param->fqn);
    model_each_param (param, export->model) {
        const char *key = has_training_names ? without_adapter_name(&export->arena, param->fqn) : param->fqn;
        const struct param *own = model_param(export->source, param->fqn);
        if (!key && ((own && own->state_count) || (trains_biases && text_has_suffix(param->fqn, ".bias"))))
            key = param->fqn; /* It was trained beside the adapter, and PEFT loads it under this name. */
        if (has_training_names && key && text_has_suffix(key, ".lora_magnitude_vector.weight"))
            key = arena_strndup(&export->arena, key, strlen(key) - strlen(".weight"));
        if (param->weight && key)
            image_add(export, image, key, param->weight);
    }
    image_add_file(export, image, "hf/adapter_model.safetensors", 0, image->tensors.count)->completes = true;
}

void plan_hf(struct export *export)
{
    struct image *image = image_new(export, true);
    enum hf_library library = hf_add_assets(export);
    if (library == HF_PEFT) {
        add_adapter(export, image);
        return;
    }
    if (library == HF_TRANSFORMERS)
        hf_check_names(export, settings_json(export_config(export), &export->arena));
    model_each_param (param, export->model)
        if (param->weight)
            image_add(export, image, param->fqn, param->weight);
    add_shards(export, image, library == HF_DIFFUSERS ? "diffusion_pytorch_model" : "model");
}

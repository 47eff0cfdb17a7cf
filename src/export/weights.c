/* The safetensors exports: model.safetensors, optim.safetensors, and the hf/ folder that from_pretrained loads. */
#include "base/checked.h"
#include "codec/safetensors.h"
#include "codec/sniff.h"
#include "export/exporter.h"
#include "store/disk.h"

#define LARGEST_SHARD 5000000000ULL

static const char *const ASSETS[] = {
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
    "*processor_config.json",
    "tekken.json",
    "*.spm",
    "*.codes",
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
    "*processing_*.py",
    NULL,
};
static const char *const NOT_ASSETS[] = {"*.safetensors", "*.bin", "*.pt", "*.pth", "*.index.json", "*.md", ".*", NULL};
static const char MORE_TEMPLATES[] = "additional_chat_templates";

static const char *key_of(struct arena *arena, const struct entry *entry)
{
    return entry->state ? arena_format(arena, "%s.%s", entry->fqn, entry->state) : entry->fqn;
}

/* The tensors of one or more safetensors files. */
struct image {
    entry_list entries;
    json_t *metadata;
};

/* The widest elements go first, so that every tensor is aligned for mapping. */
static void build_image(const struct export *export, const struct export_file *file, struct vfile *out)
{
    (void)export;
    const struct image *image = file->subject;
    struct safetensors_writer writer = {0};
    entry_list ordered = {0};
    for (size_t size = 8; size > 0; size /= 2)
        for (size_t i = file->first; i < file->first + file->count; i++)
            if (dtype_size(image->entries.at[i]->tensor->dtype) == size)
                vec_push(&ordered, image->entries.at[i]);
    vec_each (entry, &ordered)
        safetensors_write_tensor(&writer, key_of(&out->arena, *entry), (*entry)->tensor->dtype,
                                 &(*entry)->tensor->shape);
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
    vec_free(&image->entries);
    json_decref(image->metadata);
}

static void add_to_image(struct export *export, struct image *image, const struct entry *entry, struct map *keys)
{
    const char *key = key_of(&export->arena, entry);
    if (!safetensors_holds(entry->tensor->dtype, entry->tensor->shape.ndim)) {
        export_leave_out(export, entry, ": safetensors has no %s", dtype_name(entry->tensor->dtype));
    } else if (map_get(keys, key) || text_is(key, "__metadata__")) {
        export_leave_out(export, entry, ": the key %s is taken", key);
    } else {
        export_carry(export, entry);
        vec_push(&image->entries, entry);
        map_put(keys, key, entry);
    }
}

/* The weights keep the `__metadata__` that they were saved with. */
static struct image *gather_image(struct export *export, enum role role)
{
    struct image *image = arena_new(&export->arena, struct image);
    struct value saved = export->model->from->file_metadata;
    struct map keys = {0};
    param_list optimized = {0};
    arena_defer(&export->arena, free_image, image);
    image->metadata = json_object();
    if (role == ROLE_STATE)
        model_optimized(export->model, &optimized);
    vec_each (param, &optimized)
        for (size_t i = 0; i < (*param)->state_count; i++)
            add_to_image(export, image, (*param)->states[i], &keys);
    model_each_param(param, export->model) if (role == ROLE_MODEL && param->weight)
        add_to_image(export, image, param->weight, &keys);
    for (size_t i = 0; role == ROLE_MODEL && i < value_length(saved); i++) {
        size_t length;
        const char *key = value_string(value_key(saved, i)), *text = value_bytes(value_at(saved, i), &length);
        if (key && text)
            json_object_set_new(image->metadata, key, json_stringn(text, length));
    }
    map_free(&keys);
    vec_free(&optimized);
    return image;
}

void plan_model_safetensors(struct export *export)
{
    struct image *image = gather_image(export, ROLE_MODEL);
    export_add(export, "model.safetensors", build_image, image)->count = image->entries.count;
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
    struct image *image = gather_image(export, ROLE_STATE);
    json_t *states = json_object();
    vec_each (entry, &image->entries)
        json_object_set_new(states, (*entry)->state, json_true());
    embed(image->metadata, "optimizer_states", states);
    embed_groups(export, image->metadata);
    export_add(export, "optim.safetensors", build_image, image)->count = image->entries.count;
}

static void add_asset(struct export *export, const char *root, const char *path, const char *name)
{
    struct file *file = export_open(export, root, path);
    struct error accident = {0};
    if (!file->fault && text_has_suffix(name, ".json"))
        sniff_explain(window_whole(file), &accident);
    if (accident.code)
        export_note(export, "has a file that cannot be loaded: %s", accident.text);
    if (!file->fault)
        export_add_copy(export, arena_format(&export->arena, "hf/%s", name), file, false);
}

static void add_listed_assets(struct export *export, struct fileset *files, const struct listing *listing)
{
    vec_each (name, &listing->files) {
        if (text_matches_any(*name, ASSETS))
            add_asset(export, files->root, fileset_join(files, listing->folder, *name), *name);
        else if (export->options->hf_assets && !text_matches_any(*name, NOT_ASSETS))
            export_note(export, "leaves out %s of --hf-assets; copy it yourself if the model needs it", *name);
    }
    const struct listing *templates = fileset_list(files, fileset_join(files, listing->folder, MORE_TEMPLATES));
    vec_each (name, &templates->files)
        add_asset(export, files->root, fileset_join(files, templates->folder, *name),
                  fileset_join(files, MORE_TEMPLATES, *name));
}

static bool add_assets_from(struct export *export, const char *root, const char *folder)
{
    struct fileset files;
    fileset_init(&files, root);
    const struct listing *listing = fileset_list(&files, folder);
    bool has_config = listing_find(listing, "config.json");
    if (has_config || export->options->hf_assets)
        add_listed_assets(export, &files, listing);
    fileset_free(&files);
    return has_config;
}

static void add_assets(struct export *export)
{
    static const char *const folders[] = {"", "modeling", "model", "huggingface"};
    const struct provenance *from = export->model->from;
    const char *given = export->options->hf_assets;
    bool found = given && add_assets_from(export, given, "");
    for (size_t i = 0; !given && !found && i < COUNT_OF(folders); i++)
        found = add_assets_from(export, from->files->root, folders[i]);
    if (!given && !found && from->traits.assets_in_parent) {
        char *parent = path_parent(from->files->root);
        found = add_assets_from(export, parent, "");
        free(parent);
    }
    if (!found)
        export_note(
            export,
            "has no config.json, which from_pretrained needs; name a folder that has the model's with --hf-assets");
}

void plan_hf(struct export *export)
{
    struct image *image = gather_image(export, ROLE_MODEL);
    VEC(size_t) starts = {0};
    uint64_t total = 0, in_shard = 0;
    vec_push(&starts, 0);
    for (size_t i = 0; i < image->entries.count; i++) {
        enum { HEADER_SHARE = 512 };
        uint64_t bytes = tensor_bytes(image->entries.at[i]->tensor),
                 cost = bytes + HEADER_SHARE + 6 * strlen(image->entries.at[i]->fqn);
        if (in_shard && in_shard + cost > LARGEST_SHARD) {
            vec_push(&starts, i);
            in_shard = 0;
        }
        in_shard += cost;
        total += bytes;
    }
    json_t *index = json_pack("{s:{s:I},s:{}}", "metadata", "total_size", (json_int_t)total, "weight_map");
    for (size_t s = 0; s < starts.count; s++) {
        struct export_file *file =
            export_add(export, arena_format(&export->arena, "hf/model-%05zu-of-%05zu.safetensors", s + 1, starts.count),
                       build_image, image);
        file->first = starts.at[s];
        file->count = (s + 1 < starts.count ? starts.at[s + 1] : image->entries.count) - file->first;
        for (size_t i = file->first; i < file->first + file->count; i++)
            json_object_set_new(json_object_get(index, "weight_map"), image->entries.at[i]->fqn,
                                json_string(text_last(file->name, '/')));
    }
    struct buffer text = {0};
    json_write_pretty(&text, index);
    export_add_text(export, "hf/model.safetensors.index.json", buffer_text(&text));
    add_assets(export);
    json_decref(index);
    buffer_free(&text);
    vec_free(&starts);
}

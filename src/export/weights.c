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

static const char *key_of(struct arena *arena, const struct member *member)
{
    return member->entry->state ? arena_format(arena, "%s.%s", member->fqn, member->entry->state) : member->fqn;
}

/* The widest elements go first, so that every tensor is aligned for mapping. */
static void write_image(const struct member *const *list, size_t count, const json_t *metadata, struct vfile *out)
{
    struct safetensors_writer writer = {0};
    members ordered = {0};
    for (size_t size = 8; size > 0; size /= 2)
        for (size_t i = 0; i < count; i++)
            if (dtype_size(list[i]->whole.dtype) == size)
                vec_push(&ordered, list[i]);
    vec_each (member, &ordered)
        safetensors_write_tensor(&writer, key_of(&out->arena, *member), (*member)->whole.dtype,
                                 &(*member)->whole.tensor->shape);
    safetensors_write_header(&writer, metadata, &out->bytes);
    vec_each (member, &ordered)
        vfile_add_region(out, &(*member)->whole, (*member)->whole.dtype, (*member)->path);
    vec_free(&ordered);
}

struct image {
    const struct member **list;
    size_t count;
    const json_t *metadata;
};

static void build_image(const struct export *export, const struct export_file *file, struct vfile *out)
{
    (void)export;
    const struct image *image = file->subject;
    write_image(image->list + file->first, file->count, image->metadata, out);
}

static struct image *gather_image(struct export *export, enum role role)
{
    members all = {0};
    struct map keys = {0};
    members_of(export->view, role, &all);
    struct image *image = arena_new(&export->arena, struct image);
    image->list = arena_alloc(&export->arena, all.count, sizeof *image->list);
    map_put(&keys, "__metadata__", image);
    vec_each (each, &all) {
        const char *key = key_of(&export->arena, *each);
        if (!safetensors_holds((*each)->whole.dtype, (*each)->whole.tensor->shape.ndim))
            export_note(export, "leaves out %s: safetensors has no %s", (*each)->path,
                        dtype_name((*each)->whole.dtype));
        else if (map_get(&keys, key))
            export_note(export, "leaves out %s: the key %s is taken", (*each)->path, key);
        else
            image->list[image->count++] = *each;
        map_put(&keys, key, image);
    }
    map_free(&keys);
    vec_free(&all);
    return image;
}

void plan_model_safetensors(struct export *export)
{
    struct image *image = gather_image(export, ROLE_MODEL);
    export_check(export, CARRIES_MODEL);
    export_add(export, "model.safetensors", build_image, image)->count = image->count;
}

static void embed(json_t *metadata, const char *key, const json_t *value)
{
    struct buffer text = {0};
    json_write(&text, value);
    json_object_set_new(metadata, key, json_string(buffer_text(&text)));
    buffer_free(&text);
}

/* The metadata says where a name ends and a state's begins, and carries the groups. */
void plan_optim_safetensors(struct export *export)
{
    struct image *image = gather_image(export, ROLE_STATE);
    json_t *metadata = export_keep(export, json_object()), *states = export_keep(export, json_object());
    for (size_t i = 0; i < image->count; i++)
        json_object_set_new(states, image->list[i]->entry->state, json_true());
    embed(metadata, "optimizer_states", states);
    embed(metadata, "param_groups", export->view->groups);
    image->metadata = metadata;
    export_check(export, CARRIES_OPTIMIZER);
    export_add(export, "optim.safetensors", build_image, image)->count = image->count;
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
    const struct catalog *catalog = export->view->snapshot->catalog;
    const char *given = export->options->hf_assets;
    bool found = given && add_assets_from(export, given, "");
    for (size_t i = 0; !given && !found && i < COUNT_OF(folders); i++)
        found = add_assets_from(export, catalog->location.root, folders[i]);
    if (!given && !found && text_after(json_get_text(catalog->facts, "format"), "deepspeed")) { /* beside `latest` */
        char *parent = path_parent(catalog->location.root);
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
    export_check(export, CARRIES_MODEL);
    vec_push(&starts, 0);
    for (size_t i = 0; i < image->count; i++) {
        enum { HEADER_SHARE = 512 };
        uint64_t bytes = region_bytes(&image->list[i]->whole),
                 cost = bytes + HEADER_SHARE + 6 * strlen(image->list[i]->fqn);
        if (in_shard && in_shard + cost > LARGEST_SHARD) {
            vec_push(&starts, i);
            in_shard = 0;
        }
        in_shard += cost;
        total += bytes;
    }
    json_t *index =
        export_keep(export, json_pack("{s:{s:I},s:{}}", "metadata", "total_size", (json_int_t)total, "weight_map"));
    for (size_t s = 0; s < starts.count; s++) {
        struct export_file *file =
            export_add(export, arena_format(&export->arena, "hf/model-%05zu-of-%05zu.safetensors", s + 1, starts.count),
                       build_image, image);
        file->first = starts.at[s];
        file->count = (s + 1 < starts.count ? starts.at[s + 1] : image->count) - file->first;
        for (size_t i = file->first; i < file->first + file->count; i++)
            json_object_set_new(json_object_get(index, "weight_map"), image->list[i]->fqn,
                                json_string(text_last(file->name, '/')));
    }
    struct buffer text = {0};
    json_write_pretty(&text, index);
    export_add_text(export, "hf/model.safetensors.index.json", buffer_text(&text));
    add_assets(export);
    buffer_free(&text);
    vec_free(&starts);
}

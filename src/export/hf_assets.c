#include "export/hf_assets.h"

#include "base/checked.h"
#include "codec/pickle_json.h"
#include "codec/sniff.h"
#include "export/resume.h"
#include "store/disk.h"

static const char CONFIG[] = "config.json", ADAPTER_CONFIG[] = "adapter_config.json";
static const char MORE_TEMPLATES[] = "additional_chat_templates";

/* What save_pretrained writes for a model, a tokenizer or a processor. */
static const char *const ASSETS[] = {
    CONFIG,
    ADAPTER_CONFIG,
    "generation_config.json",
    "*processor_config.json",
    "quant*_config.json",
    "chat_template.*",
    "tokenizer*",
    "*.tokenizer",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "vocab-*.json",
    "*_vocab.json",
    "merges.txt",
    "dict.txt",
    "*.model",
    "*.tiktoken",
    "*.spm",
    "*.codes",
    "tekken.json",
    "normalizer.json",
    "emoji.json",
    "byte_maps.json",
    "word_shape.json",
    "word_pronunciation.json",
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
    "*processing_*.py",
    NULL,
};
/* Those that go with the weights. The rest prepare the model's input, and an adapter may have its own. */
static const char *const OF_MODEL[] = {CONFIG, "generation_config.json", "quant*", "configuration_*", "modeling_*",
                                       NULL};
static const char *const OF_PROCESSOR[] = {"*processor_config.json", "*processing_*.py", NULL};
/* Weights, training state and documents, of which nobody needs to hear that they are left out. */
static const char *const NOT_ASSETS[] = {
    "*.safetensors",
    "*.bin",
    "*.pt",
    "*.pth",
    "*.ckpt",
    "*.pkl",
    "*.distcp",
    "*.metadata",
    "*.index.json",
    "*.md",
    ".*",
    "trainer_state.json",
    "*_results.json",
    "latest*",
    "zero_to_fp32.py",
    "*.log",
    "events.out.*",
    "ckptfs.names",
    NULL,
};

struct assets {
    struct export *export;
    struct fileset files;
    const struct listing *listing;
    struct map taken;
    strings texts; /* the configs and the code that were taken, which may name more code */
    enum { WANTS_ALL, WANTS_TOKENIZER, WANTS_MODEL } wants;
};

static struct file *open_asset(struct assets *assets, const char *name)
{
    return export_open(assets->export, assets->files.root, fileset_join(&assets->files, assets->listing->folder, name));
}

/* NULL if it cannot be read. */
static const char *read_text(struct assets *assets, struct file *file)
{
    struct buffer text = {0};
    struct error ignored;
    const char *kept = window_read_text(window_whole(file), &text, &ignored) < 0
                           ? NULL
                           : arena_strdup(&assets->files.arena, buffer_text(&text));
    buffer_free(&text);
    return kept;
}

/* The dtype that holds most of the floating-point weights, if the view has changed any and from_pretrained takes it. */
static const char *changed_dtype(const struct model *model, bool is_changed)
{
    uint64_t elements[DT_COUNT] = {0};
    enum dtype most = DT_NONE;

    model_each_param (param, model) {
        const struct tensor *weight = param->weight ? param->weight->tensor : NULL;
        if (!weight || !dtype_is_float(weight->dtype))
            continue;
        is_changed |= weight->derivation && model->from->remade_from; /* It may have been cast before. */
        is_changed |= weight->dtype != model_param_at(model->saved, param->number)->weight->tensor->dtype;
        elements[weight->dtype] += (uint64_t)shape_count(&weight->shape);
        most = elements[weight->dtype] > elements[most] ? weight->dtype : most;
    }
    return is_changed && most && dtype_size(most) > 1 ? dtype_name(most) : NULL;
}

/* Returns false if the config needs no change, or is no JSON to change. */
static bool add_edited_config(struct export *export, const char *text)
{
    const struct model *model = export->source;
    const char *dtype = changed_dtype(export->model, export->conversion != NULL);
    struct error ignored;
    text = model->config ? model->config : text;
    if (!(dtype || model->scaled_count || model->config) ||
        !value_is_dict(value_parse_json(export->values, text, strlen(text), CONFIG, &ignored)))
        return false;
    if (model->scaled_count && model->quantized_count)
        export_refuse_inexact(
            export,
            "the cast has applied the scales of some float8 weights and not of others, which no config.json describes");
    struct buffer edited = {0};
    hf_edit_config(&edited, text, dtype, model->scaled_count > 0);
    export_add_text(export, "hf/config.json", buffer_text(&edited))->completes = false;
    buffer_free(&edited);
    return true;
}

static bool is_wanted(const struct assets *assets, const char *name)
{
    bool is_of_model = text_matches_any(name, OF_MODEL) || text_matches_any(name, OF_PROCESSOR);
    if (assets->export->source->from->adapter_folder && text_is(name, ADAPTER_CONFIG))
        return false;
    return assets->wants == WANTS_ALL || is_of_model == (assets->wants == WANTS_MODEL) ||
           (assets->wants == WANTS_MODEL && text_has_suffix(name, ".py"));
}

static bool has_file(const struct export *export, const char *name)
{
    vec_each (file, &export->files)
        if (text_is(text_after((*file)->name, "hf/"), name))
            return true;
    return false;
}

static void take(struct assets *assets, const char *name)
{
    struct export *export = assets->export;
    if (!is_wanted(assets, name) || (assets->wants == WANTS_MODEL && has_file(export, name))) {
        map_put(&assets->taken, name, export);
        return;
    }
    struct file *file = open_asset(assets, name);
    struct error trouble = {0};
    bool may_name_code = text_has_suffix(name, "config.json") || text_has_suffix(name, ".py");
    map_put(&assets->taken, name, file);
    if (file_check(file, &trouble) < 0) {
        export_note(export, "leaves out %s", trouble.text);
        return;
    }
    if (text_has_suffix(name, ".json"))
        sniff_explain(window_whole(file), &trouble);
    if (trouble.code)
        export_note(export, "has a file that cannot be loaded: %s", trouble.text);
    const char *text = may_name_code ? read_text(assets, file) : NULL;
    if (text)
        vec_push(&assets->texts, text);
    const char *output = arena_format(&export->arena, "hf/%s", name);
    if (text_is(name, CONFIG) && export->source->from->edit_count && !export->source->config &&
        export->options->hf_assets)
        export_note(export, "has the config.json of --hf-assets, which has not followed the edits; make sure that it "
                            "describes the edited model");
    if (!(text && text_is(name, CONFIG) && add_edited_config(export, text)) && !export_add_edited_file(export, output))
        export_add_copy(export, output, file, false);
}

/* A config names a module in its auto_map, as "module.Class" or "repo--module.Class", and code in a relative import. */
static bool names_module(struct arena *arena, const char *text, const char *file_name)
{
    static const char *const around[][2] = {
        {"\"", "."}, {"--", "."}, {"from .", " "}, {"import .", ""}, {"from . import ", ""}};
    int length = (int)(strlen(file_name) - strlen(".py"));
    for (size_t i = 0; i < COUNT_OF(around); i++)
        if (strstr(text, arena_format(arena, "%s%.*s%s", around[i][0], length, file_name, around[i][1])))
            return true;
    return false;
}

static void take_all(struct assets *assets)
{
    struct fileset *files = &assets->files;
    const struct listing *templates = fileset_list(files, fileset_join(files, assets->listing->folder, MORE_TEMPLATES));
    vec_each (name, &assets->listing->files)
        if (text_matches_any(*name, ASSETS))
            take(assets, *name);
    vec_each (name, &templates->files)
        take(assets, fileset_join(files, MORE_TEMPLATES, *name));
    for (size_t i = 0; i < assets->texts.count; i++) /* Each file that is taken adds its own text. */
        vec_each (name, &assets->listing->files)
            if (text_has_suffix(*name, ".py") && !map_get(&assets->taken, *name) &&
                names_module(&files->arena, assets->texts.at[i], *name))
                take(assets, *name);
}

static void note_others(struct assets *assets)
{
    enum { MOST_NAMED = 12 };
    struct buffer names = {0};
    size_t count = 0;
    vec_each (name, &assets->listing->files)
        if (!map_get(&assets->taken, *name) && !text_matches_any(*name, NOT_ASSETS) && count++ < MOST_NAMED)
            buffer_printf(&names, "%s%s", names.length ? ", " : "", *name);
    if (count > MOST_NAMED)
        buffer_printf(&names, " and %zu more", count - MOST_NAMED);
    if (count)
        export_note(assets->export, "leaves out %s from beside the config; copy any that the model needs",
                    buffer_text(&names));
    buffer_free(&names);
}

static enum hf_library library_of(struct assets *assets)
{
    struct file *config = map_get(&assets->taken, CONFIG);
    const char *text = config ? read_text(assets, config) : NULL;
    bool is_wrapped = false;
    model_each_param (param, assets->export->model)
        is_wrapped |= text_after(param->fqn, "base_model.") != NULL;
    if (map_get(&assets->taken, ADAPTER_CONFIG) && is_wanted(assets, ADAPTER_CONFIG) && (!config || is_wrapped))
        return HF_PEFT;
    return text && strstr(text, "\"_diffusers_version\"") ? HF_DIFFUSERS : HF_TRANSFORMERS;
}

static void assets_free(struct assets *assets)
{
    vec_free(&assets->texts);
    map_free(&assets->taken);
    fileset_free(&assets->files);
}

/* An adapter may have been trained with more tokens, or another chat template. Returns whether it has a tokenizer. */
static bool add_adapters_tokenizer(struct export *export, const char *folder)
{
    struct assets assets = {.export = export, .wants = WANTS_TOKENIZER};
    fileset_init(&assets.files, folder);
    assets.listing = fileset_list(&assets.files, "");
    bool has_tokenizer = listing_find(assets.listing, "tokenizer_config.json");
    if (has_tokenizer)
        take_all(&assets);
    assets_free(&assets);
    return has_tokenizer;
}

/* Returns whether the folder has a config. Without one, only the folder of --hf-assets gives anything. */
static bool add_from(struct export *export, const char *root, const char *folder, enum hf_library *library)
{
    struct assets assets = {.export = export};
    fileset_init(&assets.files, root);
    assets.listing = fileset_list(&assets.files, folder);
    bool has_config = listing_find(assets.listing, CONFIG) || listing_find(assets.listing, ADAPTER_CONFIG);
    if (has_config || export->options->hf_assets) {
        const char *adapter = export->options->hf_assets ? NULL : export->source->from->adapter_folder;
        assets.wants = adapter && add_adapters_tokenizer(export, adapter) ? WANTS_MODEL : WANTS_ALL;
        take_all(&assets);
        note_others(&assets);
        *library = library_of(&assets);
    }
    assets_free(&assets);
    return has_config;
}

/* The folder, within the checkpoint, that holds the file of its first weight. */
static const char *folder_of_weights(struct export *export)
{
    struct error ignored;
    const struct model *remade_from = export->source->from->remade_from;
    model_each_param (param, remade_from ? remade_from : export->source->saved) {
        struct tensor *stored = param->weight ? param->weight->stored : NULL;
        const struct file *file = stored && tensor_pieces(stored, &ignored) == 0 && stored->pieces.count
                                      ? piece_file(stored->pieces.at)
                                      : NULL;
        const char *slash = file ? strrchr(file->name, '/') : NULL;
        if (file)
            return slash ? arena_strndup(&export->arena, file->name, (size_t)(slash - file->name)) : "";
    }
    return "";
}

static bool add_from_checkpoint(struct export *export, enum hf_library *library)
{
    const struct provenance *from = export->model->from;
    const char *const folders[] = {folder_of_weights(export), "", "modeling", "model", "huggingface"};
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        if (add_from(export, from->files->root, folders[i], library))
            return true;
    char *parent = path_parent(from->files->root);
    bool found = from->traits.assets_in_parent && add_from(export, parent, "", library);
    free(parent);
    return found;
}

enum hf_library hf_add_assets(struct export *export)
{
    enum hf_library library = HF_TRANSFORMERS;
    const char *given = export->options->hf_assets;
    if (given ? add_from(export, given, "", &library) : add_from_checkpoint(export, &library))
        return library;
    if (!export->source->config || !add_edited_config(export, export->source->config))
        export_note(
            export,
            "has no config.json, which from_pretrained needs; name a folder that has the model's with --hf-assets");
    return library;
}

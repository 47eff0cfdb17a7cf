/* from_pretrained passes over a name that its model lacks, and starts afresh each weight that it does not find. It only
 * logs both, so a folder with the wrong names loads and then talks nonsense. */
#include "convert/pairs.h"
#include "export/hf_assets.h"
#include "model/architecture.h"

struct census {
    size_t count, unknown, in_base;
    const char *first_unknown, *unknown_in_base;
    int64_t layers; /* past the highest that has a weight */
};

static void take_census(const struct model *model, const json_t *config, struct census *census)
{
    model_each_param (param, model) {
        int64_t layer = NONE;
        if (!param->weight)
            continue;
        census->count++;
        census->in_base += architecture_has_prefix(param->fqn);
        if (architecture_has_name(config, param->fqn, &layer)) {
            census->layers = layer >= census->layers ? layer + 1 : census->layers;
            continue;
        }
        census->first_unknown = census->unknown++ ? census->first_unknown : param->fqn;
        /* Old releases saved masks and tables of angles in each layer, which are not trained and need no loading. A
         * head beside the base model, such as a value head, is not missed either. */
        if (!census->unknown_in_base && text_has_suffix(param->fqn, ".weight") &&
            (strstr(param->fqn, "layers.") || architecture_has_prefix(param->fqn)))
            census->unknown_in_base = param->fqn;
    }
}

/* The weights of a tied model look the same, so only the config shows this. */
static bool lacks_head(const json_t *config, const struct census *census)
{
    const char *class = json_string_value(json_array_get(json_object_get(config, "architectures"), 0));
    return class && text_has_suffix(class, "ForCausalLM") && !architecture_ties(config) &&
           census->in_base == census->count;
}

void hf_check_names(struct export *export, const json_t *config)
{
    const char *type = json_get_text(config, "model_type");
    const char *arch = arch_of(export->model, &export->options->arch, &export->arena);
    int64_t layers = json_integer_value(json_object_get(config, "num_hidden_layers"));
    struct census census = {0};
    if (json_object_get(config, "auto_map") || json_object_get(config, "quantization_config"))
        return; /* Its own code, or a quantizer, has names of its own. */
    if (arch) {
        (config || model_find(export->source->saved, "extra/args") ? export_refuse_inexact : export_note)(
            export, "has the names of %s, which from_pretrained would not load; the view arch=hf maps them", arch);
        return;
    }
    if (!architecture_is_known(config))
        return;
    take_census(export->model, config, &census);
    if (2 * census.unknown > census.count || census.unknown_in_base)
        export_refuse_inexact(export,
                              "config.json describes a %s model, which has no parameter %s. Give the model's own "
                              "config with --hf-assets, or change the names with rename=FROM:TO or --map FILE",
                              type, census.unknown_in_base ? census.unknown_in_base : census.first_unknown);
    else if (layers && census.layers != layers && (census.layers > layers || !export->source->is_filtered))
        export_refuse_inexact(export, "config.json has num_hidden_layers %lld, but the weights are of %lld layers",
                              (long long)layers, (long long)census.layers);
    else if (lacks_head(config, &census) && !export->source->is_filtered)
        export_refuse_inexact(export,
                              "config.json does not set tie_word_embeddings, but there is no lm_head.weight, so "
                              "the output layer would be random. Give the model's own config with --hf-assets");
    else if (census.unknown)
        export_note(export, "has %zu weight%s that a %s model does not load, such as %s", census.unknown,
                    census.unknown == 1 ? "" : "s", type, census.first_unknown);
}

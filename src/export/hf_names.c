/* from_pretrained passes over a name that its model lacks, and starts afresh each weight that it does not find. It only
 * logs both, so a folder with the wrong names loads and then talks nonsense. */
#include "convert/pairs.h"
#include "export/hf_assets.h"
#include "model/architecture.h"

struct census {
    size_t count, unknown;
    const char *first_unknown, *unknown_in_layer;
    int64_t layers; /* past the highest that has a weight */
};

static void take_census(const struct model *model, const json_t *config, struct census *census)
{
    model_each_param (param, model) {
        int64_t layer = NONE;
        if (!param->weight)
            continue;
        census->count++;
        if (architecture_has_name(config, param->fqn, &layer)) {
            census->layers = layer >= census->layers ? layer + 1 : census->layers;
            continue;
        }
        census->first_unknown = census->unknown++ ? census->first_unknown : param->fqn;
        /* Old releases saved masks and tables of angles in each layer, which are not trained and need no loading. */
        if (!census->unknown_in_layer && param->shape->ndim == 2 && strstr(param->fqn, "layers.") &&
            text_has_suffix(param->fqn, ".weight"))
            census->unknown_in_layer = param->fqn;
    }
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
    if (2 * census.unknown > census.count || census.unknown_in_layer)
        export_refuse_inexact(export,
                              "config.json describes a %s model, which has no parameter %s. Give the model's own "
                              "config with --hf-assets, or change the names with rename=FROM:TO or --map FILE",
                              type, census.unknown_in_layer ? census.unknown_in_layer : census.first_unknown);
    else if (layers && census.layers != layers && (census.layers > layers || !export->source->is_filtered))
        export_refuse_inexact(export, "config.json has num_hidden_layers %lld, but the weights are of %lld layers",
                              (long long)layers, (long long)census.layers);
    else if (census.unknown)
        export_note(export, "has %zu weights that a %s model does not load, such as %s", census.unknown, type,
                    census.first_unknown);
}

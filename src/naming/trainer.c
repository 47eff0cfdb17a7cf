/* Names the ids of a Hugging Face Trainer, whose safetensors files have lost the model's order, from config.json. */
#include "model/architecture.h"
#include "naming/namer.h"

/* NULL if the folder has no such file, or it is no JSON. Its reader has reported that. */
static json_t *read_settings(struct namer *namer, const char *folder, const char *name)
{
    struct fileset *files = namer->saved->files;
    const char *found = listing_find(fileset_list(files, folder), name);
    struct buffer text = {0};
    struct error ignored;
    json_t *settings = found && window_read_text(window_whole(fileset_add(files, folder, found)), &text, &ignored) == 0
                           ? json_parse(buffer_text(&text), text.length, name, &ignored)
                           : NULL;
    buffer_free(&text);
    return settings;
}

/* Lists the weights in the form in which they are trained. Those that were not saved so are made known by name. */
static int find_trained(struct namer *namer, const json_t *config, candidate_weights *trained, struct error *err)
{
    struct arena *arena = &namer->saved->arena;
    named_tensors saved = {0}, fused = {0};
    vec_each (weight, &namer->weights)
        if (could_be_trained(weight))
            vec_push(&saved, (struct named_tensor){weight->fqn, weight->item->tensor});
    int rc = architecture_to_trained(config, &saved, arena, &fused, err);
    for (size_t i = 0; rc == 0 && i < fused.count; i++) {
        struct weight *weight = map_get(&namer->weights_by_fqn, fused.at[i].name);
        if (!weight) {
            weight = arena_new(arena, struct weight);
            weight->item = arena_copy(arena, &(struct item){.tensor = fused.at[i].tensor}, sizeof(struct item));
            weight->fqn = fused.at[i].name;
            map_put(&namer->weights_by_fqn, weight->fqn, weight);
        }
        vec_push(trained, (struct candidate_weight){.weight = weight});
    }
    vec_free(&saved);
    vec_free(&fused);
    return rc;
}

void learn_trained_names(struct namer *namer)
{
    candidate_weights trained = {0};
    struct error ignored;
    json_t *config = read_settings(namer, "", "config.json");
    find_trained(namer, config, &trained, &ignored);
    json_decref(config);
    vec_free(&trained);
}

/* Sorts the weights into the model's order, and gives each the group that the Trainer would. */
static int arrange(const json_t *config, const json_t *adapter, candidate_weights *weights, struct error *err)
{
    strings names = {0};
    struct param_place *places = xcalloc(weights->count + 1, sizeof *places);
    struct candidate_weight *sorted = xcalloc(weights->count + 1, sizeof *sorted);
    vec_each (candidate, weights)
        vec_push(&names, candidate->weight->fqn);
    int rc = architecture_order(config, adapter, &names, places, err);
    for (size_t i = 0; rc == 0 && i < weights->count; i++)
        sorted[places[i].rank] = (struct candidate_weight){.weight = weights->at[i].weight, .group = !places[i].decays};
    for (size_t i = 0; rc == 0 && i < weights->count; i++)
        weights->at[i] = sorted[i];
    vec_free(&names);
    free(places);
    free(sorted);
    return rc;
}

static int name_from_family(struct namer *namer, const json_t *config, const json_t *adapter, struct error *err)
{
    candidate_weights weights = {0};
    bool fuses = !adapter && architecture_release_fuses(config);
    int rc =
        find_trained(namer, fuses ? config : NULL, &weights, err) < 0 ? -1 : arrange(config, adapter, &weights, err);
    enum deal deal = rc == 0 ? deal_weights(namer, &weights) : DEAL_NONE;
    vec_free(&weights);
    if (rc < 0 || deal == DEAL_ONE)
        return rc;
    return fail(err, EINVAL, "%s",
                deal == DEAL_NONE ? "the optimizer's groups are not those that the Trainer makes for this config.json"
                                  : "some parameters are frozen, and the shapes do not show which");
}

/* A model that was loaded with trust_remote_code is saved with that code, which may order its modules in any way. */
static int check_own_code(struct namer *namer, const json_t *config, struct error *err)
{
    vec_each (name, &fileset_list(namer->saved->files, "")->files)
        if (json_object_get(config, "auto_map") && text_after(*name, "modeling") && text_has_suffix(*name, ".py"))
            return fail(err, EINVAL, "the model has code of its own, %s, so the order of its parameters is not known",
                        *name);
    return 0;
}

static int name_from_settings(struct namer *namer, const json_t *config, const json_t *adapter, struct error *err)
{
    if (!config && !adapter)
        return fail(err, ENOENT, "there is no config.json to give the order of the parameters");
    if (architecture_check_release(config, adapter, err) < 0)
        return -1;
    if (config && check_own_code(namer, config, err) == 0 && name_from_family(namer, config, adapter, err) == 0)
        return 0;
    if (adapter && name_lora_pairs(namer))
        return 0;
    return config ? -1
                  : fail(err, ENOENT,
                         "the order of an adapter's parameters is that of its base model; pass --hf-assets DIR, where "
                         "DIR has that model's config.json");
}

/* The Trainer makes one optimizer with two groups, of which the second is not decayed. */
static bool is_from_trainer(struct namer *namer)
{
    const struct optimizer *optimizer = namer->optimizers.at;
    double decay = 0;
    if (namer->optimizers.count != 1 || optimizer->groups.count != 2 || optimizer->part == namer->model_part)
        return false;
    value_number(value_get(optimizer->groups.at[1].options, "weight_decay"), &decay);
    return decay == 0 && listing_find(fileset_list(namer->saved->files, ""), TRAINER_STATE);
}

bool name_from_architecture(struct namer *namer)
{
    if (!is_from_trainer(namer))
        return false;
    struct arena *arena = &namer->saved->arena;
    struct error err;
    const char *base = namer->options->base_config;
    json_t *adapter = text_after(namer->weights.at[0].fqn, "base_model.")
                          ? read_settings(namer, folder_of_model(namer), "adapter_config.json")
                          : NULL;
    json_t *config =
        adapter && base ? json_parse(base, strlen(base), "config.json", &err) : read_settings(namer, "", "config.json");
    bool named = name_from_settings(namer, config, adapter, &err) == 0;
    namer->why_unnamed = named ? NULL : arena_strdup(arena, err.text);
    json_decref(config);
    json_decref(adapter);
    return named && !has_rival(namer);
}

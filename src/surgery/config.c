/* Makes config.json follow an edit. A key is changed only if it held the old size, so a guess never spoils one. */
#include <inttypes.h>
#include <unistd.h>

#include "base/checked.h"
#include "codec/pickle_build.h"
#include "codec/pickle_json.h"
#include "convert/schedule.h"
#include "store/disk.h"
#include "surgery/planner.h"

#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})

/* The keys that state the length of an axis of the weights with these names. */
static const struct size_rule {
    const char *const *keys, *const *names;
    int axis;
} SIZES[] = {
    {LIST("vocab_size", "padded_vocab_size"),
     LIST("*embed_tokens.weight", "*wte.weight", "*word_embeddings.weight", "*tok_embeddings.weight",
          "*embed_in.weight", "shared.weight", "*.shared.weight", "*lm_head.weight", "*lm_head.bias",
          "*embed_out.weight", "output.weight", "output_layer.weight", "*predictions.bias", "*predictions.decoder.*",
          "*lm_head.decoder.*", "backbone.embeddings.weight"),
     0},
    {LIST("vocab_size"), LIST("final_logits_bias"), 1},
    {LIST("max_position_embeddings", "n_positions"), LIST("*position_embeddings.weight", "*wpe.weight"), 0},
    {LIST("type_vocab_size"), LIST("*token_type_embeddings.weight"), 0},
    {LIST("intermediate_size"), LIST("*.mlp.gate_proj.*", "*.mlp.up_proj.*", "*.intermediate.dense.*"), 0},
    {LIST("intermediate_size"), LIST("*.mlp.down_proj.weight", "*[0-9].output.dense.weight"), 1},
};

static const char *const TEXT_SECTIONS[] = {"text_config", "llm_config", "language_config", NULL};
static const char *const LAYER_COUNTS[] = {"num_hidden_layers",  "n_layer", "n_layers", "num_layers", "depth",
                                           "encoder_num_layers", NULL};
static const char *const ENCODER_COUNTS[] = {"encoder_layers", "num_encoder_layers", NULL};
static const char *const DECODER_COUNTS[] = {"decoder_layers", "num_decoder_layers", NULL};
/* DeepSeek and GLM number their layers for multi-token prediction after the others, and count them apart. */
static const char *const EXTRA_COUNTS[] = {"num_nextn_predict_layers", NULL};
/* Lists with an item for each layer, lists of layers' numbers, and counts of the first layers that are of one kind. */
static const char *const PER_LAYER[] = {
    "*layer_types",     "no_rope_layers",   "attention_layers", "attn_layers",       "layers_*type",
    "*_per_layer",      "moe_layer_freq",   "*_pattern",        "intermediate_size", "indexer_types",
    "kv_sharing_modes", "layer_rope_theta", "moe_topk",         "swiglu_limits*",    NULL};
static const char *const LAYER_NUMBERS[] = {
    "mlp_only_layers", "cross_attention_layers", "moe_layers",       "rope_scaling_layers",
    "*attn_idxs",      "*_attn_indexes",         "*_block_indexes",  "*_block_indices",
    "*_layer_indices", "local_layer_ids",        "hybrid_layer_ids", NULL};
static const char *const FIRST_LAYERS[] = {"first_k_dense_replace", "num_dense_layers", NULL};
/* What makes a layer's work depend on its number. `layer_types` overrides the second kind, and these families. */
static const char *const BY_NUMBER[] = {"decoder_sparse_step",
                                        "moe_layer_freq",
                                        "moe_layer_interval",
                                        "moe_layer_end_index",
                                        "expert_layer_period",
                                        "scale_attn_by_inverse_layer_idx",
                                        "cross_attention_frequency",
                                        "cross_layer_interval",
                                        "rescale_every",
                                        NULL};
static const char *const TYPE_BY_NUMBER[] = {
    "sliding_window_pattern", "*layer_period",   "*layer_interval",    "*layer_step",
    "*attention_interval",    "*every_n_layers", "use_sliding_window", NULL};
static const char *const ALTERNATING_FAMILIES[] = {"gemma2", "gemma3*", "cohere2", NULL};
/* Lists that seem to speak of layers, though how is not known. */
static const char *const ABOUT_LAYERS[] = {"*layer*", "*block*", "*_indexes", "*out_indices", "attention_types", NULL};
static const char *const NOT_ABOUT_LAYERS[] = {"mtp_*", "*token_id*", "architectures", NULL};

static const struct entry *own_config(const struct model *model)
{
    const struct entry *top = model_find(model, "extra/config");
    for (size_t i = 0; !(top && is_model_config(top->value)) && i < model->extras.count; i++) {
        const struct entry *extra = model_extra_at(model, (int64_t)i);
        if (text_has_suffix(extra->path, "/config") && value_string(value_get(extra->value, "model_type")))
            return extra;
    }
    return top && is_model_config(top->value) ? top : NULL;
}

int config_find(struct planner *planner, struct error *err)
{
    const struct entry *own = own_config(planner->model);
    planner->config_is_args = value_is_dict(megatron_args(planner->model)) && model_find(planner->model, "extra/args");
    own = planner->config_is_args ? model_find(planner->model, "extra/args") : own;
    const char *assets = planner->plan->hf_assets;
    const char *path = assets ? arena_format(planner->arena, "%s/config.json", assets) : NULL;
    planner->config_is_outside = !own && path && access(path, F_OK) == 0;
    planner->config_path = own ? own->path : planner->config_is_outside ? "extra/config" : NULL;
    planner->config = planner->config_is_args ? megatron_args(planner->model) : own ? own->value : (struct value){0};
    if (!planner->config_is_outside)
        return 0;
    struct buffer text = {0};
    if (disk_read_text(path, &text, err) == 0)
        planner->config = value_parse_json(planner->heap, buffer_text(&text), text.length, path, err);
    buffer_free(&text);
    if (value_kind(planner->config) == VALUE_ABSENT)
        return -1;
    return is_model_config(planner->config) ? 0 : fail(err, EINVAL, "%s: has no model_type", path);
}

void config_bring_in(struct planner *planner)
{
    if (planner->config_is_outside)
        planner_value(planner, planner->config_path, NULL, planner->config);
    planner->config_is_outside = false;
}

static const char *config_name(const struct planner *planner)
{
    return planner->config_is_args ? planner->config_path : "config.json";
}

static struct value section_of(struct value config, const char *section)
{
    return section ? value_get(config, section) : config;
}

void config_set(struct planner *planner, const char *section, const char *key, struct value value)
{
    const char *names[] = {section, key};
    const char *path = arena_format(planner->arena, "%s/%s%s%s", config_name(planner), section ? section : "",
                                    section ? "/" : "", key);
    vec_each (change, &planner->plan->changes)
        if (change->request == planner->request && text_is(change->path, path))
            return;
    struct value old = value_get(section_of(planner->config, section), key);
    config_bring_in(planner);
    planner_value(planner, planner->config_path, &(strings){.at = names + !section, .count = section ? 2 : 1}, value);
    planner_report(planner, path, "%s to %s", value_kind(old) == VALUE_ABSENT ? "absent" : planner_json(planner, old),
                   planner_json(planner, value));
}

static bool has_config(struct planner *planner)
{
    if (!planner->config_path)
        planner_note(planner,
                     "the checkpoint has no config.json, so give the new job the new model's settings yourself; "
                     "with --hf-assets DIR, the one in DIR follows the edit");
    return planner->config_path;
}

/* The key of the config of the part of the model that a name is in, or NULL for the top. */
static const char *section_for(struct value config, const char *name)
{
    if (strstr(name, "vision") || strstr(name, "visual"))
        return "vision_config";
    if (strstr(name, "audio"))
        return "audio_config";
    for (const char *const *section = TEXT_SECTIONS; *section; section++)
        if (value_is_dict(value_get(config, *section)))
            return *section;
    return NULL;
}

/* Changes those of the keys that hold the old number, and says whether any holds the new one now. */
static bool follow_number(struct planner *planner, const char *section, const char *const *keys, int64_t old,
                          int64_t now)
{
    bool states_it = false;
    for (; *keys; keys++) {
        int64_t held = value_int_or(value_get(section_of(planner->config, section), *keys), -1);
        if (held == old)
            config_set(planner, section, *keys, value_new_int(planner->heap, now));
        states_it |= held == old || held == now;
    }
    return states_it;
}

void config_follow_size(struct planner *planner, const param_list *names, int axis, int64_t old, int64_t size)
{
    bool states_it = false;
    if (!has_config(planner))
        return;
    for (const struct size_rule *rule = SIZES; rule < SIZES + COUNT_OF(SIZES); rule++) {
        vec_each (name, names) {
            const char *section = section_for(planner->config, (*name)->fqn);
            if (rule->axis != axis || !text_matches_any((*name)->fqn, rule->names))
                continue;
            states_it |= follow_number(planner, section, rule->keys, old, size);
            if (text_matches_any(section ? section : "", TEXT_SECTIONS))
                states_it |= follow_number(planner, NULL, rule->keys, old, size);
        }
    }
    struct value unpadded = value_get(planner->config, "vocab_size");
    if (planner->config_is_args && text_matches_any(names->at[0]->fqn, SIZES[0].names) && axis == 0 &&
        value_int_or(unpadded, old) != old && value_int_or(unpadded, size) != size)
        planner_note(
            planner,
            "extra/args keeps vocab_size %s, since the rows after those were padding; if the tokenizer has grown, "
            "--set extra/args/vocab_size=FILE",
            planner_json(planner, unpadded));
    if (!states_it)
        planner_note(
            planner,
            "%s %s leaves %s as it is, since no key is known to state that size; --set %s/KEY=FILE changes one",
            planner->request->option, planner->request->argument, config_name(planner), config_name(planner));
}

void config_check_sizes(struct planner *planner, const struct model *before)
{
    const struct entry *own = own_config(before);
    struct value earlier = planner->config_is_args ? megatron_args(before) : own ? own->value : (struct value){0};
    for (const struct size_rule *rule = SIZES; planner->model != before && rule < SIZES + COUNT_OF(SIZES); rule++) {
        model_each_param (param, planner->model) {
            const char *section = section_for(planner->config, param->fqn),
                       *key = rule->keys[planner->config_is_args && rule == SIZES];
            struct value stated = value_get(section_of(planner->config, section), key);
            int64_t size = value_int_or(stated, -1);
            if (planner->config_is_outside || size < 0 || !param->weight || rule->axis >= param->shape->ndim ||
                param->shape->dim[rule->axis] == size || !text_matches_any(param->fqn, rule->names) ||
                value_equal(stated, value_get(section_of(earlier, section), key)))
                continue;
            planner_note(planner, "%s now has %s %" PRId64 ", but %s is %s; add --resize %s:%d=%" PRId64,
                         config_name(planner), key, size, param->fqn, shape_text(param->shape).text, param->fqn,
                         rule->axis, size);
            break;
        }
    }
}

void config_follow_tie(struct planner *planner, bool is_tied)
{
    static const char key[] = "tie_word_embeddings";
    const char *section = section_for(planner->config, "");
    if (!has_config(planner))
        return;
    if (planner->config_is_args) {
        config_set(planner, NULL, "untie_embeddings_and_output_weights", value_new_bool(planner->heap, !is_tied));
        return;
    }
    struct value wanted = value_new_bool(planner->heap, is_tied),
                 inner = value_get(section_of(planner->config, section), key);
    if (!value_equal(value_get(planner->config, key), wanted))
        config_set(planner, NULL, key, wanted);
    if (section && value_is_set(inner) && !value_equal(inner, wanted))
        config_set(planner, section, key, wanted);
}

static struct value per_layer(struct pickle *heap, struct value list, int64_t from, int64_t to)
{
    struct value made = value_new_list(heap, NULL, 0);
    for (size_t i = 0; i <= value_length(list); i++) {
        if ((int64_t)i == to)
            value_append(heap, made, (struct value[]){value_at(list, (size_t)from)}, 1);
        if (i < value_length(list) && (to >= 0 || (int64_t)i != from))
            value_append(heap, made, (struct value[]){value_at(list, i)}, 1);
    }
    return made;
}

/* The number that a layer had before the edit. */
static int64_t old_number(int64_t layer, int64_t from, int64_t to)
{
    return to < 0 ? layer + (layer >= from) : layer == to ? from : layer - (layer > to);
}

static struct value layer_numbers(struct pickle *heap, struct value list, int64_t count, int64_t from, int64_t to)
{
    struct value made = value_new_list(heap, NULL, 0);
    for (int64_t layer = 0; layer < count + (to < 0 ? -1 : 1); layer++) {
        for (size_t i = 0; i < value_length(list); i++)
            if (value_int_or(value_at(list, i), -1) == old_number(layer, from, to))
                value_append(heap, made, (struct value[]){value_new_int(heap, layer)}, 1);
    }
    return made;
}

/* Its keys are the layers' numbers, which transformers pads with zeros to one width. */
static struct value by_layer(struct planner *planner, struct value dict, int64_t count, int64_t from, int64_t to)
{
    struct value made = value_new_dict(planner->heap, NULL, 0);
    for (int64_t layer = 0; layer < count + (to < 0 ? -1 : 1); layer++) {
        for (size_t i = 0; i < value_length(dict); i++) {
            const char *key = value_string(value_key(dict, i));
            if (!key || strtoll(key, NULL, 10) != old_number(layer, from, to))
                continue;
            key = arena_format(planner->arena, "%0*" PRId64, *key == '0' ? (int)strnlen(key, 9) : 1, layer);
            value_append(planner->heap, made, (struct value[]){value_new_string(planner->heap, key), value_at(dict, i)},
                         2);
        }
    }
    return made;
}

static struct value per_letter(struct planner *planner, const char *letters, int64_t count, int64_t from, int64_t to)
{
    char *made = arena_alloc(planner->arena, (size_t)count + 2, 1);
    for (int64_t layer = 0; layer < count + (to < 0 ? -1 : 1); layer++)
        made[layer] = letters[old_number(layer, from, to)];
    return value_new_string(planner->heap, made);
}

/* The new value of a key that is known to follow the layers, or else an absent one. */
static struct value followed(struct planner *planner, const char *key, struct value old, int64_t count, int64_t from,
                             int64_t to)
{
    const char *letters = text_is(key, "hybrid_override_pattern") ? value_string(old) : NULL;
    int64_t number = value_int_or(old, 0), step = to < 0 ? -1 : 1;
    if (value_is_sequence(old) && text_matches_any(key, LAYER_NUMBERS))
        return layer_numbers(planner->heap, old, count, from, to);
    if (value_is_sequence(old) && (int64_t)value_length(old) == count && text_matches_any(key, PER_LAYER))
        return per_layer(planner->heap, old, from, to);
    if (value_is_dict(old) && text_is(key, "per_layer_config"))
        return by_layer(planner, old, count, from, to);
    if (letters && (int64_t)strlen(letters) == count)
        return per_letter(planner, letters, count, from, to);
    if (!text_matches_any(key, FIRST_LAYERS) || number > count)
        return (struct value){0};
    if (from < number && to <= number)
        return value_new_int(planner->heap, number + step);
    return from >= number && (to < 0 || to >= number) ? old : (struct value){0};
}

static bool lists_layers(struct value key, struct value value)
{
    return value_is_sequence(value) && value_length(value) && value_string(key) &&
           text_matches_any(value_string(key), ABOUT_LAYERS);
}

/* Whether a member that is not followed may make a layer's work depend on its number. */
static bool goes_by_number(struct value config, size_t member, int64_t count)
{
    enum { TOO_LONG_FOR_CHANCE = 5 };
    const char *key = value_string(value_key(config, member));
    struct value value = value_at(config, member);
    int64_t number = value_int_or(value, 0);
    bool is_spelt_out = value_is_sequence(value_get(config, "layer_types"));
    bool is_on = number > 1 || value_is_true(value) || value_string(value);
    if (value_is_sequence(value))
        return lists_layers(value_key(config, member), value) ||
               (count >= TOO_LONG_FOR_CHANCE && (int64_t)value_length(value) == count);
    for (size_t i = 0; i < value_length(value) && text_has_suffix(key, "attn_config"); i++)
        if (lists_layers(value_key(value, i), value_at(value, i)))
            return true;
    if (text_is(key, "model_type"))
        return !is_spelt_out && value_string(value) && text_matches_any(value_string(value), ALTERNATING_FAMILIES);
    if (text_matches_any(key, FIRST_LAYERS) ||
        text_matches_any(key, LIST("num_kv_shared_layers", "moe_layer_start_index")))
        return number > 0 && number <= count;
    return is_on && (text_matches_any(key, BY_NUMBER) || text_is(key, "hybrid_override_pattern") ||
                     (!is_spelt_out && text_matches_any(key, TYPE_BY_NUMBER)));
}

static void follow_layer_keys(struct planner *planner, const char *section, int64_t count, int64_t from, int64_t to)
{
    struct value config = section_of(planner->config, section);
    for (size_t i = 0; i < value_length(config); i++) {
        const char *key = value_string(value_key(config, i));
        if (!key || text_matches_any(key, NOT_ABOUT_LAYERS))
            continue;
        struct value old = value_at(config, i), now = followed(planner, key, old, count, from, to);
        if (value_is_set(now) && !value_equal(old, now))
            config_set(planner, section, key, now);
        else if (!value_is_set(now) && goes_by_number(config, i, count))
            planner_note(planner, "%s has %s %.60s, so a layer that has a new number may now work differently",
                         config_name(planner), key, planner_json(planner, old));
    }
}

/* Unlike a size, a count that is the new one already proves nothing, since the files may have further layers. */
static bool follow_count(struct planner *planner, const char *section, const char *const *keys, int64_t old, int64_t to)
{
    bool states_it = false;
    for (const char *const *key = keys; *key; key++)
        states_it |= value_int_or(value_get(section_of(planner->config, section), *key), -1) == old;
    return states_it && follow_number(planner, section, keys, old, old + (to < 0 ? -1 : 1));
}

/* How many of the layers come after those that `num_hidden_layers` counts. */
static int64_t extra_layers(struct value config, int64_t count)
{
    int64_t extra = value_int_or(value_get(config, EXTRA_COUNTS[0]), 0);
    return extra > 0 && extra < count && value_int_or(value_get(config, LAYER_COUNTS[0]), 0) == count - extra ? extra
                                                                                                              : 0;
}

void config_follow_layers(struct planner *planner, const char *stack, int64_t count, int64_t from, int64_t to)
{
    const char *section = section_for(planner->config, stack);
    int64_t extra = extra_layers(section_of(planner->config, section), count), ordinary = count - extra;
    bool states_it = false, has_own_key = false;
    if (!has_config(planner))
        return;
    if (from >= ordinary && (to < 0 || to >= ordinary) && follow_count(planner, section, EXTRA_COUNTS, extra, to))
        return;
    count = from < ordinary && to <= ordinary ? ordinary : count;
    for (const char *const *key = DECODER_COUNTS; strstr(stack, "decoder") && *key; key++)
        has_own_key |= value_is_set(value_get(section_of(planner->config, section), *key));
    if (has_own_key || strstr(stack, "encoder"))
        states_it = follow_count(planner, section, has_own_key ? DECODER_COUNTS : ENCODER_COUNTS, count, to);
    if (!has_own_key)
        states_it |= follow_count(planner, section, LAYER_COUNTS, count, to);
    if (states_it)
        follow_layer_keys(planner, section, count, from, to);
    else
        planner_note(planner,
                     "%s %s leaves %s as it is, since no known key states the %" PRId64 " layers of %s; --set "
                     "%s/KEY=FILE changes one",
                     planner->request->option, planner->request->argument, config_name(planner), count, stack,
                     config_name(planner));
}

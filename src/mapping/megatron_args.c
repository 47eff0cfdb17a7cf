/* What Megatron's arguments say in the terms of a config.json. The options that no such config can express are refused
 * by the `require` lines of megatron.map. */
#include <math.h>

#include "base/checked.h"
#include "codec/pickle_json.h"
#include "mapping/passes.h"
#include "model/architecture.h"

enum { MOST_LAYERS = 1 << 16 };

/* The first row whose options are all on counts. */
static const struct family_row {
    const char *options[2];
    const char *model_type, *class, *experts_key;
} FAMILY_ROWS[] = {
    {{"num_experts", "multi_latent_attention"}, "deepseek_v3", "DeepseekV3ForCausalLM", "n_routed_experts"},
    {{"num_experts", "qk_layernorm"}, "qwen3_moe", "Qwen3MoeForCausalLM", "num_experts"},
    {{"num_experts"}, "mixtral", "MixtralForCausalLM", "num_local_experts"},
    {{"qk_layernorm"}, "qwen3", "Qwen3ForCausalLM"},
    {{"add_bias_linear"}, "llama", "LlamaForCausalLM"},
    {{"add_qkv_bias"}, "qwen2", "Qwen2ForCausalLM"},
    {{"window_size"}, "mistral", "MistralForCausalLM"},
    {{NULL}, "llama", "LlamaForCausalLM"},
};

/* A key of config.json takes the first of its options that is set. */
static const struct {
    const char *key, *options[2];
} COPIED[] = {
    {"vocab_size", {"vocab_size", "padded_vocab_size"}},
    {"hidden_size", {"hidden_size"}},
    {"intermediate_size", {"ffn_hidden_size"}},
    {"num_hidden_layers", {"num_layers"}},
    {"num_attention_heads", {"num_attention_heads"}},
    {"num_key_value_heads", {"num_query_groups", "num_attention_heads"}},
    {"head_dim", {"kv_channels"}},
    {"max_position_embeddings", {"max_position_embeddings", "seq_length"}},
    {"rms_norm_eps", {"layernorm_epsilon", "norm_epsilon"}},
    {"attention_dropout", {"attention_dropout"}},
};

/* DeepSeek-V3 has these too, and its classes would put a default in place of one that is absent. */
static const struct {
    const char *key, *option, *otherwise;
} OF_DEEPSEEK[] = {
    {"q_lora_rank", "q_lora_rank", "null"},
    {"kv_lora_rank", "kv_lora_rank", "null"},
    {"qk_nope_head_dim", "qk_head_dim", "null"},
    {"qk_rope_head_dim", "qk_pos_emb_head_dim", "null"},
    {"head_dim", "qk_pos_emb_head_dim", "null"},
    {"v_head_dim", "v_head_dim", "null"},
    {"num_key_value_heads", "num_attention_heads", "null"},
    {"n_group", "moe_router_num_groups", "1"},
    {"topk_group", "moe_router_group_topk", "1"},
    {"routed_scaling_factor", "moe_router_topk_scaling_factor", "1.0"},
    {"num_nextn_predict_layers", "mtp_num_layers", "0"},
};

const json_t *args_of(const struct model *model, struct arena *arena)
{
    const struct entry *entry = model ? model_find(model->saved, "extra/args") : NULL;
    struct value args = !entry                        ? (struct value){0}
                        : value_is_dict(entry->value) ? entry->value
                                                      : value_state(entry->value);
    if (!value_is_set(value_get(args, "num_attention_heads")) || !value_is_set(value_get(args, "num_layers")))
        return NULL;
    json_t *object = json_keep(arena, json_object());
    for (size_t i = 0; i < value_length(args); i++)
        if (value_string(value_key(args, i)))
            json_object_set_new(object, value_string(value_key(args, i)), value_to_json(value_at(args, i)));
    return object;
}

/* NULL if it is absent, None or False. */
static json_t *option(const json_t *args, const char *name)
{
    json_t *value = name ? json_object_get(args, name) : NULL;
    return json_is_null(value) || json_is_false(value) ? NULL : value;
}

static json_t *either(const json_t *args, const char *first, const char *second)
{
    return option(args, first) ? option(args, first) : option(args, second);
}

static const struct family_row *family_row_of(const json_t *args)
{
    const struct family_row *row = FAMILY_ROWS;
    while (row->options[0] && !(option(args, row->options[0]) && (!row->options[1] || option(args, row->options[1]))))
        row++;
    return row;
}

static double option_or(const json_t *args, const char *name, double otherwise)
{
    return option(args, name) ? json_number_value(option(args, name)) : otherwise;
}

static json_int_t length_or(const json_t *args, const char *name, json_int_t otherwise)
{
    return json_is_integer(option(args, name)) ? json_integer_value(option(args, name)) : otherwise;
}

static void describe_rope(const json_t *args, json_t *config)
{
    const json_t *stretch = option(args, "rotary_seq_len_interpolation_factor");
    json_object_set_new(config, "rope_theta", json_real(option_or(args, "rotary_base", 10000)));
    if (option(args, "use_rope_scaling")) /* Only Megatron-Bridge can have other numbers than Llama 3.1's. */
        json_object_set_new(config, "rope_scaling",
                            json_pack("{s:s,s:f,s:f,s:f,s:I}", "rope_type", "llama3", "factor",
                                      option_or(args, "rope_scaling_factor", 8), "low_freq_factor",
                                      option_or(args, "low_freq_factor", 1), "high_freq_factor",
                                      option_or(args, "high_freq_factor", 4), "original_max_position_embeddings",
                                      length_or(args, "old_context_len", 8192)));
    else if (stretch)
        json_object_set_new(config, "rope_scaling",
                            json_pack("{s:s,s:f}", "rope_type", "linear", "factor", json_number_value(stretch)));
}

/* `moe_layer_freq` is a list with a 1 for each layer of experts, or the distance from one such layer to the next. */
static json_t *dense_layers(const json_t *args)
{
    const json_t *frequency = option(args, "moe_layer_freq");
    json_t *layers = json_array();
    for (json_int_t i = 0; i < min_i64(json_integer_value(option(args, "num_layers")), MOST_LAYERS); i++)
        if (json_is_array(frequency) ? !json_integer_value(json_array_get(frequency, (size_t)i))
                                     : i % max_i64(json_integer_value(frequency), 1))
            json_array_append_new(layers, json_integer(i));
    return layers;
}

static json_int_t count_of(const json_t *args, const char *name)
{
    return json_integer_value(option(args, name));
}

static json_int_t expert_width(const json_t *args)
{
    return max_i64(json_integer_value(either(args, "moe_ffn_hidden_size", "ffn_hidden_size")), 1);
}

/* Latent attention has YaRN unless the arguments say otherwise, and Megatron-LM fixes three of its numbers. */
static void describe_deepseek(const json_t *args, json_t *config)
{
    json_t *dense = dense_layers(args);
    double factor = json_number_value(option(args, "rotary_scaling_factor"));
    for (size_t i = 0; i < COUNT_OF(OF_DEEPSEEK); i++) {
        json_t *value = option(args, OF_DEEPSEEK[i].option);
        json_object_set_new(config, OF_DEEPSEEK[i].key,
                            value ? json_incref(value) : json_from_text(OF_DEEPSEEK[i].otherwise));
    }
    json_object_set_new(config, "moe_intermediate_size", json_integer(expert_width(args)));
    json_object_set_new(config, "n_shared_experts",
                        json_integer(count_of(args, "moe_shared_expert_intermediate_size") / expert_width(args)));
    json_object_set_new(config, "first_k_dense_replace", json_integer((json_int_t)json_array_size(dense)));
    json_object_set_new(config, "norm_topk_prob", json_boolean(count_of(args, "moe_router_topk") > 1));
    json_object_del(config, "rope_scaling");
    if (factor > 1 && !text_is(json_get_text(args, "rope_type"), "rope"))
        json_object_set_new(config, "rope_scaling",
                            json_pack("{s:s,s:f,s:f,s:f,s:f,s:f,s:I}", "type", "yarn", "factor", factor, "mscale",
                                      json_number_value(option(args, "mscale")), "mscale_all_dim",
                                      json_number_value(option(args, "mscale_all_dim")), "beta_fast",
                                      option_or(args, "beta_fast", 32), "beta_slow", option_or(args, "beta_slow", 1),
                                      "original_max_position_embeddings",
                                      length_or(args, "original_max_position_embeddings", 4096)));
    json_decref(dense);
}

/* Gives the option whose value no config of DeepSeek-V3 can express, or NULL. */
static const char *unlike_deepseek(const json_t *args)
{
    json_t *dense = dense_layers(args);
    size_t count = json_array_size(dense);
    bool dense_come_first = !count || json_integer_value(json_array_get(dense, count - 1)) == (json_int_t)count - 1;
    json_int_t groups = count_of(args, "moe_router_group_topk");
    double scale = json_number_value(option(args, "mscale")),
           of_all = json_number_value(option(args, "mscale_all_dim"));
    bool is_stretched = json_number_value(option(args, "rotary_scaling_factor")) > 1;
    json_decref(dense);
    if (!dense_come_first)
        return "moe_layer_freq";
    if (count_of(args, "moe_shared_expert_intermediate_size") % expert_width(args))
        return "moe_shared_expert_intermediate_size";
    /* transformers scores a group by its two best experts, and Megatron by as many as it takes from each. */
    if (groups > 0 && groups < count_of(args, "moe_router_num_groups") &&
        count_of(args, "moe_router_topk") / groups != 2)
        return "moe_router_group_topk";
    if (is_stretched && text_is(json_get_text(args, "rope_type"), "rope"))
        return of_all != 0 ? "mscale_all_dim" : NULL;
    return is_stretched && (scale == 0 || (of_all == 0 && scale != 1)) ? "mscale" : NULL;
}

static bool is_deepseek(const struct family_row *row)
{
    return text_is(row->model_type, "deepseek_v3");
}

static void describe_experts(const json_t *args, const struct family_row *row, json_t *config)
{
    bool has_dense_size = text_is(row->model_type, "qwen3_moe");
    json_object_set(config, row->experts_key, option(args, "num_experts"));
    json_object_set(config, "num_experts_per_tok", option(args, "moe_router_topk"));
    if (is_deepseek(row)) {
        describe_deepseek(args, config);
        return;
    }
    json_object_set(config, has_dense_size ? "moe_intermediate_size" : "intermediate_size",
                    either(args, "moe_ffn_hidden_size", "ffn_hidden_size"));
    if (!has_dense_size)
        return;
    json_object_set_new(config, "norm_topk_prob", json_boolean(!option(args, "moe_router_pre_softmax")));
    json_object_set_new(config, "mlp_only_layers", dense_layers(args));
}

static json_t *make_config(const json_t *args)
{
    const struct family_row *row = family_row_of(args);
    const json_t *window = json_array_get(option(args, "window_size"), 0);
    json_t *config =
        json_pack("{s:[s],s:s,s:s,s:b}", "architectures", row->class, "model_type", row->model_type, "hidden_act",
                  "silu", "tie_word_embeddings", !option(args, "untie_embeddings_and_output_weights"));
    for (size_t i = 0; i < COUNT_OF(COPIED); i++)
        json_object_set(config, COPIED[i].key, either(args, COPIED[i].options[0], COPIED[i].options[1]));
    if (json_is_false(json_object_get(args, "group_query_attention"))) /* num_query_groups is then 1, and unused. */
        json_object_set(config, "num_key_value_heads", option(args, "num_attention_heads"));
    if (json_integer_value(option(args, "vocab_extra_ids")))
        json_object_set(config, "vocab_size", option(args, "padded_vocab_size"));
    if (option(args, "add_bias_linear")) {
        json_object_set_new(config, "attention_bias", json_true());
        json_object_set_new(config, "mlp_bias", json_true());
    }
    /* Megatron counts the tokens before the current one, and transformers counts that one too. */
    if (json_integer_value(window) > 0 && json_integer_value(window) < INT32_MAX)
        json_object_set_new(config, "sliding_window", json_integer(json_integer_value(window) + 1));
    else if (text_is(row->model_type, "mistral")) /* Its class would put 4096 in place of a key that is absent. */
        json_object_set_new(config, "sliding_window", json_null());
    describe_rope(args, config);
    if (row->experts_key)
        describe_experts(args, row, config);
    return config;
}

const json_t *args_to_config(const json_t *args, const struct model *model, struct arena *arena)
{
    json_t *config = json_keep(arena, make_config(args));
    model_each_param (param, model)
        if (param->weight && param->shape->ndim > 1 && !json_object_get(config, "torch_dtype"))
            json_object_set_new(config, "torch_dtype", json_string(dtype_name(param->weight->tensor->dtype)));
    return config;
}

/* The facts that two configs of one model agree on, however they are spelt. NaN stands for a fact that is not known. */

static double number_at(const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    return json_is_number(value) ? json_number_value(value) : json_is_boolean(value) ? json_is_true(value) : NAN;
}

static double groups_of(const json_t *config, const char *key)
{
    return number_at(config, option(config, key) ? key : "num_attention_heads");
}

static double head_of(const json_t *config, const char *key)
{
    if (option(config, "qk_rope_head_dim")) /* Latent attention has other keys for its widths. */
        return number_at(config, "qk_rope_head_dim");
    return option(config, key) ? number_at(config, key)
                               : number_at(config, "hidden_size") / number_at(config, "num_attention_heads");
}

static double ties_of(const json_t *config, const char *key)
{
    (void)key;
    return architecture_ties(config);
}

static double rope_base_of(const json_t *config, const char *key)
{
    return number_at(option(config, key) ? config : option(config, "rope_parameters"), key);
}

static double rope_factor_of(const json_t *config, const char *key)
{
    double factor = number_at(either(config, key, "rope_parameters"), "factor");
    return isnan(factor) ? 1 : factor;
}

static double rope_number_of(const json_t *config, const char *key)
{
    return number_at(either(config, "rope_scaling", "rope_parameters"), key);
}

static const char *rope_type_of(const json_t *config)
{
    const char *type =
        json_string_value(either(either(config, "rope_scaling", "rope_parameters"), "rope_type", "type"));
    return type && rope_factor_of(config, "rope_scaling") != 1 ? type : "default";
}

static double window_of(const json_t *config, const char *key)
{
    return option(config, key) && !json_is_false(json_object_get(config, "use_sliding_window")) ? number_at(config, key)
                                                                                                : INFINITY;
}

static const struct {
    const char *key;
    double (*find)(const json_t *config, const char *key);
    bool moves_tensors;
} COMPARED[] = {
    {"num_attention_heads", number_at, true},
    {"num_key_value_heads", groups_of, true},
    {"head_dim", head_of, true},
    {"hidden_size", number_at},
    {"num_hidden_layers", number_at},
    {"tie_word_embeddings", ties_of},
    {"rms_norm_eps", number_at},
    {"rope_theta", rope_base_of},
    {"rope_scaling", rope_factor_of},
    {"low_freq_factor", rope_number_of},
    {"high_freq_factor", rope_number_of},
    {"original_max_position_embeddings", rope_number_of},
    {"beta_fast", rope_number_of},
    {"beta_slow", rope_number_of},
    {"mscale", rope_number_of},
    {"mscale_all_dim", rope_number_of},
    {"sliding_window", window_of},
    {"num_experts_per_tok", number_at},
    {"norm_topk_prob", number_at},
    {"routed_scaling_factor", number_at},
    {"n_group", number_at},
    {"topk_group", number_at},
};

int args_check_config(const json_t *args, const json_t *config, bool only_layout, struct error *err)
{
    const char *odd = is_deepseek(family_row_of(args)) && !only_layout ? unlike_deepseek(args) : NULL;
    if (odd)
        return fail(err, EINVAL, "no config.json of DeepSeek-V3 computes what Megatron does with its %s", odd);
    if (!only_layout && option(args, "use_rope_scaling") && option(args, "rotary_seq_len_interpolation_factor"))
        return fail(err, EINVAL, "no config.json has both use_rope_scaling and rotary_seq_len_interpolation_factor");
    json_t *trained = make_config(args);
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < COUNT_OF(COMPARED); i++) {
        double given = COMPARED[i].find(config, COMPARED[i].key), saved = COMPARED[i].find(trained, COMPARED[i].key);
        bool is_never_felt = COMPARED[i].find == window_of && fmin(given, saved) >= number_at(args, "seq_length");
        if (!isnan(given) && !isnan(saved) && given != saved && !is_never_felt &&
            (COMPARED[i].moves_tensors || !only_layout))
            rc = fail(err, EINVAL, "config.json has %g for %s, where Megatron's arguments give %g", given,
                      COMPARED[i].key, saved);
    }
    if (rc == 0 && !only_layout && !text_is(rope_type_of(config), rope_type_of(trained)))
        rc = fail(err, EINVAL, "config.json has the rope_type %s, where Megatron's arguments give %s",
                  rope_type_of(config), rope_type_of(trained));
    json_decref(trained);
    return rc;
}

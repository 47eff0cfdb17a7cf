/* Megatron's arguments: those that the user says the new job has, and those that the model needs. */
#include <math.h>
#include <stdlib.h>

#include "base/checked.h"
#include "codec/pickle_json.h"
#include "export/megatron.h"

/* The flags that are not named after the argument that they set. Older releases have the first two as arguments. */
static const struct {
    const char *flag, *name;
    bool negates;
} SPELLINGS[] = {
    {"norm_epsilon", "layernorm_epsilon", false},
    {"apply_layernorm_1p", "layernorm_zero_centered_gamma", false},
    {"disable_bias_linear", "add_bias_linear", true},
    {"no_position_embedding", "add_position_embedding", true},
};

/* With another value of one of these, the same tensors load and compute something else. */
static const char *const OF_THE_FUNCTION[] = {"num_attention_heads",
                                              "position_embedding_type",
                                              "rotary_base",
                                              "rotary_interleaved",
                                              "use_rope_scaling",
                                              "rope_scaling_factor",
                                              "normalization",
                                              "layernorm_epsilon",
                                              "layernorm_zero_centered_gamma",
                                              "swiglu",
                                              "squared_relu",
                                              "window_size",
                                              "moe_router_topk",
                                              "moe_router_pre_softmax",
                                              "moe_router_score_function",
                                              "moe_router_topk_scaling_factor",
                                              "moe_router_num_groups",
                                              "moe_router_group_topk",
                                              NULL};

static const char *const OF_LATENT_ROPE[] = {"rotary_scaling_factor", "mscale", "mscale_all_dim", NULL};

/* So do these, which no config.json gives. A model or a job that does not name one has its usual value. */
static const struct {
    const char *name, *usual;
} VARIANTS[] = {
    {"rotary_percent", "1"},
    {"rotary_seq_len_interpolation_factor", "off"},
    {"no_rope_freq", "off"},
    {"low_freq_factor", "1"},
    {"high_freq_factor", "4"},
    {"old_context_len", "8192"},
    {"original_max_position_embeddings", "4096"},
    {"beta_fast", "32"},
    {"beta_slow", "1"},
    {"softmax_type", "vanilla"},
    {"softmax_scale", "off"},
    {"window_attn_skip_freq", "off"},
    {"qk_l2_norm", "off"},
    {"apply_residual_connection_post_layernorm", "off"},
    {"quick_geglu", "off"},
    {"glu_linear_offset", "0"},
    {"activation_func_clamp_value", "off"},
    {"use_mup", "off"},
    {"moe_apply_probs_on_input", "off"},
    {"moe_mlp_glu_interleave_size", "off"},
    {"moe_shared_expert_glu_interleave_size", "off"},
};

/* The arguments that a config.json has under another key. */
static const struct {
    const char *name, *key;
} OF_CONFIG[] = {
    {"num_layers", "num_hidden_layers"},
    {"hidden_size", "hidden_size"},
    {"ffn_hidden_size", "intermediate_size"},
    {"num_attention_heads", "num_attention_heads"},
    {"max_position_embeddings", "max_position_embeddings"},
    {"layernorm_epsilon", "rms_norm_eps"},
    {"attention_dropout", "attention_dropout"},
    {"vocab_size", "vocab_size"},
    {"moe_router_topk", "num_experts_per_tok"},
    {"moe_router_topk_scaling_factor", "routed_scaling_factor"},
    {"q_lora_rank", "q_lora_rank"},
    {"kv_lora_rank", "kv_lora_rank"},
    {"qk_head_dim", "qk_nope_head_dim"},
    {"qk_pos_emb_head_dim", "qk_rope_head_dim"},
    {"v_head_dim", "v_head_dim"},
};

/* A value as it is typed after its flag. */
static const char *typed(struct arena *arena, struct value value)
{
    struct buffer text = {0};
    double number;
    if (value_number(value, &number) && number == floor(number) && fabs(number) < 0x1p53)
        buffer_int(&text, (int64_t)number);
    else if (value_number(value, &number))
        buffer_double(&text, number);
    else if (value_string(value))
        buffer_puts(&text, value_string(value));
    else if (!value_is_sequence(value))
        buffer_puts(&text, value_is_true(value) ? "on" : "off");
    for (size_t i = 0; value_is_sequence(value) && i < value_length(value); i++)
        buffer_printf(&text, "%s%lld", i ? "," : "", (long long)value_int_or(value_at(value, i), 0));
    const char *kept = arena_strdup(arena, buffer_text(&text));
    buffer_free(&text);
    return kept;
}

static const char *with_letter(struct arena *arena, const char *text, char from, char to)
{
    char *copy = arena_strdup(arena, text);
    for (char *at = copy; (at = strchr(at, from));)
        *at = to;
    return copy;
}

static void add_flag(struct megatron_writer *writer, const char *name, struct value value)
{
    struct arena *arena = &writer->export->arena;
    bool is_switch = value_kind(value) == VALUE_BOOL, is_on = is_switch ? value_is_true(value) : value_is_set(value);
    for (size_t i = 0; i < COUNT_OF(SPELLINGS); i++) {
        if (text_is(name, SPELLINGS[i].name)) {
            name = SPELLINGS[i].flag;
            is_on ^= SPELLINGS[i].negates;
        }
    }
    if (is_on)
        buffer_printf(&writer->flags, " --%s", with_letter(arena, name, '_', '-'));
    if (is_on && !is_switch)
        buffer_printf(&writer->flags, value_kind(value) == VALUE_LIST ? " '[%s]'" : " %s", typed(arena, value));
}

static struct value parse_word(struct pickle *heap, const char *word)
{
    char *end;
    int64_t count;
    double number = strtod(word, &end);
    return text_to_count(word, &count)               ? value_new_int(heap, count)
           : end > word && !*end && isfinite(number) ? value_new_float(heap, number)
                                                     : value_new_string(heap, word);
}

static struct value with_flag(struct pickle *heap, struct value args, const char *name, struct value value)
{
    for (size_t i = 0; i < COUNT_OF(SPELLINGS); i++)
        if (text_is(name, SPELLINGS[i].flag))
            return dict_with(heap, args, SPELLINGS[i].name, SPELLINGS[i].negates ? value_new_bool(heap, false) : value);
    return dict_with(heap, args, name, value);
}

/* The text may be a whole command, as it stands in a script. Only a flag's first value is kept. */
static struct value parse_flags(struct megatron_writer *writer, const char *text)
{
    struct arena *arena = &writer->export->arena;
    struct value args = value_new_dict(writer->heap, NULL, 0);
    const char *name = NULL;
    for (char *rest = arena_strdup(arena, text), *word; (word = strsep(&rest, " \t\r\n\\='\""));) {
        if (text_after(word, "--")) {
            name = with_letter(arena, text_after(word, "--"), '-', '_');
            args = with_flag(writer->heap, args, name, value_new_bool(writer->heap, true));
        } else if (*word && name) {
            args = with_flag(writer->heap, args, name, parse_word(writer->heap, word));
            name = NULL;
        }
    }
    if (*text && !value_length(args))
        report_refusal(writer->report, "--megatron-args has no flag in it, such as --global-batch-size 512");
    return args;
}

/* Megatron's own classes move between its releases, and its loader reads none of the arguments that hold them. */
static struct value plain_members(struct pickle *heap, struct value dict)
{
    struct value plain = value_new_dict(heap, NULL, 0);
    for (size_t i = 0; i < value_length(dict); i++)
        if (value_string(value_key(dict, i)) && !value_reference(value_at(dict, i)) &&
            !value_obstacle(value_at(dict, i), UNPICKLER_WEIGHTS_ONLY))
            dict_add(heap, plain, value_string(value_key(dict, i)), value_at(dict, i));
    return plain;
}

/* The user adds the flags to the command of the run, which knows nothing of what `ckptfs edit` has changed since. */
static void add_edited_flags(struct megatron_writer *writer, struct value of_user)
{
    struct arena *arena = &writer->export->arena;
    struct value saved = megatron_args(writer->source->from->remade_from);
    for (size_t i = 0; i < value_length(writer->given); i++) {
        const char *name = value_string(value_key(writer->given, i));
        struct value value = value_at(writer->given, i);
        size_t length = writer->flags.length;
        /* Megatron derives this one from `num_layers`, and refuses to be given both. */
        if (text_is(name, "encoder_num_layers") || value_kind(value_get(of_user, name)) != VALUE_ABSENT ||
            text_is(typed(arena, value), typed(arena, value_get(saved, name))))
            continue;
        add_flag(writer, name, value);
        if (writer->flags.length == length)
            report_note(writer->report, "needs a job without the flag that sets `%s`, which an edit has changed", name);
    }
}

void megatron_begin_args(struct megatron_writer *writer)
{
    const char *text = writer->export->options->megatron_args;
    struct value of_user = parse_flags(writer, text ? text : "");
    writer->given = plain_members(writer->heap, writer->pattern ? megatron_args(writer->pattern) : (struct value){0});
    for (size_t i = 0; i < value_length(of_user); i++)
        writer->given =
            dict_with(writer->heap, writer->given, value_string(value_key(of_user, i)), value_at(of_user, i));
    writer->args = writer->given;
    if (writer->pattern && writer->pattern == writer->source && writer->source->from->edit_count)
        add_edited_flags(writer, of_user);
}

void megatron_record(struct megatron_writer *writer, const char *name, struct value value)
{
    writer->args = dict_with(writer->heap, writer->args, name, value);
}

static struct value argument(struct value args, const char *name)
{
    for (size_t i = 0; i < COUNT_OF(SPELLINGS) && value_kind(value_get(args, name)) == VALUE_ABSENT; i++)
        if (text_is(name, SPELLINGS[i].name) && !SPELLINGS[i].negates)
            return value_get(args, SPELLINGS[i].flag);
    return value_get(args, name);
}

static void report_other_value(struct megatron_writer *writer, const char *name, const char *needed, const char *given)
{
    if (!text_is(needed, given))
        report_inexact(writer->report, "the source's model needs `%s` %s, and the new job has %s", name, needed, given);
}

static bool job_has(struct megatron_writer *writer, const char *name, struct value value)
{
    struct arena *arena = &writer->export->arena;
    return text_is(typed(arena, argument(writer->given, name)), typed(arena, value));
}

void megatron_need(struct megatron_writer *writer, const char *name, struct value value)
{
    if (value_kind(value_get(writer->given, name)) == VALUE_ABSENT || !job_has(writer, name, value))
        add_flag(writer, name, value);
    megatron_record(writer, name, value);
}

/* The job keeps what it is known to have, unless that changes what the model computes. */
static void describe(struct megatron_writer *writer, const char *name, struct value value)
{
    struct arena *arena = &writer->export->arena;
    struct value given = argument(writer->given, name);
    bool matters = text_matches_any(name, OF_THE_FUNCTION) || text_matches_any(name, OF_LATENT_ROPE);
    if (value_kind(given) == VALUE_ABSENT && !writer->template)
        megatron_need(writer, name, value);
    else if (value_kind(given) != VALUE_ABSENT && matters && !job_has(writer, name, value))
        report_other_value(writer, name, typed(arena, value), typed(arena, given));
    else if (!writer->template && value_string(given))
        megatron_record(writer, name, value); /* The user has typed a list, which Megatron would have parsed. */
}

static void describe_switch(struct megatron_writer *writer, const char *name, bool is_on)
{
    describe(writer, name, value_new_bool(writer->heap, is_on));
}

static void describe_text(struct megatron_writer *writer, const char *name, const char *text)
{
    describe(writer, name, value_new_string(writer->heap, text));
}

static void describe_number(struct megatron_writer *writer, const char *name, double number)
{
    bool is_whole = number == floor(number) && fabs(number) < 0x1p53;
    describe(writer, name,
             is_whole ? value_new_int(writer->heap, (int64_t)number) : value_new_float(writer->heap, number));
}

static bool has_key(const struct megatron_writer *writer, const char *part)
{
    vec_each (weight, &writer->weights)
        if (strstr(weight->key, part))
            return true;
    return false;
}

static bool is_family(struct value config, const char *type)
{
    return text_is(value_string(value_get(config, "model_type")), type);
}

/* The window of all the model's layers, or 0. Mistral has one unless its config says None. Llama and Qwen pass over the
 * key, and Qwen's switch for it is reported by itself. */
static int64_t window_of(struct value config)
{
    static const char *const without[] = {"llama", "qwen[23]*", NULL};
    const char *type = value_string(value_get(config, "model_type"));
    struct value window = value_get(config, "sliding_window");
    if (value_is_set(value_get(config, "use_sliding_window")) || (type && text_matches_any(type, without)))
        return 0;
    return value_int_or(window, value_kind(window) == VALUE_ABSENT && is_family(config, "mistral") ? 4096 : 0);
}

/* Megatron's scaling is Llama 3's, with all but the factor fixed. Its latent attention has YaRN instead. */
static void describe_rope(struct megatron_writer *writer, struct value config, bool is_latent)
{
    struct value rope =
        value_get(config, value_is_set(value_get(config, "rope_scaling")) ? "rope_scaling" : "rope_parameters");
    const char *type = value_string(value_get(rope, value_is_set(value_get(rope, "type")) ? "type" : "rope_type"));
    double length = number_or(rope, "original_max_position_embeddings", 0);
    bool is_llama3 = !is_latent && text_is(type, "llama3") && length == 8192 &&
                     number_or(rope, "low_freq_factor", 0) == 1 && number_or(rope, "high_freq_factor", 0) == 4;
    bool is_yarn = is_latent && text_is(type, "yarn") && length == 4096 && number_or(rope, "beta_fast", 32) == 32 &&
                   number_or(rope, "beta_slow", 1) == 1;
    describe_text(writer, "position_embedding_type", "rope");
    describe_number(
        writer, "rotary_base",
        number_or(rope, "rope_theta", number_or(config, "rope_theta", is_family(config, "mixtral") ? 1e6 : 10000)));
    describe_switch(writer, "rotary_interleaved", false);
    describe_switch(writer, "use_rope_scaling", is_llama3);
    if (is_llama3)
        describe_number(writer, "rope_scaling_factor", number_or(rope, "factor", 1));
    if (is_latent)
        describe_text(writer, "rope_type", is_yarn ? "yarn" : "rope");
    if (is_yarn) {
        describe_number(writer, "rotary_scaling_factor", number_or(rope, "factor", 1));
        describe_number(writer, "mscale", number_or(rope, "mscale", 1));
        describe_number(writer, "mscale_all_dim", number_or(rope, "mscale_all_dim", 0));
    }
    if (type && !text_is(type, "default") && !is_llama3 && !is_yarn)
        report_inexact(writer->report, "no arguments give Megatron the model's scaling of RoPE, of the type `%s`",
                       type);
}

static void describe_attention(struct megatron_writer *writer, struct value config, bool is_latent)
{
    struct pickle *heap = writer->heap;
    double heads = number_or(config, "num_attention_heads", 1),
           groups = number_or(config, "num_key_value_heads", heads);
    int64_t window = window_of(config);
    describe_switch(writer, "multi_latent_attention", is_latent);
    describe_switch(writer, "group_query_attention", groups != heads);
    if (groups != heads)
        describe_number(writer, "num_query_groups", groups);
    if (!is_latent)
        describe_number(writer, "kv_channels",
                        number_or(config, "head_dim", number_or(config, "hidden_size", 0) / heads));
    describe_switch(writer, "add_qkv_bias", has_key(writer, "linear_qkv.bias"));
    describe_switch(writer, "qk_layernorm", is_latent || has_key(writer, "q_layernorm"));
    if (option_is_on(config, "use_sliding_window"))
        report_inexact(writer->report, "only some of the model's layers have a sliding window");
    /* Megatron's window does not count the token itself. */
    bool slides = window > 0;
    struct value sides[] = {value_new_int(heap, slides ? window - 1 : 0), value_new_int(heap, 0)};
    describe(writer, "window_size", slides ? value_new_tuple(heap, sides, 2) : value_new_none(heap));
}

static void describe_experts(struct megatron_writer *writer, struct value config)
{
    struct pickle *heap = writer->heap;
    double width = number_or(config, "moe_intermediate_size", number_or(config, "intermediate_size", 0));
    bool has_bias = has_key(writer, "expert_bias");
    struct value normalizes = value_get(config, "norm_topk_prob"), layers = value_new_list(heap, NULL, 0);
    bool is_normalized = value_is_set(normalizes) ? value_is_true(normalizes) : !is_family(config, "qwen3_moe");
    describe_number(writer, "num_experts",
                    number_or(config, "n_routed_experts",
                              number_or(config, "num_local_experts", number_or(config, "num_experts", 0))));
    describe_number(writer, "moe_ffn_hidden_size", width);
    describe_switch(writer, "moe_router_enable_expert_bias", has_bias);
    if (has_bias)
        describe_text(writer, "moe_router_score_function", "sigmoid");
    else
        describe_switch(writer, "moe_router_pre_softmax", !is_normalized);
    double taken = number_or(config, "num_experts_per_tok", 1), groups = number_or(config, "topk_group", 1);
    if (has_bias && is_normalized != (taken > 1))
        report_inexact(writer->report, "Megatron normalizes the experts' scores just if a token has several, and the "
                                       "model's `norm_topk_prob` says otherwise");
    if (groups < number_or(config, "n_group", 1) && floor(taken / groups) != 2)
        report_inexact(writer->report, "the model scores a group of experts by its best two, and Megatron would not");
    if (number_or(config, "n_group", 1) > 1) {
        describe_number(writer, "moe_router_num_groups", number_or(config, "n_group", 1));
        describe_number(writer, "moe_router_group_topk", groups);
    }
    if (has_key(writer, "shared_experts"))
        describe_number(writer, "moe_shared_expert_intermediate_size",
                        number_or(config, "n_shared_experts", 1) * width);
    for (size_t i = 0; has_key(writer, arena_format(&writer->export->arena, "layers.%zu.", i)); i++) {
        bool routes = has_key(writer, arena_format(&writer->export->arena, "layers.%zu.mlp.router.", i));
        value_append(heap, layers, (struct value[]){value_new_int(heap, routes)}, 1);
    }
    if (value_length(layers))
        describe(writer, "moe_layer_freq", layers);
}

/* Megatron would pad the vocabulary to a multiple of 128 rows for each rank. The rows that it adds are zeros. */
static void describe_vocabulary(struct megatron_writer *writer, double rows)
{
    double ranks = fmax(number_or(writer->given, "tensor_model_parallel_size", 1), 1);
    double padded = number_or(writer->given, "padded_vocab_size", ceil(rows / ranks) * ranks);
    if (writer->template || rows == 0)
        return;
    describe_number(writer, "padded_vocab_size", padded);
    if (padded < rows)
        report_refusal(writer->report, "the vocabulary has %.0f rows, and the new job would load only %.0f", rows,
                       padded);
    if (padded > rows)
        report_note(writer->report,
                    "gets its vocabulary of %.0f rows padded to %.0f, and Megatron's softmax counts those too", rows,
                    padded);
}

static void describe_from_config(struct megatron_writer *writer, struct value config)
{
    const char *activation = value_string(value_get(config, "hidden_act"));
    bool is_latent = has_key(writer, "linear_kv_up_proj");
    double number;
    for (size_t i = 0; i < COUNT_OF(OF_CONFIG); i++)
        if (value_number(value_get(config, OF_CONFIG[i].key), &number))
            describe(writer, OF_CONFIG[i].name, value_get(config, OF_CONFIG[i].key));
    if (activation && !text_is(activation, "silu"))
        report_inexact(writer->report, "the model's activation is %s, and Megatron's --swiglu has silu", activation);
    if (!value_is_set(value_get(config, "rms_norm_eps")))
        describe_number(writer, "layernorm_epsilon", is_family(config, "mixtral") ? 1e-5 : 1e-6);
    describe_switch(writer, "swiglu", true);
    describe_text(writer, "normalization", "RMSNorm");
    describe_switch(writer, "layernorm_zero_centered_gamma", false);
    describe_switch(writer, "add_bias_linear", has_key(writer, "linear_fc2.bias"));
    describe_switch(writer, "untie_embeddings_and_output_weights", has_key(writer, "output_layer"));
    describe_number(writer, "hidden_dropout", 0);
    if (!value_is_set(value_get(config, "attention_dropout")))
        describe_number(writer, "attention_dropout", 0);
    describe_vocabulary(writer, number_or(config, "vocab_size", 0));
    describe_rope(writer, config, is_latent);
    describe_attention(writer, config, is_latent);
    if (has_key(writer, "mlp.router."))
        describe_experts(writer, config);
}

static void describe_each(struct megatron_writer *writer, struct value own, const char *const *names)
{
    for (; *names; names++)
        if (value_kind(argument(own, *names)) != VALUE_ABSENT)
            describe(writer, *names, argument(own, *names));
}

static void compare_variants(struct megatron_writer *writer, struct value own)
{
    struct arena *arena = &writer->export->arena;
    for (size_t i = 0; i < COUNT_OF(VARIANTS); i++) {
        struct value needed = value_get(own, VARIANTS[i].name), given = value_get(writer->given, VARIANTS[i].name);
        report_other_value(writer, VARIANTS[i].name, value_is_set(needed) ? typed(arena, needed) : VARIANTS[i].usual,
                           value_is_set(given) ? typed(arena, given) : VARIANTS[i].usual);
    }
}

void megatron_describe_model(struct megatron_writer *writer)
{
    struct value own = megatron_args(writer->source);
    struct value config = value_is_set(own) ? (struct value){0} : export_config(writer->export);
    describe_each(writer, own, OF_THE_FUNCTION);
    if (option_is_on(own, "multi_latent_attention"))
        describe_each(writer, own, OF_LATENT_ROPE);
    if (value_is_set(own) || value_is_dict(config))
        compare_variants(writer, own);
    if (value_is_dict(config))
        describe_from_config(writer, config);
    if (!value_is_set(value_get(writer->args, "num_layers")) || !value_is_set(value_get(writer->args, "hidden_size")) ||
        !value_is_set(value_get(writer->args, "num_attention_heads")))
        report_refusal(writer->report, "nothing tells the model's layers, width and heads, which Megatron checks; name "
                                       "a folder that has the model's config.json with --hf-assets");
}

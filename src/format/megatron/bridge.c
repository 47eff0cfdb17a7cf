/* Megatron-Bridge saves no `args`. Its run_config.yaml has a section for each of its dataclasses, whose fields mostly
 * have the names of Megatron-LM's arguments. This makes one dict of them, under those names. */
#include "base/checked.h"
#include "codec/yaml.h"
#include "format/megatron/megatron.h"

enum { LARGEST_CONFIG = 1 << 20, LONGEST_LIST = 1 << 10 };

/* Where two sections have a field, the earlier counts. Newer releases keep most of the model's under `transformer`. */
static const char *const SECTIONS[][2] = {
    {"model"}, {"model", "transformer"}, {"train"}, {"optimizer"}, {"scheduler"}, {"ddp"}, {"checkpoint"}, {"rng"},
};

static const struct {
    const char *field, *argument;
} RENAMED[] = {
    {"num_moe_experts", "num_experts"},
    {"num_layers_in_first_pipeline_stage", "decoder_first_pipeline_num_layers"},
    {"num_layers_in_last_pipeline_stage", "decoder_last_pipeline_num_layers"},
    {"rope_scaling", "use_rope_scaling"},
    {"seq_len_interpolation_factor", "rotary_seq_len_interpolation_factor"},
    {"fp8_param", "fp8_param_gather"},
    {"bucket_size", "ddp_bucket_size"},
    {"num_buckets", "ddp_num_buckets"},
};

/* Megatron-LM has a switch for each activation. */
static const struct {
    const char *argument, *function;
    bool is_gated;
} ACTIVATIONS[] = {{"swiglu", "silu", true}, {"quick_geglu", "quick_gelu", true}, {"squared_relu", "squared_relu"}};

struct arguments {
    struct pickle *heap;
    struct value dict;
    struct map names;
};

static void add_argument(struct arguments *arguments, const char *name, struct value value)
{
    if (!value.ref || map_get(&arguments->names, name))
        return;
    map_put(&arguments->names, name, name);
    value_append(arguments->heap, arguments->dict, (struct value[]){value_new_string(arguments->heap, name), value}, 2);
}

static bool is_container(struct value value)
{
    return value_is_dict(value) || value_is_sequence(value);
}

/* A function, a dtype or a member of an enum is saved as a dict that names it. Only flat values are kept, so that
 * aliases cannot make a small file into a vast value. */
static struct value flat_value(struct pickle *heap, struct value value)
{
    struct value name = value_get(value, value_get(value, "_name_").ref ? "_name_" : "_target_");
    bool is_flat = !value_is_dict(value) && value_length(value) <= LONGEST_LIST;
    for (size_t i = 0; is_flat && i < value_length(value); i++)
        is_flat = !is_container(value_at(value, i));
    return value_string(name) ? name : is_flat ? value : value_new_string(heap, "(see run_config.yaml)");
}

static void add_section(struct arguments *arguments, struct value section)
{
    for (size_t i = 0; value_is_dict(section) && i < value_length(section); i++) {
        const char *name = value_string(value_key(section, i));
        for (size_t r = 0; r < COUNT_OF(RENAMED); r++)
            name = text_is(name, RENAMED[r].field) ? RENAMED[r].argument : name;
        if (name && *name != '_')
            add_argument(arguments, name, flat_value(arguments->heap, value_at(section, i)));
    }
}

/* Early releases scale the RoPE of Llama 3.1 by themselves, and leave Megatron's switch for that off. */
static void add_own_scaling(struct arguments *arguments, struct value model)
{
    if (!value_is_set(value_get(model, "old_context_len")) || !value_is_set(value_get(model, "scale_factor")))
        return;
    add_argument(arguments, "use_rope_scaling", value_new_bool(arguments->heap, true));
    add_argument(arguments, "rope_scaling_factor", flat_value(arguments->heap, value_get(model, "scale_factor")));
}

static void add_derived(struct arguments *arguments, const struct item *weights)
{
    struct pickle *heap = arguments->heap;
    struct value dict = arguments->dict, shares = value_get(dict, "share_embeddings_and_output_weights");
    struct value groups = value_get(dict, "num_query_groups");
    const char *activation = value_string(value_get(dict, "activation_func"));
    for (size_t i = 0; activation && i < COUNT_OF(ACTIVATIONS); i++)
        add_argument(
            arguments, ACTIVATIONS[i].argument,
            value_new_bool(heap, text_is(text_last(activation, '.'), ACTIVATIONS[i].function) &&
                                     value_is_true(value_get(dict, "gated_linear_unit")) == ACTIVATIONS[i].is_gated));
    if (value_is_set(shares))
        add_argument(arguments, "untie_embeddings_and_output_weights", value_new_bool(heap, !value_is_true(shares)));
    add_argument(
        arguments, "group_query_attention",
        value_new_bool(heap, value_is_set(groups) && !value_equal(groups, value_get(dict, "num_attention_heads"))));
    add_argument(arguments, "max_position_embeddings", value_get(dict, "seq_length"));
    item_each (item, weights)
        if (item->tensor && item->tensor->shape.ndim == 2 && text_has_suffix(item->name, "word_embeddings.weight"))
            add_argument(arguments, "padded_vocab_size", value_new_int(heap, item->tensor->shape.dim[0]));
}

static struct value read_config(struct saved *saved, const char *name, struct error *err)
{
    struct window window = window_whole(fileset_add(saved->files, "", name));
    struct buffer text = {0};
    struct value config = {0};
    if (window.length > LARGEST_CONFIG)
        error_set_file(err, EINVAL, name, "is larger than any configuration");
    else if (window_read_text(window, &text, err) == 0)
        config = yaml_read(saved->values, buffer_text(&text), text.length, name, err);
    buffer_free(&text);
    if (!config.ref || value_is_dict(value_get(config, "model")))
        return config;
    error_set_file(err, EINVAL, name, "has no section `model`");
    return (struct value){0};
}

void bridge_show_args(struct megatron *megatron, const struct item *weights, const struct item *train_state)
{
    static const char *const counters[] = {"consumed_train_samples", "skipped_train_samples", "consumed_valid_samples"};
    struct saved *saved = megatron->saved;
    const char *name = listing_find(fileset_list(saved->files, ""), "run_config.yaml");
    struct error err;
    if (!name || saved_find(saved, megatron->root, "args"))
        return;
    struct value config = read_config(saved, name, &err);
    if (!config.ref) {
        error_append(&err, ", so there is no extra/args; restore it from a copy");
        problems_add_error(saved->problems, PROBLEM_NOTE, &err);
        return;
    }
    struct arguments arguments = {.heap = saved->values, .dict = value_new_dict(saved->values, NULL, 0)};
    add_own_scaling(&arguments, value_get(config, "model"));
    for (size_t i = 0; i < COUNT_OF(SECTIONS); i++) {
        struct value section = value_get(config, SECTIONS[i][0]);
        add_section(&arguments, SECTIONS[i][1] ? value_get(section, SECTIONS[i][1]) : section);
    }
    add_derived(&arguments, weights);
    for (size_t i = 0; i < COUNT_OF(counters); i++)
        add_argument(&arguments, counters[i], megatron_value(saved, train_state, counters[i]));
    map_free(&arguments.names);
    megatron->args = saved_child(saved, megatron->root, "args")->value = arguments.dict;
}

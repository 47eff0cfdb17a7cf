/* What adapter_config.json says, read as PEFT reads it. */
#include <math.h>

#include "base/checked.h"
#include "base/patterns.h"
#include "merge/adapter.h"

static const char CONFIG[] = "adapter_config.json";

/* With one of these switched on, the merged weight is not W + scale * B @ A. */
static const struct {
    const char *key, *name;
} VARIANTS[] = {
    {"use_dora", "DoRA"},
    {"use_qalora", "QA-LoRA"},
    {"use_bdlora", "BD-LoRA"},
    {"alora_invocation_tokens", "Activated LoRA"},
    {"arrow_config", "Arrow"},
    {"kasa_config", "KaSA"},
    {"monteclora_config", "MonteCLoRA"},
    {"layer_replication", "LoRA with replicated layers"},
    {"target_parameters", "LoRA on bare parameters"},
    {"trainable_token_indices", "LoRA with trainable tokens"},
    {"megatron_config", "LoRA on Megatron's layers"},
};

/* The keys that are followed here, and those that change only how an adapter is made or trained. */
static const char *const KNOWN_KEYS[] = {
    "alpha_pattern",         "astra_config",      "auto_mapping",    "corda_config",
    "ensure_weight_tying",   "eva_config",        "exclude_modules", "fan_in_fan_out",
    "inference_mode",        "init_lora_weights", "layers_pattern",  "layers_to_transform",
    "loftq_config",          "lora_bias",         "lora_ga_config",  "modules_to_save",
    "modules_to_tie",        "rank_pattern",      "runtime_config",  "target_modules",
    "target_modules_to_tie", "use_rslora",        "velora_config",   NULL,
};
/* Likewise, those that hold a number or a text. */
static const char *const KNOWN_SETTINGS[] = {"r",
                                             "lora_alpha",
                                             "lora_dropout",
                                             "bias",
                                             "peft_type",
                                             "peft_version",
                                             "task_type",
                                             "revision",
                                             "base_model_name_or_path",
                                             "megatron_core",
                                             "qalora_group_size",
                                             NULL};

/* The other ways to initialize an adapter also change the base model's weights, when it is made and when it is loaded.
 */
static const char *const PLAIN_INITS[] = {"gaussian", "eva", "orthogonal", "mica", "nora", NULL};

/* The heads that PEFT saves for these tasks, whether or not the config lists them. */
static const char *const TASKS_WITH_HEADS[] = {"SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", NULL};
static const char *const HEADS[] = {"classifier", "score", "qa_outputs"};

static bool is_switched_on(struct value value)
{
    return value_kind(value) == VALUE_BOOL ? value_is_true(value) : value_length(value) > 0;
}

static bool is_number_or_text(struct value value)
{
    return value_kind(value) == VALUE_INT || value_kind(value) == VALUE_FLOAT || value_string(value);
}

/* Python would take the text "false" for true. */
static int check_flags(const struct adapter *adapter, struct error *err)
{
    static const char *const flags[] = {"use_rslora", "fan_in_fan_out", "ensure_weight_tying"};
    for (size_t i = 0; i < COUNT_OF(flags); i++) {
        struct value flag = value_get(adapter->config, flags[i]);
        if (value_is_set(flag) && value_kind(flag) != VALUE_BOOL)
            return fail(err, EINVAL, "%s: %s must have true or false for %s", adapter->path, CONFIG, flags[i]);
    }
    return 0;
}

/* Trainers leave settings of their own there, such as rates. A value does not show whether it is switched on. */
static void note_unknown_settings(struct merging *merging, const struct adapter *adapter)
{
    for (size_t i = 0; i < value_length(adapter->config); i++) {
        const char *key = value_string(value_key(adapter->config, i));
        if (key && is_number_or_text(value_at(adapter->config, i)) && !text_matches_any(key, KNOWN_KEYS) &&
            !text_matches_any(key, KNOWN_SETTINGS))
            problems_add(merging->problems, PROBLEM_NOTE, "%s sets %s, which is not known and is ignored", CONFIG, key);
    }
}

static int check_kind(const struct adapter *adapter, struct error *err)
{
    const char *type = value_string(value_get(adapter->config, "peft_type"));
    if (!text_is(type, "LORA"))
        return fail(err, EINVAL,
                    "%s: is an adapter of the kind %s, and only LORA can be merged; PEFT merges the others",
                    adapter->path, type ? type : "that peft_type should name");
    for (size_t i = 0; i < COUNT_OF(VARIANTS); i++)
        if (is_switched_on(value_get(adapter->config, VARIANTS[i].key)))
            return fail(err, EINVAL, "%s: is %s (%s), and only plain LoRA and rsLoRA can be merged; use PEFT for it",
                        adapter->path, VARIANTS[i].name, VARIANTS[i].key);
    return 0;
}

static int check_doubts(const struct adapter *adapter, struct error *err)
{
    const char *init = value_string(value_get(adapter->config, "init_lora_weights"));
    if (init && !text_matches_any(init, PLAIN_INITS))
        return fail(err, EINVAL,
                    "%s: was initialized with %s, which changes the base model too. Save it as plain LoRA with PEFT's "
                    "path_initial_model_for_weight_conversion; or if BASE is the changed model, give --inexact",
                    adapter->path, init);
    for (size_t i = 0; i < value_length(adapter->config); i++) {
        const char *key = value_string(value_key(adapter->config, i));
        if (key && is_switched_on(value_at(adapter->config, i)) && !text_matches_any(key, KNOWN_KEYS))
            return fail(err, EINVAL, "%s: %s sets %s, which is not known; --inexact merges it as plain LoRA",
                        adapter->path, CONFIG, key);
    }
    return 0;
}

int adapter_read_config(struct merging *merging, const struct model *model, struct adapter *adapter, struct error *err)
{
    const char *given = merging->options->adapter_config;
    const struct entry *own = model_find(model->saved, "extra/adapter_config");
    adapter->config = given ? merging_read_json(merging, given, err) : own ? own->value : (struct value){0};
    if (given && value_kind(adapter->config) == VALUE_ABSENT)
        return fail_in(err, "--lora-config");
    if (!value_is_dict(adapter->config) && given)
        return fail(err, EINVAL, "%s: is not an %s", given, CONFIG);
    if (!value_is_dict(adapter->config))
        return fail(err, EINVAL,
                    "%s: has no %s that can be read, and only that has lora_alpha; name one with --lora-config",
                    adapter->path, CONFIG);
    if (check_kind(adapter, err) < 0 || check_flags(adapter, err) < 0 ||
        (!merging->options->inexact && check_doubts(adapter, err) < 0))
        return -1;
    note_unknown_settings(merging, adapter);
    return 0;
}

/* A number of the config, and the patterns that give some modules another. */
struct setting {
    const char *key, *patterns_key;
    struct value usual, others;
    struct patterns *patterns; /* Each is a list of one, since a config may have one for every module. */
};

static void setting_init(struct setting *setting, struct value config)
{
    setting->usual = value_get(config, setting->key);
    setting->others = value_get(config, setting->patterns_key);
    setting->patterns = xcalloc(value_length(setting->others) + 1, sizeof *setting->patterns);
    for (size_t i = 0; i < value_length(setting->others); i++) {
        const char *key = value_string(value_key(setting->others, i));
        struct patterns *list = &setting->patterns[i];
        patterns_add(list, key ? arena_format(&list->arena, "(.*\\.)?(%s)$", key) : NULL, setting);
    }
}

static void setting_free(struct setting *setting)
{
    for (size_t i = 0; i < value_length(setting->others); i++)
        patterns_free(&setting->patterns[i]);
    free(setting->patterns);
}

static int setting_for(struct setting *setting, const char *module, double *number, struct error *err)
{
    enum { PEFTS_DEFAULT = 8 };
    struct value value = setting->usual;
    for (size_t i = 0; i < value_length(setting->others); i++) {
        bool matches = patterns_match(&setting->patterns[i], module);
        if (setting->patterns[i].unreadable)
            return fail(err, EINVAL, "%s: key number %zu of %s is not understood as a regular expression", CONFIG,
                        i + 1, setting->patterns_key);
        if (matches) {
            value = value_at(setting->others, i);
            break;
        }
    }
    *number = PEFTS_DEFAULT;
    if (value_kind(value) != VALUE_ABSENT && !(value_number(value, number) && isfinite(*number)))
        return fail(err, EINVAL, "%s: the %s of %s is not a number", CONFIG, setting->key, module);
    return 0;
}

static int find_scale(struct lora_module *module, struct setting *ranks, struct setting *alphas, bool is_stabilized,
                      struct error *err)
{
    double rank, alpha;
    if (setting_for(ranks, module->name, &rank, err) < 0 || setting_for(alphas, module->name, &alpha, err) < 0)
        return -1;
    if (rank != (double)module->a->shape.dim[0])
        return fail(err, EINVAL, "%s gives %s the rank %g, but its lora_A has shape %s; is it this adapter's config?",
                    CONFIG, module->name, rank, shape_text(&module->a->shape).text);
    module->scale = (float)(alpha / (is_stabilized ? sqrt(rank) : rank));
    return 0;
}

int adapter_find_scales(struct adapter *adapter, struct error *err)
{
    struct setting ranks = {"r", "rank_pattern"}, alphas = {"lora_alpha", "alpha_pattern"};
    bool is_stabilized = value_is_true(value_get(adapter->config, "use_rslora"));
    int rc = 0;
    setting_init(&ranks, adapter->config);
    setting_init(&alphas, adapter->config);
    for (size_t i = 0; rc == 0 && i < adapter->modules.count; i++)
        rc = find_scale(adapter->modules.at[i], &ranks, &alphas, is_stabilized, err);
    setting_free(&ranks);
    setting_free(&alphas);
    return rc < 0 ? fail_in(err, "%s", adapter->path) : 0;
}

/* PEFT takes each module whose name ends in the text. */
static bool lies_in(const char *fqn, const char *module)
{
    for (const char *at = fqn; module && *module && (at = strstr(at, module)); at++)
        if (at[strlen(module)] == '.')
            return true;
    return false;
}

bool adapter_saves_module(const struct adapter *adapter, const char *fqn)
{
    struct value listed = value_get(adapter->config, "modules_to_save");
    const char *task = value_string(value_get(adapter->config, "task_type"));
    bool saves = false;
    for (size_t i = 0; i < value_length(listed); i++)
        saves |= lies_in(fqn, value_string(value_at(listed, i)));
    for (size_t i = 0; task && text_matches_any(task, TASKS_WITH_HEADS) && i < COUNT_OF(HEADS); i++)
        saves |= lies_in(fqn, HEADS[i]);
    return saves;
}

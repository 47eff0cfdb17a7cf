#include "model/optimizers.h"

#include <ctype.h>

#include "base/checked.h"
#include "base/text.h"

// clang-format off
#define STEP {"step", FORM_SCALAR, TYPE_FLOAT32}
#define INT_STEP {"step", FORM_SCALAR, TYPE_NUMBER}
#define MOMENTS {"exp_avg"}, {"exp_avg_sq"}
#define AMSGRAD {"max_exp_avg_sq", .only_if = "amsgrad"}
#define TABLE(name) {name, FORM_POINT, TYPE_FLOAT32}
#define ROWS(name) {name, FORM_ROWS, TYPE_FLOAT32}
#define MAYBE_ROWS(name) {name, FORM_ROWS, TYPE_FLOAT32, .optional = true}
#define MAYBE_ITER {"iter", FORM_PER_SHARD, TYPE_INT64, .optional = true}
#define ACCUMULATOR .initial_option = "initial_accumulator_value", .of_constructor = true
#define SWITCHES "'maximize':false,'foreach':null,'differentiable':false"
#define BETAS "'betas':[0.9,0.999],'eps':1e-8"
#define ADAM "'lr':0.001," BETAS ",'amsgrad':false,'capturable':false,'fused':null," SWITCHES

const struct optimizer_kind OPTIMIZERS[] = {
    /* The first step of SGD copies the gradient; only -0.0 added to every gradient leaves it as it is. */
    {"sgd", "dampening nesterov", "", "{'lr':0.001,'momentum':0,'dampening':0,'weight_decay':0,'nesterov':false,'fused':null," SWITCHES "}",
     {{"momentum_buffer", .initial = -0.0, .only_if = "momentum", .inexact_if = "dampening"}}},
    {"adam", "amsgrad betas", "bias_correction", "{" ADAM ",'weight_decay':0,'decoupled_weight_decay':false}", {STEP, MOMENTS, AMSGRAD}},
    {"adamw", "amsgrad betas", "bias_correction", "{" ADAM ",'weight_decay':0.01,'decoupled_weight_decay':true}", {STEP, MOMENTS, AMSGRAD}},
    {"adamax", "betas weight_decay foreach", "amsgrad decoupled_weight_decay momentum_decay bias_correction",
     "{'lr':0.002," BETAS ",'weight_decay':0,'capturable':false," SWITCHES "}", {STEP, {"exp_avg"}, {"exp_inf"}}},
    {"nadam", "momentum_decay", "", "{'lr':0.002," BETAS ",'weight_decay':0,'momentum_decay':0.004,'decoupled_weight_decay':false,'capturable':false," SWITCHES "}",
     {STEP, {"mu_product", FORM_SCALAR, TYPE_FLOAT32, 1}, MOMENTS}},
    {"radam", "betas decoupled_weight_decay", "amsgrad momentum_decay",
     "{'lr':0.001," BETAS ",'weight_decay':0,'decoupled_weight_decay':false,'capturable':false," SWITCHES "}", {STEP, MOMENTS}},
    {"adagrad", "lr_decay initial_accumulator_value foreach", "",
     "{'lr':0.01,'lr_decay':0,'eps':1e-10,'weight_decay':0,'initial_accumulator_value':0,'fused':null," SWITCHES "}",
     {STEP, {"sum", ACCUMULATOR}}},
    {"adadelta", "rho eps", "betas", "{'lr':1.0,'rho':0.9,'eps':1e-6,'weight_decay':0,'capturable':false," SWITCHES "}", {STEP, {"square_avg"}, {"acc_delta"}}},
    {"rmsprop", "centered alpha", "", "{'lr':0.01,'momentum':0,'alpha':0.99,'eps':1e-8,'centered':false,'weight_decay':0,'capturable':false," SWITCHES "}",
     {STEP, {"square_avg"}, {"momentum_buffer", .only_if = "momentum"}, {"grad_avg", .only_if = "centered"}}},
    {"rprop", "etas step_sizes", "", "{'lr':0.01,'etas':[0.5,1.2],'step_sizes':[1e-6,50],'capturable':false," SWITCHES "}",
     {STEP, {"prev"}, {"step_size", .initial_option = "lr"}}},
    {"asgd", "lambd t0", "", "{'lr':0.01,'lambd':0.0001,'alpha':0.75,'t0':1e6,'weight_decay':0,'capturable':false," SWITCHES "}",
     {STEP, {"eta", FORM_SCALAR, TYPE_FLOAT32, .initial_option = "lr"}, {"mu", FORM_SCALAR, TYPE_FLOAT32, 1}, {"ax"}}},
    {"adafactor", "beta2_decay d", "", "{'lr':0.01,'beta2_decay':-0.8,'eps':[null,0.001],'d':1.0,'weight_decay':0.0,'foreach':null,'maximize':false}",
     {STEP, {"row_var", FORM_ROW_FACTOR, .axes = 2}, {"col_var", FORM_COL_FACTOR, .axes = 2}, {"variance", .axes = 1}}},
    {"sparse_adam", "betas eps maximize", "weight_decay", "{'lr':0.001," BETAS ",'maximize':false}", {INT_STEP, MOMENTS}},
    {"muon", "ns_steps ns_coefficients", "",
     "{'lr':0.001,'weight_decay':0.1,'momentum':0.95,'nesterov':true,'ns_coefficients':[3.4445,-4.775,2.0315],'eps':1e-7,'ns_steps':5,'adjust_lr_fn':null}",
     {{"momentum_buffer"}}},
    {"lbfgs", "history_size max_eval", "", .refusal = "LBFGS keeps one history for all parameters, and has no state for each"},

    {"fused_adam", "bias_correction betas", "amsgrad max_coeff", "{'lr':0.001,'bias_correction':true," BETAS ",'weight_decay':0.0}", {INT_STEP, MOMENTS}},
    {"cpu_adam", "bias_correction amsgrad", "max_coeff", "{'lr':0.001,'bias_correction':true," BETAS ",'weight_decay':0,'amsgrad':false}", {INT_STEP, MOMENTS}},

    {"torchrec_rowwise_adagrad", "lr_decay initial_accumulator_value", "foreach",
     "{'lr':0.01,'lr_decay':0.0,'eps':1e-10,'weight_decay':0.0,'initial_accumulator_value':0.0,'maximize':false}",
     {STEP, {"sum", FORM_ROWS_KEPT, ACCUMULATOR}}},
    {"fbgemm_adagrad", .fused = true, .states = {TABLE("momentum1")}},
    {"fbgemm_rowwise_adagrad", .fused = true, .states = {ROWS("momentum1"), MAYBE_ROWS("prev_iter"), MAYBE_ROWS("row_counter"), MAYBE_ITER}},
    {"fbgemm_adam", .fused = true, .states = {TABLE("momentum1"), TABLE("exp_avg_sq"), MAYBE_ROWS("row_counter"), MAYBE_ITER}},
    {"fbgemm_lamb", .fused = true, .states = {TABLE("momentum1"), TABLE("exp_avg_sq"), MAYBE_ITER}},
    {"fbgemm_partial_rowwise_adam", .fused = true, .states = {TABLE("momentum1"), ROWS("exp_avg_sq"), MAYBE_ITER}},
    {"fbgemm_partial_rowwise_lamb", .fused = true, .states = {TABLE("momentum1"), ROWS("exp_avg_sq"), MAYBE_ITER}},
};
// clang-format on

const size_t OPTIMIZER_COUNT = COUNT_OF(OPTIMIZERS);

static bool same_word(const char *a, const char *b)
{
    for (; a += strspn(a, "-_"), b += strspn(b, "-_"), *a || *b; a++, b++)
        if (tolower((unsigned char)*a) != tolower((unsigned char)*b))
            return false;
    return true;
}

const struct optimizer_kind *optimizer_named(const char *name, struct error *err)
{
    for (size_t i = 0; i < OPTIMIZER_COUNT; i++)
        if (same_word(name, OPTIMIZERS[i].name))
            return &OPTIMIZERS[i];
    for (size_t i = 0; i < OPTIMIZER_COUNT; i++) /* FBGEMM's own names, where torch has no optimizer so called */
        if (OPTIMIZERS[i].fused && same_word(name, text_after(OPTIMIZERS[i].name, "fbgemm_")))
            return &OPTIMIZERS[i];
    struct buffer names = {0};
    for (size_t i = 0; i < OPTIMIZER_COUNT; i++)
        if (!OPTIMIZERS[i].refusal)
            buffer_printf(&names, "%s%s", i ? ", " : "", OPTIMIZERS[i].name);
    error_set(err, EINVAL, "--optimizer %s: is not known; use one of %s", name, buffer_text(&names));
    buffer_free(&names);
    return NULL;
}

bool group_has_option(struct value group, const char *name)
{
    return value_kind(value_get(group, name)) != VALUE_ABSENT;
}

static bool all_options(const char *names, struct value group, bool present)
{
    for (size_t length; (length = strcspn(names, " ")); names += length + (names[length] == ' ')) {
        char name[64] = "";
        memcpy(name, names, length);
        if (group_has_option(group, name) != present)
            return false;
    }
    return true;
}

bool optimizer_fits_group(const struct optimizer_kind *kind, struct value group)
{
    struct value decoupled = value_get(group, "decoupled_weight_decay");
    if (value_kind(decoupled) != VALUE_ABSENT && text_is(kind->name, value_is_true(decoupled) ? "adam" : "adamw"))
        return false;
    return !kind->fused && all_options(kind->has, group, true) && all_options(kind->lacks, group, false);
}

const struct state_rule *optimizer_rule(const struct optimizer_kind *kind, const char *state)
{
    if (kind->fused != (strchr(state, '.') != NULL))
        return NULL;
    for (const struct state_rule *rule = kind->states; rule->name; rule++)
        if (text_is(rule->name, text_last(state, '.')))
            return rule;
    return NULL;
}

bool rule_is_required(const struct state_rule *rule, int ndim)
{
    return !rule->only_if && !rule->optional && !text_is(rule->name, "step") &&
           (!rule->axes || (rule->axes == 2) == (ndim >= 2));
}

json_t *optimizer_defaults(const struct optimizer_kind *kind)
{
    char *text = kind->defaults ? xstrdup(kind->defaults) : NULL;
    for (char *at = text; at && (at = strchr(at, '\''));)
        *at = '"';
    json_t *group = json_from_text(text);
    free(text);
    return group;
}

bool option_is_on(struct value group, const char *name)
{
    struct value option = value_get(group, name);
    double number;
    return value_is_true(option) || (value_number(option, &number) && number != 0);
}

#include "convert/from_megatron.h"

#include <math.h>

#include "base/checked.h"
#include "codec/pickle_build.h"
#include "convert/schedule.h"
#include "model/groups.h"
#include "model/remake.h"

/* Megatron's scheduler makes a group's `lr` and `weight_decay` of these, and each parameter has its own `step`. */
static const char *const OWN_OPTIONS[] = {
    "wd_mult",        "lr_mult",         "max_lr", "min_lr", "start_wd",           "end_wd",
    "default_config", "is_decoupled_lr", "step",   "pre_*",  "is_expert_parallel", NULL};

/* These shape the training, and are in neither a config.json that is made of the arguments nor a state. */
static const char *const OF_TRAINING[] = {"hidden_dropout", "moe_aux_loss_coeff", "moe_z_loss_coeff",
                                          "moe_input_jitter_eps", "moe_expert_capacity_factor"};

static struct value plain_options(const struct model *source, struct value options, struct pickle *heap)
{
    struct value plain = value_new_dict(heap, NULL, 0);
    for (size_t i = 0; i < value_length(options); i++) {
        const char *name = value_string(value_key(options, i));
        if (name && !text_matches_any(name, OWN_OPTIONS) && !text_is(name, "initial_lr"))
            dict_add(heap, plain, name, value_at(options, i));
    }
    double peak = number_or(options, "max_lr", number_or(megatron_scheduler(source).value, "max_lr", NAN));
    if (!isnan(peak))
        dict_add(heap, plain, "initial_lr", value_new_float(heap, peak * number_or(options, "lr_mult", 1)));
    struct value decouples = value_get(megatron_args(source), "decoupled_weight_decay");
    return value_is_set(decouples) && !value_is_true(decouples)
               ? dict_with(heap, plain, "decoupled_weight_decay", decouples)
               : plain;
}

static bool have_same_rates(const struct schedule *a, const struct schedule *b)
{
    return text_is(a->style, b->style) && a->warm_up == b->warm_up && (a->warm_up == 0 || a->first == b->first) &&
           (text_is(a->style, "constant") || (a->end == b->end && rates_agree(a->lowest, b->lowest)));
}

/* A LambdaLR's function is the new job's. Only the Trainer's arguments show it. */
static void check_schedule(const struct model *source, const struct model *template, struct report *report)
{
    struct schedule ours = schedule_of(source), theirs = template ? schedule_of(template) : (struct schedule){0};
    struct value saved = megatron_scheduler(source).value;
    if (ours.style && theirs.style && !theirs.is_foreign && !have_same_rates(&ours, &theirs))
        report_inexact(report, "the source's schedule is %s, and the template's is %s",
                       schedule_text(&ours, &report->arena), schedule_text(&theirs, &report->arena));
    else if (ours.style && (!theirs.style || theirs.is_foreign))
        report_note(report, "has the schedule's position; give the new job the source's schedule: %s",
                    schedule_text(&ours, &report->arena));
    if (number_or(saved, "start_wd", 0) != number_or(saved, "end_wd", 0))
        report_inexact(report, "the source's weight decay follows a schedule, and would stay as it is now");
}

/* The scheduler does not count a step that the loss scaler has skipped, and neither does a torch trainer's. */
static double find_position(const struct model *source, struct report *report)
{
    double batch = (double)batch_of(source), iteration = 0,
           samples = number_or(megatron_scheduler(source).value, "num_steps", 0);
    cursor_number(cursor_child(cursor_at_extras(source), "iteration"), &iteration);
    double consumed = number_or(megatron_args(source), "consumed_train_samples", iteration * batch);
    if (batch != 0 && consumed != iteration * batch)
        report_inexact(report,
                       "the source has consumed %.0f samples in %.0f steps, which had not all %.0f, and the new job "
                       "counts its schedule and its data in steps",
                       consumed, iteration, batch);
    return fmin(fmax(batch != 0 ? floor(samples / batch) : iteration, 0), 0x1p53);
}

static void note_training(struct value args, struct report *report)
{
    for (size_t i = 0; i < COUNT_OF(OF_TRAINING); i++) {
        double number = number_or(args, OF_TRAINING[i], 0);
        if (number != 0 && (!text_after(OF_TRAINING[i], "moe_") || number_or(args, "num_experts", 0) != 0))
            report_note(report, "was trained with `%s` %g, which the new job has only if its own code sets that",
                        OF_TRAINING[i], number);
    }
}

const struct model *from_megatron(const struct model *source, const struct model *template, struct report *report)
{
    struct remake *remake = remake_begin(source, (struct remake_options){0});
    struct pickle *heap = remake_heap(remake);
    struct value peaks = value_new_list(heap, NULL, 0), rates = value_new_list(heap, NULL, 0),
                 functions = value_new_list(heap, NULL, 0), scheduler = value_new_dict(heap, NULL, 0);
    struct error err;
    model_each_param (param, source)
        if (remake_add(remake, &(struct recipe){.fqn = param->fqn, .sources = &param, .count = 1}, &err) < 0)
            report_refusal(report, "%s", err.text);
    for (size_t g = 0; g < source->groups.count; g++) {
        struct value options = plain_options(source, source->groups.at[g].options, heap);
        remake_set_group(remake, g, options);
        value_append(heap, peaks, (struct value[]){value_new_float(heap, peak_of(options))}, 1);
        value_append(heap, rates, (struct value[]){value_new_float(heap, number_or(options, "lr", 0))}, 1);
        value_append(heap, functions, (struct value[]){value_new_none(heap)}, 1);
    }
    if (source->groups.count && cursor_exists(megatron_scheduler(source))) {
        int64_t position = (int64_t)find_position(source, report);
        check_schedule(source, template, report);
        dict_add(heap, scheduler, "base_lrs", peaks);
        dict_add(heap, scheduler, "last_epoch", value_new_int(heap, position));
        dict_add(heap, scheduler, "_step_count", value_new_int(heap, position + 1));
        dict_add(heap, scheduler, "_last_lr", rates);
        dict_add(heap, scheduler, "lr_lambdas", functions);
        remake_set_extra(remake, "extra/scheduler", scheduler);
        report_taken(report, megatron_scheduler(source).entry);
    }
    if (source->groups.count)
        note_training(megatron_args(source), report);
    return remake_end(remake);
}

/* Transformer Engine saves a tensor without elements where Megatron's own layers save None. */
static bool is_empty_module_state(const struct entry *extra)
{
    return extra->tensor ? !shape_count(&extra->tensor->shape)
                         : value_length(extra->value) == 1 && !value_is_set(value_at(extra->value, 0));
}

void megatron_forgive(const struct model *source, struct report *report)
{
    static const char *const of_layout[] = {
        "extra/common",     "extra/common/*",        "extra/common_state%2F*",  "extra/metadata",
        "*.dp_group_idx_*", "extra/distrib_optim/*", "extra/model_optim_rng/*", NULL};
    struct value args = megatron_args(source);
    for (size_t i = 0; i < source->extras.count; i++) {
        const struct entry *extra = model_extra_at(source, (int64_t)i);
        if (!extra)
            continue;
        bool is_copy = !extra->topic || extra->topic == TOPIC_SCHEDULER; /* The reader shows that at the top too. */
        if (strstr(extra->path, "._extra_state") ? is_empty_module_state(extra)
                                                 : is_copy && text_matches_any(extra->path, of_layout))
            report_taken(report, extra);
    }
    if (option_is_on(args, "fp16") && !option_is_on(args, "loss_scale"))
        report_note(report, "does not carry the loss scale, so the new job may skip a few steps while it finds one");
}

/* The optimizer's groups, the scheduler and the counts, as Megatron keeps them in common.pt. Megatron forms its groups
 * from its arguments, finds each among the saved ones by a few options, and sets its rate and decay at every step. */
#include <math.h>

#include "base/checked.h"
#include "convert/scheduler.h"
#include "export/megatron.h"
#include "model/steps.h"

static const char OPERATIONS[] = "num_floating_point_operations_so_far";
/* Megatron finds a group by these. */
static const char *const IDENTITY[] = {"wd_mult", "lr_mult", "max_lr", "min_lr", "is_decoupled_lr"};
/* It takes these from the saved group. */
static const char *const LOADED[] = {"betas", "eps"};
/* Its scheduler's state says nothing of the last phase of WSD. */
static const char *const OF_WSD[] = {"lr_wsd_decay_style", "lr_wsd_decay_iters", "lr_wsd_decay_samples"};

struct run {
    struct megatron_writer *writer;
    struct value options; /* of the source's group that has the layers' matrices */
    double peak, lowest, decay;
    int64_t step, batch;
    bool has_odd_member;    /* One has been reported. The others would mostly say the same. */
    struct value groups[2]; /* the dense ones, and those of the experts that are spread over ranks */
};

static bool is_expert(const struct megatron_weight *weight)
{
    return strstr(weight->key, ".experts.");
}

/* Megatron does not decay a layer's vectors. A stack of them has one more axis. */
static bool is_decayed(const struct run *run, const struct megatron_weight *weight)
{
    if (text_matches_any(weight->key, (const char *const[]){"*.[qk]_layernorm.*", NULL}))
        return option_is_on(run->writer->given, "apply_wd_to_qk_layernorm");
    return !text_has_suffix(weight->key, "bias") && !strstr(text_last(weight->key, '.'), "norm") &&
           !text_has_suffix(weight->key, "norm.weight");
}

static struct value source_options(const struct run *run, const struct megatron_weight *weight)
{
    struct value options = group_options(run->writer->source, weight->source->group);
    return value_is_set(options) ? options : run->options;
}

static void find_options(struct run *run)
{
    struct megatron_writer *writer = run->writer;
    struct value saved = megatron_scheduler(writer->source).value;
    run->options = group_options(writer->source, 0);
    vec_each (weight, &writer->weights)
        if (weight->source->group != NONE && strstr(weight->key, "layers.") && is_decayed(run, weight))
            run->options = source_options(run, weight);
    double rate = number_or(run->options, "lr", 0), peak = number_or(saved, "max_lr", peak_of(run->options));
    run->peak = peak != 0 ? peak : number_or(writer->given, "lr", rate);
    run->decay = number_or(run->options, "weight_decay", 0);
}

/* Megatron has one count for all its parameters. */
static void find_step(struct run *run)
{
    double most = model_optimizer_step(run->writer->source), own;
    run->step = most > 0 && most < 0x1p53 ? (int64_t)most : 0;
    vec_each (weight, &run->writer->weights) {
        if (entry_number(param_state(weight->source, "step"), &own) && own != most) {
            report_inexact(run->writer->report, "%s has taken %.0f steps and others %.0f, and Megatron has one count",
                           weight->key, own, most);
            return;
        }
    }
}

static struct value with_number(struct pickle *heap, struct value dict, const char *key, double number)
{
    return dict_with(heap, dict, key, value_new_float(heap, number));
}

static struct value with_count(struct pickle *heap, struct value dict, const char *key, double count)
{
    return dict_with(heap, dict, key, value_new_int(heap, (int64_t)fmin(fmax(round(count), 0), 0x1p62)));
}

/* The group that the job forms for this weight. One with a rate of its own, as by --decoupled-lr, keeps that. */
static struct value job_group(const struct run *run, const struct megatron_weight *weight)
{
    struct megatron_writer *writer = run->writer;
    struct pickle *heap = writer->heap;
    struct value group = weight->pattern ? group_options(writer->pattern, weight->pattern->group) : (struct value){0};
    bool is_shown = group_has_option(group, "wd_mult");
    if (!is_shown) {
        group = with_number(heap, value_new_dict(heap, NULL, 0), "wd_mult", is_decayed(run, weight));
        group = with_number(heap, group, "lr_mult", 1);
        group = dict_with(heap, group, "is_decoupled_lr", value_new_bool(heap, false));
        group = dict_with(heap, group, "default_config", value_new_bool(heap, true));
    }
    double usual = writer->pattern ? number_or(megatron_scheduler(writer->pattern).value, "max_lr", NAN) : NAN;
    if (isnan(usual) || number_or(group, "max_lr", usual) == usual)
        group = with_number(heap, with_number(heap, group, "max_lr", run->peak), "min_lr", run->lowest);
    if (!writer->template || !is_shown) {
        bool is_spread = is_expert(weight) && number_or(writer->given, "expert_model_parallel_size", 1) > 1;
        group = dict_with(heap, group, "is_expert_parallel", value_new_bool(heap, is_spread));
        group = dict_with(heap, group, "bias_correction", value_new_bool(heap, true));
    }
    return dict_with(heap, dict_with(heap, group, "params", (struct value){0}), "param_names", (struct value){0});
}

static void check_member(struct run *run, const struct megatron_weight *weight, struct value group)
{
    struct report *report = run->writer->report;
    struct value options = source_options(run, weight);
    double decay = number_or(options, "weight_decay", 0), wanted = run->decay * number_or(group, "wd_mult", 1);
    bool has_peak = peak_of(options) != 0,
         same_rate = has_peak ? rates_agree(peak_of(options), peak_of(group))
                              : number_or(options, "lr", 0) == number_or(run->options, "lr", 0);
    check_decoupled(options, report);
    if (!group_is_adam(options) || option_is_on(options, "amsgrad") || option_is_on(options, "maximize") ||
        (group_has_option(options, "bias_correction") && !option_is_on(options, "bias_correction")))
        report_refusal(report, "the optimizer of %s is no plain Adam or AdamW; `--as skip=optim` leaves it out",
                       weight->key);
    else if (!run->has_odd_member && !rates_agree(decay, wanted))
        report_inexact(report, "%s has weight decay %g in the source, and Megatron would give it %g", weight->key,
                       decay, wanted);
    else if (!run->has_odd_member && !same_rate)
        report_inexact(report,
                       "%s has a learning rate of its own in the source, and Megatron would give it that of "
                       "its group",
                       weight->key);
    run->has_odd_member |= !rates_agree(decay, wanted) || !same_rate;
}

static bool agree_in(struct value a, struct value b, const char *const *names, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (group_has_option(a, names[i]) && !value_equal(value_get(a, names[i]), value_get(b, names[i])))
            return false;
    return true;
}

/* The options are those of both torch's AdamW and the FusedAdam of Apex and Transformer Engine. */
static void add_to_group(struct run *run, const struct megatron_weight *weight, struct value group)
{
    struct pickle *heap = run->writer->heap;
    struct value options = source_options(run, weight), list = run->groups[option_is_on(group, "is_expert_parallel")];
    struct value betas[] = {value_at(value_get(options, "betas"), 0), value_at(value_get(options, "betas"), 1)};
    if (!value_is_set(betas[1]) || !value_is_set(value_get(options, "eps")))
        return; /* It is not Adam's, and has been refused. */
    group = dict_with(heap, group, "betas", value_new_tuple(heap, betas, COUNT_OF(betas)));
    group = dict_with(heap, group, "eps", value_get(options, "eps"));
    for (size_t g = 0; g < value_length(list); g++) {
        if (!agree_in(group, value_at(list, g), IDENTITY, COUNT_OF(IDENTITY)))
            continue;
        if (!agree_in(group, value_at(list, g), LOADED, COUNT_OF(LOADED)))
            report_inexact(run->writer->report, "weights that Megatron has in one group differ in betas or eps");
        return;
    }
    group = with_number(heap, group, "lr", number_or(options, "lr", 0));
    group = with_number(heap, group, "weight_decay", run->decay * number_or(group, "wd_mult", 1));
    group = dict_with(heap, group, "step", value_new_int(heap, run->step));
    value_append(heap, list, &group, 1);
}

/* The distributed optimizer and the one for 16-bit weights each wrap a torch optimizer. */
static struct value optimizer_state(const struct run *run, struct value groups)
{
    struct megatron_writer *writer = run->writer;
    struct pickle *heap = writer->heap;
    struct value inner = value_new_dict(heap, NULL, 0), outer = value_new_dict(heap, NULL, 0),
                 states = value_new_dict(heap, NULL, 0);
    dict_add(heap, inner, "param_groups", groups);
    if (!group_has_option(value_at(groups, 0), "bias_correction")) /* torch's AdamW counts for each parameter. */
        dict_add(heap, states, "common_step", value_new_float(heap, (double)run->step));
    if (!writer->is_distributed)
        dict_add(heap, inner, "state", states);
    dict_add(heap, outer, "optimizer", inner);
    if (writer->is_distributed)
        dict_add(heap, outer, "param_state_sharding_type", value_new_string(heap, "fully_reshardable"));
    return writer->has_masters ? outer : inner;
}

static void add_groups(struct run *run)
{
    struct megatron_writer *writer = run->writer;
    struct pickle *heap = writer->heap;
    bool has_experts = false;
    for (size_t i = 0; i < COUNT_OF(run->groups); i++)
        run->groups[i] = value_new_list(heap, NULL, 0);
    vec_each (weight, &writer->weights) {
        if (!weight->is_trained)
            continue;
        struct value group = job_group(run, weight);
        if (weight->source->group != NONE)
            check_member(run, weight, group);
        has_experts |= is_expert(weight);
        add_to_group(run, weight, group);
    }
    struct value dense = optimizer_state(run, run->groups[0]),
                 chain[] = {value_new_int(heap, 0), dense, value_new_int(heap, 1),
                            optimizer_state(run, run->groups[1])};
    bool is_chained = value_length(run->groups[1]);
    dict_add(heap, writer->common, "optimizer", is_chained ? value_new_dict(heap, chain, COUNT_OF(chain)) : dense);
    if (has_experts && !writer->template)
        report_note(writer->report,
                    "is for a job %s expert parallelism; for one %s, add --megatron-args "
                    "'--expert-model-parallel-size %s'",
                    is_chained ? "with" : "without", is_chained ? "without" : "with it", is_chained ? "1" : "N");
}

/* Whether the schedule gives the next step the rate that the source has set for it. */
static bool has_source_rate(const struct run *run, const struct schedule *schedule, double position)
{
    double rate = schedule_rate(schedule, run->peak, position);
    return isnan(rate) || rates_agree(rate, number_or(run->options, "lr", 0));
}

/* The source's own schedule where its files show one, and else the job's. */
static struct schedule choose_schedule(const struct run *run, double position, bool *is_sources)
{
    struct megatron_writer *writer = run->writer;
    struct arena *arena = &writer->export->arena;
    struct schedule own = schedule_of(writer->source),
                    of_job = writer->template ? schedule_of(writer->template) : schedule_of_args(writer->given);
    double rate = number_or(run->options, "lr", 0);
    *is_sources = own.style && !own.is_foreign && own.warm_up < own.end && has_source_rate(run, &own, position);
    if (*is_sources)
        return own;
    if (own.is_foreign)
        report_inexact(writer->report, "the source's scheduler is `%s`, which Megatron does not have", own.style);
    else if (!has_source_rate(run, &of_job, position))
        report_inexact(writer->report,
                       "the source's next step has the rate %g, and the new job's schedule (%s) gives %g", rate,
                       schedule_text(&of_job, arena), schedule_rate(&of_job, run->peak, position));
    else if (isnan(schedule_rate(&of_job, run->peak, position)))
        report_note(writer->report,
                    "has the schedule's position, but the source does not record its course; give the "
                    "job the run's own, which has the rate %g at the next step. If --min-lr is not 0, "
                    "name it in --megatron-args",
                    rate);
    return of_job;
}

static struct value translate_scheduler(struct run *run, double position)
{
    struct megatron_writer *writer = run->writer;
    struct pickle *heap = writer->heap;
    bool is_sources;
    struct schedule schedule = choose_schedule(run, position, &is_sources);
    struct value own = writer->template ? megatron_scheduler(writer->template).value : (struct value){0};
    struct value saved = value_is_set(own) ? own : value_new_dict(heap, NULL, 0);
    double batch = (double)run->batch;
    run->lowest = is_sources || value_is_set(own) ? schedule.lowest : number_or(writer->given, "min_lr", 0);
    if (is_sources || !value_is_set(own)) {
        saved = with_count(heap, saved, "lr_warmup_steps", schedule.warm_up * batch);
        saved = with_count(heap, saved, "lr_decay_steps", fmax(schedule.end, 1) * batch);
        saved = dict_with(heap, saved, "lr_decay_style",
                          value_new_string(heap, schedule.style ? schedule.style : "constant"));
    }
    saved = with_number(heap, with_number(heap, saved, "start_wd", run->decay), "end_wd", run->decay);
    saved = with_number(heap, with_number(heap, saved, "max_lr", run->peak), "min_lr", run->lowest);
    saved = dict_with(heap, saved, "wd_incr_style", value_new_string(heap, "constant"));
    if (!value_is_set(own))
        saved = with_count(heap, saved, "wd_incr_steps", fmax(schedule.end, 1) * batch);
    if (is_sources && !writer->template) {
        megatron_need(writer, "train_iters", value_new_int(heap, (int64_t)fmin(schedule.end, 0x1p53)));
        megatron_need(writer, "lr_warmup_iters", value_new_int(heap, (int64_t)fmin(schedule.warm_up, 0x1p53)));
        megatron_need(writer, "lr_decay_style", value_new_string(heap, schedule.style));
    } else if (!value_is_set(own)) {
        buffer_puts(&writer->flags, " --override-opt_param-scheduler");
    }
    megatron_need(writer, "weight_decay", value_new_float(heap, run->decay));
    return with_count(heap, saved, "num_steps", position * batch);
}

/* No state holds these, so only the job's arguments can keep them as they were. */
static void need_unsaved(struct megatron_writer *writer)
{
    struct schedule own = schedule_of(writer->source);
    double clip = clip_of(writer->source);
    if (own.style && own.warm_up > 0 && own.first != number_or(writer->given, "lr_warmup_init", 0))
        megatron_need(writer, "lr_warmup_init", value_new_float(writer->heap, own.first));
    for (size_t i = 0; i < COUNT_OF(OF_WSD) && text_is(own.style, "WSD"); i++)
        if (value_is_set(value_get(megatron_args(writer->source), OF_WSD[i])))
            megatron_need(writer, OF_WSD[i], value_get(megatron_args(writer->source), OF_WSD[i]));
    if (!isnan(clip) && clip != number_or(writer->given, "clip_grad", 1))
        megatron_need(writer, "clip_grad", value_new_float(writer->heap, clip));
}

static void add_scheduler(struct run *run, double iteration)
{
    struct megatron_writer *writer = run->writer;
    struct pickle *heap = writer->heap;
    struct fit *fit = &writer->export->conversion->fit;
    struct cursor own = megatron_scheduler(writer->source);
    double position = iteration;
    cursor_number(cursor_child(fit->scheduler, "last_epoch"), &position);
    run->lowest = number_or(own.value, "min_lr", 0);
    struct value saved = cursor_exists(own) ? own.value : translate_scheduler(run, position);
    if (!export_carry_value(writer->export, saved, UNPICKLER_WEIGHTS_ONLY, "the scheduler", (struct value){0}))
        report_refusal(writer->report, "the scheduler's state holds more than numbers and names");
    dict_add(heap, writer->common, "opt_param_scheduler", saved);
    megatron_need(writer, "lr", value_new_float(heap, run->peak));
    megatron_need(writer, "min_lr", value_new_float(heap, run->lowest));
    struct value of_job = writer->template ? megatron_scheduler(writer->template).value : (struct value){0};
    bool differs = value_is_set(of_job) &&
                   !value_equal(with_count(heap, saved, "num_steps", 0), with_count(heap, of_job, "num_steps", 0));
    if (differs && option_is_on(writer->given, "override_opt_param_scheduler"))
        report_inexact(writer->report,
                       "the template's job overrides the saved schedule, and has another than the source");
    else if (differs)
        buffer_puts(&writer->flags, " --use-checkpoint-opt_param-scheduler");
    report_taken(writer->report, own.entry);
    export_take(writer->export, "extra/*scheduler");
}

/* Megatron's sampler starts at the count of consumed samples. */
static void add_counts(struct run *run, double iteration)
{
    static const char *const counts[] = {"consumed_train_samples", "consumed_valid_samples", "skipped_train_samples"};
    struct megatron_writer *writer = run->writer;
    struct pickle *heap = writer->heap;
    struct value own = megatron_args(writer->source), args = writer->args;
    struct cursor extras = cursor_at_extras(writer->source), common = cursor_child(extras, "common");
    if (!cursor_exists(common)) /* From 0.19 on, it is an object of the DCP folder. */
        common = cursor_child(cursor_child(extras, "common_state/shard_0_1"), "0");
    double number = 0;
    /* Without `args`, the scheduler's count of samples is the only one. */
    double samples = number_or(megatron_scheduler(writer->source).value, "num_steps", iteration * (double)run->batch);
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        args = with_count(heap, args, counts[i], number_or(own, counts[i], i ? 0 : samples));
    writer->args = args;
    export_take(writer->export, "extra/trainer_state");
    if (cursor_number(cursor_child(common, OPERATIONS), &number))
        dict_add(heap, writer->common, OPERATIONS, value_new_float(heap, number));
}

void megatron_describe_run(struct megatron_writer *writer)
{
    struct run run = {.writer = writer, .batch = batch_of(writer->source)};
    double iteration = fmax(writer->export->conversion->fit.step, 0);
    bool counts_samples = cursor_exists(megatron_scheduler(writer->source));
    if (run.batch && !counts_samples)
        megatron_need(writer, "global_batch_size", value_new_int(writer->heap, run.batch));
    run.batch = run.batch ? run.batch : max_i64(value_int_or(value_get(writer->given, "global_batch_size"), 0), 0);
    if (!run.batch && iteration > 0 && !counts_samples) {
        report_refusal(writer->report, "Megatron counts its schedule and its data in samples, and the source does not "
                                       "record how many a step has; add --megatron-args '--global-batch-size N'");
        return;
    }
    if (!writer->source->groups.count)
        report_refusal(writer->report, "the source has states but no groups, so the optimizer's options are not known");
    find_options(&run);
    find_step(&run);
    add_scheduler(&run, iteration);
    need_unsaved(writer);
    add_groups(&run);
    add_counts(&run, iteration);
}

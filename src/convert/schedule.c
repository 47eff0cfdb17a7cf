#include "convert/schedule.h"

#include <math.h>

#include "base/checked.h"
#include "model/groups.h"

/* The Trainer's types of scheduler that Megatron has too. `option` is the only one of their own that they may have. */
static const struct {
    const char *type, *style, *option;
} TRAINER_STYLES[] = {
    {"linear", "linear", NULL},
    {"cosine", "cosine", NULL},
    {"cosine_with_min_lr", "cosine", "min_lr"},
    {"cosine_with_min_lr", "cosine", "min_lr_rate"},
    {"constant", "constant", NULL},
    {"constant_with_warmup", "constant", NULL},
    {"inverse_sqrt", "inverse-square-root", NULL},
};

double number_or(struct value dict, const char *key, double otherwise)
{
    double number;
    return value_number(value_get(dict, key), &number) && isfinite(number) ? number : otherwise;
}

bool rates_agree(double a, double b)
{
    return fabs(a - b) <= 1e-6 * fmax(fabs(a), fabs(b)) + 1e-18;
}

bool saved_by_megatron(const struct model *model)
{
    return text_after(model->from->traits.format, "Megatron");
}

/* The attributes of an object among the extras. */
static struct value attributes_of(const struct model *model, const char *name)
{
    struct value value = cursor_child(cursor_at_extras(model), name).value;
    return value_is_dict(value_state(value)) ? value_state(value) : value;
}

struct value megatron_args(const struct model *model)
{
    struct value args = saved_by_megatron(model) ? attributes_of(model, "args") : (struct value){0};
    return value_is_dict(args) ? args : (struct value){0};
}

struct cursor megatron_scheduler(const struct model *model)
{
    struct cursor cursor = cursor_child(cursor_at_extras(model), "opt_param_scheduler");
    return value_is_dict(cursor.value) ? cursor : (struct cursor){0};
}

/* The Trainer's own state has only the batch of one process, in one of the passes that make a step. */
static int64_t batch_of_trainer(const struct model *model)
{
    struct value args = attributes_of(model, "training_args");
    int64_t own = value_int_or(value_get(attributes_of(model, "trainer_state"), "train_batch_size"), 0),
            passes = value_int_or(value_get(args, "gradient_accumulation_steps"), 0),
            ranks = value_int_or(value_field(value_get(args, "distributed_state"), "num_processes"), 0), batch;
    bool is_data_parallel = !value_is_set(value_get(args, "parallelism_config"));
    return is_data_parallel && checked_mul(own, passes, &batch) && checked_mul(batch, ranks, &batch) ? batch : 0;
}

int64_t batch_of(const struct model *model)
{
    struct cursor extras = cursor_at_extras(model);
    int64_t batch = value_int_or(value_get(megatron_args(model), "global_batch_size"), 0),
            steps = value_int_or(cursor_child(extras, "global_steps").value, 0),
            samples = value_int_or(cursor_child(extras, "global_samples").value, 0);
    if (!batch && steps > 0 && samples % steps == 0) /* DeepSpeed counts both. */
        batch = samples / steps;
    return max_i64(batch ? batch : batch_of_trainer(model), 0);
}

double clip_of(const struct model *model)
{
    double of_trainer = number_or(attributes_of(model, "training_args"), "max_grad_norm", NAN);
    return number_or(megatron_args(model), "clip_grad",
                     number_or(attributes_of(model, "ds_config"), "gradient_clipping", of_trainer));
}

double peak_of(struct value options)
{
    bool is_megatrons = group_has_option(options, "wd_mult");
    return is_megatrons ? number_or(options, "max_lr", 0) : number_or(options, "initial_lr", 0);
}

static struct schedule schedule_of_trainer(const struct model *model)
{
    struct value args = attributes_of(model, "training_args"), type = value_get(args, "lr_scheduler_type"),
                 options = value_get(args, "lr_scheduler_kwargs");
    const char *name = value_string(type) ? value_string(type) : value_string(value_at(value_arguments(type), 0));
    struct schedule schedule = {.end = number_or(attributes_of(model, "trainer_state"), "max_steps", 0)};
    struct value of_deepspeed = value_get(attributes_of(model, "ds_config"), "scheduler");
    if (!name || schedule.end <= 0 || value_is_set(of_deepspeed))
        return (struct schedule){0};
    double steps = number_or(args, "warmup_steps", 0), share = steps > 0 ? steps : number_or(args, "warmup_ratio", 0);
    schedule.warm_up = text_is(name, "constant") ? 0 : steps >= 1 ? floor(steps) : ceil(share * schedule.end);
    schedule.lowest =
        number_or(options, "min_lr", number_or(options, "min_lr_rate", 0) * peak_of(group_options(model, 0)));
    for (size_t i = 0; i < COUNT_OF(TRAINER_STYLES); i++) {
        const char *option = TRAINER_STYLES[i].option;
        if (text_is(name, TRAINER_STYLES[i].type) && value_length(options) == (option != NULL) &&
            (!option || value_is_set(value_get(options, option))))
            schedule.style = TRAINER_STYLES[i].style;
    }
    if (text_is(name, "inverse_sqrt") &&
        schedule.warm_up == 0) /* Its time scale is then 10,000 steps, and Megatron's 1. */
        schedule.style = NULL;
    return schedule.style ? schedule : (struct schedule){.style = name, .is_foreign = true};
}

struct schedule schedule_of(const struct model *model)
{
    struct value saved = megatron_scheduler(model).value;
    double batch = (double)batch_of(model);
    if (!saved_by_megatron(model))
        return schedule_of_trainer(model);
    if (batch == 0)
        return (struct schedule){0};
    return (struct schedule){.style = value_string(value_get(saved, "lr_decay_style")),
                             .warm_up = number_or(saved, "lr_warmup_steps", 0) / batch,
                             .end = number_or(saved, "lr_decay_steps", 0) / batch,
                             .first = number_or(megatron_args(model), "lr_warmup_init", 0),
                             .lowest = number_or(saved, "min_lr", 0)};
}

struct schedule schedule_of_args(struct value args)
{
    const char *style = value_string(value_get(args, "lr_decay_style"));
    double end = number_or(args, "lr_decay_iters", number_or(args, "train_iters", 0));
    return (struct schedule){.style = end <= 0 ? NULL
                                      : style  ? style
                                               : "linear",
                             .warm_up =
                                 number_or(args, "lr_warmup_fraction", 0) * end + number_or(args, "lr_warmup_iters", 0),
                             .end = end,
                             .first = number_or(args, "lr_warmup_init", 0),
                             .lowest = number_or(args, "min_lr", 0)};
}

double schedule_rate(const struct schedule *schedule, double peak, double step)
{
    if (!schedule->style || schedule->is_foreign)
        return NAN;
    if (schedule->warm_up > 0 && step <= schedule->warm_up)
        return schedule->first + (peak - schedule->first) * step / schedule->warm_up;
    if (text_is(schedule->style, "constant"))
        return peak;
    if (step > schedule->end)
        return schedule->lowest;
    if (text_is(schedule->style, "inverse-square-root"))
        return fmax(schedule->lowest, peak * sqrt(fmax(schedule->warm_up, 1) / fmax(step, 1)));
    double done = (step - schedule->warm_up) / (schedule->end - schedule->warm_up);
    double left = text_is(schedule->style, "linear")   ? 1 - done
                  : text_is(schedule->style, "cosine") ? (1 + cos(M_PI * done)) / 2
                                                       : NAN;
    return schedule->lowest + left * (peak - schedule->lowest);
}

const char *schedule_text(const struct schedule *schedule, struct arena *arena)
{
    if (schedule->is_foreign)
        return schedule->style;
    const char *start = arena_format(arena, "%s, with a warm-up of %.10g steps", schedule->style, schedule->warm_up);
    return text_is(schedule->style, "constant")
               ? start
               : arena_format(arena, "%s, to %g at step %.10g", start, schedule->lowest, schedule->end);
}

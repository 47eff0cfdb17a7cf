/* The steps and the groups' options in a universal checkpoint. Stages 1 and 2 keep one step for each group, and before
 * DeepSpeed 0.20.4, stage 3 loads one for all. */
#include "export/universal.h"

#include "base/checked.h"
#include "tensor/derive.h"

/* DeepSpeed's own Adams count in Python ints, and torch's Adam refuses those. */
static bool stays_a_number(const struct export *export, const struct entry *step)
{
    return step->is_number && export->model->from->traits.counts_in_ints;
}

void universal_write_step(struct torch_writer *writer, const struct export *export, const struct entry *step)
{
    struct region region = region_whole(step->tensor);
    if (stays_a_number(export, step))
        torch_writer_number(writer, &region, step->path);
    else
        torch_writer_tensor(writer, &region, step->path);
}

/* A step that cannot be read has a count of -1. */
static struct shared_step step_of(const struct model *model, const struct param *param)
{
    struct shared_step step = {.entry = param_state(param, "step")};
    struct error ignored;
    if (!step.entry)
        return step;
    struct region region = region_whole(step.entry->tensor);
    if (region_read_number(&region, &step.count, &ignored) < 0)
        step.count = -1;
    step.is_fresh = step.count == 0 && !param_state(model_param_at(model->saved, param->number), "step");
    return step;
}

static void share(struct shared_step *shared, struct shared_step step)
{
    if (step.entry && (!shared->entry || step.count > shared->count || (step.count == shared->count && !step.is_fresh)))
        *shared = step;
}

static bool lags(struct shared_step step, struct shared_step shared)
{
    return step.entry && step.count >= 0 && step.count != shared.count;
}

/* A parameter that was never stepped can take its group's step, since DeepSpeed would have counted the steps without a
 * gradient for it too. Any other would have its moments corrected for the wrong number of steps. */
static void check_within_groups(struct export *export)
{
    const struct universal *plan = export->plan;
    struct tally fresh = {0};
    bool is_refused = false;
    vec_each (param, &plan->trained) {
        struct shared_step step = step_of(export->model, *param);
        struct shared_step shared = plan->steps[universal_group(export->model, *param)];
        if (step.is_fresh && lags(step, export->options->deepspeed_joins_stages ? shared : plan->highest) &&
            fresh.count++ == 0)
            fresh.first = (*param)->fqn;
        if (is_refused || step.is_fresh || !lags(step, shared))
            continue;
        is_refused = true;
        export_refuse_inexact(
            export,
            "%s is %.0f and %s is %.0f, but DeepSpeed keeps one step for a group, and would be given "
            "the highest. Convert for another kind of job, or reset the whole group with `ckptfs edit --reset-state`",
            step.entry->path, step.count, shared.entry->path, shared.count);
    }
    if (fresh.count)
        export_note(export,
                    "has %zu primed parameters, such as %s, that go on from the step of the others in their group (at "
                    "stage 3, in all groups), since DeepSpeed keeps only one. Their first updates differ from a fresh "
                    "optimizer's",
                    fresh.count, fresh.first);
}

/* Only stage 3 would go wrong, so only stage 3 is kept from loading it. */
static void check_between_groups(struct export *export)
{
    struct universal *plan = export->plan;
    const struct shared_step *behind = NULL;
    for (size_t g = 0; !behind && g <= export->model->groups.count; g++)
        behind = !plan->steps[g].is_fresh && lags(plan->steps[g], plan->highest) ? &plan->steps[g] : NULL;
    plan->has_stage3_files = !behind || export->options->inexact;
    if (behind)
        export_note(export, "%s at stage 3, which gives all groups one step, since %s is %.0f and %s is %.0f%s",
                    plan->has_stage3_files ? "is inexact" : "does not load", behind->entry->path, behind->count,
                    plan->highest.entry->path, plan->highest.count,
                    plan->has_stage3_files ? "" : "; with --inexact, stage 3 gets the highest");
}

void universal_share_steps(struct export *export)
{
    struct universal *plan = export->plan;
    plan->steps = arena_alloc(&export->arena, export->model->groups.count + 1, sizeof *plan->steps);
    vec_each (param, &plan->trained) {
        struct shared_step step = step_of(export->model, *param);
        share(&plan->steps[universal_group(export->model, *param)], step);
        share(&plan->highest, step);
    }
    check_within_groups(export);
    if (export->options->deepspeed_joins_stages)
        return;
    check_between_groups(export);
    export_note(export, "is for DeepSpeed up to 0.20.3. Later releases refuse it; name yours with --deepspeed VERSION");
}

const struct entry *universal_step_for(const struct export *export, const struct param *param)
{
    const struct universal *plan = export->plan;
    struct shared_step own = step_of(export->model, param), shared = plan->steps[universal_group(export->model, param)];
    return lags(own, shared) ? shared.entry : own.entry;
}

static struct value options_of(struct export *export, size_t group)
{
    struct value options = group_options(export->model, (int64_t)group);
    options = dict_with(export->values, options, "params", (struct value){0});
    options = dict_with(export->values, options, "param_names", (struct value){0});
    return writable_group(export, options, (struct value){0}, UNPICKLER_FREE);
}

static bool all_agree(struct value groups, const char *name)
{
    bool agreed = name != NULL;
    for (size_t g = 1; agreed && g < value_length(groups); g++)
        agreed = value_equal(value_get(value_at(groups, 0), name), value_get(value_at(groups, g), name));
    return agreed;
}

/* Stage 3 gives the first group's options to all, so it is given only those that all agree on. */
static struct value common_options(struct export *export, struct value groups)
{
    struct value common = value_new_dict(export->values, NULL, 0), first = value_at(groups, 0);
    struct buffer others = {0};
    for (size_t i = 0; i < value_length(first); i++) {
        const char *name = value_string(value_key(first, i));
        if (all_agree(groups, name))
            dict_add(export->values, common, name, value_at(first, i));
        else if (name && !value_string(value_at(first, i)))
            buffer_printf(&others, "%s`%s`", others.length ? ", " : "", name);
    }
    if (others.length && ((const struct universal *)export->plan)->has_stage3_files)
        export_note(export, "leaves the groups at stage 3 with the %s that the training script gives them",
                    buffer_text(&others));
    buffer_free(&others);
    return common;
}

struct summary {
    struct value groups;
    struct value common; /* absent if stage 3 is given each group's options in turn */
    size_t blank_count;
    struct value members; /* the names in each group and then in each blank one */
    struct tensor *step;  /* for stage 3, and never float32; NULL if there is none, or if it stays a number */
};

enum { SLOT_FLAG = 254, SLOT_LIFETIME };

/* Stage 3 gives all its sub-groups the same step tensor, which torch's Adam would raise in place once for each. But it
 * makes a float32 copy for each sub-group whose options say `capturable`. So the step is a float64, and that option is
 * a list that is true until the loader drops this file's dict, and false when the optimizer first looks at it:
 *
 *   flag = [True]; lifetime = set(); weakref.finalize(lifetime, flag.clear) */
static void write_flag(struct buffer *pickle)
{
    pickle_string(pickle, "while_loading");
    pickle_op(pickle, OP_MARK);
    pickle_op(pickle, OP_EMPTY_LIST);
    pickle_remember(pickle, SLOT_FLAG);
    pickle_op(pickle, OP_NEWTRUE);
    pickle_op(pickle, OP_APPEND);
    pickle_global(pickle, "builtins", "set");
    pickle_op(pickle, OP_EMPTY_TUPLE);
    pickle_op(pickle, OP_REDUCE);
    pickle_remember(pickle, SLOT_LIFETIME);
    pickle_global(pickle, "weakref", "finalize");
    pickle_recall(pickle, SLOT_LIFETIME);
    pickle_global(pickle, "builtins", "getattr");
    pickle_recall(pickle, SLOT_FLAG);
    pickle_string(pickle, "clear");
    static const enum opcode closing[] = {OP_TUPLE2, OP_REDUCE, OP_TUPLE2, OP_REDUCE, OP_TUPLE};
    for (size_t i = 0; i < COUNT_OF(closing); i++)
        pickle_op(pickle, closing[i]);
}

/* Writes the option's name and the flag, and then `joiner`, unless the group needs no flag. */
static void write_capturable(struct buffer *pickle, const struct summary *summary, struct value group,
                             enum opcode joiner)
{
    if (!summary->step || option_is_on(group, "capturable"))
        return;
    pickle_string(pickle, "capturable");
    pickle_recall(pickle, SLOT_FLAG);
    pickle_op(pickle, joiner);
}

/* A scheduler may have moved each group's rate, so no script could set those again. Stage 3 calls items() of the first
 * group once for each of its own, and this object answers with each group's in turn:
 *
 *   SimpleNamespace(items=partial(next, iter(the items of each group), ())) */
static void write_in_turn(struct torch_writer *writer, const struct model *model, const struct summary *summary)
{
    struct value groups = summary->groups;
    struct buffer *pickle = &writer->pickle;
    pickle_global(pickle, "types", "SimpleNamespace");
    pickle_op(pickle, OP_EMPTY_TUPLE);
    pickle_op(pickle, OP_REDUCE);
    pickle_open_dict(pickle);
    pickle_string(pickle, "items");
    pickle_global(pickle, "functools", "partial");
    pickle_global(pickle, "builtins", "next");
    pickle_global(pickle, "builtins", "iter");
    pickle_op(pickle, OP_MARK);
    for (size_t g = 0; g < value_length(groups); g++) {
        struct value group = value_at(groups, g);
        pickle_op(pickle, OP_MARK);
        for (size_t i = 0; i < value_length(group); i++) {
            torch_writer_value(writer, model, value_key(group, i), UNPICKLER_FREE);
            torch_writer_value(writer, model, value_at(group, i), UNPICKLER_FREE);
            pickle_op(pickle, OP_TUPLE2);
        }
        write_capturable(pickle, summary, group, OP_TUPLE2);
        pickle_op(pickle, OP_TUPLE);
    }
    static const enum opcode closing[] = {OP_TUPLE, OP_TUPLE1, OP_REDUCE, OP_EMPTY_TUPLE, OP_TUPLE3, OP_REDUCE};
    for (size_t i = 0; i < COUNT_OF(closing); i++)
        pickle_op(pickle, closing[i]);
    pickle_close_dict(pickle);
    pickle_op(pickle, OP_BUILD);
}

static void write_for_stage3(struct torch_writer *writer, const struct export *export, const struct summary *summary)
{
    const struct universal *plan = export->plan;
    struct buffer *pickle = &writer->pickle;
    pickle_open_dict(pickle);
    if (summary->step)
        write_flag(pickle);
    pickle_string(pickle, "param_groups");
    pickle_op(pickle, OP_EMPTY_LIST);
    if (value_is_set(summary->common)) {
        torch_writer_value(writer, export->model, summary->common, UNPICKLER_FREE);
        write_capturable(pickle, summary, summary->common, OP_SETITEM);
    } else {
        write_in_turn(writer, export->model, summary);
    }
    pickle_op(pickle, OP_APPEND);
    pickle_string(pickle, "state");
    pickle_open_dict(pickle);
    if (plan->highest.entry) {
        pickle_int(pickle, 0);
        pickle_open_dict(pickle);
        pickle_string(pickle, "step");
        if (summary->step)
            torch_writer_tensor(writer, (struct region[]){region_whole(summary->step)}, plan->highest.entry->path);
        else
            universal_write_step(writer, export, plan->highest.entry);
        pickle_close_dict(pickle);
    }
    pickle_close_dict(pickle);
    pickle_close_dict(pickle);
}

/* From 0.20.4, groups that come without their members' names must be as many as the engine's. An engine has no empty
 * group, and only one optimizer. */
static bool may_have_other_groups(const struct export *export, const struct summary *summary)
{
    bool may = summary->blank_count || export->model->from->optimizers.count > 1;
    for (size_t g = 0; g < value_length(summary->members); g++)
        may |= value_length(value_at(summary->members, g)) == 0;
    return may;
}

static void build_summary(const struct export *export, const struct export_file *file, struct vfile *out)
{
    const struct summary *summary = file->subject;
    struct torch_writer writer;
    struct buffer *pickle = &writer.pickle;
    torch_writer_begin(&writer);
    pickle_open_dict(pickle);
    pickle_string(pickle, "ds_version");
    pickle_string(pickle, "0.19.6"); /* The loader refuses a version that is empty or very old. */
    pickle_string(pickle, "param_groups");
    torch_writer_value(&writer, export->model, summary->groups, UNPICKLER_FREE);
    for (size_t i = 0; i < summary->blank_count; i++) {
        pickle_op(pickle, OP_EMPTY_DICT);
        pickle_op(pickle, OP_APPEND);
    }
    if (may_have_other_groups(export, summary)) {
        pickle_string(pickle, "param_group_param_names");
        torch_writer_value(&writer, export->model, summary->members, UNPICKLER_FREE);
    }
    if (((const struct universal *)export->plan)->has_stage3_files) {
        pickle_string(pickle, "optimizer_state_dict");
        write_for_stage3(&writer, export, summary);
    }
    pickle_close_dict(pickle);
    torch_writer_end(&writer, out);
}

void universal_add_summary(struct export *export)
{
    const struct universal *plan = export->plan;
    struct pickle *heap = export->values;
    struct summary *summary = arena_new(&export->arena, struct summary);
    summary->groups = value_new_list(heap, NULL, 0);
    summary->members = value_new_list(heap, NULL, 0);
    for (size_t g = 0; g < export->model->groups.count; g++) {
        value_append(heap, summary->groups, (struct value[]){options_of(export, g)}, 1);
        value_append(heap, summary->members, (struct value[]){value_new_list(heap, NULL, 0)}, 1);
    }
    /* Stages 1 and 2 load only as many groups as are listed, and each parameter without one may be in its own. */
    vec_each (param, &plan->trained) {
        struct value name = value_new_string(heap, (*param)->fqn);
        summary->blank_count += (*param)->group == NONE;
        if ((*param)->group == NONE)
            value_append(heap, summary->members, (struct value[]){value_new_list(heap, &name, 1)}, 1);
        else
            value_append(heap, value_at(summary->members, (size_t)(*param)->group), &name, 1);
    }
    if (all_agree(summary->groups, "lr"))
        summary->common = common_options(export, summary->groups);
    const struct entry *step = plan->highest.entry;
    if (step && !stays_a_number(export, step))
        summary->step =
            step->tensor->dtype == DT_FLOAT32 ? tensor_cast(&export->arena, step->tensor, DT_FLOAT64) : step->tensor;
    export_add(export, universal_path(export, "zero/optimizer_state.pt"), build_summary, summary);
}

/* DeepSpeed's universal checkpoint:
 *
 *   latest_universal                        the tag
 *   <tag>/mp_rank_00_model_states.pt        counters, and what is not trained; stage 3 looks for the next name instead
 *   <tag>/zero_pp_rank_0_mp_rank_00_model_states.pt
 *   <tag>/zero/optimizer_state.pt           the groups' options, and for stage 3 the one step
 *   <tag>/zero/<fqn>/<state>.pt             {param: float32 tensor}; step.pt is the bare value
 *
 * DeepSpeed unpickles all of these freely. */
#include "export/exporter.h"

struct universal {
    const char *tag;
    const struct entry *step; /* the first that there is */
    int64_t steps;
};

static bool is_trained(const struct param *param)
{
    return param->state_count || (param->weight && param->group != NONE);
}

const char *obstacle_to_universal(const struct model *model)
{
    if (!model_has_optimizer(model))
        return "it is an optimizer's checkpoint, and there is no optimizer; `ckptfs prime --optimizer NAME` makes one";
    model_each_param(param, model) if (is_trained(param) && !fqn_is_id(param->fqn)) return NULL;
    return "it has a folder for each trained parameter's name, and none has a name; give the names with --names";
}

/* DeepSpeed's own Adams count in Python ints, and torch's Adam refuses those. */
static void write_step(struct torch_writer *writer, const struct export *export, const struct entry *step)
{
    struct region region = region_whole(step->tensor);
    if (step->is_number && export->model->from->traits.counts_in_ints)
        torch_writer_number(writer, &region, step->path);
    else
        torch_writer_tensor(writer, &region, step->path);
}

static void build_state(const struct export *export, const struct export_file *file, struct vfile *out)
{
    const struct entry *entry = file->subject;
    struct region region = region_whole(entry->tensor);
    struct torch_writer writer;
    torch_writer_begin(&writer);
    if (text_is(entry->state, "step")) {
        write_step(&writer, export, entry);
    } else {
        region.dtype = dtype_is_float(region.dtype) ? DT_FLOAT32 : region.dtype;
        pickle_open_dict(&writer.pickle);
        pickle_string(&writer.pickle, "param");
        torch_writer_tensor(&writer, &region, entry->path);
        pickle_close_dict(&writer.pickle);
    }
    torch_writer_end(&writer, out);
}

static int64_t count_steps(const struct export *export, const struct entry *step)
{
    const struct entry *saved = referent_of(export->model, "extra/global_steps");
    struct error ignored;
    double steps = 0;
    if (saved && !saved->tensor) {
        value_number(saved->value, &steps);
    } else if (step) {
        struct region region = region_whole(step->tensor);
        steps = region_read_number(&region, &steps, &ignored) < 0 ? 0 : steps;
    }
    return steps >= 0 && steps < 1e18 ? (int64_t)steps : 0;
}

static struct value shape_value(struct pickle *heap, const struct shape *shape)
{
    struct value axes[MAX_AXES];
    for (int axis = 0; axis < shape->ndim; axis++)
        axes[axis] = value_new_int(heap, shape->dim[axis]);
    return value_new_list(heap, axes, (size_t)shape->ndim);
}

/* A dict of names and shapes for each group, and one more for the trained parameters that are in none. */
static struct value param_shapes(struct export *export, const param_list *optimized)
{
    struct pickle *heap = export->values;
    struct value shapes = value_new_list(heap, NULL, 0);
    vec_each (each, optimized) {
        const struct param *param = *each;
        size_t group = param->group == NONE ? export->model->groups.count : (size_t)param->group;
        if (!is_trained(param) || !param->shape)
            continue;
        while (value_length(shapes) <= group)
            value_append(heap, shapes, (struct value[]){value_new_dict(heap, NULL, 0)}, 1);
        dict_add(heap, value_at(shapes, group), param->fqn, shape_value(heap, param->shape));
    }
    return shapes;
}

static struct value model_states(struct export *export, const param_list *optimized)
{
    static const char *const counters[] = {"global_steps", "skipped_steps", "global_samples", "lr_scheduler", NULL};
    const struct universal *plan = export->plan;
    struct pickle *heap = export->values;
    struct value states = value_new_dict(heap, NULL, 0);
    dict_add(heap, states, "dp_world_size", value_new_int(heap, 1));
    dict_add(heap, states, "mp_world_size", value_new_int(heap, 1));
    dict_add(heap, states, "global_steps", value_new_int(heap, plan->steps));
    dict_add(heap, states, "skipped_steps", value_new_int(heap, 0));
    dict_add(heap, states, "param_shapes", param_shapes(export, optimized));
    dict_add(heap, states, "shared_params", value_new_dict(heap, NULL, 0));
    dict_add(heap, states, "buffer_names", value_new_list(heap, NULL, 0));
    for (const char *const *key = counters; export->model->from->traits.counts_in_ints && *key; key++) {
        const char *path = arena_format(&export->arena, "extra/%s", *key);
        struct value saved = value_new_reference(heap, path);
        if (referent_of(export->model, path) &&
            export_carry_value(export, saved, UNPICKLER_FREE, "the engine", value_new_string(heap, *key)))
            states = dict_with(heap, states, *key, saved);
    }
    return states;
}

static struct value options_of(struct export *export, size_t group)
{
    struct value options = group_options(export->model, (int64_t)group);
    options = dict_with(export->values, options, "params", (struct value){0});
    options = dict_with(export->values, options, "param_names", (struct value){0});
    return writable_group(export, options, (struct value){0}, UNPICKLER_FREE);
}

/* Stage 3 gives the first group's options to all, so it is given only those that all agree on. */
static struct value common_options(struct pickle *heap, struct value groups)
{
    struct value common = value_new_dict(heap, NULL, 0), first = value_at(groups, 0);
    for (size_t i = 0; i < value_length(first); i++) {
        const char *name = value_string(value_key(first, i));
        bool agreed = name != NULL;
        for (size_t g = 1; agreed && g < value_length(groups); g++)
            agreed = value_equal(value_at(first, i), value_get(value_at(groups, g), name));
        if (agreed)
            dict_add(heap, common, name, value_at(first, i));
    }
    return common;
}

struct summary {
    struct value groups, groups_for_stage3;
};

static void build_summary(const struct export *export, const struct export_file *file, struct vfile *out)
{
    const struct universal *plan = export->plan;
    const struct summary *summary = file->subject;
    struct torch_writer writer;
    struct buffer *pickle = &writer.pickle;
    torch_writer_begin(&writer);
    pickle_open_dict(pickle);
    pickle_string(pickle, "ds_version");
    pickle_string(pickle, "0.19.6"); /* The loader refuses a version that is empty or very old. */
    pickle_string(pickle, "param_groups");
    torch_writer_value(&writer, export->model, summary->groups, UNPICKLER_FREE);
    pickle_string(pickle, "optimizer_state_dict");
    pickle_open_dict(pickle);
    pickle_string(pickle, "param_groups");
    torch_writer_value(&writer, export->model, summary->groups_for_stage3, UNPICKLER_FREE);
    pickle_string(pickle, "state");
    pickle_open_dict(pickle);
    if (plan->step) {
        pickle_int(pickle, 0);
        pickle_open_dict(pickle);
        pickle_string(pickle, "step");
        write_step(&writer, export, plan->step);
        pickle_close_dict(pickle);
    }
    for (int depth = 0; depth < 3; depth++)
        pickle_close_dict(pickle);
    torch_writer_end(&writer, out);
}

static const char *in_tag(struct export *export, const char *name)
{
    return arena_format(&export->arena, "universal/%s/%s", ((const struct universal *)export->plan)->tag, name);
}

static void add_summary(struct export *export)
{
    struct pickle *heap = export->values;
    struct summary *summary = arena_new(&export->arena, struct summary);
    summary->groups = value_new_list(heap, NULL, 0);
    for (size_t g = 0; g < export->model->groups.count; g++)
        value_append(heap, summary->groups, (struct value[]){options_of(export, g)}, 1);
    summary->groups_for_stage3 = value_new_list(heap, (struct value[]){common_options(heap, summary->groups)}, 1);
    export_add(export, in_tag(export, "zero/optimizer_state.pt"), build_summary, summary);
}

/* The loader looks for a folder of just the parameter's name, so a name that needs encoding cannot be given one. */
static bool can_be_file_name(const char *name)
{
    return *name && *name != '.' && !strchr(name, '/') && strlen(name) <= 250;
}

static void add_state(struct export *export, const char *state, const struct entry *entry)
{
    if (!can_be_file_name(entry->fqn) || !can_be_file_name(state) || fqn_is_id(entry->fqn)) {
        export_leave_out(export, entry, ", whose name cannot be a folder's");
        return;
    }
    export_carry(export, entry);
    export_add(export, in_tag(export, arena_format(&export->arena, "zero/%s/%s.pt", entry->fqn, state)), build_state,
               entry);
}

static void add_trained(struct export *export, const struct param *param)
{
    const struct entry *weight = param->weight, *master = param_state(param, MASTER);
    for (size_t i = 0; i < param->state_count; i++)
        add_state(export, param->states[i]->state, param->states[i]);
    if (master && weight && weight->changed_ns && !weight->is_master)
        export_note(export, "has the master of %s, and not the weight that was written; write %s too", weight->path,
                    master->path);
    if (master && weight)
        export_carry(export, weight);
    else if (weight)
        add_state(export, MASTER, weight);
    else if (!master)
        export_note(export, "has neither a master nor a weight for %s, so DeepSpeed will not load it",
                    path_of_state(&export->arena, param->fqn, NULL));
}

/* Returns the dict of the buffers and frozen weights. */
static struct value add_untrained(struct export *export)
{
    struct pickle *heap = export->values;
    struct value module = value_new_dict(heap, NULL, 0);
    struct tally untrained = {0};
    model_each_param(param, export->model)
    {
        if (!param->weight || is_trained(param))
            continue;
        add_state(export, MASTER, param->weight);
        dict_add(heap, module, param->fqn, value_new_reference(heap, param->weight->root_path));
        if (param->weight->tied_to == NONE && untrained.count++ == 0)
            untrained.first = param->weight->path;
    }
    if (untrained.count)
        export_note(export,
                    "holds %zu buffers and frozen weights, such as %s. From a universal checkpoint DeepSpeed loads no "
                    "frozen weight, and buffers only since 0.20: load export/model.safetensors into engine.module too",
                    untrained.count, untrained.first);
    return module;
}

void plan_universal(struct export *export)
{
    struct universal *plan = export->plan = arena_new(&export->arena, struct universal);
    struct pickle *heap = export->values;
    param_list optimized = {0};
    model_optimized(export->model, &optimized);
    vec_each (param, &optimized)
        plan->step = plan->step ? plan->step : param_state(*param, "step");
    plan->steps = count_steps(export, plan->step);
    plan->tag = arena_format(&export->arena, "global_step%lld_universal", (long long)plan->steps);
    vec_each (param, &optimized)
        if (is_trained(*param))
            add_trained(export, *param);
    struct value module = add_untrained(export), states = model_states(export, &optimized);
    add_summary(export);
    export_add_value(export, in_tag(export, "mp_rank_00_model_states.pt"), dict_with(heap, states, "module", module),
                     UNPICKLER_FREE);
    export_add_value(export, in_tag(export, "zero_pp_rank_0_mp_rank_00_model_states.pt"),
                     dict_with(heap, states, "module", value_new_dict(heap, NULL, 0)), UNPICKLER_FREE);
    export_add_text(export, "universal/latest_universal", plan->tag);
    vec_free(&optimized);
}

/* DeepSpeed's universal checkpoint:
 *
 *   latest_universal                        the tag
 *   <tag>/mp_rank_00_model_states.pt        counters, and what is not trained; stage 3 looks for the next name instead
 *   <tag>/zero_pp_rank_0_mp_rank_00_model_states.pt
 *   <tag>/zero/optimizer_state.pt           the groups' options, and for stage 3 the one step
 *   <tag>/zero/<fqn>/<state>.pt             {param: float32 tensor}; step.pt is the bare value */
#include "export/exporter.h"

static bool is_trained(const struct view_parameter *parameter)
{
    return parameter->states.count || (parameter->weight && parameter->parameter->group);
}

bool offers_universal(const struct view *view)
{
    vec_each (parameter, &view->parameters)
        if (is_trained(parameter) && !fqn_is_id(parameter->fqn))
            return has_optimizer(view);
    return false;
}

struct universal {
    struct map trained;
    const struct member *step;
    bool from_deepspeed;
};

/* DeepSpeed's own Adams count in Python ints; torch's refuses those. */
static void write_step(struct torch_writer *writer, const struct universal *plan, const struct member *step)
{
    if (step->entry->is_number && plan->from_deepspeed)
        torch_writer_number(writer, &step->whole, step->path);
    else
        torch_writer_tensor(writer, &step->whole, step->path);
}

static void build_state(const struct export *export, const struct export_file *file, struct vfile *out)
{
    const struct member *member = file->subject;
    struct region region = member->whole;
    struct torch_writer writer;
    torch_writer_begin(&writer);
    if (text_is(member->entry->state, "step")) {
        write_step(&writer, export->plan, member);
    } else {
        region.dtype = dtype_is_float(region.dtype) ? DT_FLOAT32 : region.dtype;
        pickle_open_dict(&writer.pickle);
        pickle_string(&writer.pickle, "param");
        torch_writer_tensor(&writer, &region, member->path);
        pickle_close_dict(&writer.pickle);
    }
    torch_writer_end(&writer, out);
}

static json_t *saved_value(const struct view *view, const char *path)
{
    const struct entry *entry = snapshot_find(view->snapshot, path);
    return entry ? json_from_text(entry->json) : NULL;
}

static int64_t count_steps(const struct export *export)
{
    const struct universal *plan = export->plan;
    json_t *saved = saved_value(export->view, "extra/global_steps");
    struct error ignored;
    double steps = json_number_value(saved);
    if (!saved && plan->step && region_read_number(&plan->step->whole, &steps, &ignored) < 0)
        steps = 0;
    json_decref(saved);
    return steps >= 0 && steps < 1e18 ? (int64_t)steps : 0;
}

static json_t *describe_model(const struct export *export)
{
    static const char *const carried[] = {"skipped_steps", "global_samples", "lr_scheduler", NULL};
    const struct view *view = export->view;
    const struct universal *plan = export->plan;
    json_t *model =
        json_pack("{s:i,s:i,s:I,s:i,s:[],s:{},s:[]}", "dp_world_size", 1, "mp_world_size", 1, "global_steps",
                  (json_int_t)count_steps(export), "skipped_steps", 0, "param_shapes", "shared_params", "buffer_names");
    for (const char *const *key = carried; plan->from_deepspeed && *key; key++) {
        char *path = xformat("extra/%s", *key);
        json_object_set_new(model, *key, saved_value(view, path));
        free(path);
    }
    json_t *shapes = json_object_get(model, "param_shapes");
    vec_each (parameter, &view->parameters) {
        const struct shape *shape =
            map_get(&plan->trained, parameter->fqn) ? parameter_shape(parameter->parameter) : NULL;
        while (shape && json_array_size(shapes) <= parameter->parameter->group_number)
            json_array_append_new(shapes, json_object());
        if (shape)
            json_object_set_new(json_array_get(shapes, parameter->parameter->group_number), parameter->fqn,
                                json_ints(shape->dim, shape->ndim));
    }
    return model;
}

static void build_model(const struct export *export, const struct export_file *file, struct vfile *out)
{
    const struct universal *plan = export->plan;
    json_t *model = describe_model(export), *value;
    const char *key;
    struct torch_writer writer;
    torch_writer_begin(&writer);
    pickle_open_dict(&writer.pickle);
    json_object_foreach (model, key, value) {
        pickle_string(&writer.pickle, key);
        pickle_json(&writer.pickle, value, false);
    }
    pickle_string(&writer.pickle, "module");
    pickle_open_dict(&writer.pickle);
    vec_each (member, &export->view->members) {
        if (file->count && member->entry->role == ROLE_MODEL && !map_get(&plan->trained, member->fqn)) {
            pickle_string(&writer.pickle, member->fqn);
            write_member(&writer, member);
        }
    }
    pickle_close_dict(&writer.pickle);
    pickle_close_dict(&writer.pickle);
    torch_writer_end(&writer, out);
    json_decref(model);
}

/* Stage 3 gives the first group's options to all, so it is given only those that all agree on. */
static json_t *common_options(const json_t *groups)
{
    json_t *common = json_object(), *value;
    const char *key;
    json_object_foreach (json_array_get(groups, 0), key, value) {
        bool agreed = option_is_tuple(key);
        for (size_t g = 1; agreed && g < json_array_size(groups); g++)
            agreed = json_equal(value, json_object_get(json_array_get(groups, g), key));
        if (agreed)
            json_object_set(common, key, value);
    }
    return common;
}

static void write_group_list(struct torch_writer *writer, const json_t *groups)
{
    pickle_string(&writer->pickle, "param_groups");
    pickle_op(&writer->pickle, OP_EMPTY_LIST);
    for (size_t g = 0; g < json_array_size(groups); g++) {
        json_t *options = json_copy(json_array_get(groups, g));
        json_object_del(options, "param_names");
        pickle_open_dict(&writer->pickle);
        torch_writer_options(writer, options);
        pickle_close_dict(&writer->pickle);
        pickle_op(&writer->pickle, OP_APPEND);
        json_decref(options);
    }
}

static void build_summary(const struct export *export, const struct export_file *file, struct vfile *out)
{
    (void)file;
    const struct universal *plan = export->plan;
    json_t *for_stage3 = json_pack("[o]", common_options(export->view->groups));
    struct torch_writer writer;
    struct buffer *pickle = &writer.pickle;
    torch_writer_begin(&writer);
    pickle_open_dict(pickle);
    pickle_string(pickle, "ds_version");
    pickle_string(pickle, "0.19.6"); /* the loader refuses one that is empty or very old */
    write_group_list(&writer, export->view->groups);
    pickle_string(pickle, "optimizer_state_dict");
    pickle_open_dict(pickle);
    write_group_list(&writer, for_stage3);
    pickle_string(pickle, "state");
    pickle_open_dict(pickle);
    if (plan->step) {
        pickle_int(pickle, 0);
        pickle_open_dict(pickle);
        pickle_string(pickle, "step");
        write_step(&writer, plan, plan->step);
        pickle_close_dict(pickle);
    }
    for (int depth = 0; depth < 3; depth++)
        pickle_close_dict(pickle);
    torch_writer_end(&writer, out);
    json_decref(for_stage3);
}

/* The loader looks for a folder of just the parameter's name, so a name that needs encoding cannot be given one. */
static bool can_be_file_name(const char *name)
{
    return *name && *name != '.' && !strchr(name, '/') && strlen(name) <= 250;
}

static void add_state(struct export *export, const char *tag, const char *fqn, const char *state,
                      const struct member *member)
{
    if (can_be_file_name(fqn) && can_be_file_name(state) && !fqn_is_id(fqn))
        export_add(export, arena_format(&export->arena, "universal/%s/zero/%s/%s.pt", tag, fqn, state), build_state,
                   member);
    else
        export_note(export, "leaves out %s, whose name cannot be a folder's", member->path);
}

static void add_parameter(struct export *export, const char *tag, const struct view_parameter *parameter)
{
    bool has_master = false;
    vec_each (state, &parameter->states) {
        has_master |= text_is((*state)->entry->state, MASTER);
        add_state(export, tag, parameter->fqn, (*state)->entry->state, *state);
    }
    if (has_master && parameter->weight && parameter->weight->source->changed_ns && !parameter->weight->source->state &&
        !parameter->weight->entry->is_master)
        export_note(export, "has the master of %s, and not the weight that was written; write %s/" MASTER " too",
                    parameter->weight->path, parameter->path);
    if (!has_master && parameter->weight)
        add_state(export, tag, parameter->fqn, MASTER, parameter->weight);
    else if (!has_master)
        export_note(export, "has neither a master nor a weight for %s, so DeepSpeed will not load it", parameter->path);
}

static void free_plan(void *plan)
{
    map_free(&((struct universal *)plan)->trained);
}

void plan_universal(struct export *export)
{
    const struct view *view = export->view;
    struct universal *plan = export->plan = arena_new(&export->arena, struct universal);
    export->free_plan = free_plan;
    plan->from_deepspeed = text_after(json_get_text(view->snapshot->catalog->facts, "format"), "deepspeed");
    export_check(export, CARRIES_MODEL | CARRIES_OPTIMIZER);
    vec_each (parameter, &view->parameters) {
        if (is_trained(parameter))
            map_put(&plan->trained, parameter->fqn, parameter);
        vec_each (state, &parameter->states)
            plan->step = !plan->step && text_is((*state)->entry->state, "step") ? *state : plan->step;
    }
    const char *tag = arena_format(&export->arena, "global_step%lld_universal", (long long)count_steps(export));
    vec_each (parameter, &view->parameters)
        if (is_trained(parameter))
            add_parameter(export, tag, parameter);
    size_t untrained = 0;
    const char *first = NULL;
    vec_each (member, &view->members) {
        if (member->entry->role == ROLE_MODEL && !map_get(&plan->trained, member->fqn)) {
            add_state(export, tag, member->fqn, MASTER, member);
            first = first || member->entry->tied_to ? first : member->path;
            untrained += !member->entry->tied_to;
        }
    }
    if (untrained)
        export_note(export,
                    "holds %zu buffers and frozen weights, such as %s. From a universal checkpoint DeepSpeed loads no "
                    "frozen weight, and buffers only since 0.20: load export/model.safetensors into engine.module too",
                    untrained, first);
    export_add(export, arena_format(&export->arena, "universal/%s/zero/optimizer_state.pt", tag), build_summary, NULL);
    export_add(export, arena_format(&export->arena, "universal/%s/mp_rank_00_model_states.pt", tag), build_model, NULL)
        ->count = 1;
    export_add(export, arena_format(&export->arena, "universal/%s/zero_pp_rank_0_mp_rank_00_model_states.pt", tag),
               build_model, NULL);
    export_add_text(export, "universal/latest_universal", tag);
}

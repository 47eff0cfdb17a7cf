/* The folder of each parameter in a universal checkpoint. */
#include "export/universal.h"

#include "base/checked.h"
#include "format/deepspeed/experts.h"
#include "tensor/derive.h"

static bool is_trained(const struct param *param)
{
    return param->state_count || (param->weight && param->group != NONE);
}

const char *obstacle_to_universal(const struct model *model)
{
    if (!model_has_optimizer(model))
        return "it is an optimizer's checkpoint, and there is no optimizer; `ckptfs prime --optimizer NAME` makes one";
    model_each_param (param, model)
        if (is_trained(param) && !fqn_is_id(param->fqn))
            return NULL;
    return "it has a folder for each trained parameter's name, and none has a name; give the names with --names";
}

const char *universal_path(struct export *export, const char *name)
{
    return arena_format(&export->arena, "universal/%s/%s", ((const struct universal *)export->plan)->tag, name);
}

size_t universal_group(const struct model *model, const struct param *param)
{
    return param->group == NONE ? model->groups.count : (size_t)param->group;
}

struct state_file {
    struct tensor *tensor;
    const char *path;
    struct parallel_cut cut;
    struct value experts; /* the numbers of the experts that lie one after another on axis 0, or absent */
};

static void write_sub_param_shape(struct buffer *pickle, const struct state_file *state)
{
    pickle_global(pickle, "deepspeed.checkpoint.universal_checkpoint", "SubparamShape");
    pickle_op(pickle, OP_EMPTY_TUPLE);
    pickle_op(pickle, OP_NEWOBJ);
    pickle_open_dict(pickle);
    pickle_string(pickle, "patterns");
    pickle_op(pickle, OP_EMPTY_LIST);
    pickle_string(pickle, "partition_dim");
    pickle_int(pickle, state->cut.axis);
    pickle_string(pickle, "shape");
    pickle_op(pickle, OP_MARK);
    for (int axis = 0; axis < state->tensor->shape.ndim; axis++) {
        if (axis == state->cut.axis)
            pickle_value(pickle, state->cut.sizes, UNPICKLER_FREE, NULL, NULL);
        else
            pickle_int(pickle, state->tensor->shape.dim[axis]);
    }
    pickle_op(pickle, OP_TUPLE);
    pickle_close_dict(pickle);
    pickle_op(pickle, OP_BUILD);
}

/* Without these keys, each rank of a model that does its own tensor parallelism would take a block of axis 0. */
static void write_cut(struct buffer *pickle, const struct state_file *state)
{
    if (state->cut.axis) {
        pickle_string(pickle, "cat_dim");
        pickle_int(pickle, state->cut.axis);
    }
    if (value_is_set(state->cut.sizes)) {
        pickle_string(pickle, "sub_param_shape");
        write_sub_param_shape(pickle, state);
    } else if (state->cut.parts > 1) {
        pickle_string(pickle, "param_n_sub_params");
        pickle_int(pickle, state->cut.parts);
    }
    if (state->cut.is_padded) {
        pickle_string(pickle, "vocab_tensor");
        pickle_op(pickle, OP_NEWTRUE);
    }
}

/* The loader gives each expert-parallel rank its share of axis 0. At another ep_size that share has the wrong size,
 * which it refuses. It ignores `expert_numbers`, by which ckptfs reads the file again. */
static void write_experts(struct buffer *pickle, const struct state_file *state)
{
    pickle_string(pickle, "is_expert_param");
    pickle_op(pickle, OP_NEWTRUE);
    pickle_string(pickle, "ep_num_experts");
    pickle_int(pickle, state->tensor->shape.ndim ? state->tensor->shape.dim[0] : 1);
    pickle_string(pickle, "expert_numbers");
    pickle_value(pickle, state->experts, UNPICKLER_FREE, NULL, NULL);
}

static void build_state(const struct export *export, const struct export_file *file, struct vfile *out)
{
    (void)export;
    const struct state_file *state = file->subject;
    struct region region = region_whole(state->tensor);
    struct torch_writer writer;
    region.dtype = dtype_is_float(region.dtype) ? DT_FLOAT32 : region.dtype;
    torch_writer_begin(&writer);
    pickle_open_dict(&writer.pickle);
    pickle_string(&writer.pickle, "param");
    torch_writer_tensor(&writer, &region, state->path);
    write_cut(&writer.pickle, state);
    if (value_is_set(state->experts))
        write_experts(&writer.pickle, state);
    pickle_close_dict(&writer.pickle);
    torch_writer_end(&writer, out);
}

static void build_step(const struct export *export, const struct export_file *file, struct vfile *out)
{
    struct torch_writer writer;
    torch_writer_begin(&writer);
    universal_write_step(&writer, export, file->subject);
    torch_writer_end(&writer, out);
}

/* A `split` term of the view goes before what the checkpoint records. */
static struct parallel_cut cut_of(const struct export *export, const struct param *param, const struct shape *shape)
{
    struct parallel_cut cut = param_details(param)->cut;
    vec_each (split, &export->view->spec.splits) {
        if (split_matches(split, model_param_at(export->view->base, param->number)->fqn)) {
            cut = split->axis == cut.axis ? cut : (struct parallel_cut){.axis = split->axis};
            break;
        }
    }
    return cut.axis >= 0 && cut.axis < shape->ndim ? cut : (struct parallel_cut){0};
}

/* The parameters that the ranks know by the name of the first. Only experts can be several. */
struct namesakes {
    param_list params;
    struct value experts; /* their numbers, or absent if the loader is not to share them out */
};

/* A weight stands in for a master that there is not. */
static const struct entry *source_of(const struct param *param, const char *state)
{
    const struct entry *entry = param_state(param, state);
    return entry || !text_is(state, MASTER) ? entry : param->weight;
}

/* Returns NULL unless all have the state alike. */
static struct tensor *stack(struct export *export, const param_list *params, const char *state)
{
    struct arena *arena = &export->arena;
    struct tensor **tensors = arena_alloc(arena, params->count, sizeof *tensors);
    struct shape first = source_of(params->at[0], state)->tensor->shape;
    struct shape each = first.ndim ? first : (struct shape){.ndim = 1, .dim = {1}}, all = each;
    if (!checked_mul(each.dim[0], (int64_t)params->count, &all.dim[0]) || !shape_is_sane(&all))
        return NULL;
    for (size_t i = 0; i < params->count; i++) {
        const struct entry *entry = source_of(params->at[i], state);
        if (!entry || !dtype_is_float(entry->tensor->dtype) || !shape_equal(&entry->tensor->shape, &first))
            return NULL;
        tensors[i] = tensor_reshape(arena, tensor_cast(arena, entry->tensor, DT_FLOAT32), &each);
    }
    return tensor_concat(arena, tensors, params->count, 0);
}

/* The loader looks for a folder of just the parameter's name, so a name that needs encoding cannot be given one. */
static bool can_be_file_name(const char *name)
{
    return *name && *name != '.' && !strchr(name, '/') && strlen(name) <= 250;
}

static void add_state(struct export *export, const struct namesakes *namesakes, const char *state)
{
    const struct param *param = namesakes->params.at[0];
    const struct entry *entry = source_of(param, state);
    if (!can_be_file_name(entry->fqn) || !can_be_file_name(state) || fqn_is_id(entry->fqn)) {
        export_leave_out(export, entry, ", whose name cannot be a folder's");
        return;
    }
    vec_each (each, &namesakes->params)
        if (source_of(*each, state))
            export_carry(export, source_of(*each, state));
    const char *path = universal_path(export, arena_format(&export->arena, "zero/%s/%s.pt", entry->fqn, state));
    if (text_is(state, "step")) {
        export_add(export, path, build_step, universal_step_for(export, param));
        return;
    }
    struct state_file file = {
        .tensor = namesakes->params.count > 1 ? stack(export, &namesakes->params, state) : entry->tensor,
        .path = entry->path,
        .cut = cut_of(export, param, &entry->tensor->shape),
        .experts = namesakes->experts,
    };
    if (file.tensor)
        export_add(export, path, build_state, arena_copy(&export->arena, &file, sizeof file));
    else
        export_refuse(export,
                      "the experts that share a file with %s do not all have that state; `ckptfs prime` makes "
                      "missing states",
                      entry->path);
}

static void account_for_weight(struct export *export, const struct param *param)
{
    const struct entry *weight = param->weight, *master = param_state(param, MASTER);
    if (master && weight && weight->changed_ns && !weight->is_master)
        export_note(export, "has the master of %s, and not the weight that was written; write %s too", weight->path,
                    master->path);
    if (master && weight)
        export_carry(export, weight);
    else if (!master && !weight)
        export_note(export, "has neither a master nor a weight for %s, so DeepSpeed will not load it",
                    path_of_state(&export->arena, param->fqn, NULL));
}

static void add_folder(struct export *export, const struct namesakes *namesakes)
{
    const struct param *param = namesakes->params.at[0];
    for (size_t i = 0; i < param->state_count; i++)
        add_state(export, namesakes, param->states[i]->state);
    if (param->weight && !param_state(param, MASTER))
        add_state(export, namesakes, MASTER);
}

/* Each expert-parallel rank numbers its experts from zero, and the loader looks for the folders of those names. */
struct expert_layout {
    struct map counts; /* how many experts have a parameter, by its name in expert 0 */
    int64_t ranks;     /* the largest ep_size, which the loader uses for every layer */
};

/* DeepSpeed names a group of experts after the number of ranks that share them. Returns 0 for any other group. */
static int64_t ep_size_of(const struct model *model, const struct param *param)
{
    const char *name = value_string(value_get(group_options(model, param->group), "name"));
    int64_t size;
    return name && text_scan(name, "ep_size_#", &size) ? size : 0;
}

static void survey_experts(struct export *export, struct expert_layout *layout)
{
    const struct universal *plan = export->plan;
    vec_each (param, &plan->trained) {
        int64_t number;
        if (!expert_number((*param)->fqn, &number))
            continue;
        const char *key = expert_renumbered(&export->arena, (*param)->fqn, 0);
        int64_t *count = map_get(&layout->counts, key);
        if (!count)
            map_put(&layout->counts, key, count = arena_new(&export->arena, int64_t));
        *count = max_i64(*count, number + 1);
        layout->ranks = max_i64(layout->ranks, ep_size_of(export->model, *param));
    }
}

/* The same parameter in another expert; NULL unless that is trained at the same ep_size. */
static const struct param *trained_expert(struct export *export, const struct param *param, int64_t number)
{
    const struct model *model = export->model;
    const struct param *other = model_param(model, expert_renumbered(&export->arena, param->fqn, number));
    return other && is_trained(other) && ep_size_of(model, other) == ep_size_of(model, param) ? other : NULL;
}

/* Leaves the list empty if the parameter is in another's folder. Returns false if the experts cannot be shared out. */
static bool find_namesakes(struct export *export, const struct expert_layout *layout, const struct param *param,
                           struct namesakes *namesakes)
{
    struct pickle *heap = export->values;
    int64_t number, ranks = ep_size_of(export->model, param);
    if (!expert_number(param->fqn, &number) || (ranks == 1 && layout->ranks > 1)) {
        vec_push(&namesakes->params, param);
        return true;
    }
    int64_t count = *(const int64_t *)map_get(&layout->counts, expert_renumbered(&export->arena, param->fqn, 0));
    if (ranks == 0 || ranks != layout->ranks || count % ranks)
        return false;
    int64_t each = count / ranks, local = number % each;
    if (number != local)
        return trained_expert(export, param, local);
    namesakes->experts = value_new_list(heap, NULL, 0);
    for (; number < count; number += each) {
        const struct param *other = trained_expert(export, param, number);
        if (!other)
            return false;
        vec_push(&namesakes->params, other);
        value_append(heap, namesakes->experts, (struct value[]){value_new_int(heap, number)}, 1);
    }
    return true;
}

/* Returns a parameter whose experts cannot be shared out, or NULL. */
static const struct param *find_misfit(struct export *export, const struct expert_layout *layout)
{
    const struct universal *plan = export->plan;
    vec_each (param, &plan->trained) {
        struct namesakes namesakes = {0};
        bool fits = find_namesakes(export, layout, *param, &namesakes);
        vec_free(&namesakes.params);
        if (!fits)
            return *param;
    }
    return NULL;
}

static void add_trained(struct export *export)
{
    const struct universal *plan = export->plan;
    struct expert_layout layout = {0};
    survey_experts(export, &layout);
    const struct param *misfit = find_misfit(export, &layout);
    if (misfit)
        export_refuse_inexact(export,
                              "with an ep_size above 1, DeepSpeed would give every rank the first experts, such as for "
                              "%s. To share them out, all must be there, in groups whose `name` in param_groups.json "
                              "is one ep_size_N that divides their number",
                              misfit->fqn);
    else if (layout.counts.count)
        export_note(export,
                    "has the experts laid out for an ep_size of %lld, as their group's `name` in param_groups.json "
                    "says; DeepSpeed refuses it at any other",
                    (long long)layout.ranks);
    vec_each (param, &plan->trained) {
        struct namesakes namesakes = {0};
        if (misfit)
            vec_push(&namesakes.params, *param);
        else
            find_namesakes(export, &layout, *param, &namesakes);
        if (namesakes.params.count)
            add_folder(export, &namesakes);
        account_for_weight(export, *param);
        vec_free(&namesakes.params);
    }
    map_free(&layout.counts);
}

/* Returns the dict of the buffers and frozen weights. */
static struct value add_untrained(struct export *export)
{
    struct pickle *heap = export->values;
    struct value module = value_new_dict(heap, NULL, 0);
    struct tally untrained = {0};
    model_each_param (param, export->model) {
        if (!param->weight || is_trained(param))
            continue;
        add_state(export, &(struct namesakes){.params = {.at = &param, .count = 1}}, MASTER);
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
    param_list optimized = {0};
    model_optimized(export->model, &optimized);
    vec_each (param, &optimized)
        if (is_trained(*param))
            vec_push(&plan->trained, *param);
    universal_share_steps(export);
    plan->global_steps = universal_count_steps(export);
    plan->tag = arena_format(&export->arena, "global_step%lld_universal", (long long)plan->global_steps);
    add_trained(export);
    universal_add_model_states(export, add_untrained(export));
    universal_add_summary(export);
    export_add_text(export, "universal/latest_universal", plan->tag);
    vec_free(&plan->trained);
    vec_free(&optimized);
}

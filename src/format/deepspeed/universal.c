/* A universal checkpoint: the model files of its source, zero/optimizer_state.pt, and zero/<fqn>/<state>.pt, which is
 * a tensor, a number, or {param: tensor}. Those made from stage 3 have flat tensors and no step.pt. */
#include "base/checked.h"
#include "format/claims.h"
#include "format/deepspeed/deepspeed.h"
#include "format/deepspeed/experts.h"
#include "format/deepspeed/plan.h"
#include "tensor/derive.h"

struct universal {
    struct ds *ds;
    struct map trained; /* their local shapes */
    VEC(struct torch_file) files;
    VEC(struct item *) items;
    struct map folders; /* For each stacked expert, the name of the folder that it is in. */
};

static int read_cut(struct item *owner, struct unfolder *unfolder, struct error *err)
{
    struct value root = unfolder->save->root, sub_parts = value_state(value_get(root, "sub_param_shape"));
    struct parallel_cut cut = {.axis = value_int_or(value_get(root, "cat_dim"), 0),
                               .parts = value_int_or(value_get(root, "param_n_sub_params"), 0)};
    if (value_is_dict(sub_parts)) {
        if (pickle_walk_charge(&unfolder->walk, sub_parts, 0, err) < 0)
            return -1;
        json_t *spec = value_to_json(sub_parts);
        cut = cut_of_sub_parts(spec, unfolder->saved->values);
        json_decref(spec);
    }
    cut.is_padded = value_is_true(value_get(root, "vocab_tensor"));
    if (cut.axis || cut.parts || cut.is_padded)
        owner->cut = arena_copy(&unfolder->saved->arena, &cut, sizeof cut);
    return 0;
}

/* export/universal stacks the experts that have one local number, and lists their numbers in the layer. They share all
 * that is not stacked, which is the step. */
static int unstack(struct universal *universal, struct item *item, struct value numbers, struct tensor *stack,
                   struct unfolder *unfolder, struct error *err)
{
    struct ds *ds = universal->ds;
    struct saved *saved = ds->saved;
    const struct shape *shape = map_get(&universal->trained, item->parent->name);
    int64_t count = (int64_t)value_length(numbers), number, total;
    item->lost = true;
    if (!shape || !expert_number(item->parent->name, &number) || stack->shape.ndim == 0 ||
        stack->shape.dim[0] % count || !checked_mul(shape_count(shape), count, &total) ||
        total != shape_count(&stack->shape))
        return fail_file(err, EINVAL, unfolder->walk.name, "its experts do not match param_shapes");
    for (int64_t i = 0, rows = stack->shape.dim[0] / count; i < count; i++) {
        const char *name =
            expert_renumbered(&saved->arena, item->parent->name, value_int_or(value_at(numbers, (size_t)i), -1));
        if (!map_get(&universal->trained, name))
            return fail_file(err, EINVAL, unfolder->walk.name, "holds an expert that is not in param_shapes");
        struct item *owner = saved_child(saved, ds_states(ds, ds->main), name);
        struct item *state = saved_child(saved, owner, item->name);
        struct tensor *expert = tensor_slice(&saved->arena, stack, 0, i * rows, rows, 1);
        state->tensor = saved_new_tensor(saved, stack->dtype, shape);
        state->key = item->key;
        state->lost = false;
        map_put(&universal->folders, name, item->parent->name);
        if (saved_check_size(saved, 1, unfolder->walk.name, err) < 0 ||
            ds_store(ds, state->tensor, tensor_reshape(&saved->arena, expert, shape), &(struct destination){0}, err) <
                0)
            return -1;
    }
    return 0;
}

static int use_state(void *context, size_t index, struct unfolder *unfolder, struct error *err)
{
    struct universal *universal = context;
    struct item *item = universal->items.at[index];
    struct value value = unfolder->save->root;
    struct array array;
    value = value_is_set(value_get(value, "param")) ? value_get(value, "param") : value;
    item->lost = false;
    if (!torchsave_is_array(value))
        return unfold(unfolder, value, item, err);
    if (torchsave_array(unfolder->save, value, &array, err) < 0) {
        item->lost = true;
        return -1;
    }
    const struct shape *shape = universal->ds->tp_degree == 1 ? map_get(&universal->trained, item->parent->name) : NULL;
    struct tensor *stored = saved_tensor_of(unfolder->saved, &array, 0);
    struct value experts = value_get(unfolder->save->root, "expert_numbers");
    if (value_length(experts) > 1)
        return unstack(universal, item, experts, stored, unfolder, err);
    if (text_is(item->name, "fp32") && read_cut(item->parent, unfolder, err) < 0)
        return -1;
    if (!shape || array.shape.ndim != 1 || array.shape.dim[0] != shape_count(shape) ||
        shape_equal(shape, &array.shape) || text_is(item->name, "step")) {
        item->tensor = stored;
        return 0;
    }
    item->tensor = saved_new_tensor(unfolder->saved, array.dtype, shape);
    return ds_store(universal->ds, item->tensor, tensor_reshape(&unfolder->saved->arena, stored, shape),
                    &(struct destination){0}, err);
}

static int use_summary(void *context, size_t index, struct unfolder *unfolder, struct error *err)
{
    (void)index;
    static const char *const consumed[] = {"param_groups", NULL};
    struct ds *ds = ((struct universal *)context)->ds;
    struct value root = unfolder->save->root, inner = value_get(root, "optimizer_state_dict");
    struct value groups = value_get(ds->stage3 && value_is_set(inner) ? inner : root, "param_groups");
    for (struct ds_slice *slice = ds->slices; slice < ds->slices + ds->slice_count; slice += ds->tp_degree) {
        if (ds_read_groups(ds, slice, groups, unfolder, err) < 0)
            return -1;
        for (size_t b = 0; b < slice->buffers.count; b++) {
            struct value step = value_get(value_get_int(value_get(inner, "state"), (int64_t)b), "step");
            vec_each (parameter, &slice->buffers.at[b].parameters) {
                struct item *owner = saved_find(ds->saved, ds_states(ds, ds->main), parameter->name);
                ds_add_to_group(ds, slice->buffers.at[b].group, parameter->name);
                if (owner && ds->stage3 && value_is_set(step) && !saved_find(ds->saved, owner, "step") &&
                    unfold(unfolder, step, saved_child(ds->saved, owner, "step"), err) < 0)
                    return -1;
            }
        }
    }
    return unfold_except(unfolder, root, consumed, ds->optimizer_rest->root, err);
}

static void add_state(struct universal *universal, const char *folder, const char *owner, const char *file)
{
    struct saved *saved = universal->ds->saved;
    struct item *item = saved_child(saved, ds_states(universal->ds, universal->ds->main), owner);
    item = saved_child(saved, item, arena_strndup(&saved->arena, file, strlen(file) - strlen(".pt")));
    if (item->key)
        return;
    const char *stack = map_get(&universal->folders, owner);
    struct file *source = fileset_add(saved->files, fileset_join(saved->files, folder, stack ? stack : owner), file);
    item->key = source->name;
    item->lost = true;
    vec_push(&universal->files, torch_file_of(source, 0));
    vec_push(&universal->items, item);
}

static int read_added(struct universal *universal, struct error *err)
{
    int rc = unfold_each(universal->ds->saved, universal->files.at, universal->files.count, use_state, universal, err);
    universal->files.count = universal->items.count = 0;
    return rc;
}

static void list_trained(struct universal *universal, strings *names)
{
    struct ds *ds = universal->ds;
    for (struct ds_slice *slice = ds->slices; slice < ds->slices + ds->slice_count; slice++) {
        vec_each (buffer, &slice->buffers) {
            vec_each (parameter, &buffer->parameters) {
                map_put(&universal->trained, parameter->name, &parameter->shape);
                vec_push(names, parameter->name);
            }
        }
    }
}

/* The converter writes the same files for every parameter, so one that lacks some has lost them. Those are looked for
 * last, since a file may hold several experts. */
static int read_states(struct universal *universal, const char *folder, struct error *err)
{
    static const char *const usual[] = {"fp32.pt", "exp_avg.pt", "exp_avg_sq.pt", "step.pt"};
    struct fileset *files = universal->ds->saved->files;
    bool seen[COUNT_OF(usual)] = {true};
    strings trained = {0};
    list_trained(universal, &trained);
    vec_each (owner, &fileset_list(files, folder)->folders) {
        vec_each (file, &fileset_list(files, fileset_join(files, folder, *owner))->files) {
            for (size_t i = 0; i < COUNT_OF(usual); i++)
                seen[i] |= strcasecmp(*file, usual[i]) == 0;
            if (text_has_suffix(*file, ".pt"))
                add_state(universal, folder, *owner, *file);
        }
    }
    int rc = read_added(universal, err);
    vec_each (name, &trained)
        for (size_t i = 0; !universal->ds->has_experts && i < COUNT_OF(usual); i++)
            if (seen[i])
                add_state(universal, folder, *name, usual[i]);
    vec_free(&trained);
    return rc < 0 ? rc : read_added(universal, err);
}

/* A master and its moments have one shape. Where they have not, only the model file can say which is the stranger. */
static void drop_misfits(struct universal *universal)
{
    static const char *const alike[] = {"fp32", "exp_avg", "exp_avg_sq"};
    struct ds *ds = universal->ds;
    item_each (owner, ds_states(ds, ds->main)) {
        const struct shape *wanted = map_get(&universal->trained, owner->name);
        struct item *items[COUNT_OF(alike)];
        size_t count = 0;
        bool agree = true;
        for (size_t i = 0; i < COUNT_OF(alike); i++) {
            struct item *item = saved_find(ds->saved, owner, alike[i]);
            if (item && item->tensor) {
                items[count++] = item;
                agree &= shape_equal(&item->tensor->shape, &items[0]->tensor->shape);
            }
        }
        for (size_t i = 0; !agree && i < count; i++) {
            if (wanted && shape_equal(wanted, &items[i]->tensor->shape))
                continue;
            problems_add_about(
                ds->saved->problems, (struct problem){.severity = PROBLEM_DAMAGE, .file = items[i]->key},
                "has the shape %s, unlike the states beside it, so it is another parameter's; restore it "
                "from a copy",
                shape_text(&items[i]->tensor->shape).text);
            items[i]->tensor = NULL;
            items[i]->lost = true;
        }
    }
}

/* From 0.20 on, buffers, ties and frozen weights get a lone fp32.pt too. That is no master: it stands in for the
 * weight where the model files have none, and otherwise goes under extra/. */
static void set_aside_untrained(struct universal *universal)
{
    struct ds *ds = universal->ds;
    struct saved *saved = ds->saved;
    item_each (owner, universal->trained.count && !ds->has_experts ? ds_states(ds, ds->main) : NULL) {
        struct item *copy = saved_find(saved, owner, "fp32");
        if (!copy || owner->first != owner->last || map_get(&universal->trained, owner->name))
            continue;
        struct item *weight = saved_child(saved, ds_model(ds, ds->main), owner->name);
        bool stands_in =
            !weight->tensor || (copy->tensor && !shape_equal(&weight->tensor->shape, &copy->tensor->shape));
        struct item *target =
            stands_in ? weight : saved_child(saved, saved_child(saved, ds->by_rank->root, "zero"), owner->name);
        target->tensor = copy->tensor;
        target->key = copy->key;
        target->lost = copy->lost;
        owner->first = owner->last = NULL;
        copy->tensor = NULL;
    }
}

int ds_read_universal(struct ds *ds, struct error *err)
{
    struct universal universal = {ds};
    struct fileset *files = ds->saved->files;
    const char *folder = fileset_join(files, ds->listing->folder, "zero");
    struct torch_file summary = torch_file_of(fileset_add(files, folder, "optimizer_state.pt"), 0);
    int rc = read_states(&universal, folder, err);
    if (rc == 0)
        rc = unfold_each(ds->saved, &summary, 1, use_summary, &universal, err);
    drop_misfits(&universal);
    set_aside_untrained(&universal);
    map_free(&universal.trained);
    map_free(&universal.folders);
    vec_free(&universal.files);
    vec_free(&universal.items);
    return rc;
}

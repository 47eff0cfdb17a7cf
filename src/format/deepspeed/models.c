/* Model files: {module, buffer_names, param_shapes, shared_params, frozen_param_*, optimizer (stage 0), ...}, one for
 * each slice, or at stage 3 for each rank; and the bare state dicts of pipeline layers and experts. */
#include "base/checked.h"
#include "format/claims.h"
#include "format/deepspeed/deepspeed.h"

/* Keys that become model/ and optim/, or only describe them. */
static const char *const CONSUMED[] = {
    "module", "optimizer", "param_shapes", "frozen_param_shapes", "frozen_param_fragments", "shared_params", NULL};

struct batch {
    struct ds *ds;
    VEC(struct torch_file) files;
    VEC(struct ds_name) names;
};

static int add_json(struct unfolder *unfolder, struct value value, json_t *into, struct error *err)
{
    if (pickle_walk_charge(&unfolder->walk, value, 0, err) < 0)
        return -1;
    json_t *more = value_to_json(value), *member;
    const char *key;
    json_object_foreach (more, key, member) { /* each pipeline stage lists its own */
        json_t *known = json_object_get(into, key);
        if (json_array_extend(known, member) < 0 && json_object_update(known, member) < 0)
            json_object_set(into, key, member);
    }
    json_array_extend(into, more);
    json_decref(more);
    return 0;
}

static int read_weights(struct ds *ds, struct part *part, struct value weights, const char *prefix,
                        const char *key_prefix, struct unfolder *unfolder, struct error *err)
{
    struct arena *arena = &ds->saved->arena;
    for (size_t i = 0; i < value_length(weights); i++) {
        const char *key = value_string(value_key(weights, i));
        if (!key || strlen(key) > MAX_KEY_BYTES)
            return fail_file(err, EINVAL, unfolder->walk.name, "a weight's name is not text, or is too long");
        struct item *item = saved_child(ds->saved, ds_model(ds, part), arena_format(arena, "%s%s", prefix, key));
        item->key = arena_format(arena, "%s%s", key_prefix, key);
        if (unfold(unfolder, value_at(weights, i), item, err) < 0)
            return -1;
    }
    return 0;
}

static int read_frozen(struct ds *ds, struct ds_slice *slice, int rank, struct unfolder *unfolder, struct error *err)
{
    struct value root = unfolder->save->root, shapes = value_get(root, "frozen_param_shapes");
    struct value fragments = value_get(root, "frozen_param_fragments");
    for (size_t i = 0; i < value_length(shapes); i++) {
        struct ds_buffer *buffer = ds_buffer_at(&slice->frozen, i);
        struct ds_parameter parameter = {arena_strdup(&ds->saved->arena, value_string(value_key(shapes, i)))};
        parameter.shape.ndim = value_ints(value_at(shapes, i), parameter.shape.dim, MAX_AXES);
        if (!parameter.name || !shape_is_sane(&parameter.shape) ||
            !text_is(parameter.name, value_string(value_key(fragments, i))) ||
            (buffer->parameters.count && !text_is(parameter.name, buffer->parameters.at[0].name)))
            return fail_file(err, EINVAL, unfolder->walk.name, "its frozen parameters do not match their shapes");
        if (!buffer->parameters.count)
            vec_push(&buffer->parameters, parameter);
        buffer->partitions = slice->ranks;
        if (ds_add_flat(ds, buffer, "", rank, value_at(fragments, i), unfolder, err) < 0)
            return -1;
    }
    return 0;
}

struct weight_view {
    const char *name;
    int64_t place;
    struct array array;
};

static int compare_views(const void *left, const void *right)
{
    const struct weight_view *a = left, *b = right;
    int order = compare_i64((int64_t)a->array.storage.window.offset, (int64_t)b->array.storage.window.offset);
    order = order ? order : compare_i64((int64_t)a->array.skip, (int64_t)b->array.skip);
    return order ? order : compare_i64(a->place, b->place);
}

/* The fused fp16 optimizer keeps flat masters and saves no param_shapes. But the weights are views of one flat
 * storage for each group, so their offsets give the order, where just one storage has a master's length. */
static void find_flat_group(struct ds *ds, struct ds_buffer *buffer, const struct weight_view *views, size_t count,
                            int64_t length)
{
    uint64_t storage = 0;
    int64_t next = 0;
    for (size_t i = 0; i < count; i++) {
        const struct weight_view *view = &views[i];
        int64_t size = (int64_t)dtype_size(view->array.dtype);
        if (view->array.storage.most != (uint64_t)(length * size))
            continue;
        if (next && view->array.storage.window.offset != storage)
            next = INT64_MIN;
        storage = view->array.storage.window.offset;
        if (next >= 0 && view->array.skip == (uint64_t)(next * size)) { /* a tie's second name is behind */
            vec_push(&buffer->parameters,
                     (struct ds_parameter){arena_strdup(&ds->saved->arena, view->name), view->array.shape});
            next += shape_count(&view->array.shape);
        }
    }
    if (next != length)
        buffer->parameters.count = 0;
}

static int read_flat_optimizer(struct ds *ds, struct ds_slice *slice, struct value optimizer, struct unfolder *unfolder,
                               struct error *err)
{
    enum { MOST_GROUPS = 1024 };
    struct value module = value_get(unfolder->save->root, "module"), masters = value_get(optimizer, "fp32_groups_flat");
    VEC(struct weight_view) views = {0};
    for (size_t i = 0; i < value_length(module); i++) {
        struct weight_view view = {value_string(value_key(module, i)), (int64_t)i};
        if (view.name && torchsave_array(unfolder->save, value_at(module, i), &view.array, err) == 0)
            vec_push(&views, view);
    }
    vec_sort(&views, compare_views);
    int rc = ds_read_partitions(ds, slice, 0, masters, value_get(optimizer, "optimizer_state_dict"), unfolder, err);
    for (size_t g = 0; rc == 0 && g < min_u64(value_length(masters), MOST_GROUPS); g++) {
        struct ds_buffer *buffer = &slice->buffers.at[g];
        buffer->partitions = 1;
        if (buffer->flats.count && !buffer->parameters.count)
            find_flat_group(ds, buffer, views.at, views.count, shape_count(&buffer->flats.at[0].array.shape));
    }
    vec_free(&views);
    return rc;
}

/* Without ZeRO it is a torch optimizer's state dict, perhaps with a master for each parameter beside it. */
static int read_plain_optimizer(struct ds *ds, struct ds_slice *slice, struct unfolder *unfolder, struct error *err)
{
    static const char *const inner_keys[] = {"optimizer_state_dict", "fp32_groups", "fp32_groups_flat", NULL};
    struct saved *saved = ds->saved;
    struct value optimizer = value_get(unfolder->save->root, "optimizer"),
                 inner = value_get(optimizer, "optimizer_state_dict");
    if (!value_is_dict(optimizer))
        return 0;
    if (value_is_set(inner) && unfold_except(unfolder, optimizer, inner_keys, ds->optimizer_rest->root, err) < 0)
        return -1;
    if (value_is_set(value_get(optimizer, "fp32_groups_flat")))
        return read_flat_optimizer(ds, slice, optimizer, unfolder, err);
    struct item *root = ds->main->root;
    if (ds->slice_count > 1 || ds->has_experts) {
        root = saved_child(saved, ds->by_rank->root, arena_format(&saved->arena, "mp_rank_%02d", slice->number));
        problems_add(saved->problems, PROBLEM_NOTE,
                     "without ZeRO, each model-parallel rank numbers its own parameters and no file names them, so the "
                     "optimizer is under extra/");
    }
    root = saved_child(saved, root, "optimizer");
    if (unfold(unfolder, value_is_set(inner) ? inner : optimizer, root, err) < 0)
        return -1;
    struct value masters = value_get(optimizer, "fp32_groups");
    for (size_t g = 0, id = 0; g < value_length(masters); g++) {
        for (size_t i = 0; i < value_length(value_at(masters, g)); i++, id++) {
            struct item *states = saved_child(saved, root, "state");
            claims_drop(states); /* before the first step it is an empty dict */
            struct item *item =
                saved_child(saved, saved_child(saved, states, arena_format(&saved->arena, "%zu", id)), "fp32");
            item->key = arena_format(&saved->arena, "optimizer.fp32_groups.%zu.%zu", g, i);
            if (unfold(unfolder, value_at(value_at(masters, g), i), item, err) < 0)
                return -1;
        }
    }
    return 0;
}

static int read_first_of_slice(struct ds *ds, struct ds_slice *slice, struct unfolder *unfolder, struct error *err)
{
    struct value root = unfolder->save->root, names = value_get(root, "buffer_names");
    slice->has_model = true;
    for (size_t i = 0; i < value_length(names); i++)
        if (value_string(value_at(names, i)))
            map_put(&ds->buffer_names, arena_strdup(&ds->saved->arena, value_string(value_at(names, i))), ds);
    bool describes = slice->number % ds->tp_degree == 0;
    if (add_json(unfolder, value_get(root, "shared_params"), ds->ties, err) < 0 ||
        add_json(unfolder, value_get(root, "num_experts"), ds->expert_counts, err) < 0 ||
        (describes && add_json(unfolder, value_get(root, "universal_checkpoint_info"), ds->tp_info, err) < 0) ||
        ds_read_shapes(ds, &slice->buffers, value_get(root, "param_shapes"), unfolder, err) < 0)
        return -1;
    struct value module = value_get(root, "module");
    struct item *model = ds_model(ds, ds->main);
    if (!model->container.ref && value_class(module)) /* This keeps the _metadata. */
        model->container = copier_like(&unfolder->walk.copier, module, NULL, 0);
    if (read_weights(ds, slice->part, module, "", "module.", unfolder, err) < 0)
        return -1;
    return ds->universal ? 0 : read_plain_optimizer(ds, slice, unfolder, err);
}

static int use_file(void *context, size_t index, struct unfolder *unfolder, struct error *err)
{
    struct batch *batch = context;
    struct ds *ds = batch->ds;
    struct ds_name name = batch->names.at[index];
    struct ds_slice *slice = &ds->slices[name.slice];
    struct value root = unfolder->save->root;
    if ((!ds->universal || ds->stage3) && ds_check_identity(unfolder, err) < 0)
        return -1;
    if (!value_is_dict(root))
        return fail_file(err, EINVAL, unfolder->walk.name, "does not hold a dict");
    if (name.kind == DS_LAYER)
        return read_weights(ds, slice->part, root, arena_format(&ds->saved->arena, "%d.", name.layer), "", unfolder,
                            err);
    if (name.kind == DS_EXPERT && !ds->auto_ep)
        return read_weights(ds, slice->part, root, "", "", unfolder, err);
    if (name.kind == DS_EXPERT || name.kind == DS_EXPERT_OPTIMIZER) {
        if (value_kind(value_get(root, "optimizer")) != VALUE_NONE) /* Under ZeRO the file holds nothing else. */
            problems_add_about(ds->saved->problems,
                               (struct problem){.severity = PROBLEM_NOTE, .file = unfolder->walk.name},
                               "nothing that is read says which parameters it is of, so it is under extra/");
        return unfold(unfolder, root, saved_child(ds->saved, ds->by_rank->root, text_last(unfolder->walk.name, '/')),
                      err);
    }
    if (!slice->has_model && read_first_of_slice(ds, slice, unfolder, err) < 0)
        return -1;
    if (ds->stage3 && read_frozen(ds, slice, name.rank, unfolder, err) < 0)
        return -1;
    return unfold_except(unfolder, root, CONSUMED, ds->model_rest->root, err);
}

static void add(struct batch *batch, struct file *file, struct ds_name name)
{
    vec_push(&batch->files, torch_file_of(file, ds_global_rank(batch->ds, &batch->ds->slices[name.slice], name.rank)));
    vec_push(&batch->names, name);
}

int ds_read_models(struct ds *ds, struct error *err)
{
    struct batch batch = {ds};
    enum ds_file_kind kind = ds->stage3 ? DS_RANK_MODEL : DS_MODEL;
    for (int number = 0; number < ds->slice_count; number++)
        for (int rank = 0; rank < (ds->stage3 ? ds->slices[number].ranks : 1); rank++)
            add(&batch, ds_file(ds, kind, rank, number), (struct ds_name){kind, rank, number});
    vec_each (name, &ds->listing->files) {
        struct ds_name parsed = ds_parse_name(*name);
        parsed.slice = ds->slice_count > 1 ? parsed.slice : 0;
        if (parsed.kind == DS_LAYER || parsed.kind == DS_EXPERT || parsed.kind == DS_EXPERT_OPTIMIZER)
            add(&batch, fileset_add(ds->saved->files, ds->listing->folder, *name), parsed);
    }
    int rc = unfold_each(ds->saved, batch.files.at, batch.files.count, use_file, &batch, err);
    for (size_t i = 0; i < batch.files.count; i++) /* later ranks repeat all but the ties */
        ds->main->incomplete |= !batch.files.at[i].used && batch.names.at[i].rank == 0;
    vec_free(&batch.files);
    vec_free(&batch.names);
    return rc;
}

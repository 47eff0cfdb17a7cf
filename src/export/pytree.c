#include "export/pytree.h"

#include <limits.h>

#include "base/checked.h"
#include "codec/pickle_json.h"
#include "format/orbax/files.h"
#include "format/orbax/zarr.h"
#include "model/optax.h"
#include "model/steps.h"
#include "tensor/derive.h"

/* A host reads whole chunks, so smaller ones spare it what lies in the shards of others. */
#define CHUNK_BYTES (64 * MiB)
enum { KEY_INDEX = 1, KEY_NAME = 2 };

struct written_array {
    struct zarr zarr;
    struct tensor *tensor;
    const char *path;
    struct box grid;
};

/* A chunk is a run of the array's elements: one index of the first axes, a range of the next, and all of the rest. */
static void choose_chunks(struct written_array *array)
{
    struct zarr *zarr = &array->zarr;
    int64_t room = (int64_t)(CHUNK_BYTES / dtype_size(zarr->dtype));
    zarr->chunk = zarr->shape;
    array->grid = box_whole(&zarr->shape);
    for (int axis = zarr->shape.ndim - 1; axis >= 0; axis--) {
        int64_t length = zarr->shape.dim[axis];
        array->grid.size[axis] = divide_up(length, room);
        zarr->chunk.dim[axis] = divide_up(length, array->grid.size[axis]);
        room = array->grid.size[axis] > 1 ? 1 : room / length;
    }
}

static void chunk_start(const struct written_array *array, int64_t number, int64_t *start)
{
    box_locate(&array->grid, number, start);
    for (int axis = 0; axis < array->grid.ndim; axis++)
        start[axis] *= array->zarr.chunk.dim[axis];
}

/* A chunk at the edge is padded to its full size. */
static void build_chunk(const struct export *export, const struct export_file *file, struct vfile *out)
{
    (void)export;
    const struct written_array *array = file->subject;
    struct box whole = box_whole(&array->zarr.shape), *box = arena_new(&out->arena, struct box);
    int64_t start[MAX_AXES];
    chunk_start(array, (int64_t)file->first, start);
    box_intersect(&whole, start, array->zarr.chunk.dim, box);
    struct region region = {.tensor = array->tensor,
                            .dtype = array->tensor->dtype,
                            .start = box->start,
                            .size = box->size,
                            .flat = true,
                            .flat_count = shape_count(&array->zarr.chunk)};
    vfile_add_region(out, &region, region.dtype, array->path);
}

/* An array's name is a path, and its keys may hold anything. */
static bool is_plain_path(const char *path)
{
    for (size_t length;; path += length + 1) {
        length = strcspn(path, "/");
        if (length == 0 || length > NAME_MAX || (length <= 2 && strspn(path, ".") >= length))
            return false;
        if (!path[length])
            return true;
    }
}

void pytree_add_array(struct export *export, const char *path, struct tensor *tensor)
{
    struct arena *arena = &export->arena;
    struct report *report = &export->conversion->report;
    const char *dtype = zarr_dtype_name(tensor->dtype, arena);
    if (!is_plain_path(path))
        report_refusal(report, "the array '%s' has a name that no folder can have", path);
    else if (!dtype)
        report_refusal(report, "%s is %s, which Orbax does not have", path, dtype_name(tensor->dtype));
    else if (!shape_count(&tensor->shape))
        report_refusal(report, "%s is empty, which Orbax does not allow; --as skip=GLOB leaves it out", path);
    if (report->refusal)
        return;
    struct written_array *array = arena_new(arena, struct written_array);
    *array = (struct written_array){
        .zarr = {.dtype = tensor->dtype, .shape = tensor->shape, .separator = '.'}, .tensor = tensor, .path = path};
    choose_chunks(array);
    export_add_text(export, arena_format(arena, "resume/%s/.zarray", path),
                    arena_format(arena,
                                 "{\"zarr_format\":2,\"shape\":%s,\"chunks\":%s,\"dtype\":\"%s\",\"compressor\":null,"
                                 "\"fill_value\":null,\"filters\":null,\"order\":\"C\",\"dimension_separator\":\".\"}",
                                 shape_text(&tensor->shape).text, shape_text(&array->zarr.chunk).text, dtype))
        ->completes = false;
    struct buffer name = {0};
    for (int64_t i = 0, start[MAX_AXES]; i < volume(array->grid.size, array->grid.ndim); i++) {
        name.length = 0;
        buffer_printf(&name, "resume/%s/", path);
        chunk_start(array, i, start);
        zarr_chunk_key(&array->zarr, start, &name);
        export_add(export, buffer_text(&name), build_chunk, array)->first = (size_t)i;
    }
    buffer_free(&name);
}

void pytree_add_leaf(struct export *export, struct value leaves, struct value label, struct value keys,
                     const char *type)
{
    static const char *const with_data[] = {"*array", "scalar", "str*", NULL};
    struct pickle *heap = export->values;
    struct value about = value_new_dict(heap, NULL, 0), leaf = value_new_dict(heap, NULL, 0);
    dict_add(heap, about, "value_type", value_new_string(heap, type));
    dict_add(heap, about, "skip_deserialize", value_new_bool(heap, !text_matches_any(type, with_data)));
    dict_add(heap, leaf, "key_metadata", keys);
    dict_add(heap, leaf, "value_metadata", about);
    value_append(heap, leaves, (struct value[]){label, leaf}, 2);
}

void pytree_add_metadata(struct export *export, const char *path, struct value leaves, struct value custom)
{
    struct pickle *heap = export->values;
    struct value json = value_new_dict(heap, NULL, 0);
    dict_add(heap, json, "tree_metadata", leaves);
    dict_add(heap, json, "use_ocdbt", value_new_bool(heap, false));
    dict_add(heap, json, "use_zarr3", value_new_bool(heap, false));
    dict_add(heap, json, "store_array_data_equal_to_fill_value", value_new_bool(heap, true));
    if (value_is_set(custom))
        dict_add(heap, json, "custom_metadata", custom);
    export_add_json(export, arena_format(&export->arena, "resume/%s", path), json);
}

void pytree_note_options(struct export *export)
{
    static const char *const shown[] = {"lr", "betas", "eps", "weight_decay"};
    const struct model *source = export->source;
    struct report *report = &export->conversion->report;
    for (size_t g = 0; g < source->groups.count; g++) {
        struct value options = group_options(source, (int64_t)g);
        struct buffer text = {0};
        for (size_t i = 0; i < COUNT_OF(shown); i++) {
            if (!group_has_option(options, shown[i]))
                continue;
            buffer_printf(&text, "%s%s ", text.length ? ", " : "", shown[i]);
            value_repr(&text, value_get(options, shown[i]));
        }
        report_note(report, "has no options, since a JAX job sets them in its code; a group of the source had %s",
                    text.length ? buffer_text(&text) : "others");
        buffer_free(&text);
        check_decoupled(options, report);
    }
}

static const char ADAM_PAX[] = "MaxText's adam_pax, whose moments are saved with their bias corrected; that matters "
                               "while beta2 to the power of the step is far from 0";
static const char TAKEN_FOR_ADAM[] =
    "takes optax's mu and nu for Adam's moments; those of Adamax, AdaBelief or LAMB look alike";

void pytree_check_moments(const struct model *source, const struct model *template, struct report *report)
{
    enum optax_adam ours = optax_adam_of(source), theirs = template ? optax_adam_of(template) : OPTAX_NO_ADAM;
    if (!source->state_count || (template && !template->state_count) || ours == theirs)
        return;
    if (ours == OPTAX_ADAM_PAX || theirs == OPTAX_ADAM_PAX)
        report_inexact(report, "only the %s has %s", ours == OPTAX_ADAM_PAX ? "source" : "template", ADAM_PAX);
    else
        report_note(report, "%s", TAKEN_FOR_ADAM);
}

void pytree_use_torch_states(struct export *export)
{
    const struct model *model = export->model = export->source = export_keep(export, optax_to_torch(export->model));
    enum optax_adam kind = optax_adam_of(model);
    if (kind == OPTAX_NO_ADAM)
        return;
    if (kind == OPTAX_ADAM_PAX)
        export_refuse_inexact(export, "the checkpoint has %s", ADAM_PAX);
    else
        export_note(export, "%s", TAKEN_FOR_ADAM);
    if (export->like && !model->groups.count)
        export_note(export, "has the rate and other options of the --like checkpoint, since Orbax saves none");
    struct map steps = {0}; /* by the saved keys of their counts */
    model_each_param (param, model) {
        const struct entry *step = param_state(param, "step");
        if (step)
            map_put(&steps, step->saved_key, step);
    }
    for (size_t i = 0; i < model->extras.count; i++) {
        const struct entry *extra = model_extra_at(model, (int64_t)i);
        if (extra && optax_is_count(extra) && map_get(&steps, extra->saved_key))
            export_carry(export, extra);
    }
    map_free(&steps);
}

/* The rest is --to orbax, which writes what Flax's TrainState saves with optax.adamw. */

struct tree_writer {
    struct export *export;
    struct value leaves;
    struct map is_leaf; /* by the names of the leaves, and of the dicts around them */
};

/* The second key of a path below opt_state is a position in the chain, and all others are names. */
static void add_named(struct tree_writer *writer, const char *name, struct tensor *tensor)
{
    struct export *export = writer->export;
    struct pickle *heap = export->values;
    struct value keys = value_new_list(heap, NULL, 0);
    struct buffer label = {0};
    char *copy = arena_strdup(&export->arena, name), *rest = copy;
    for (const char *key; (key = strsep(&rest, "."));) {
        const char *so_far = rest ? arena_strndup(&export->arena, name, (size_t)(rest - copy) - 1) : name;
        const void *known = map_get(&writer->is_leaf, so_far);
        if (known == writer || (known && !rest))
            report_refusal(&export->conversion->report,
                           "%s would be both an array and a dict; rename one with --as rename=FROM:TO", so_far);
        map_put(&writer->is_leaf, so_far, rest ? (void *)export : writer);
        struct value step = value_new_dict(heap, NULL, 0);
        dict_add(heap, step, "key", value_new_string(heap, key));
        dict_add(heap, step, "key_type",
                 value_new_int(heap, value_length(keys) == 1 && text_after(name, "opt_state.") ? KEY_INDEX : KEY_NAME));
        value_append(heap, keys, &step, 1);
        buffer_puts(&label, label.length ? ", " : "(");
        value_repr(&label, value_get(step, "key"));
    }
    buffer_puts(&label, value_length(keys) == 1 ? ",)" : ")");
    pytree_add_leaf(export, writer->leaves, value_new_string(heap, buffer_text(&label)), keys,
                    tensor ? "np.ndarray" : "None");
    if (tensor)
        pytree_add_array(export, name, tensor);
    buffer_free(&label);
}

static void add_count(struct tree_writer *writer, const char *name, double count)
{
    if (!(count >= 0 && count <= INT32_MAX))
        report_refusal(&writer->export->conversion->report, "nothing in the source tells its step");
    else
        add_named(writer, name,
                  tensor_constant(&writer->export->arena, DT_INT32, &(struct shape){0}, &(int32_t){(int32_t)count}));
}

static void add_optimizer(struct tree_writer *writer, const struct model *model)
{
    struct export *export = writer->export;
    struct report *report = &export->conversion->report;
    double count = model_optimizer_step(model), step = export->conversion->fit.step, own;
    model_each_param (param, model) {
        if (param->state_count && fqn_is_id(param->fqn))
            report_refusal(report, "the source's optimizer has ids that no file names; name them with --names");
        for (size_t i = 0; i < param->state_count; i++) {
            const struct entry *state = param->states[i];
            const char *field = optax_field(state->state);
            if (text_is(state->state, "step") && entry_number(state, &own) && own != count)
                report_inexact(report, "%s is %.17g and another is %.17g, but optax keeps one count", state->path, own,
                               count);
            if (text_is(state->state, "step"))
                continue;
            if (!field)
                report_note(report, "keeps the name of the state `%s`, which is none of Adam's", state->state);
            add_named(writer,
                      arena_format(&export->arena, "opt_state.0.%s.%s", field ? field : state->state, param->fqn),
                      state->tensor);
        }
    }
    add_count(writer, "opt_state.0.count", count < 0 ? step : count);
    add_named(writer, "opt_state.1", NULL);
    add_named(writer, "opt_state.2", NULL);
    add_count(writer, "step", step);
    pytree_note_options(export);
    report_note(report,
                "has the tree of a TrainState with optax.adamw at a constant rate; --like gives that of any other job");
}

void plan_to_orbax(struct export *export)
{
    struct tree_writer writer = {.export = export, .leaves = value_new_dict(export->values, NULL, 0)};
    const struct model *model = plain_model(export, (struct plain_form){.has_optimizer = true, .ties_once = true});
    export_switch_to(export, model, 0);
    model_each_param (param, model)
        if (param->weight)
            add_named(&writer, arena_format(&export->arena, "params.%s", param->fqn), param->weight->tensor);
    if (model->state_count)
        add_optimizer(&writer, model);
    pytree_add_metadata(export, ORBAX_TREE, writer.leaves, (struct value){0});
    map_free(&writer.is_leaf);
}

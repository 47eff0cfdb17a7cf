/* ZeRO's optimizer files, one for each rank, as {optimizer_state_dict: ...} with
 *   stages 1, 2 and BF16_Optimizer:  single_partition_of_fp32_groups, base_optimizer_state, partition_count
 *   stage 3:                         fp32_flat_groups, optimizer_state_dict, partition_count
 * Here they are only collected, as flats of buffers. */
#include "base/checked.h"
#include "format/deepspeed/deepspeed.h"

static const char *const CONSUMED[] = {
    "single_partition_of_fp32_groups",
    "base_optimizer_state",
    "base_optimizer_state_step",
    "fp32_flat_groups",
    "optimizer_state_dict",
    "group_paddings",
    "param_alignment_paddings",
    "param_slice_mappings",
    "universal_checkpoint_info",
    NULL,
};

enum { MOST_BUFFERS = 1 << 16, MOST_STATES = 64 };

struct ds_buffer *ds_buffer_at(ds_buffers *buffers, size_t index)
{
    while (buffers->count <= index)
        vec_push(buffers, (struct ds_buffer){.group = -1});
    return &buffers->at[index];
}

int ds_read_shapes(struct ds *ds, ds_buffers *buffers, struct value shapes, struct unfolder *unfolder,
                   struct error *err)
{
    bool single = value_is_dict(shapes); /* before 0.5.4 */
    for (size_t b = 0; b < (single ? 1 : min_u64(value_length(shapes), MOST_BUFFERS)); b++) {
        struct value table = single ? shapes : value_at(shapes, b);
        struct ds_buffer *buffer = ds_buffer_at(buffers, b);
        int64_t total = 0;
        buffer->parameters.count = 0;
        for (size_t i = 0; i < value_length(table); i++) {
            const char *name = value_string(value_key(table, i));
            struct ds_parameter parameter = {0};
            parameter.shape.ndim = value_ints(value_at(table, i), parameter.shape.dim, MAX_AXES);
            if (!name || strlen(name) > MAX_KEY_BYTES || !shape_is_sane(&parameter.shape) ||
                (total += shape_count(&parameter.shape)) > MAX_TENSOR_BYTES) {
                buffer->parameters.count = 0;
                return fail_file(err, EINVAL, unfolder->walk.name, "its param_shapes are damaged");
            }
            if (pickle_walk_step(&unfolder->walk, 4 + strlen(name) / 16, 0, err) < 0)
                return -1;
            parameter.name = arena_strdup(&ds->saved->arena, name);
            vec_push(&buffer->parameters, parameter);
        }
    }
    return 0;
}

int ds_add_flat(struct ds *ds, struct ds_buffer *buffer, const char *state, int rank, struct value value,
                struct unfolder *unfolder, struct error *err)
{
    struct ds_flat flat = {arena_strdup(&ds->saved->arena, state), rank, unfolder->save->packed.window.file};
    if (pickle_walk_step(&unfolder->walk, 16, 0, err) < 0)
        return -1;
    if (!value_is_set(value))
        return 0;
    if (torchsave_is_array(value) ? torchsave_array(unfolder->save, value, &flat.array, err) < 0
                                  : pickle_walk_copy(&unfolder->walk, value, 0, &flat.value, err) < 0)
        return -1;
    vec_push(&buffer->flats, flat);
    return 0;
}

static void assign(struct ds_slice *slice, size_t buffer, size_t group)
{
    if (buffer < slice->buffers.count)
        slice->buffers.at[buffer].group = (int64_t)group;
}

/* The group starts with no members: ds_add_to_group gives it their names. */
static int add_group(struct ds *ds, struct value group, struct unfolder *unfolder, struct error *err)
{
    struct pickle *heap = ds->saved->values;
    struct value copy = {0}, options = value_new_dict(heap, NULL, 0);
    struct value params[] = {value_new_string(heap, "params"), value_new_list(heap, NULL, 0)};
    if (value_is_dict(group) && pickle_walk_copy(&unfolder->walk, group, 0, &copy, err) < 0)
        return -1;
    for (size_t i = 0; i < value_length(copy); i++) {
        struct value pair[] = {value_key(copy, i), value_at(copy, i)};
        if (!text_is(value_string(pair[0]), "param_names"))
            value_append(heap, options, text_is(value_string(pair[0]), "params") ? params : pair, 2);
    }
    if (!value_get(options, "params").ref)
        value_append(heap, options, params, 2);
    value_append(heap, ds->groups, &options, 1);
    return 0;
}

int ds_read_groups(struct ds *ds, struct ds_slice *slice, struct value groups, struct unfolder *unfolder,
                   struct error *err)
{
    for (size_t g = 0; g < min_u64(value_length(groups), MOST_BUFFERS); g++) {
        struct value group = value_at(groups, g), members = value_get(group, "params");
        if (value_is_dict(group) && !value_length(group) && ds->universal) /* It only pads the list. */
            break;
        if (g == value_length(ds->groups) && add_group(ds, group, unfolder, err) < 0)
            return -1;
        if (pickle_walk_step(&unfolder->walk, 1 + value_length(members), 0, err) < 0)
            return -1;
        if (!ds->stage3)
            assign(slice, g, g);
        for (size_t i = 0; ds->stage3 && i < value_length(members); i++)
            assign(slice, (size_t)value_int_or(value_at(members, i), -1), g);
        for (size_t b = 0; ds->stage3 && value_length(groups) == 1 && b < slice->buffers.count; b++)
            assign(slice, b, g);
    }
    return 0;
}

int ds_read_partitions(struct ds *ds, struct ds_slice *slice, int rank, struct value masters, struct value inner,
                       struct unfolder *unfolder, struct error *err)
{
    bool elastic = value_is_sequence(inner); /* a list of state dicts, and no groups */
    struct value table = value_get(inner, "state");
    if (value_length(masters) > MOST_BUFFERS)
        return fail_file(err, PAST_LIMIT, unfolder->walk.name, "is past the limit of %d flat buffers", MOST_BUFFERS);
    for (size_t b = 0; b < value_length(masters); b++) {
        struct ds_buffer *buffer = ds_buffer_at(&slice->buffers, b);
        struct value states = elastic ? value_at(inner, b) : value_get_int(table, (int64_t)b);
        if (value_length(states) > MOST_STATES)
            return fail_file(err, PAST_LIMIT, unfolder->walk.name, "is past the limit of %d states for a parameter",
                             MOST_STATES);
        if (ds_add_flat(ds, buffer, "fp32", rank, value_at(masters, b), unfolder, err) < 0)
            return -1;
        for (size_t i = 0; i < value_length(states); i++) {
            const char *state = value_string(value_key(states, i));
            if (state && strlen(state) < MAX_KEY_BYTES &&
                ds_add_flat(ds, buffer, state, rank, value_at(states, i), unfolder, err) < 0)
                return -1;
        }
    }
    return ds_read_groups(ds, slice, value_get(inner, "param_groups"), unfolder, err);
}

static int read_geometry(struct ds_slice *slice, struct value optimizer, size_t count, struct unfolder *unfolder,
                         struct error *err)
{
    struct value counts = value_get(optimizer, "partition_count"),
                 paddings = value_get(optimizer, "param_alignment_paddings");
    for (size_t b = 0; b < min_u64(count, MOST_BUFFERS); b++) {
        struct ds_buffer *buffer = ds_buffer_at(&slice->buffers, b);
        int64_t partitions = value_int_or(value_is_sequence(counts) ? value_at(counts, b) : counts, slice->ranks);
        if (partitions < 1 || partitions > MAX_RANKS || (buffer->partitions && buffer->partitions != partitions)) {
            file_condemn(unfolder->save->packed.window.file, "was saved with another world size than its neighbours");
            return file_check(unfolder->save->packed.window.file, err);
        }
        for (size_t i = 0; !buffer->partitions && i < buffer->parameters.count; i++)
            buffer->parameters.at[i].padding =
                min_i64(max_i64(value_int_or(value_at(value_at(paddings, b), i), 0), 0), INT32_MAX);
        buffer->partitions = partitions;
    }
    return 0;
}

struct batch {
    struct ds *ds;
    struct ds_slice *slice;
};

static int use_file(void *context, size_t rank, struct unfolder *unfolder, struct error *err)
{
    struct ds *ds = ((struct batch *)context)->ds;
    struct ds_slice *slice = ((struct batch *)context)->slice;
    struct value root = unfolder->save->root, optimizer = value_get(root, "optimizer_state_dict");
    struct value masters = value_get(optimizer, "fp32_flat_groups"),
                 inner = value_get(optimizer, "optimizer_state_dict");
    if (ds_check_identity(unfolder, err) < 0)
        return -1;
    if (value_is_set(masters)) {
        ds->stage3 = true;
    } else {
        masters = value_get(optimizer, "single_partition_of_fp32_groups");
        inner = value_get(optimizer, "base_optimizer_state");
    }
    if (!value_is_sequence(masters)) {
        problems_add_about(ds->saved->problems, (struct problem){.severity = PROBLEM_NOTE, .file = unfolder->walk.name},
                           "is in a layout that is not read, so its tensors are under extra/");
        ds->saved->lost_optimizer = true;
        return unfold(unfolder, root, saved_child(ds->saved, ds->by_rank->root, text_last(unfolder->walk.name, '/')),
                      err);
    }
    if (!slice->buffers.count &&
        ds_read_shapes(ds, &slice->buffers, value_get(root, "param_shapes"), unfolder, err) < 0)
        return -1; /* up to 0.5 they are here */
    if (read_geometry(slice, optimizer, value_length(masters), unfolder, err) < 0 ||
        ds_read_partitions(ds, slice, (int)rank, masters, inner, unfolder, err) < 0)
        return -1;
    ds_read_config(ds, value_get(root, "ds_config"));
    if (!ds->round_robin && /* The mappings ignore the order that this makes. */
        ds_read_fragments(ds, slice, value_get(optimizer, "param_slice_mappings"), unfolder, err) < 0)
        return -1;
    struct value step = value_get(optimizer, "base_optimizer_state_step");
    for (size_t b = 0; value_is_set(step) && b < value_length(masters); b++)
        if (!value_is_set(value_get(value_at(inner, b), "step")) &&
            ds_add_flat(ds, &slice->buffers.at[b], "step", (int)rank, step, unfolder, err) < 0)
            return -1;
    return unfold_except(unfolder, optimizer, CONSUMED, ds->optimizer_rest->root, err);
}

static bool same_step(const struct ds_flat *a, const struct ds_flat *b)
{
    return a->value.ref || b->value.ref ? value_equal(a->value, b->value) : a->array.crc == b->array.crc;
}

static bool is_step(const struct ds_flat *flat)
{
    return text_is(flat->state, "step") && !flat->array.lost;
}

/* All ranks step together, so a file with another count is from another save. */
static void check_steps(struct ds *ds, const struct ds_buffer *buffer)
{
    const struct ds_flat *leader = NULL; /* the majority's, if there is one */
    size_t lead = 0, votes = 0, total = 0;
    vec_each (flat, &buffer->flats) {
        if (!is_step(flat))
            continue;
        leader = lead && leader ? leader : flat;
        lead = same_step(leader, flat) ? lead + 1 : lead - 1;
        total++;
    }
    if (!leader)
        return;
    vec_each (flat, &buffer->flats)
        votes += is_step(flat) && same_step(leader, flat);
    vec_each (flat, &buffer->flats) {
        if (!is_step(flat))
            continue;
        bool differs = !same_step(leader, flat);
        if (2 * votes <= total)
            file_condemn(flat->file, "its step count is not that of all its neighbours, and no majority shows which "
                                     "are from another save; restore them from a copy");
        else if (differs)
            file_condemn(flat->file, "has another step count than its neighbours, so it is from another save");
        if (differs)
            problems_add_about(ds->saved->problems,
                               (struct problem){.severity = PROBLEM_DAMAGE, .file = flat->file->name},
                               "has another step count than %s; they are from different saves", leader->file->name);
    }
}

int ds_read_optimizers(struct ds *ds, struct error *err)
{
    int rc = 0;
    for (struct ds_slice *slice = ds->slices; rc == 0 && slice < ds->slices + ds->slice_count; slice++) {
        VEC(struct torch_file) files = {0};
        bool any = false, all = true;
        for (int rank = 0; rank < slice->ranks; rank++)
            vec_push(&files,
                     torch_file_of(ds_file(ds, DS_OPTIMIZER, rank, slice->number), ds_global_rank(ds, slice, rank)));
        rc = unfold_each(ds->saved, files.at, files.count, use_file, &(struct batch){ds, slice}, err);
        vec_each (file, &files) {
            any |= file->used;
            all &= file->used;
        }
        for (size_t b = 0; !all && b < slice->buffers.count; b++) /* A lost file may hold parameters whole. */
            slice->buffers.at[b].fragments.count = 0;
        ds->saved->lost_optimizer |= !any;
        if (slice->buffers.count)
            check_steps(ds, slice->buffers.at);
        vec_free(&files);
    }
    return rc;
}

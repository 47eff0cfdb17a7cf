/* Cuts parameters out of flat buffers.
 *
 * Stages 1 and 2 lay a group's parameters end to end, pad the whole, and give each rank an equal stretch of it.
 * Stage 3 pads each parameter by itself, and a rank's buffer is its stretch of each, end to end. */
#include <assert.h>

#include "base/checked.h"
#include "format/deepspeed/deepspeed.h"
#include "format/deepspeed/experts.h"
#include "tensor/derive.h"

/* One state of one buffer, over all the ranks. */
struct cutter {
    struct ds *ds;
    struct ds_slice *slice;
    struct ds_buffer *buffer;
    size_t number;
    bool frozen;
    int64_t copies;     /* expert-parallel ranks, each with a buffer of its own; else 1 */
    int64_t stretch;    /* elements of each rank */
    int64_t needed;     /* of the whole buffer at stages 1 and 2, less the padding at its end */
    const char **names; /* of each parameter, for each copy */
    const struct ds_flat **by_rank;
};

static int rank_of(const struct cutter *cutter, int64_t copy, int64_t partition)
{
    return (int)(cutter->ds->experts_last ? copy * cutter->buffer->partitions + partition
                                          : partition * cutter->copies + copy);
}

static int64_t partition_of(const struct cutter *cutter, int rank)
{
    return cutter->ds->experts_last ? rank % cutter->buffer->partitions : rank / cutter->copies;
}

static bool is_scalar(const struct ds_flat *flat)
{
    double number;
    return flat->value.ref
               ? value_number(flat->value, &number)
               : flat->array.shape.ndim == 0 || (text_is(flat->state, "step") && shape_count(&flat->array.shape) == 1);
}

static bool fits(const struct cutter *cutter, const struct ds_flat *flat, int64_t stretch)
{
    int64_t length = flat->array.shape.dim[0];
    if (flat->value.ref || flat->array.shape.ndim != 1 || (length > 1 && flat->array.strides[0] != 1))
        return false;
    if (cutter->ds->stage3)
        return length == stretch;
    return length <= stretch && length >= min_i64(stretch, cutter->needed - partition_of(cutter, flat->rank) * stretch);
}

/* Releases have padded in different ways, so the tensors decide among them. */
static void measure(struct cutter *cutter)
{
    enum { WIDEST_ALIGNMENT = 256 };
    const struct ds_buffer *buffer = cutter->buffer;
    int64_t total = 0, longest = 0, parts = buffer->partitions;
    vec_each (parameter, &buffer->parameters) {
        cutter->stretch += divide_up(shape_count(&parameter->shape), parts);
        cutter->needed = total + shape_count(&parameter->shape);
        total = cutter->needed + parameter->padding;
    }
    vec_each (flat, &buffer->flats)
        if (text_is(flat->state, "fp32"))
            longest = max_i64(longest, shape_count(&flat->array.shape));
    const int64_t candidates[] = {2 * divide_up(total, 2 * parts), divide_up(total, parts), longest};
    for (size_t i = 0, best = 0; !cutter->ds->stage3 && i < COUNT_OF(candidates); i++) {
        size_t count = 1;
        vec_each (flat, &buffer->flats)
            count += fits(cutter, flat, candidates[i]);
        if (count > best && candidates[i] >= candidates[1] && candidates[i] <= candidates[1] + WIDEST_ALIGNMENT) {
            best = count;
            cutter->stretch = candidates[i];
        }
    }
}

/* param_shapes numbers a rank's experts from zero; the expert files, and so the tree, number them over all ranks. */
static bool name_experts(struct cutter *cutter, const struct map *per_rank)
{
    struct arena *arena = &cutter->ds->saved->arena;
    size_t count = cutter->buffer->parameters.count;
    for (size_t i = 0; i < count; i++) {
        int64_t local, each;
        const char *name = cutter->names[i], *at = expert_number(name, &local);
        const int64_t *known = at ? map_get(per_rank, arena_strndup(arena, name, (size_t)(at - name))) : NULL;
        bool listed = false;
        each = known ? *known : 0;
        for (size_t k = 0; k < json_array_size(cutter->ds->expert_counts) && !listed; k++)
            listed = json_integer_value(json_array_get(cutter->ds->expert_counts, k)) == each * cutter->copies;
        if (!at || !listed)
            return false;
        for (int64_t copy = 0; copy < cutter->copies; copy++)
            cutter->names[(size_t)copy * count + i] = expert_renumbered(arena, name, copy * each + local);
    }
    return true;
}

static void count_local_experts(struct ds *ds, const struct ds_slice *slice, struct map *per_rank)
{
    vec_each (buffer, &slice->buffers) {
        vec_each (parameter, &buffer->parameters) {
            int64_t local;
            const char *at = expert_number(parameter->name, &local);
            if (!at)
                continue;
            const char *layer = arena_strndup(&ds->saved->arena, parameter->name, (size_t)(at - parameter->name));
            int64_t *count = map_get(per_rank, layer);
            if (!count)
                map_put(per_rank, layer, count = arena_new(&ds->saved->arena, int64_t));
            *count = max_i64(*count, local + 1);
            buffer->of_experts = true;
        }
    }
}

static struct source source_of_flat(struct ds *ds, const struct ds_flat *flat, enum dtype *dtype)
{
    union {
        int64_t whole;
        double real;
    } number = {0};
    bool is_whole = value_whole_number(flat->value, &number.whole);
    if (!is_whole)
        value_number(flat->value, &number.real);
    *dtype = !flat->value.ref ? flat->array.dtype : is_whole ? DT_INT64 : DT_FLOAT64;
    return flat->value.ref ? source_of_constant(&number, *dtype) : source_of_array(&flat->array, &ds->saved->arena);
}

static void show_by_rank(struct cutter *cutter, const struct ds_flat *flat)
{
    struct saved *saved = cutter->ds->saved;
    struct item *item =
        saved_child(saved, cutter->ds->by_rank->root,
                    arena_format(&saved->arena, "zero_pp_rank_%d_mp_rank_%02d", flat->rank, cutter->slice->number));
    item = saved_child(saved, item,
                       arena_format(&saved->arena, "%s%zu", cutter->frozen ? "frozen" : "buffer", cutter->number));
    item = *flat->state ? saved_new_child(saved, item, flat->state) : item;
    item->value = flat->value;
    if (!flat->value.ref)
        item->tensor = saved_tensor_of(saved, &flat->array, ds_global_rank(cutter->ds, cutter->slice, flat->rank));
}

static struct item *target_of(struct cutter *cutter, const char *name, const char *state)
{
    struct ds *ds = cutter->ds;
    if (cutter->frozen)
        return saved_child(ds->saved, ds_model(ds, cutter->slice->part), name);
    return saved_child(ds->saved, saved_child(ds->saved, ds_states(ds, cutter->slice->part), name), state);
}

static const char *key_of(const struct cutter *cutter, const char *state)
{
    struct arena *arena = &cutter->ds->saved->arena;
    if (cutter->frozen)
        return arena_format(arena, "frozen_param_fragments.%s", cutter->names[0]);
    if (text_is(state, "fp32"))
        return arena_format(arena, "%s.%zu",
                            cutter->ds->stage3 ? "fp32_flat_groups" : "single_partition_of_fp32_groups",
                            cutter->number);
    return arena_format(arena, "%s.state.%zu.%s", cutter->ds->stage3 ? "optimizer_state_dict" : "base_optimizer_state",
                        cutter->number, state);
}

/* One value for the whole buffer: its parameters share a tensor, with each rank's copy as a replica. */
static void share_scalar(struct cutter *cutter, const char *state)
{
    struct ds *ds = cutter->ds;
    struct tensor *tensor = NULL;
    for (int rank = 0; rank < cutter->slice->ranks; rank++) {
        const struct ds_flat *flat = cutter->by_rank[rank];
        if (!flat || !is_scalar(flat) || flat->file->fault)
            continue;
        enum dtype dtype;
        struct source source = source_of_flat(ds, flat, &dtype);
        struct box box = box_whole(&flat->array.shape);
        tensor = tensor ? tensor : saved_new_tensor(ds->saved, dtype, &flat->array.shape);
        if (tensor->dtype == dtype && shape_equal(&tensor->shape, &flat->array.shape))
            tensor_add_piece(tensor, &ds->saved->arena, &box, source, ds_global_rank(ds, cutter->slice, rank));
    }
    const char *key = key_of(cutter, state);
    for (size_t i = 0; tensor && i < (size_t)cutter->copies * cutter->buffer->parameters.count; i++) {
        struct item *item = target_of(cutter, cutter->names[i], state);
        item->tensor = item->tensor ? item->tensor : tensor;
        item->key = key;
    }
}

/* The partitions past the number of elements hold only padding, however many a file claims. */
static int64_t partitions_in_use(const struct cutter *cutter)
{
    return min_i64(cutter->buffer->partitions, max_i64(cutter->needed, 1));
}

static void release_tensor(void *tensor)
{
    tensor_release(tensor);
}

/* Makes one rank's stretch of a state, which at stage 3 is a row. It is a lost shard if the rank has none that fits. */
static struct tensor *stretch_of(struct cutter *cutter, struct arena *scratch, enum dtype dtype, int rank)
{
    struct ds *ds = cutter->ds;
    const struct ds_flat *flat = rank < cutter->slice->ranks ? cutter->by_rank[rank] : NULL;
    struct shape shape = ds->stage3 ? shape_of((int64_t[]){1, cutter->stretch}, 2) : shape_of(&cutter->stretch, 1);
    struct box held = box_whole(&shape);
    struct source source = {.kind = SOURCE_LOST};
    if (flat && flat->array.dtype == dtype && fits(cutter, flat, cutter->stretch)) {
        source = source_of_array(&flat->array, scratch);
        held.size[held.ndim - 1] = flat->array.shape.dim[0]; /* A master is saved without its padding. */
    } else {
        source.window.file =
            flat ? flat->file : ds_file(ds, cutter->frozen ? DS_RANK_MODEL : DS_OPTIMIZER, rank, cutter->slice->number);
    }
    struct tensor *tensor = arena_new(scratch, struct tensor);
    tensor_init(tensor, dtype, &shape);
    arena_defer(scratch, release_tensor, tensor);
    tensor_add_piece(tensor, scratch, &held, source, ds_global_rank(ds, cutter->slice, rank))->flat_count =
        volume(held.size, held.ndim);
    return tensor;
}

/* `all` has the stretches end to end, or at stage 3 one above the other. */
static struct tensor *parameter_of(const struct cutter *cutter, struct arena *scratch, struct tensor *all,
                                   int64_t offset, const struct shape *shape)
{
    int64_t count = shape_count(shape);
    if (!cutter->ds->stage3)
        return tensor_reshape(scratch, tensor_slice(scratch, all, 0, offset, count, 1), shape);
    struct tensor *columns = tensor_slice(scratch, all, 1, offset, divide_up(count, cutter->buffer->partitions), 1);
    struct shape padded = {.ndim = 1, .dim = {shape_count(&columns->shape)}};
    return tensor_reshape(scratch, tensor_slice(scratch, tensor_reshape(scratch, columns, &padded), 0, 0, count, 1),
                          shape);
}

static int store_parameter(struct cutter *cutter, struct item *item, struct tensor *derived, struct error *err)
{
    if (!item->tensor || cutter->frozen)
        item->tensor = saved_new_tensor(cutter->ds->saved, derived->dtype, &derived->shape);
    struct tensor *stored = item->tensor;
    if (stored->dtype != derived->dtype || !shape_equal(&stored->shape, &derived->shape))
        return 0;
    /* Each pipeline stage that uses a tied layer keeps a replica of its state. */
    uint32_t replica = stored->pieces.count ? stored->pieces.at[stored->pieces.count - 1].copy + 1 : 0;
    return ds_store(cutter->ds, stored, derived, &(struct destination){.copy = replica}, err);
}

static int cut_state(struct cutter *cutter, const char *state, enum dtype dtype, int64_t copy, struct error *err)
{
    struct saved *saved = cutter->ds->saved;
    const struct ds_buffer *buffer = cutter->buffer;
    __attribute__((cleanup(arena_free))) struct arena scratch = {0};
    assert(buffer->partitions > 0);
    size_t partitions = (size_t)partitions_in_use(cutter);
    struct tensor **stretches = arena_alloc(&scratch, partitions, sizeof *stretches);
    for (size_t i = 0; i < partitions; i++)
        stretches[i] = stretch_of(cutter, &scratch, dtype, rank_of(cutter, copy, (int64_t)i));
    struct tensor *all = tensor_concat(&scratch, stretches, partitions, 0);
    const char *key = key_of(cutter, state);
    int64_t offset = 0;
    for (size_t i = 0; i < buffer->parameters.count; i++) {
        const struct ds_parameter *parameter = &buffer->parameters.at[i];
        struct item *item = target_of(cutter, cutter->names[(size_t)copy * buffer->parameters.count + i], state);
        item->key = key;
        if (saved_check_size(saved, partitions, buffer->flats.at[0].file->name, err) < 0 ||
            store_parameter(cutter, item, parameter_of(cutter, &scratch, all, offset, &parameter->shape), err) < 0)
            return -1;
        int64_t count = shape_count(&parameter->shape);
        offset += cutter->ds->stage3 ? divide_up(count, buffer->partitions) : count + parameter->padding;
    }
    return 0;
}

static int take_state(struct cutter *cutter, const char *state, bool named, struct error *err)
{
    size_t total = 0, fitting = 0, scalars = 0;
    enum dtype dtype = DT_NONE;
    memset(cutter->by_rank, 0, (size_t)cutter->slice->ranks * sizeof *cutter->by_rank);
    vec_each (flat, &cutter->buffer->flats) {
        if (!text_is(flat->state, state) || flat->rank >= cutter->slice->ranks)
            continue;
        bool good = named && !is_scalar(flat) && fits(cutter, flat, cutter->stretch);
        cutter->by_rank[flat->rank] = flat;
        dtype = good && !dtype ? flat->array.dtype : dtype;
        fitting += good;
        scalars += is_scalar(flat);
        total++;
    }
    if (named && scalars == total) {
        share_scalar(cutter, state);
        return 0;
    }
    bool cuttable = 2 * fitting > total;
    for (int rank = 0; rank < cutter->slice->ranks; rank++)
        if (cutter->by_rank[rank] && (!cuttable || !fits(cutter, cutter->by_rank[rank], cutter->stretch)))
            show_by_rank(cutter, cutter->by_rank[rank]);
    if (named && !cuttable)
        problems_add_about(
            cutter->ds->saved->problems,
            (struct problem){.severity = PROBLEM_NOTE, .file = cutter->buffer->flats.at[0].file->name},
            "the lengths of '%s' do not follow from param_shapes%s, so each rank's is under extra/", state,
            cutter->ds->offloaded ? " (it was offloaded to NVMe, in files whose layout is not recorded)" : "");
    cutter->ds->saved->lost_optimizer |= !cuttable;
    for (int64_t copy = 0; cuttable && copy < cutter->copies; copy++)
        if (cut_state(cutter, state, dtype, copy, err) < 0)
            return -1;
    return 0;
}

/* NULL if the buffer can be cut. */
static const char *prepare(struct cutter *cutter, const struct map *per_rank)
{
    struct ds *ds = cutter->ds;
    const struct ds_buffer *buffer = cutter->buffer;
    size_t count = buffer->parameters.count;
    if (count == 0 || buffer->partitions == 0)
        return "no file says which parameters it holds";
    if (ds->auto_ep)
        return "AutoEP's layout is not read";
    if (!buffer->of_experts && !ds->stage3 && buffer->partitions > 1 && buffer->partitions < cutter->slice->ranks)
        return "it is spread over fewer ranks than saved it, and holds no experts that would explain that";
    cutter->copies = buffer->of_experts ? cutter->slice->ranks / buffer->partitions : 1;
    if (buffer->of_experts && (ds->tp_degree > 1 || cutter->copies < 1 || (size_t)cutter->copies * count > MAX_ITEMS))
        return "the files do not say which experts each rank holds";
    cutter->names = arena_alloc(&ds->saved->arena, (size_t)cutter->copies * count, sizeof *cutter->names);
    for (size_t i = 0; i < count; i++)
        cutter->names[i] = buffer->parameters.at[i].name;
    if (cutter->copies > 1 && !name_experts(cutter, per_rank))
        return "the files do not say which experts each rank holds";
    measure(cutter);
    struct shape all = {.ndim = 2, .dim = {partitions_in_use(cutter), cutter->stretch}};
    return shape_is_sane(&all) ? NULL : "its parameters add up to more than any tensor may hold";
}

static int cut_buffer(struct cutter *cutter, const struct map *per_rank, struct error *err)
{
    enum { MOST_STATES = 256 };
    struct ds *ds = cutter->ds;
    struct ds_buffer *buffer = cutter->buffer;
    if (!buffer->flats.count) /* NOLINT(clang-analyzer-core.NullDereference): a vector with items has storage */
        return 0;
    const char *obstacle = prepare(cutter, per_rank);
    if (obstacle && shape_count(&buffer->flats.at[0].array.shape) > 0) {
        problems_add_about(ds->saved->problems,
                           (struct problem){.severity = PROBLEM_NOTE, .file = buffer->flats.at[0].file->name},
                           "flat buffer %zu is under extra/: %s", cutter->number, obstacle);
        ds->saved->lost_optimizer = true;
    }
    for (size_t i = 0; !obstacle && !cutter->frozen && i < (size_t)cutter->copies * buffer->parameters.count; i++)
        ds_add_to_group(ds, buffer->group, cutter->names[i]);
    struct map done = {0};
    int rc = 0;
    vec_each (flat, &buffer->flats) {
        if (rc == 0 && done.count == MOST_STATES)
            rc = fail_file(err, PAST_LIMIT, flat->file->name, "is past the limit of %d states for a parameter",
                           MOST_STATES);
        if (rc == 0 && !map_get(&done, flat->state))
            rc = take_state(cutter, flat->state, !obstacle, err);
        map_put(&done, flat->state, flat);
    }
    map_free(&done);
    return rc;
}

int ds_cut_buffers(struct ds *ds, struct error *err)
{
    int rc = 0;
    for (struct ds_slice *slice = ds->slices; slice < ds->slices + ds->slice_count; slice++) {
        const struct ds_flat **by_rank = xcalloc((size_t)slice->ranks, sizeof *by_rank);
        struct map per_rank = {0};
        ds_list_by_fragments(ds, slice);
        count_local_experts(ds, slice, &per_rank);
        for (size_t b = 0, count = slice->frozen.count; rc == 0 && b < count + slice->buffers.count; b++) {
            struct cutter cutter = {ds,
                                    slice,
                                    b < count ? &slice->frozen.at[b] : &slice->buffers.at[b - count],
                                    b < count ? b : b - count,
                                    b < count,
                                    1,
                                    .by_rank = by_rank};
            rc = cut_buffer(&cutter, &per_rank, err);
        }
        map_free(&per_rank);
        free(by_rank);
    }
    return rc;
}

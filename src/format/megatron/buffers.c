#include "format/megatron/buffers.h"

#include <math.h>

#include "base/checked.h"
#include "tensor/cast.h"
#include "tensor/gather.h"

enum {
    ALIGNMENT = 64, /* Each parameter starts at a multiple of this many elements from the start of its bucket. */
    SAMPLE_ELEMENTS = 64,
};

static int64_t align_up(int64_t offset)
{
    return divide_up(offset, ALIGNMENT) * ALIGNMENT;
}

static int compare_starts(const void *a, const void *b)
{
    const struct piece *ours = a, *theirs = b;
    int order = compare_i64(ours->start[0], theirs->start[0]);
    return order ? order : compare_i64(ours->size[0], theirs->size[0]);
}

void bucket_add_state(struct bucket *bucket, const char *name, struct item *item)
{
    if (!item->tensor || bucket->state_count == MOST_STATES)
        return;
    if (item->tensor->shape.ndim == 1)
        vec_sort(&item->tensor->pieces, compare_starts);
    bucket->states[bucket->state_count++] = (struct bucket_state){.name = name, .item = item};
    if (text_is(name, "param"))
        bucket->master = item->tensor;
}

void queue_add_joined(struct saved *saved, struct buffer_queue *queue, const struct item *dict, const char *name)
{
    int64_t number;
    item_each (buffer, dict) {
        if (!text_to_count(buffer->name, &number))
            continue;
        struct bucket *bucket = arena_new(&saved->arena, struct bucket);
        item_each (state, buffer->first) /* The one key between is the pair of the buffer's dtypes. */
            bucket_add_state(bucket, state->name, state);
        vec_push(&queue->buffers, (struct flat_buffer){.name = name, .buckets = bucket, .count = 1, .is_joined = true});
    }
}

/* Comparing masters with weights. */

enum verdict { SAMPLE_RIGHT, SAMPLE_WRONG, SAMPLE_UNREADABLE };

struct sample {
    const struct placement *placement;
    enum verdict verdict;
};

/* Reads the first or the last elements of the shard's weight, and of its master. */
static enum verdict compare_end(const struct placement *placement, bool at_end)
{
    const struct rank_shard *shard = &placement->shard;
    struct tensor *weight = shard->local ? shard->local : shard->parameter->tensor, *master = placement->bucket->master;
    struct box parts[2] = {box_whole(&weight->shape)}, all = box_whole(&master->shape);
    const struct box *box = &parts[!shard->local && shard_boxes(shard, parts) == 2 && at_end];
    int64_t held = volume(box->size, box->ndim), count = min_i64(held, SAMPLE_ELEMENTS);
    int64_t first = max_i64(placement->offset, 0) + (at_end ? shard_count(shard) - count : 0);
    double stored[SAMPLE_ELEMENTS], rounded[SAMPLE_ELEMENTS], ours[SAMPLE_ELEMENTS], theirs[SAMPLE_ELEMENTS];
    struct error ignored;
    if (gather_range(master, &all, first, count, stored, &ignored) < 0)
        return SAMPLE_UNREADABLE;
    cast(rounded, weight->dtype, stored, master->dtype, (size_t)count);
    cast_to_doubles(ours, rounded, weight->dtype, (size_t)count);
    if (gather_range(weight, box, at_end ? held - count : 0, count, stored, &ignored) < 0)
        return SAMPLE_UNREADABLE;
    cast_to_doubles(theirs, stored, weight->dtype, (size_t)count);
    for (int64_t i = 0; i < count; i++)
        if (ours[i] != theirs[i] && !(isnan(ours[i]) && isnan(theirs[i])))
            return SAMPLE_WRONG;
    return SAMPLE_RIGHT;
}

static int take_sample(void *context, size_t index, size_t worker, struct error *unused)
{
    (void)worker;
    (void)unused;
    struct sample *sample = (struct sample *)context + index;
    enum verdict start = compare_end(sample->placement, false), end = compare_end(sample->placement, true);
    sample->verdict = start == SAMPLE_WRONG || end == SAMPLE_RIGHT ? start : end;
    return 0;
}

static enum dtype dtype_of(const struct rank_shard *shard)
{
    return shard->local ? shard->local->dtype : shard->parameter->tensor->dtype;
}

static bool is_comparable(const struct placement *placement)
{
    const struct tensor *master = placement->bucket->master;
    enum dtype dtype = dtype_of(&placement->shard);
    return master && dtype_is_float(master->dtype) && dtype_is_float(dtype) && cast_is_target(dtype);
}

/* A mistaken order repeats in each layer, so the samples are neighbours: the first and the last placements. */
bool plan_verify(struct megatron *megatron, struct buffer_plan *plan, size_t first, size_t samples, const char *name)
{
    VEC(struct sample) taken = {0};
    struct error unused;
    for (size_t i = first; i < plan->placements.count; i++)
        if (plan->placements.at[i].shard.copy == 0 && is_comparable(&plan->placements.at[i]))
            vec_push(&taken, (struct sample){.placement = &plan->placements.at[i]});
    if (taken.count > samples) {
        memmove(taken.at + samples / 2, taken.at + taken.count - samples / 2, samples / 2 * sizeof *taken.at);
        taken.count = samples;
    }
    storage_for(taken.count, take_sample, taken.at, &unused);
    const struct placement *wrong = NULL;
    vec_each (sample, &taken) {
        plan->verified += sample->verdict == SAMPLE_RIGHT;
        plan->unreadable += sample->verdict == SAMPLE_UNREADABLE;
        wrong = !wrong && sample->verdict == SAMPLE_WRONG ? sample->placement : wrong;
    }
    vec_free(&taken);
    if (wrong) {
        plan->is_stale = true;
        plan->why = arena_format(&megatron->saved->arena,
                                 "the fp32 master of %s in %s does not round to the weight; the files are from "
                                 "different saves, or the model has its parameters in an order of its own",
                                 wrong->shard.parameter->name, name);
    }
    return !wrong;
}

/* Finding the places. */

static bool misfit(struct megatron *megatron, struct buffer_plan *plan, const char *name, const char *how)
{
    plan->is_stale = false;
    plan->why = arena_format(&megatron->saved->arena, "%s %s", name, how);
    return false;
}

static const char *fault_of(const struct bucket *bucket)
{
    if (!bucket->master || !dtype_is_float(bucket->master->dtype))
        return "has no whole masters by which to tell the parameters apart, as with --use-precision-aware-optimizer";
    for (size_t i = 0; i < bucket->state_count; i++) {
        const struct tensor *state = bucket->states[i].item->tensor;
        if (state->shape.ndim != 1 || !shape_equal(&state->shape, &bucket->master->shape))
            return "has states of different lengths";
    }
    return NULL;
}

/* Megatron fills a buffer from the last parameter to the first. The lengths of saved buckets show where they end. In a
 * joined buffer, a bucket ends once it has `bucket_size` elements, and on both sides of a shared embedding. */
static bool walk(struct buffer_plan *plan, const struct flat_buffer *buffer, const rank_shards *shards,
                 int64_t bucket_size)
{
    const struct bucket *bucket = buffer->buckets, *last = bucket + buffer->count - 1;
    int64_t start = 0, end = 0; /* of the bucket in a joined buffer, and of the previous shard */
    for (size_t i = shards->count; i-- > 0;) {
        const struct rank_shard *shard = &shards->at[i];
        int64_t offset = start + align_up(end - start), count = shard_count(shard);
        if (offset >= bucket->master->shape.dim[0] && bucket < last) {
            bucket++;
            offset = 0;
        }
        end = offset + count;
        if (count == 0 || end > bucket->master->shape.dim[0])
            return false;
        vec_push(&plan->placements, (struct placement){.shard = *shard, .bucket = bucket, .offset = offset});
        if (buffer->is_joined && (shard->is_shared_embedding || end - start >= bucket_size))
            start = end;
    }
    return bucket == last && end == bucket->master->shape.dim[0];
}

/* The sizes that Megatron may have used, of which it only saves the arguments. The first is no limit. */
static size_t list_bucket_sizes(struct value args, const rank_shards *chunk, int64_t sizes[3])
{
    int64_t total = 0, buckets = value_int_or(megatron_arg(args, "ddp_num_buckets"), 0);
    int64_t ranks = megatron_size(args, "data_parallel_size", 1) * megatron_size(args, "context_parallel_size", 1);
    vec_each (shard, chunk)
        total = min_i64(total + shard_count(shard), MAX_TENSOR_BYTES);
    sizes[0] = INT64_MAX;
    sizes[1] = value_int_or(megatron_arg(args, "ddp_bucket_size"), max_i64(40, ranks) * 1000000);
    sizes[2] = total / max_i64(buckets, 1);
    return buckets > 0 ? 3 : 2;
}

static bool plan_buffer(struct megatron *megatron, struct buffer_plan *plan, const struct flat_buffer *buffer,
                        const rank_shards *shards, const int64_t *sizes, size_t size_count, size_t samples)
{
    size_t first = plan->placements.count;
    bool sizes_fit = false;
    for (size_t i = 0; i < buffer->count; i++)
        if (fault_of(&buffer->buckets[i]))
            return misfit(megatron, plan, buffer->name, fault_of(&buffer->buckets[i]));
    for (size_t i = 0; i < (buffer->is_joined ? size_count : 1); i++) {
        plan->placements.count = first;
        if (!walk(plan, buffer, shards, sizes[i]))
            continue;
        sizes_fit = true;
        if (plan_verify(megatron, plan, first, samples, buffer->name))
            return true;
    }
    return !sizes_fit && misfit(megatron, plan, buffer->name,
                                "does not have the size of its parameters; some are frozen or in float8, or the model "
                                "has modules that ckptfs does not know");
}

bool plan_chunk(struct megatron *megatron, struct buffer_plan *plan, struct buffer_queue *queue,
                const rank_shards *chunk, size_t samples)
{
    size_t first = plan->placements.count, next = queue->next;
    int64_t sizes[3];
    size_t size_count = list_bucket_sizes(megatron->args, chunk, sizes);
    bool is_done[DT_COUNT] = {0}, fits = true;
    rank_shards same = {0};
    vec_each (leader, chunk) { /* Each dtype has a buffer, in the order in which the dtypes first occur. */
        if (!fits || is_done[dtype_of(leader)])
            continue;
        is_done[dtype_of(leader)] = true;
        same.count = 0;
        vec_each (shard, chunk)
            if (dtype_of(shard) == dtype_of(leader))
                vec_push(&same, *shard);
        fits = next < queue->buffers.count
                   ? plan_buffer(megatron, plan, &queue->buffers.at[next++], &same, sizes, size_count, samples)
                   : misfit(megatron, plan, leader->parameter->name, "is in none of the saved buffers");
    }
    vec_free(&same);
    if (fits)
        queue->next = next;
    else
        plan->placements.count = first;
    return fits;
}

/* Making the states. */

/* The first piece of a flat tensor that ends after the offset. */
static size_t piece_after(const struct tensor *flat, int64_t offset)
{
    size_t low = 0, high = flat->pieces.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (flat->pieces.at[middle].start[0] + flat->pieces.at[middle].size[0] <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Makes the elements of a flat tensor from `offset` on those of a box. */
static void add_range(struct saved *saved, const struct tensor *flat, int64_t offset, const struct box *box,
                      uint32_t copy, struct tensor *whole)
{
    int64_t end = offset + volume(box->size, box->ndim);
    for (size_t i = piece_after(flat, offset); i < flat->pieces.count && flat->pieces.at[i].start[0] < end; i++) {
        const struct piece *from = &flat->pieces.at[i];
        int64_t first = max_i64(from->start[0], offset), count = min_i64(from->start[0] + from->size[0], end) - first;
        if (count <= 0 || from->source.strides)
            continue;
        struct piece *piece = tensor_add_piece(whole, &saved->arena, box, from->source, from->rank);
        piece->source.skip += (uint64_t)(first - from->start[0]) * dtype_size(flat->dtype);
        piece->flat_start = first - offset;
        piece->flat_count = count;
        piece->copy = copy;
        saved->piece_count++;
    }
}

static void apply_state(struct megatron *megatron, const struct placement *placement, const struct bucket_state *state)
{
    struct saved *saved = megatron->saved;
    const struct rank_shard *shard = &placement->shard;
    const struct tensor *from = state->item->tensor;
    bool is_scalar = from->shape.ndim == 0;
    struct tensor *whole = parameter_state(megatron, shard->parameter, state->name, from->dtype,
                                           is_scalar ? &from->shape : &shard->parameter->tensor->shape);
    struct box parts[2];
    if (!whole)
        return;
    state->item->is_unlisted = true;
    if (is_scalar)
        shard_add_local(saved, &(struct rank_shard){.parameter = &(struct parameter){.tensor = whole}, .parts = 1},
                        from, whole);
    else if (placement->offset < 0)
        shard_add_local(saved, shard, from, whole);
    for (int i = 0, count = placement->offset < 0 ? 0 : shard_boxes(shard, parts); i < count; i++)
        add_range(saved, from, placement->offset + i * volume(parts[0].size, parts[0].ndim), &parts[i], shard->copy,
                  whole);
}

int plan_apply(struct megatron *megatron, const struct buffer_plan *plan, struct error *err)
{
    vec_each (placement, &plan->placements) {
        if (saved_check_size(megatron->saved, 0, "the optimizer", err) < 0)
            return -1;
        for (size_t i = 0; placement->shard.parameter->tensor && i < placement->bucket->state_count; i++)
            apply_state(megatron, placement, &placement->bucket->states[i]);
    }
    vec_each (placement, &plan->placements) { /* What is not shown whole stays in sight. */
        megatron->saved->lost_optimizer |= !placement->shard.parameter->tensor;
        for (size_t i = 0; !placement->shard.parameter->tensor && i < placement->bucket->state_count; i++)
            placement->bucket->states[i].item->is_unlisted = false;
    }
    return 0;
}

#include "audit/scan.h"

#include <math.h>
#include <xxhash.h>

#include "audit/sweep.h"
#include "base/checked.h"
#include "index/index.h"
#include "tensor/cast.h"
#include "tensor/kernels.h"

/* A row that lies in several spans is added up when they are joined. */
struct span_result {
    struct summary own, of_other;
    struct spread spread; /* Its peaks are those of the rows that lie wholly in the span. */
    double head, tail;    /* The sums of a row that began before the span, and of one that goes on after it. */
    char *failure;
};

struct scanning {
    struct scan *scans;
    struct span_result *results;
    spans spans;
    struct scratch scratch;
    struct progress *progress;
};

int64_t region_row_length(const struct region *region)
{
    struct shape shape = region_shape(region);
    return shape.ndim ? max_i64(volume(shape.dim + 1, shape.ndim - 1), 1) : 1;
}

struct region region_of_piece(struct tensor *tensor, const struct piece *piece)
{
    return (struct region){.tensor = tensor,
                           .dtype = tensor->dtype,
                           .start = piece->start,
                           .size = piece->size,
                           .flat = piece->flat_count >= 0,
                           .flat_start = piece->flat_start,
                           .flat_count = piece->flat_count};
}

static struct summary empty_summary(void)
{
    return (struct summary){.stats = stats_empty(), .first_odd = NONE};
}

static void summarize(struct summary *summary, const char *block, enum dtype dtype, int64_t first, int64_t count)
{
    stats_add(&summary->stats, block, dtype, (size_t)count);
    bool has_odd = stats_finite(&summary->stats) < summary->stats.count;
    for (int64_t i = 0; has_odd && summary->first_odd == NONE && i < count; i++) {
        double value;
        cast_to_doubles(&value, block + (size_t)i * dtype_size(dtype), dtype, 1);
        summary->first_odd = isfinite(value) ? NONE : first + i;
    }
}

static void join_summaries(struct summary *summary, const struct summary *later)
{
    stats_merge(&summary->stats, &later->stats);
    summary->first_odd = summary->first_odd == NONE ? later->first_odd : summary->first_odd;
}

static void add_row(struct spread *spread, int64_t row, double sum)
{
    if (sum > spread->peak) {
        spread->runner_up = spread->peak;
        spread->peak = sum;
        spread->peak_row = row;
    } else if (sum > spread->runner_up) {
        spread->runner_up = sum;
    }
}

static const float *as_floats(float *room, const char *elements, enum dtype dtype, int64_t count)
{
    if (dtype == DT_FLOAT32)
        return (const void *)elements;
    cast(room, DT_FLOAT32, elements, dtype, (size_t)count);
    return room;
}

static void pair_block(const struct scan *job, const struct span *span, struct span_result *result, const char *ours,
                       const char *theirs, int64_t first, int64_t count)
{
    enum { STEP = 2048 };
    const struct kernels *kernels = best_kernels();
    int64_t length = region_row_length(&job->region), row = first / length, left = length - first % length;
    for (int64_t done = 0; done < count; done += STEP) {
        float our_room[STEP], their_room[STEP];
        int64_t now = min_i64(STEP, count - done);
        const float *a =
            as_floats(our_room, ours + (size_t)done * dtype_size(job->region.dtype), job->region.dtype, now);
        const float *b =
            as_floats(their_room, theirs + (size_t)done * dtype_size(job->other.dtype), job->other.dtype, now);
        for (int64_t at = 0, taken; at < now; at += taken) {
            taken = min_i64(left, now - at);
            double sum = job->pairing == PAIRING_MOVEMENT
                             ? kernels->sum_squared_gaps(a + at, b + at, (size_t)taken)
                             : kernels->sum_squared_updates(a + at, b + at, job->epsilon, (size_t)taken);
            bool began_before = row * length < span->first;
            result->spread.total += sum;
            *(began_before ? &result->head : &result->tail) += sum;
            if ((left -= taken) > 0)
                continue;
            if (!began_before)
                add_row(&result->spread, row, result->tail);
            result->tail = 0;
            left = length;
            row++;
        }
    }
}

static int scan_span(void *context, size_t index, size_t worker, struct error *err)
{
    struct scanning *scanning = context;
    const struct span *span = &scanning->spans.at[index];
    const struct scan *job = &scanning->scans[span->tensor];
    struct span_result result = {.own = empty_summary(), .of_other = empty_summary()};
    char *ours = scratch_for(&scanning->scratch, worker, 2), *theirs = ours + SWEEP_BLOCK_BYTES;
    for (int64_t at = span->first, end = at + span->count, count; at < end; at += count) {
        count = read_block(&job->region, at, end, ours, scanning->progress, err);
        if (count >= 0)
            summarize(&result.own, ours, job->region.dtype, at, count);
        if (count < 0 || (job->pairing && read_block(&job->other, at, end, theirs, scanning->progress, err) < 0)) {
            result.failure = xstrdup(err->text);
            break;
        }
        if (job->pairing == PAIRING_UPDATE)
            summarize(&result.of_other, theirs, job->other.dtype, at, count);
        if (job->pairing)
            pair_block(job, span, &result, ours, theirs, at, count);
    }
    scanning->results[index] = result;
    return 0;
}

/* `open_row` is the sum so far of the row in which the span before has ended. */
static void join_span(struct scan *whole, const struct span *span, const struct span_result *result, double *open_row)
{
    int64_t length = region_row_length(&whole->region), row = span->first / length;
    join_summaries(&whole->own, &result->own);
    join_summaries(&whole->of_other, &result->of_other);
    whole->spread.total += result->spread.total;
    *open_row += result->head;
    if (span->first % length == 0 || (span->first + span->count) / length > row) {
        add_row(&whole->spread, row, span->first % length ? *open_row : 0);
        *open_row = result->tail;
    }
    add_row(&whole->spread, result->spread.peak_row, result->spread.peak);
    add_row(&whole->spread, NONE, result->spread.runner_up);
    if (whole->failure)
        free(result->failure);
    else
        whole->failure = result->failure;
}

/* The key under which an index keeps the summary of a region, or 0 if none does. */
static uint64_t key_of(const struct region *region)
{
    const struct index *index = index_of_tensor(region->tensor);
    bool is_whole = !region->start && !region->size && !region->flat && region->dtype == region->tensor->dtype;
    return index && is_whole ? index_key(index, region->tensor) : 0;
}

enum { MEMO_OWN, MEMO_OTHER, MEMO_SPREAD, MEMOS };

static void describe_memos(struct scan *job, struct memo memos[MEMOS])
{
    uint64_t facts[] = {key_of(&job->region), job->pairing ? key_of(&job->other) : 0, job->pairing,
                        load_le(&job->epsilon, sizeof job->epsilon)};
    memos[MEMO_OWN] = (struct memo){.key = facts[0], .bytes = &job->own, .size = sizeof job->own};
    memos[MEMO_OTHER] = (struct memo){.key = facts[1],
                                      .bytes = &job->of_other,
                                      .size = sizeof job->of_other,
                                      .is_known = job->pairing != PAIRING_UPDATE};
    memos[MEMO_SPREAD] = (struct memo){.key = facts[0] && facts[1] ? XXH3_64bits(facts, sizeof facts) : 0,
                                       .bytes = &job->spread,
                                       .size = sizeof job->spread,
                                       .is_known = !job->pairing};
}

static void sweep(struct scanning *scanning)
{
    struct error unused;
    double open_row = 0;
    scanning->results = xcalloc(scanning->spans.count, sizeof *scanning->results);
    storage_for(scanning->spans.count, scan_span, scanning, &unused);
    for (size_t i = 0; i < scanning->spans.count; i++) {
        const struct span *span = &scanning->spans.at[i];
        open_row = span->first ? open_row : 0;
        join_span(&scanning->scans[span->tensor], span, &scanning->results[i], &open_row);
    }
    free(scanning->results);
    scratch_free(&scanning->scratch);
}

void scan_tensors(struct scan *scans, size_t count, struct progress *progress)
{
    struct scanning scanning = {.scans = scans, .progress = progress};
    struct memo(*memos)[MEMOS] = xcalloc(count, sizeof *memos);
    struct index *index = NULL;
    for (size_t i = 0; i < count; i++) {
        describe_memos(&scans[i], memos[i]);
        index = index || !memos[i][MEMO_OWN].key ? index : index_of_tensor(scans[i].region.tensor);
    }
    if (index)
        index_recall(index, (struct memo *)memos, count * MEMOS);
    for (size_t i = 0; i < count; i++) {
        struct scan *job = &scans[i];
        if (memos[i][MEMO_OWN].is_known && memos[i][MEMO_OTHER].is_known && memos[i][MEMO_SPREAD].is_known)
            continue;
        job->own = job->of_other = empty_summary();
        job->spread = (struct spread){0};
        spans_add(&scanning.spans, i, region_count(&job->region));
        if (progress)
            progress->total += region_bytes(&job->region) + (job->pairing ? region_bytes(&job->other) : 0);
    }
    sweep(&scanning);
    for (size_t i = 0; i < count; i++)
        if (scans[i].failure)
            memset(memos[i], 0, sizeof memos[i]);
    if (index && scanning.spans.count)
        index_remember(index, (struct memo *)memos, count * MEMOS);
    vec_free(&scanning.spans);
    free(memos);
}

void scans_free(scan_list *list)
{
    vec_each (scan, list)
        free(scan->failure);
    vec_free(list);
}

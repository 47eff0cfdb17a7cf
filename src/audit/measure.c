#include "audit/measure.h"

#include "audit/sweep.h"

struct measuring {
    struct measurement *measurements, *results; /* for each tensor, and for each span */
    spans spans;
    struct scratch scratch;
    struct progress *progress;
};

static int measure_span(void *context, size_t index, size_t worker, struct error *err)
{
    struct measuring *measuring = context;
    const struct span *span = &measuring->spans.at[index];
    struct measurement *result = &measuring->results[index];
    struct region region = region_whole(measuring->measurements[span->tensor].entry->tensor);
    char *block = scratch_for(&measuring->scratch, worker, 1);
    struct stats stats = stats_empty();
    for (int64_t at = span->first, end = at + span->count, count; at < end && !result->failure; at += count) {
        count = read_block(&region, at, end, block, measuring->progress, err);
        if (count < 0)
            result->failure = xstrdup(err->text);
        else
            stats_add(&stats, block, region.dtype, (size_t)count);
    }
    result->stats = stats;
    return 0;
}

void measure(struct measurement *measurements, size_t count, struct progress *progress)
{
    struct measuring measuring = {measurements, .progress = progress};
    struct error unused;
    for (size_t i = 0; i < count; i++) {
        measurements[i].stats = stats_empty();
        spans_add(&measuring.spans, i, shape_count(&measurements[i].entry->tensor->shape));
        progress->total += tensor_bytes(measurements[i].entry->tensor);
    }
    measuring.results = xcalloc(measuring.spans.count, sizeof *measuring.results);
    storage_for(measuring.spans.count, measure_span, &measuring, &unused);
    for (size_t i = 0; i < measuring.spans.count; i++) {
        struct measurement *whole = &measurements[measuring.spans.at[i].tensor];
        stats_merge(&whole->stats, &measuring.results[i].stats);
        if (whole->failure)
            free(measuring.results[i].failure);
        else
            whole->failure = measuring.results[i].failure;
    }
    free(measuring.results);
    vec_free(&measuring.spans);
    scratch_free(&measuring.scratch);
}

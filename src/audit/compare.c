#include "audit/compare.h"

#include <math.h>

#include "audit/sweep.h"
#include "base/checked.h"
#include "tensor/cast.h"
#include "tensor/stats.h"

enum { STEP = 1024 };

struct comparing {
    struct comparison *comparisons, *results; /* for each pair, and for each span */
    struct tolerance tolerance;
    spans spans;
    struct scratch scratch;
    struct progress *progress;
};

/* Real and imaginary parts in turn. */
static void widen(double parts[STEP][2], const char *elements, enum dtype dtype, size_t count)
{
    double reals[STEP];
    if (DTYPES[dtype].class == CLASS_COMPLEX) {
        cast(parts, DT_COMPLEX128, elements, dtype, count);
        return;
    }
    cast_to_doubles(reals, elements, dtype, count);
    for (size_t i = 0; i < count; i++) {
        parts[i][0] = reals[i];
        parts[i][1] = 0;
    }
}

static double gap(double a, double b)
{
    return a == b || (isnan(a) && isnan(b)) ? 0 : fabs(a - b);
}

static double magnitude(double real, double imaginary)
{
    return imaginary == 0 ? fabs(real) : hypot(real, imaginary);
}

static void keep_larger(double *largest, double other)
{
    if (isnan(other) || other > *largest)
        *largest = other;
}

static void compare_block(struct comparison *result, struct tolerance tolerance, const char *ours, enum dtype our_dtype,
                          const char *theirs, enum dtype their_dtype, size_t count)
{
    double a[STEP][2], b[STEP][2];
    bool wide_integers = our_dtype == their_dtype && (our_dtype == DT_INT64 || our_dtype == DT_UINT64);
    for (size_t done = 0; done < count; done += STEP) {
        size_t now = min_u64(STEP, count - done);
        widen(a, ours + done * dtype_size(our_dtype), our_dtype, now);
        widen(b, theirs + done * dtype_size(their_dtype), their_dtype, now);
        for (size_t i = 0; i < now; i++) {
            double distance = magnitude(gap(a[i][0], b[i][0]), gap(a[i][1], b[i][1])),
                   length = magnitude(a[i][0], a[i][1]);
            if (wide_integers && distance == 0) /* a double cannot tell all of them apart */
                distance =
                    fabs((double)(int64_t)(load_le(ours + (done + i) * 8, 8) - load_le(theirs + (done + i) * 8, 8)));
            result->far +=
                distance != 0 && !(isfinite(distance) &&
                                   distance <= tolerance.absolute + tolerance.relative * magnitude(b[i][0], b[i][1]));
            keep_larger(&result->largest, distance);
            result->distance += distance * distance;
            result->length += isfinite(length) ? length * length : 0;
        }
    }
}

static int compare_span(void *context, size_t index, size_t worker, struct error *err)
{
    struct comparing *comparing = context;
    const struct span *span = &comparing->spans.at[index];
    const struct comparison *pair = &comparing->comparisons[span->tensor];
    struct comparison result = {0};
    struct region a = region_whole(pair->a->tensor), b = region_whole(pair->b->tensor);
    char *ours = scratch_for(&comparing->scratch, worker, 2), *theirs = ours + SWEEP_BLOCK_BYTES;
    for (int64_t at = span->first, end = at + span->count, count; at < end; at += count) {
        count = read_block(&a, at, end, ours, comparing->progress, err);
        if (count < 0 || read_block(&b, at, end, theirs, NULL, err) < 0) {
            result.failure = xstrdup(err->text);
            break;
        }
        if (a.dtype == b.dtype && memcmp(ours, theirs, (size_t)count * dtype_size(a.dtype)) == 0) {
            struct stats stats = stats_empty();
            stats_add(&stats, ours, a.dtype, (size_t)count);
            result.length += stats.squares;
        } else {
            result.bits_differ = true;
            compare_block(&result, comparing->tolerance, ours, a.dtype, theirs, b.dtype, (size_t)count);
        }
    }
    comparing->results[index] = result;
    return 0;
}

void compare(struct comparison *comparisons, size_t count, struct tolerance tolerance, struct progress *progress)
{
    struct comparing comparing = {comparisons, .tolerance = tolerance, .progress = progress};
    struct error unused;
    for (size_t i = 0; i < count; i++) {
        spans_add(&comparing.spans, i, shape_count(&comparisons[i].a->tensor->shape));
        progress->total += tensor_bytes(comparisons[i].a->tensor);
    }
    comparing.results = xcalloc(comparing.spans.count, sizeof *comparing.results);
    storage_for(comparing.spans.count, compare_span, &comparing, &unused);
    for (size_t i = 0; i < comparing.spans.count; i++) {
        struct comparison *whole = &comparisons[comparing.spans.at[i].tensor], *part = &comparing.results[i];
        whole->bits_differ |= part->bits_differ;
        whole->far += part->far;
        keep_larger(&whole->largest, part->largest);
        whole->distance += part->distance;
        whole->length += part->length;
        if (whole->failure)
            free(part->failure);
        else
            whole->failure = part->failure;
    }
    free(comparing.results);
    vec_free(&comparing.spans);
    scratch_free(&comparing.scratch);
}

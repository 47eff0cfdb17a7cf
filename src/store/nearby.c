#include "store/nearby.h"

#include <assert.h>

#include "base/checked.h"
#include "base/limits.h"

/* A span is an aligned block and the rest of its last item, so threads that pass a file side by side share it. */
enum { BLOCK_BYTES = 16 << 10, SPAN_BYTES = BLOCK_BYTES + NEARBY_MOST_BYTES };
enum { FEWEST_ITEMS = 8 }; /* A file gets a span only after so many, since most have just a few small items. */
#define MOST_SPANS (48 * MiB / SPAN_BYTES)

struct nearby {
    uint64_t start, length;
    char bytes[SPAN_BYTES];
};

static bool is_enabled;
static atomic_size_t spans;

void nearby_enable(void)
{
    is_enabled = true;
}

void nearby_free(struct nearby *nearby)
{
    spans -= nearby != NULL;
    free(nearby);
}

/* The caller has the span to itself until it puts it back. NULL if another thread has it, or the file gets none. */
static struct nearby *take_span(struct file *file)
{
    if (file->small_reads > FEWEST_ITEMS)
        return atomic_exchange(&file->nearby, NULL);
    if (file->small_reads++ != FEWEST_ITEMS || spans >= MOST_SPANS)
        return NULL;
    struct nearby *span = malloc(sizeof *span);
    if (!span)
        return NULL;
    span->start = span->length = 0;
    spans++;
    return span;
}

static bool holds(const struct nearby *span, struct window item)
{
    return item.offset >= span->start && range_fits(item.offset - span->start, item.length, span->length);
}

/* A failure may concern only a neighbour, so it is left for the item's own read to find. */
static void fill(struct nearby *span, struct window item)
{
    struct window whole = window_whole(item.file);
    uint64_t start = item.offset - item.offset % BLOCK_BYTES;
    uint64_t length = min_u64(BLOCK_BYTES + item.length, whole.length - start);
    span->start = start;
    span->length = window_read_afresh(whole, start, span->bytes, length, &(struct error){0}) < 0 ? 0 : length;
}

void nearby_expect(struct window item)
{
    enum { CACHE_LINE = 64 };
    const struct nearby *span = atomic_load_explicit(&item.file->nearby, memory_order_relaxed);
    if (!span || item.length > NEARBY_MOST_BYTES)
        return;
    __builtin_prefetch(span);
    for (size_t at = 0; at < item.length; at += CACHE_LINE)
        __builtin_prefetch(span->bytes + item.offset % BLOCK_BYTES + at);
}

int nearby_read(struct window item, void *bytes, struct error *err)
{
    assert(item.length <= NEARBY_MOST_BYTES);
    struct file *file = item.file;
    bool may_share =
        is_enabled && !file->adopted && !file->fault && range_fits(item.offset, item.length, window_whole(file).length);
    struct nearby *span = may_share ? take_span(file) : NULL;
    if (span && !holds(span, item))
        fill(span, item);
    bool is_held = span && holds(span, item);
    if (is_held)
        memcpy(bytes, span->bytes + (item.offset - span->start), item.length);
    if (span)
        file->nearby = span;
    return is_held ? 0 : window_read_afresh(item, 0, bytes, item.length, err);
}

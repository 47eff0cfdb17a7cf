#include "store/window.h"

#include <inttypes.h>

#include "base/checked.h"
#include "base/limits.h"
#include "base/text.h"

struct window window_whole(struct file *file)
{
    return (struct window){file, 0, (uint64_t)max_i64(file->stamp.size, 0)};
}

bool window_part(struct window whole, uint64_t offset, uint64_t length, struct window *part)
{
    *part = (struct window){whole.file, whole.offset + offset, length};
    return range_fits(offset, length, whole.length);
}

static int read_range(struct file *file, uint64_t offset, void *bytes, size_t length, struct error *err)
{
    return file_pin(file, err) < 0
               ? -1
               : file_unpin(file, file_read_pinned(file, offset, &(struct iovec){bytes, length}, 1, err), err);
}

enum { HEADER_CACHE_BYTES = 1024 };

struct header_cache {
    uint64_t serial, start, length;
    char bytes[HEADER_CACHE_BYTES];
};

static bool cache_has(const struct header_cache *cache, const struct file *file, uint64_t position, size_t length)
{
    return cache->serial == file->serial && position >= cache->start &&
           range_fits(position - cache->start, length, cache->length);
}

/* Opening an item takes six tiny reads, at its two ends. Each thread keeps what lay around its last two. */
static int read_small(struct window window, uint64_t position, void *bytes, size_t length, struct error *err)
{
    static _Thread_local struct header_cache caches[2];
    static _Thread_local bool newest;
    struct file *file = window.file;
    if (!cache_has(&caches[newest], file, position, length))
        newest = !newest;
    struct header_cache *cache = &caches[newest];
    if (!cache_has(cache, file, position, length)) {
        cache->serial = 0;
        cache->start = min_u64(position, window.offset + window.length - min_u64(window.length, HEADER_CACHE_BYTES));
        cache->length = min_u64(HEADER_CACHE_BYTES, (uint64_t)file->stamp.size - cache->start);
        if (read_range(file, cache->start, cache->bytes, cache->length, err) < 0)
            return -1;
        cache->serial = file->serial;
    }
    memcpy(bytes, cache->bytes + (position - cache->start), length);
    return 0;
}

int window_read(struct window window, uint64_t offset, void *bytes, size_t length, struct error *err)
{
    struct file *file = window.file;
    if (file_check(file, err) < 0)
        return -1;
    if (!range_fits(offset, length, window.length))
        return fail_file(err, EIO, file->name, "is cut short or damaged: a record runs past its end");
    if (length && length <= HEADER_CACHE_BYTES && !file->adopted &&
        range_fits(window.offset, window.length, (uint64_t)file->stamp.size))
        return read_small(window, window.offset + offset, bytes, length, err);
    return read_range(file, window.offset + offset, bytes, length, err);
}

int window_read_afresh(struct window window, uint64_t offset, void *bytes, size_t length, struct error *err)
{
    return read_range(window.file, window.offset + offset, bytes, length, err);
}

int window_read_text(struct window window, struct buffer *text, struct error *err)
{
    if (window.length > MAX_TEXT_BYTES)
        return fail_file(err, PAST_LIMIT, window.file->name,
                         "is larger than the limit of %" PRIu64 " MiB for a text file", MAX_TEXT_BYTES / MiB);
    if (window_read(window, 0, buffer_extend(text, window.length), window.length, err) < 0)
        return -1;
    text_decode(text);
    return 0;
}

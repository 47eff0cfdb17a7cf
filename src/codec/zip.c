#include "codec/zip.h"

#include <inttypes.h>

#include "base/checked.h"
#include "base/limits.h"

enum { LOCAL_SIZE = 30, CENTRAL_SIZE = 46, END_SIZE = 22, LOCATOR_SIZE = 20, END64_SIZE = 56 };
enum { METHOD_STORED = 0, METHOD_DEFLATE = 8, FLAG_DESCRIPTOR = 8, FLAG_UTF8 = 0x800, EXTRA_ZIP64 = 1, ALIGNMENT = 64 };
static const char LOCAL[] = "PK\3\4", CENTRAL[] = "PK\1\2", END[] = "PK\5\6", END64[] = "PK\6\6", LOCATOR[] = "PK\6\7",
                  DESCRIPTOR[] = "PK\7\10";

static int damaged(struct window window, const char *what, struct error *err)
{
    return fail_file(err, EIO, window.file->name,
                     "the zip at byte %" PRIu64 " is cut short or damaged: %s; restore the file from a copy",
                     window.offset, what);
}

/* Looks for the end record in the last `reach` bytes. 1 if found. */
static int find_directory_within(struct window window, size_t reach, struct window *directory, struct error *err)
{
    size_t length = min_u64(window.length, reach);
    uint8_t *tail = xmalloc(length), end64[END64_SIZE];
    int rc = window_read(window, window.length - length, tail, length, err);
    for (size_t after = length; rc == 0 && after >= END_SIZE; after--) {
        const uint8_t *end = tail + after - END_SIZE;
        if (memcmp(end, END, 4) != 0 || load_le(end + 20, 2) > length - after)
            continue;
        uint64_t size = load_le(end + 12, 4), offset = load_le(end + 16, 4);
        bool wide = size == UINT32_MAX || offset == UINT32_MAX;
        if (wide && (end - tail < LOCATOR_SIZE || memcmp(end - LOCATOR_SIZE, LOCATOR, 4) != 0))
            break;
        if (wide) {
            rc = window_read(window, load_le(end - LOCATOR_SIZE + 8, 8), end64, sizeof end64, err);
            size = rc < 0 ? 0 : load_le(end64 + 40, 8);
            offset = rc < 0 ? 0 : load_le(end64 + 48, 8);
        }
        if (rc == 0)
            rc = window_part(window, offset, size, directory);
        break;
    }
    free(tail);
    return rc;
}

static int find_directory(struct window window, struct window *directory, struct error *err)
{
    int found = find_directory_within(window, END_SIZE + LOCATOR_SIZE, directory, err);
    if (found == 0) /* there may be a comment */
        found = find_directory_within(window, END_SIZE + LOCATOR_SIZE + UINT16_MAX, directory, err);
    return found > 0 ? 0 : found < 0 ? -1 : damaged(window, "it has no directory at its end", err);
}

bool zip_is_complete(struct window window)
{
    struct window directory;
    struct error ignored;
    return find_directory(window, &directory, &ignored) == 0;
}

size_t zip_blank_checksums(uint8_t *bytes, size_t length)
{
    if (length < END_SIZE || memcmp(bytes + length - END_SIZE, END, 4) != 0)
        return 0;
    const uint8_t *end = bytes + length - END_SIZE;
    uint64_t size = load_le(end + 12, 4), start = load_le(end + 16, 4);
    if (load_le(end + 20, 2) || !range_fits(start, size, length - END_SIZE))
        return 0;
    for (uint64_t at = start; at + CENTRAL_SIZE <= start + size;
         at += CENTRAL_SIZE + load_le(bytes + at + 28, 2) + load_le(bytes + at + 30, 2) + load_le(bytes + at + 32, 2))
        memset(bytes + at + 16, 0, 4);
    return start;
}

/* The zip64 field holds only the numbers that overflowed, in this order. */
static void widen(struct zip_entry *entry, const uint8_t *extra, size_t length)
{
    uint64_t *fields[] = {&entry->size, &entry->packed_size, &entry->header};
    for (size_t at = 0, end; at + 4 <= length && (end = at + 4 + load_le(extra + at + 2, 2)) <= length; at = end) {
        size_t next = at + 4;
        for (size_t i = 0; load_le(extra + at, 2) == EXTRA_ZIP64 && i < COUNT_OF(fields) && next + 8 <= end; i++) {
            if (*fields[i] == UINT32_MAX) {
                *fields[i] = load_le(extra + next, 8);
                next += 8;
            }
        }
    }
}

/* Local and central headers share these fields. */
static struct zip_entry entry_from(struct zip *zip, const uint8_t *method, const uint8_t *name)
{
    return (struct zip_entry){
        .method = (uint16_t)load_le(method, 2),
        .crc = (uint32_t)load_le(method + 6, 4),
        .packed_size = load_le(method + 10, 4),
        .size = load_le(method + 14, 4),
        .name = arena_strndup(&zip->arena, (const char *)name, load_le(method + 18, 2)),
    };
}

static int parse_directory(struct zip *zip, const uint8_t *at, size_t left, struct error *err)
{
    while (left) {
        if (left < CENTRAL_SIZE || memcmp(at, CENTRAL, 4) != 0)
            return damaged(zip->window, "its directory is garbled", err);
        size_t name = load_le(at + 28, 2), extra = load_le(at + 30, 2);
        size_t size = CENTRAL_SIZE + name + extra + load_le(at + 32, 2);
        if (size > left)
            return damaged(zip->window, "its directory is garbled", err);
        struct zip_entry entry = entry_from(zip, at + 10, at + CENTRAL_SIZE);
        entry.header = load_le(at + 42, 4);
        if (load_le(at + 8, 2) & 1)
            return fail_file(err, EINVAL, zip->window.file->name, "is an encrypted zip; unpack it first");
        widen(&entry, at + CENTRAL_SIZE + name, extra);
        vec_push(&zip->entries, entry);
        at += size;
        left -= size;
    }
    return 0;
}

static int index_entries(struct zip *zip, struct error *err)
{
    vec_each (entry, &zip->entries) {
        if (zip_find(zip, entry->name))
            return damaged(zip->window, "two entries have one name", err);
        map_put(&zip->by_name, entry->name, entry);
    }
    return 0;
}

int zip_open(struct zip *zip, struct window window, struct error *err)
{
    *zip = (struct zip){.window = window};
    struct window directory = {0};
    if (find_directory(window, &directory, err) < 0)
        return -1;
    if (directory.length > MAX_ZIP_DIRECTORY)
        return fail_file(err, PAST_LIMIT, window.file->name, "its zip directory is past the limit of 512 MiB");
    uint8_t *bytes = xmalloc(directory.length);
    int rc = window_read(directory, 0, bytes, directory.length, err);
    if (rc == 0)
        rc = parse_directory(zip, bytes, directory.length, err);
    free(bytes);
    return rc < 0 ? -1 : index_entries(zip, err);
}

/* A streamed entry's size is known only from the descriptor after it: the first that gives its own distance. */
static bool find_descriptor(struct window window, struct zip_entry *entry, uint8_t *block, uint64_t *next)
{
    const size_t longest = 24;
    struct error ignored;
    for (uint64_t from = entry->data, step = 4 * KiB; from < window.length;
         from += step - longest, step = min_u64(2 * step, MiB)) {
        size_t length = min_u64(step, window.length - from);
        if (window_read(window, from, block, length, &ignored) < 0)
            return false;
        for (const uint8_t *at = block; (at = memmem(at, length - (size_t)(at - block), DESCRIPTOR, 4)); at++) {
            uint64_t size = from + (uint64_t)(at - block) - entry->data, left = length - (size_t)(at - block);
            size_t width = size >= UINT32_MAX || entry->header >= UINT32_MAX ? 8 : 4;
            if (left >= 8 + 2 * width && load_le(at + 8, width) == size && load_le(at + 8 + width, width) == size) {
                entry->crc = (uint32_t)load_le(at + 4, 4);
                entry->size = entry->packed_size = size;
                *next = entry->data + size + 8 + 2 * width;
                return true;
            }
        }
    }
    return false;
}

int zip_salvage(struct zip *zip, struct window window, struct error *err)
{
    *zip = (struct zip){.window = window};
    uint8_t *block = xmalloc(MiB);
    for (uint64_t at = 0; window_read(window, at, block, LOCAL_SIZE, err) == 0 && memcmp(block, LOCAL, 4) == 0;) {
        size_t name = load_le(block + 26, 2), extra = load_le(block + 28, 2);
        if (window_read(window, at + LOCAL_SIZE, block + LOCAL_SIZE, name + extra, err) < 0)
            break;
        struct zip_entry entry = entry_from(zip, block + 8, block + LOCAL_SIZE);
        widen(&entry, block + LOCAL_SIZE + name, extra);
        entry.header = at;
        entry.data = at + LOCAL_SIZE + name + extra;
        /* Only a record after the data shows that the data is not a tail of zeros. */
        bool whole = load_le(block + 6, 2) & FLAG_DESCRIPTOR
                         ? find_descriptor(window, &entry, block, &at)
                         : checked_add(entry.data, entry.packed_size, &at) &&
                               window_read(window, at, block, 2, err) == 0 && memcmp(block, LOCAL, 2) == 0;
        if (!whole)
            break;
        vec_push(&zip->entries, entry);
    }
    free(block);
    return index_entries(zip, err);
}

void zip_close(struct zip *zip)
{
    vec_free(&zip->entries);
    map_free(&zip->by_name);
    arena_free(&zip->arena);
}

struct zip_entry *zip_find(const struct zip *zip, const char *name)
{
    return map_get(&zip->by_name, name);
}

int zip_locate(const struct zip *zip, struct zip_entry *entry, struct packed *data, struct error *err)
{
    if (!entry->data) { /* torch pads in the local header alone, so the directory cannot say where the data starts */
        uint8_t header[LOCAL_SIZE];
        if (window_read(zip->window, entry->header, header, sizeof header, err) < 0)
            return -1;
        if (memcmp(header, LOCAL, 4) != 0 || load_le(header + 26, 2) != strlen(entry->name))
            return damaged(zip->window, "an entry is not where the directory says", err);
        entry->data = entry->header + LOCAL_SIZE + load_le(header + 26, 2) + load_le(header + 28, 2);
    }
    if (entry->method != METHOD_STORED && entry->method != METHOD_DEFLATE)
        return fail_file(err, EINVAL, zip->window.file->name,
                         "uses zip method %u, which torch does not read either; zip it with deflate or none",
                         entry->method);
    *data = (struct packed){.packing = entry->method ? PACKING_DEFLATE : PACKING_NONE, .most = entry->size};
    if (!window_part(zip->window, entry->data, entry->packed_size, &data->window) ||
        (entry->method == METHOD_STORED && entry->size != entry->packed_size))
        return damaged(zip->window, "an entry has an impossible size", err);
    return 0;
}

static void write_shared_fields(struct buffer *out, const char *name, uint64_t size, size_t extra)
{
    enum { VERSION_ZIP64 = 45, FIRST_DAY = 0x21 };
    buffer_le(out, VERSION_ZIP64, 2);
    buffer_le(out, FLAG_UTF8, 2);
    buffer_le(out, METHOD_STORED, 4); /* and the time */
    buffer_le(out, FIRST_DAY, 6);     /* and the CRC */
    buffer_le(out, min_u64(size, UINT32_MAX), 4);
    buffer_le(out, min_u64(size, UINT32_MAX), 4);
    buffer_le(out, strlen(name), 2);
    buffer_le(out, extra, 2);
}

static void write_zip64_field(struct buffer *out, const uint64_t *numbers, size_t count)
{
    if (count == 0)
        return;
    buffer_le(out, EXTRA_ZIP64, 2);
    buffer_le(out, 8 * count, 2);
    buffer_add(out, numbers, 8 * count);
}

void zip_write_header(struct zip_writer *writer, struct buffer *out, const char *name, uint64_t size)
{
    const uint64_t numbers[] = {size, size, writer->position};
    size_t sizes = size >= UINT32_MAX ? 2 : 0, all = sizes + (writer->position >= UINT32_MAX);
    size_t extra = (sizes ? 4 + 8 * sizes : 0) + 4, start = out->length;
    size_t padding = (0 - (writer->position + LOCAL_SIZE + strlen(name) + extra)) % ALIGNMENT;
    buffer_puts(out, LOCAL);
    write_shared_fields(out, name, size, extra + padding);
    buffer_puts(out, name);
    write_zip64_field(out, numbers, sizes);
    buffer_puts(out, "FB"); /* the field that torch pads with */
    buffer_le(out, padding, 2);
    buffer_fill(out, 'Z', padding);

    struct buffer *directory = &writer->directory;
    buffer_puts(directory, CENTRAL);
    buffer_le(directory, 0, 2);
    write_shared_fields(directory, name, size, all ? 4 + 8 * all : 0);
    buffer_fill(directory, 0, 10); /* comment, disk and attributes */
    buffer_le(directory, min_u64(writer->position, UINT32_MAX), 4);
    buffer_puts(directory, name);
    write_zip64_field(directory, numbers + 2 - sizes, all);
    writer->position += out->length - start + size;
    writer->count++;
}

void zip_write_end(struct zip_writer *writer, struct buffer *out)
{
    uint64_t size = writer->directory.length;
    buffer_add(out, writer->directory.data, size);
    buffer_free(&writer->directory);
    if (writer->count >= UINT16_MAX || writer->position + size >= UINT32_MAX) {
        buffer_puts(out, END64);
        buffer_le(out, END64_SIZE - 12, 8);
        buffer_le(out, 45 << 16 | 45, 4);
        buffer_add(out, (uint64_t[]){0, writer->count, writer->count, size, writer->position}, 5 * sizeof(uint64_t));
        buffer_puts(out, LOCATOR);
        buffer_le(out, 0, 4);
        buffer_le(out, writer->position + size, 8);
        buffer_le(out, 1, 4);
    }
    buffer_puts(out, END);
    buffer_le(out, 0, 4);
    buffer_le(out, min_u64(writer->count, UINT16_MAX), 2);
    buffer_le(out, min_u64(writer->count, UINT16_MAX), 2);
    buffer_le(out, min_u64(size, UINT32_MAX), 4);
    buffer_le(out, min_u64(writer->position, UINT32_MAX), 6); /* and no comment */
}

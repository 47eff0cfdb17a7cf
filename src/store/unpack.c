#include "store/unpack.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/queue.h>
#include <sys/statvfs.h>
#include <unistd.h>
#include <zlib.h>
#include <zstd.h>
#include <zstd_errors.h>

#include "base/checked.h"
#include "base/limits.h"
#include "base/lock.h"
#include "base/map.h"
#include "store/disk.h"

enum { BLOCK_BYTES = 128 << 10, PAGE_BYTES = 4096, MOST_ENTRIES = 16384 };

struct unpacked {
    struct file file; /* It is first, so that a window leads back here. Messages show the source's name. */
    char key[96];
    struct window window;
    int holders;
    TAILQ_ENTRY(unpacked) link;
};

static struct {
    struct lock lock;     /* It guards the table and the list. */
    struct lock appender; /* It guards the end of the file, since a zstd frame does not say how long it will be. */
    struct map by_key;
    TAILQ_HEAD(, unpacked) by_use; /* The least recently used is first. */
    int fd;
    uint64_t end, held, most;
} spill = {
    .lock = LOCK_INITIALIZER(LOCK_UNPACK_CACHE),
    .appender = LOCK_INITIALIZER(LOCK_UNPACK_APPEND),
    .by_use = TAILQ_HEAD_INITIALIZER(spill.by_use),
    .fd = -1,
};

struct decoder {
    z_stream deflate;
    ZSTD_DStream *zstd;
    uint64_t latin1_left; /* The input that PACKING_LATIN1 has still to decode. */
    uint8_t latin1_lead;  /* The first byte of a character whose second has not come yet. */
    bool is_latin1;
};

static int decode_latin1(struct decoder *decoder, ZSTD_inBuffer *in, ZSTD_outBuffer *out)
{
    const uint8_t *from = in->src;
    uint8_t *to = out->dst, lead = decoder->latin1_lead;
    size_t count = 0;
    for (size_t i = in->pos, end = in->size; i < end; i++) {
        uint8_t byte = from[i];
        bool leads = byte >> 1 == 0xc2 >> 1;
        if (lead ? byte >> 6 != 2 : byte >= 0x80 && !leads)
            return -1;
        to[count] = (uint8_t)(lead ? lead << 6 | (byte & 0x3f) : byte);
        count += !leads;
        lead = leads ? byte : 0;
    }
    decoder->latin1_left -= in->size - in->pos;
    decoder->latin1_lead = lead;
    in->pos = in->size;
    out->pos = count;
    return decoder->latin1_left == 0 && !lead;
}

/* 1 at the end of the stream, 0 if there is more, negative for damage. */
static int decode(struct decoder *decoder, ZSTD_inBuffer *in, ZSTD_outBuffer *out)
{
    if (decoder->is_latin1)
        return decode_latin1(decoder, in, out);
    if (decoder->zstd) {
        size_t hint = ZSTD_decompressStream(decoder->zstd, out, in);
        if (ZSTD_getErrorCode(hint) == ZSTD_error_memory_allocation)
            out_of_memory();
        return ZSTD_isError(hint) ? -1 : hint == 0;
    }
    z_stream *stream = &decoder->deflate;
    stream->next_in = (Bytef *)in->src + in->pos;
    stream->avail_in = (uInt)(in->size - in->pos);
    stream->next_out = out->dst;
    stream->avail_out = (uInt)out->size;
    int rc = inflate(stream, Z_NO_FLUSH);
    if (rc == Z_MEM_ERROR)
        out_of_memory();
    in->pos = in->size - stream->avail_in;
    out->pos = out->size - stream->avail_out;
    return rc == Z_STREAM_END ? 1 : rc == Z_OK || rc == Z_BUF_ERROR ? 0 : -1;
}

static int append_decoded(struct decoder *decoder, const struct packed *packed, char *blocks, uint64_t *length,
                          struct error *err)
{
    const char *name = packed->window.file->name;
    ZSTD_inBuffer in = {blocks, 0, 0};
    for (uint64_t fetched = 0;;) {
        if (in.pos == in.size) {
            in = (ZSTD_inBuffer){blocks, min_u64(BLOCK_BYTES, packed->window.length - fetched), 0};
            if (window_read(packed->window, fetched, blocks, in.size, err) < 0)
                return -1;
            fetched += in.size;
        }
        ZSTD_outBuffer out = {blocks + BLOCK_BYTES, BLOCK_BYTES, 0};
        int state = decode(decoder, &in, &out);
        if (state < 0 || (state == 0 && in.size == 0 && out.pos == 0))
            return fail_file(err, EIO, name, "the compressed data at byte %" PRIu64 " is damaged",
                             packed->window.offset);
        if (out.pos > packed->most - *length)
            return fail_file(err, EIO, name, "the data at byte %" PRIu64 " unpacks past its limit of %" PRIu64 " bytes",
                             packed->window.offset, packed->most);
        if (disk_write(spill.fd, out.dst, out.pos, (int64_t)(spill.end + *length),
                       "unpacked data (set TMPDIR to a folder with room)", err) < 0)
            return -1;
        *length += out.pos;
        if (state == 1 && (!decoder->zstd || (in.pos == in.size && fetched == packed->window.length)))
            return 0;
    }
}

static int open_spill(struct error *err)
{
    const char *folder = getenv("TMPDIR");
    if (!folder || !*folder)
        folder = access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp"; /* /tmp is often memory */
    spill.fd = disk_open_scratch(folder, err);
    struct statvfs disk;
    spill.most = fstatvfs(spill.fd, &disk) == 0 ? min_u64(disk.f_bavail / 2 * disk.f_frsize, 16 * GiB) : GiB;
    return spill.fd < 0 ? -1 : 0;
}

static void give_back(uint64_t offset, uint64_t length)
{
    (void)fallocate(spill.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)length);
}

static void insert(struct unpacked *fresh)
{
    lock_take(&spill.lock);
    map_put(&spill.by_key, fresh->key, fresh);
    TAILQ_INSERT_TAIL(&spill.by_use, fresh, link);
    fresh->holders = 1;
    spill.held += fresh->window.length;
    for (struct unpacked *entry = TAILQ_FIRST(&spill.by_use), *next; entry; entry = next) {
        if (spill.held <= spill.most && spill.by_key.count <= MOST_ENTRIES)
            break;
        next = TAILQ_NEXT(entry, link);
        if (entry->holders)
            continue;
        TAILQ_REMOVE(&spill.by_use, entry, link);
        map_remove(&spill.by_key, entry->key);
        spill.held -= entry->window.length;
        give_back(entry->window.offset, entry->window.length);
        free(entry->file.path);
        free(entry);
    }
    lock_release(&spill.lock);
}

static struct unpacked *append(const struct packed *packed, const char key[96], struct error *err)
{
    if (spill.fd < 0 && open_spill(err) < 0)
        return NULL;
    struct decoder decoder = {.is_latin1 = packed->packing == PACKING_LATIN1, .latin1_left = packed->window.length};
    if (packed->packing == PACKING_ZSTD ? !(decoder.zstd = ZSTD_createDStream())
                                        : inflateInit2(&decoder.deflate, -MAX_WBITS) != Z_OK)
        out_of_memory();
    char *blocks = xmalloc(2 * (size_t)BLOCK_BYTES);
    uint64_t length = 0;
    int rc = append_decoded(&decoder, packed, blocks, &length, err);
    free(blocks);
    ZSTD_freeDStream(decoder.zstd);
    inflateEnd(&decoder.deflate);
    if (rc < 0) {
        give_back(spill.end, length + BLOCK_BYTES);
        return NULL;
    }
    struct unpacked *entry = xcalloc(1, sizeof *entry);
    memcpy(entry->key, key, sizeof entry->key);
    entry->file.name = entry->file.path = xstrdup(packed->window.file->name);
    entry->file.fd = spill.fd;
    entry->file.adopted = entry->file.unpacked = true;
    entry->window = (struct window){&entry->file, spill.end, length};
    spill.end += (length / PAGE_BYTES + 1) * PAGE_BYTES;
    insert(entry);
    return entry;
}

static struct unpacked *find(const char *key)
{
    lock_take(&spill.lock);
    struct unpacked *entry = map_get(&spill.by_key, key);
    if (entry) {
        TAILQ_REMOVE(&spill.by_use, entry, link);
        TAILQ_INSERT_TAIL(&spill.by_use, entry, link);
        entry->holders++;
    }
    lock_release(&spill.lock);
    return entry;
}

int unpack_acquire(const struct packed *packed, struct window *plain, struct error *err)
{
    const struct window *window = &packed->window;
    *plain = *window;
    if (packed->packing == PACKING_NONE)
        return 0;
    if (file_check(window->file, err) < 0)
        return -1;
    char key[96] = "";
    snprintf(key, sizeof key, "%" PRIx64 " %" PRIx64 " %" PRIx64 " %d", window->file->serial, window->offset,
             window->length, packed->packing);
    struct unpacked *entry = find(key);
    if (!entry) {
        lock_take(&spill.appender);
        entry = find(key);
        if (!entry)
            entry = append(packed, key, err);
        lock_release(&spill.appender);
    }
    if (entry)
        *plain = entry->window;
    return entry ? 0 : -1;
}

void unpack_release(struct window plain)
{
    if (!plain.file || !plain.file->unpacked)
        return;
    lock_take(&spill.lock);
    ((struct unpacked *)plain.file)->holders--;
    lock_release(&spill.lock);
}

/* The cache holds blocks of plain bytes, and the decoders of streams that have been read part of the way. One lock
 * guards it all, and is never held while data is decoded or copied. A stream has one decoder, which belongs to the
 * thread that has made the stream busy. */
#include "store/unpack.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/queue.h>

#include "base/checked.h"
#include "base/limits.h"
#include "base/lock.h"
#include "base/map.h"
#include "store/spill.h"

#define BLOCK_BYTES (128 * KiB)
/* Blocks may take this much, and so much more for each thread. */
#define CACHE_BYTES (20 * MiB)
#define CACHE_BYTES_A_THREAD (4 * MiB)
/* A tensor that is cut into columns needs a decoder for each, of about a megabyte. */
#define DECODER_BYTES (256 * MiB)
/* A chunk up to this size is smaller than its decoder, so it is unpacked at once. */
#define SMALL_CHUNK_BYTES MiB
#define UNKNOWN_LENGTH UINT64_MAX

enum { MOST_STREAMS = 8192, MOST_PASSES = 3, KEY_BYTES = 96 };

struct block {
    struct stream *stream;
    size_t number, length;
    size_t taken; /* by all reads together */
    int readers;
    TAILQ_ENTRY(block) link;
    char bytes[];
};

struct stream {
    struct file *file; /* It stands for the plain bytes. Messages show the source's name. */
    char key[KEY_BYTES];
    struct packed packed; /* Its file is sure to exist only while the stream has holders. */
    struct window outer;  /* The window that an inner range lies in, which this stream holds. */
    uint64_t length;
    int holders, passes;
    bool is_busy;
    pthread_cond_t is_free;
    struct decoder *decoder;
    VEC(struct block *) blocks; /* by their numbers; NULL where one has been dropped */
    struct window spilt;        /* Once this has a file, it serves all reads. */
    TAILQ_ENTRY(stream) link, parked_link;
};

/* In each list, the least recently used is first. */
static struct {
    struct lock lock;
    struct map by_key;
    TAILQ_HEAD(, stream) streams, parked; /* The parked streams have a decoder and are not busy. */
    TAILQ_HEAD(, block) blocks;
    uint64_t block_bytes, most_block_bytes, decoder_bytes;
    _Atomic uint64_t unpacked, spilt;
} cache = {
    .lock = LOCK_INITIALIZER(LOCK_UNPACK_CACHE),
    .streams = TAILQ_HEAD_INITIALIZER(cache.streams),
    .parked = TAILQ_HEAD_INITIALIZER(cache.parked),
    .blocks = TAILQ_HEAD_INITIALIZER(cache.blocks),
};

static void drop_block(struct block *block)
{
    TAILQ_REMOVE(&cache.blocks, block, link);
    cache.block_bytes -= sizeof *block + block->length;
    block->stream->blocks.at[block->number] = NULL;
    free(block);
}

static struct block *cached_block(const struct stream *stream, size_t number)
{
    return number < stream->blocks.count ? stream->blocks.at[number] : NULL;
}

static void keep_block(struct block *fresh)
{
    for (struct block *old = TAILQ_FIRST(&cache.blocks), *next; old && cache.block_bytes > cache.most_block_bytes;
         old = next) {
        next = TAILQ_NEXT(old, link);
        if (!old->readers)
            drop_block(old);
    }
    while (fresh->number >= fresh->stream->blocks.count)
        vec_push(&fresh->stream->blocks, NULL);
    if (cached_block(fresh->stream, fresh->number)) {
        free(fresh);
        return;
    }
    fresh->stream->blocks.at[fresh->number] = fresh;
    TAILQ_INSERT_TAIL(&cache.blocks, fresh, link);
    cache.block_bytes += sizeof *fresh + fresh->length;
}

static struct decoder *unpark(struct stream *stream)
{
    struct decoder *decoder = stream->decoder;
    if (decoder) {
        TAILQ_REMOVE(&cache.parked, stream, parked_link);
        cache.decoder_bytes -= decoder_memory(decoder);
        stream->decoder = NULL;
    }
    return decoder;
}

static void park(struct stream *stream, struct decoder *decoder)
{
    while (cache.decoder_bytes > DECODER_BYTES)
        decoder_free(unpark(TAILQ_FIRST(&cache.parked)));
    stream->decoder = decoder;
    TAILQ_INSERT_TAIL(&cache.parked, stream, parked_link);
    cache.decoder_bytes += decoder_memory(decoder);
}

static void drop_stream(struct stream *stream)
{
    TAILQ_REMOVE(&cache.streams, stream, link);
    map_remove(&cache.by_key, stream->key);
    decoder_free(unpark(stream));
    vec_each (block, &stream->blocks)
        if (*block)
            drop_block(*block);
    if (stream->spilt.file)
        spill_drop(stream->spilt);
    if (stream->outer.file)
        stream->outer.file->stream->holders--;
    vec_free(&stream->blocks);
    pthread_cond_destroy(&stream->is_free);
    file_free(stream->file);
    free(stream);
}

static void drop_old_streams(void)
{
    for (struct stream *old = TAILQ_FIRST(&cache.streams), *next; old; old = next) {
        bool is_crowded = cache.by_key.count > MOST_STREAMS;
        if (!is_crowded && !spill_is_full())
            break;
        next = TAILQ_NEXT(old, link);
        if (!old->holders && (is_crowded || old->spilt.file))
            drop_stream(old);
    }
}

/* What a busy stream's thread does without the lock. */
struct turn {
    struct stream *stream;
    struct decoder *decoder;
    bool spills;
    struct window spilt;
    struct block *block;
};

static int take_turn(void *context, struct error *err)
{
    struct turn *turn = context;
    const struct packed *packed = &turn->stream->packed;
    if (!turn->decoder)
        turn->decoder = decoder_new(packed);
    if (turn->spills)
        return spill_write(turn->decoder, turn->stream->length, &turn->spilt, err);
    uint64_t position = decoder_position(turn->decoder);
    size_t capacity = min_u64(BLOCK_BYTES, packed->most - position);
    turn->block = xmalloc(sizeof *turn->block + capacity);
    *turn->block = (struct block){.stream = turn->stream, .number = position / BLOCK_BYTES};
    int rc = decoder_read(turn->decoder, turn->block->bytes, capacity, &turn->block->length, err);
    if (rc == 0 && turn->block->length < capacity)
        turn->block = xrealloc(turn->block, 1, sizeof *turn->block + turn->block->length);
    return rc;
}

static void end_turn(struct turn *turn)
{
    struct stream *stream = turn->stream;
    uint64_t position = decoder_position(turn->decoder);
    if (decoder_has_ended(turn->decoder)) {
        stream->length = position;
        decoder_free(turn->decoder);
    } else {
        park(stream, turn->decoder);
    }
    cache.unpacked += turn->spills ? position : turn->block->length;
    if (turn->spills) {
        cache.spilt += position;
        stream->spilt = turn->spilt;
        drop_old_streams();
    } else {
        keep_block(turn->block);
    }
}

/* Takes one step towards a block that is not cached. It is called with the lock, and gives that up meanwhile. */
static int advance(struct stream *stream, size_t wanted, struct error *err)
{
    if (stream->is_busy) {
        lock_wait(&cache.lock, &stream->is_free);
        return 0;
    }
    if (file_check(stream->file, err) < 0)
        return -1;
    struct turn turn = {.stream = stream, .decoder = unpark(stream)};
    if (turn.decoder && decoder_position(turn.decoder) / BLOCK_BYTES > wanted) {
        decoder_free(turn.decoder);
        turn.decoder = NULL;
    }
    turn.spills = !turn.decoder && stream->passes >= MOST_PASSES && stream->length != UNKNOWN_LENGTH;
    stream->passes += !turn.decoder && !turn.spills;
    stream->is_busy = true;
    lock_release(&cache.lock);
    int rc = memory_guard(take_turn, &turn, err);
    lock_take(&cache.lock);
    stream->is_busy = false;
    pthread_cond_broadcast(&stream->is_free);
    if (rc == 0) {
        end_turn(&turn);
        return 0;
    }
    decoder_free(turn.decoder);
    free(turn.block);
    if (rc == OUT_OF_MEMORY)
        out_of_memory();
    if (rc == DECODER_DAMAGED) /* The blocks before the damage may be wrong too. */
        file_condemn(stream->file, "%s", error_cause(err));
    return -1;
}

/* Most large streams are read once. The memory of their blocks is then used again while the processor still has it. */
static bool is_spent(const struct block *block)
{
    const struct stream *stream = block->stream;
    return block->taken == block->length && stream->passes == 1 && stream->length > SMALL_CHUNK_BYTES;
}

static int read_stream(struct file *file, uint64_t offset, void *bytes, size_t length, struct error *err)
{
    struct stream *stream = file->stream;
    char *to = bytes;
    int rc = 0;
    lock_take(&cache.lock);
    if (!range_fits(offset, length, stream->length))
        rc = fail_file(err, EIO, file->name, "is damaged: a record runs past the end of its compressed data");
    while (rc == 0 && length && !stream->spilt.file) {
        struct block *block = cached_block(stream, offset / BLOCK_BYTES);
        if (!block) {
            rc = advance(stream, offset / BLOCK_BYTES, err);
            continue;
        }
        size_t within = offset % BLOCK_BYTES, count = min_u64(length, block->length - within);
        TAILQ_REMOVE(&cache.blocks, block, link);
        TAILQ_INSERT_TAIL(&cache.blocks, block, link);
        block->readers++;
        lock_release(&cache.lock);
        to = mempcpy(to, block->bytes + within, count);
        offset += count;
        length -= count;
        lock_take(&cache.lock);
        block->taken += count;
        if (--block->readers == 0 && is_spent(block))
            drop_block(block);
    }
    lock_release(&cache.lock);
    return rc == 0 && length ? window_read_afresh(stream->spilt, offset, to, length, err) : rc;
}

/* The caller holds the lock. */
static struct stream *hold_stream(const struct packed *packed, struct window outer)
{
    char key[KEY_BYTES];
    snprintf(key, sizeof key, "%" PRIx64 " %" PRIx64 " %" PRIx64 " %" PRIx64 " %d", packed->window.file->serial,
             packed->window.offset, packed->window.length, packed->most, packed->packing);
    struct stream *stream = map_get(&cache.by_key, key);
    if (stream) {
        TAILQ_REMOVE(&cache.streams, stream, link);
    } else {
        if (!cache.most_block_bytes)
            cache.most_block_bytes = CACHE_BYTES + threads_count() * CACHE_BYTES_A_THREAD;
        drop_old_streams();
        stream = xmalloc(sizeof *stream);
        *stream = (struct stream){.file = file_adopt(-1, packed->window.file->name),
                                  .packed = *packed,
                                  .outer = outer,
                                  .length = UNKNOWN_LENGTH};
        stream->file->stream = stream;
        stream->file->read_stream = read_stream;
        memcpy(stream->key, key, sizeof key);
        pthread_cond_init(&stream->is_free, NULL);
        map_put(&cache.by_key, stream->key, stream);
        if (outer.file)
            outer.file->stream->holders++;
    }
    TAILQ_INSERT_TAIL(&cache.streams, stream, link);
    stream->holders++;
    return stream;
}

static int acquire(const struct packed *packed, struct window outer, struct window *plain, struct error *err)
{
    if (file_check(packed->window.file, err) < 0)
        return -1;
    bool is_large = packed->packing == PACKING_ZSTD_CHUNK && packed->most > SMALL_CHUNK_BYTES;
    int rc = 0;
    lock_take(&cache.lock);
    struct stream *stream = hold_stream(packed, outer);
    if (is_large && stream->length == UNKNOWN_LENGTH) {
        lock_release(&cache.lock);
        bool is_lazy = zstd_lacks_checksum(packed->window);
        lock_take(&cache.lock);
        if (is_lazy && stream->length == UNKNOWN_LENGTH)
            stream->length = packed->most;
    }
    while (rc == 0 && stream->length == UNKNOWN_LENGTH)
        rc = advance(stream, SIZE_MAX, err);
    if (rc == 0)
        *plain = (struct window){.file = stream->file, .length = stream->length};
    else
        stream->holders--;
    lock_release(&cache.lock);
    return rc;
}

int unpack_acquire(const struct packed *packed, struct window *plain, struct error *err)
{
    struct window outer = {0};
    *plain = packed->packing ? outer : packed->window;
    if (packed->packing == PACKING_NONE)
        return 0;
    if (!packed->inner.length)
        return acquire(packed, outer, plain, err);
    struct packed around = {.window = packed->window, .packing = PACKING_ZSTD, .most = MAX_UNPACKED_OTHER};
    struct packed within = {.packing = packed->packing, .most = packed->most};
    if (unpack_acquire(&around, &outer, err) < 0)
        return -1;
    int rc =
        window_part(outer, packed->inner.offset, packed->inner.length, &within.window)
            ? acquire(&within, outer, plain, err)
            : fail_file(err, EIO, outer.file->name, "is damaged: a record runs past the end of its compressed data");
    unpack_release(outer);
    return rc;
}

void unpack_release(struct window plain)
{
    if (!plain.file || !plain.file->stream)
        return;
    lock_take(&cache.lock);
    plain.file->stream->holders--;
    lock_release(&cache.lock);
}

void unpack_after_fork(void)
{
    for (struct stream *stream = TAILQ_FIRST(&cache.streams); stream; stream = TAILQ_NEXT(stream, link))
        stream->spilt = (struct window){0};
    spill_after_fork();
}

struct unpack_totals unpack_totals(void)
{
    return (struct unpack_totals){.unpacked = cache.unpacked, .spilt = cache.spilt};
}

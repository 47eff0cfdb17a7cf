#include "tree/reader.h"

#include "base/checked.h"
#include "base/slabs.h"

#define BLOCK_BYTES ((uint64_t)SLAB_BYTES)
enum { NEAR_BLOCKS = 4 }; /* On quick storage, at most this many blocks are ahead of one reader. */
enum { SLOW_STREAK = 64 << 10, QUICK_STREAK = 256 << 10 }; /* Reading only a header starts nothing. */

/* Whether more than a header has been read since a large file was last opened. */
static atomic_bool is_streaming;

static struct reader *new_reader(enum reader_caller caller)
{
    struct reader *reader = xcalloc(1, sizeof *reader);
    reader->references = 1;
    reader->caller = caller;
    lock_init(&reader->lock, LOCK_READ_AHEAD);
    pthread_cond_init(&reader->arrived, NULL);
    return reader;
}

struct reader *reader_open(struct node *node, const char *path, enum reader_caller caller)
{
    struct reader *reader = new_reader(caller);
    reader->node = *node;
    reader->path = xstrdup(path);
    reader->file = node_open(&reader->node, reader->path);
    *node = (struct node){0};
    return reader;
}

/* From the first open on, no written value leaves the disk, so what the second look finds is safe. */
struct reader *reader_open_newest(struct node *node, const char *path, enum reader_caller caller)
{
    struct reader *first = reader_open(node, path, caller), *second = NULL;
    struct node newest = {0};
    struct error ignored;
    unwind_push(reader_undo, first);
    if (node_reads_overlay(&first->node) && tree_resolve(first->node.tree, path, 0, &newest, &ignored) == 0 &&
        newest.type == NODE_FILE && newest.subtree != first->node.subtree)
        second = reader_open(&newest, path, caller);
    unwind_pop(reader_undo, first);
    node_release(&newest);
    reader_drop(second ? first : NULL);
    return second ? second : first;
}

struct reader *reader_share(struct reader *owner)
{
    struct reader *reader = new_reader(owner->caller);
    reader->owner = reader_hold(owner);
    reader->node = owner->node;
    reader->path = owner->path;
    reader->file = owner->file;
    return reader;
}

struct reader *reader_hold(struct reader *reader)
{
    reader->references++;
    return reader;
}

static void free_block(struct ahead_block *block)
{
    if (block->state == BLOCK_FREE || block->state == BLOCK_LOADING || block->state == BLOCK_SPENT || block->borrowers)
        return;
    slab_give_back(block->bytes);
    block->state = BLOCK_SPENT;
}

void reader_drop(struct reader *reader)
{
    if (!reader || --reader->references > 0)
        return;
    lock_take(&reader->lock);
    for (size_t i = 0; i < AHEAD_BLOCKS; i++) /* What has not been begun is no longer worth gathering. */
        free_block(&reader->blocks[i]);
    while (reader->jobs)
        lock_wait(&reader->lock, &reader->arrived);
    for (size_t i = 0; i < AHEAD_BLOCKS; i++)
        free_block(&reader->blocks[i]);
    lock_release(&reader->lock);
    if (reader->owner) {
        reader_drop(reader->owner);
    } else {
        vfile_free(reader->file);
        node_release(&reader->node);
        free(reader->path);
    }
    lock_destroy(&reader->lock);
    pthread_cond_destroy(&reader->arrived);
    free(reader);
}

void reader_undo(void *reader)
{
    reader_drop(reader);
}

static int read_block(void *context, struct error *err)
{
    const struct ahead_block *block = context;
    return vfile_read(block->reader->file, block->number * BLOCK_BYTES + block->first, block->unread,
                      block->bytes + block->first, err);
}

/* Gives the lock up meanwhile. */
static void load_locked(struct ahead_block *block)
{
    struct reader *reader = block->reader;
    struct error ignored; /* Whoever needs these bytes reads them again, and gets the error that concerns them. */
    block->state = BLOCK_LOADING;
    lock_release(&reader->lock);
    int rc = memory_guard(read_block, block, &ignored);
    lock_take(&reader->lock);
    block->state = rc < 0 ? BLOCK_FAILED : BLOCK_READY;
    pthread_cond_broadcast(&reader->arrived);
}

static void load_first_queued_locked(struct reader *reader)
{
    struct ahead_block *next = NULL;
    for (struct ahead_block *block = reader->blocks; block < reader->blocks + AHEAD_BLOCKS; block++)
        if (block->state == BLOCK_QUEUED && (!next || block->number < next->number))
            next = block;
    if (next)
        load_locked(next);
}

/* The block that a job loads need not be the one that it was started for. */
static void load_next(void *argument)
{
    struct reader *reader = argument;
    lock_take(&reader->lock);
    load_first_queued_locked(reader);
    if (--reader->jobs == 0)
        pthread_cond_broadcast(&reader->arrived);
    lock_release(&reader->lock);
}

/* Loaders look at the end of an item before its start, so a block that has not been read stays until it is far behind,
 * and one that has been read is not fetched again. Returns how many blocks are newly queued. */
static int queue_blocks(struct reader *reader, uint64_t offset, uint64_t count)
{
    int queued = 0;
    uint64_t first = offset / BLOCK_BYTES;
    for (uint64_t number = first; number < first + count && number * BLOCK_BYTES < reader->file->size; number++) {
        struct ahead_block *block = &reader->blocks[number % AHEAD_BLOCKS];
        if (block->number + AHEAD_BLOCKS < first || block->number >= first + 2 * (uint64_t)AHEAD_BLOCKS)
            free_block(block);
        bool available = block->state == BLOCK_FREE || (block->state == BLOCK_SPENT && block->number != number);
        char *bytes = available ? slab_take() : NULL;
        if (!bytes)
            continue;
        size_t length = min_u64(BLOCK_BYTES, reader->file->size - number * BLOCK_BYTES);
        size_t behind = number == first ? offset % BLOCK_BYTES : 0;
        *block = (struct ahead_block){
            .reader = reader,
            .number = number,
            .bytes = bytes,
            .first = behind,
            .unread = length - behind,
            .state = BLOCK_QUEUED,
        };
        queued++;
    }
    return queued;
}

/* Gathering ahead pays only on a core that no reader needs. Otherwise the blocks just leave the cache while they wait.
 * How many others read between two turns of one reader tells how many are at work. */
static bool has_spare_core(struct reader *reader)
{
    enum { ONE = 256, SMOOTHING = 8 };
    static _Atomic uint64_t turns;
    static _Atomic int64_t others; /* This is an average, in units of 1 / ONE. */
    uint64_t turn = ++turns, cores = threads_count();
    if (reader->turn)
        others += ((int64_t)min_u64(turn - reader->turn - 1, 4 * cores) * ONE - others) / SMOOTHING;
    reader->turn = turn;
    return 1 + (others + ONE / 2) / ONE < (int64_t)cores;
}

/* Waking a thread of the pool delays the delivery, so it is done only when several blocks are wanted at once and there
 * are cores for them. */
static bool caller_gathers(const struct reader *reader, int queued)
{
    if (reader->caller == CALLER_ONE_THREAD || storage_is_slow())
        return false;
    return queued == 1 || (reader->caller == CALLER_SERVER_OF_CACHE && threads_count() <= 2);
}

/* Returns how many blocks the caller is to gather after it has delivered. */
static int look_ahead(struct reader *reader, uint64_t offset, size_t length)
{
    bool in_order = offset + BLOCK_BYTES >= reader->expected && offset <= reader->expected + BLOCK_BYTES;
    reader->streak = (in_order ? reader->streak : 0) + length;
    reader->expected = offset + length;
    if (reader->streak >= QUICK_STREAK && !is_streaming)
        is_streaming = true;
    int queued = 0;
    if (in_order && reader->streak >= SLOW_STREAK && storage_is_slow())
        queued = queue_blocks(reader, offset, AHEAD_BLOCKS);
    else if (in_order && reader->streak >= QUICK_STREAK && storage_width() > 1 && has_spare_core(reader))
        queued = queue_blocks(reader, offset + length, min_u64(threads_count(), NEAR_BLOCKS));
    if (caller_gathers(reader, queued))
        return queued;
    while (queued-- > 0)
        reader->jobs += threads_submit(load_next, reader) == 0;
    return 0;
}

void reader_expect(struct reader *reader)
{
    if (reader->file->size < QUICK_STREAK || !atomic_exchange(&is_streaming, false) || storage_width() == 1)
        return;
    lock_take(&reader->lock);
    if (!reader->streak && has_spare_core(reader) && queue_blocks(reader, 0, 1))
        load_first_queued_locked(reader);
    lock_release(&reader->lock);
}

/* NULL unless a block has the byte at `offset`. A block that no thread has begun is loaded here: a loader's own threads
 * may hold all the other cores, as OpenMP's do while they spin. */
static struct ahead_block *borrow(struct reader *reader, uint64_t offset)
{
    uint64_t number = offset / BLOCK_BYTES;
    struct ahead_block *block = &reader->blocks[number % AHEAD_BLOCKS];
    if (block->number == number && block->state == BLOCK_QUEUED && offset % BLOCK_BYTES >= block->first)
        load_locked(block);
    while (block->number == number && block->state == BLOCK_LOADING && offset % BLOCK_BYTES >= block->first)
        lock_wait(&reader->lock, &reader->arrived);
    if (block->number == number && block->state == BLOCK_FAILED)
        free_block(block);
    if (block->number != number || block->state != BLOCK_READY || offset % BLOCK_BYTES < block->first)
        return NULL;
    block->borrowers++;
    return block;
}

static void give_back(struct ahead_block *block, size_t taken)
{
    block->borrowers--;
    block->unread -= min_u64(taken, block->unread);
    if (block->unread == 0)
        free_block(block);
}

/* Where the bytes of one part of a read are: in a block, else in a slab, else on the heap. */
struct share {
    uint64_t start;
    struct ahead_block *block;
    char *slab;
};

struct fetching {
    const struct reader *reader;
    struct share *share;
    struct iovec *part;
};

/* It runs under a guard of its own, so that what was borrowed is given back if memory runs out. */
static int fetch(void *context, struct error *err)
{
    const struct fetching *fetching = context;
    struct share *share = fetching->share;
    struct iovec *part = fetching->part;
    if (share->block) {
        part->iov_base = share->block->bytes + share->start % BLOCK_BYTES;
        return 0;
    }
    share->slab = part->iov_len >= SLAB_BYTES / 16 && part->iov_len <= SLAB_BYTES ? slab_take() : NULL;
    part->iov_base = share->slab ? share->slab : xmalloc(part->iov_len);
    return vfile_read(fetching->reader->file, share->start, part->iov_len, part->iov_base, err);
}

int reader_read(struct reader *reader, uint64_t offset, size_t length, reader_delivery *deliver, void *context,
                struct error *err)
{
    length = offset < reader->file->size ? min_u64(length, reader->file->size - offset) : 0;
    size_t head = min_u64(length, BLOCK_BYTES - offset % BLOCK_BYTES);
    struct iovec parts[2] = {{.iov_len = head}, {.iov_len = length - head}};
    struct share shares[2] = {{.start = offset}, {.start = offset + head}};
    int count = length > head ? 2 : 1, rc = 0;
    lock_take(&reader->lock);
    int to_gather = look_ahead(reader, offset, length);
    for (int i = 0; i < count; i++)
        shares[i].block = parts[i].iov_len && parts[i].iov_len <= BLOCK_BYTES ? borrow(reader, shares[i].start) : NULL;
    lock_release(&reader->lock);

    for (int i = 0; rc == 0 && length && i < count; i++)
        rc = memory_guard(fetch, &(struct fetching){.reader = reader, .share = &shares[i], .part = &parts[i]}, err);
    if (rc == 0)
        rc = deliver(context, parts, count, err);
    lock_take(&reader->lock);
    for (int i = 0; i < count; i++) {
        if (shares[i].block)
            give_back(shares[i].block, parts[i].iov_len);
        else if (shares[i].slab)
            slab_give_back(shares[i].slab);
        else
            free(parts[i].iov_base);
    }
    while (rc == 0 && to_gather-- > 0)
        load_first_queued_locked(reader);
    lock_release(&reader->lock);
    return rc;
}

#include "tree/reader.h"

#include "base/checked.h"

#define BLOCK_BYTES MiB
enum { MOST_BLOCKS = 40 }; /* for all readers together */

static atomic_int blocks_in_use;

struct reader *reader_open(struct node *node, const char *path)
{
    struct reader *reader = xcalloc(1, sizeof *reader);
    reader->references = 1;
    reader->node = *node;
    reader->file = node_open(node, path);
    *node = (struct node){0};
    pthread_mutex_init(&reader->lock, NULL);
    pthread_cond_init(&reader->arrived, NULL);
    return reader;
}

struct reader *reader_hold(struct reader *reader)
{
    reader->references++;
    return reader;
}

static void free_block(struct ahead_block *block)
{
    if (block->state != BLOCK_READY && block->state != BLOCK_FAILED)
        return;
    free(block->bytes);
    block->state = BLOCK_SPENT;
    block->reader->held--;
    blocks_in_use--;
}

void reader_drop(struct reader *reader)
{
    if (!reader || --reader->references > 0)
        return;
    pthread_mutex_lock(&reader->lock);
    for (struct ahead_block *block = reader->blocks; block < reader->blocks + AHEAD_BLOCKS; block++) {
        while (block->state == BLOCK_LOADING)
            pthread_cond_wait(&reader->arrived, &reader->lock);
        free_block(block);
    }
    pthread_mutex_unlock(&reader->lock);
    vfile_free(reader->file);
    node_release(&reader->node);
    pthread_mutex_destroy(&reader->lock);
    pthread_cond_destroy(&reader->arrived);
    free(reader);
}

static void load_block(void *argument)
{
    struct ahead_block *block = argument;
    struct reader *reader = block->reader;
    struct error ignored; /* whoever needs those bytes reads them again, and gets just the error that concerns them */
    int rc = vfile_read(reader->file, block->number * BLOCK_BYTES + block->first, block->unread,
                        block->bytes + block->first, &ignored);
    pthread_mutex_lock(&reader->lock);
    block->state = rc < 0 ? BLOCK_FAILED : BLOCK_READY;
    pthread_cond_broadcast(&reader->arrived);
    pthread_mutex_unlock(&reader->lock);
}

/* Loaders look at the end of an item before its start, so a block that has not been read stays until it is far behind,
 * and one that has been read is not fetched again. */
static void start_blocks(struct reader *reader, uint64_t offset)
{
    uint64_t first = offset / BLOCK_BYTES;
    for (uint64_t number = first; number < first + AHEAD_BLOCKS && number * BLOCK_BYTES < reader->file->size;
         number++) {
        struct ahead_block *block = &reader->blocks[number % AHEAD_BLOCKS];
        if (block->number + AHEAD_BLOCKS < first || block->number >= first + 2 * (uint64_t)AHEAD_BLOCKS)
            free_block(block);
        bool available = block->state == BLOCK_FREE || (block->state == BLOCK_SPENT && block->number != number);
        if (!available || blocks_in_use >= MOST_BLOCKS)
            continue;
        blocks_in_use++;
        reader->held++;
        size_t length = min_u64(BLOCK_BYTES, reader->file->size - number * BLOCK_BYTES);
        size_t behind = number == first ? offset % BLOCK_BYTES : 0;
        *block = (struct ahead_block){reader, number, xmalloc(length), behind, length - behind, BLOCK_LOADING};
        if (threads_submit(load_block, block) < 0)
            block->state = BLOCK_FAILED;
    }
}

/* Returns how many bytes, from the start of the range, the blocks had. */
static size_t take_from_blocks(struct reader *reader, uint64_t offset, size_t length, char *out, bool read_ahead)
{
    size_t done = 0;
    pthread_mutex_lock(&reader->lock);
    if (read_ahead)
        start_blocks(reader, offset);
    while (done < length) {
        uint64_t at = offset + done, number = at / BLOCK_BYTES;
        struct ahead_block *block = &reader->blocks[number % AHEAD_BLOCKS];
        while (block->number == number && block->state == BLOCK_LOADING)
            pthread_cond_wait(&reader->arrived, &reader->lock);
        if (block->number == number && block->state == BLOCK_FAILED)
            free_block(block);
        if (block->number != number || block->state != BLOCK_READY || at % BLOCK_BYTES < block->first)
            break;
        size_t taken = min_u64(length - done, BLOCK_BYTES - at % BLOCK_BYTES);
        memcpy(out + done, block->bytes + at % BLOCK_BYTES, taken);
        done += taken;
        block->unread -= min_u64(taken, block->unread);
        if (block->unread == 0)
            free_block(block);
    }
    pthread_mutex_unlock(&reader->lock);
    return done;
}

ssize_t reader_read(struct reader *reader, uint64_t offset, size_t length, void *out, struct error *err)
{
    enum { IN_EARNEST = 64 << 10 }; /* a glance at a header starts nothing */
    if (offset >= reader->file->size)
        return 0;
    length = min_u64(length, reader->file->size - offset);
    uint64_t expected = atomic_exchange(&reader->expected, offset + length);
    bool in_order =
        offset + BLOCK_BYTES >= expected && offset <= expected + BLOCK_BYTES && offset + length >= IN_EARNEST;
    bool read_ahead = in_order && storage_is_slow();
    size_t done = read_ahead || reader->held ? take_from_blocks(reader, offset, length, out, read_ahead) : 0;
    if (done == length || vfile_read(reader->file, offset + done, length - done, (char *)out + done, err) == 0)
        return (ssize_t)length;
    err->code = EIO;
    return -1;
}

/* An open file of the tree. While it is read in order, the blocks ahead are gathered on other threads: a few, so
 * that gathering overlaps delivery, or many where storage is slow to answer. Safe from any thread. */
#pragma once

#include "base/lock.h"
#include "tree/tree.h"

enum { AHEAD_BLOCKS = 32 };

/* Who calls reader_read. A server has other threads for the next read, so one that has delivered can gather ahead. */
enum reader_caller {
    CALLER_ONE_THREAD,
    CALLER_SERVER,
    CALLER_SERVER_OF_CACHE, /* The page cache reads ahead, and so keeps two cores busy by itself. */
};

struct reader {
    atomic_int references;
    struct node node;
    char *path;
    struct vfile *file;
    struct reader *owner; /* Unless this is NULL, the three fields above are borrowed from it. */
    enum reader_caller caller;

    struct lock lock;
    pthread_cond_t arrived;
    int jobs;                  /* So many are with the pool, and will still look at a block. */
    uint64_t expected, streak; /* A sequential read would go on at `expected`, after `streak` bytes in order. */
    uint64_t turn;             /* Among the long reads of all readers, the number of its last; 0 before the first. */
    struct ahead_block {
        struct reader *reader;
        uint64_t number;
        char *bytes;
        size_t first, unread; /* The bytes before `first` were not fetched, since they had been read. */
        int borrowers;
        enum { BLOCK_FREE, BLOCK_QUEUED, BLOCK_LOADING, BLOCK_READY, BLOCK_FAILED, BLOCK_SPENT } state;
    } blocks[AHEAD_BLOCKS];
};

/* Takes over the node. */
struct reader *reader_open(struct node *node, const char *path, enum reader_caller caller) NEVER_NULL;
/* The same, where writers are at work. One may have replaced the value and removed its data since the node was
 * resolved, and the reader's node is then what `path`, from the top of the tree, leads to now. */
struct reader *reader_open_newest(struct node *node, const char *path, enum reader_caller caller) NEVER_NULL;
/* Another reader of the same bytes, with a position of its own. It does not build the file again. */
struct reader *reader_share(struct reader *owner) NEVER_NULL;
struct reader *reader_hold(struct reader *reader);
void reader_drop(struct reader *reader);
/* The same, as an undo for unwind_push. */
void reader_undo(void *reader);

/* For a server that has just answered an open. While files are being read one after another, it gathers the first
 * block before that is asked for. It never runs out of memory. */
void reader_expect(struct reader *reader);

/* Is given the bytes, in one or two parts, which are valid only during the call. */
typedef int reader_delivery(void *context, const struct iovec *parts, int count, struct error *err);

/* Reads in full, up to the end of the file, and delivers once; or fails without delivering. */
int reader_read(struct reader *reader, uint64_t offset, size_t length, reader_delivery *deliver, void *context,
                struct error *err);

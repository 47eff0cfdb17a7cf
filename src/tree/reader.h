/* An open file of the tree. Where storage is slow to answer and the file is read in order, it keeps the blocks
 * ahead of the reader in flight. Safe from any thread. */
#pragma once

#include "tree/tree.h"

enum { AHEAD_BLOCKS = 32 };

struct reader {
    atomic_int references;
    struct node node;
    struct vfile *file;

    pthread_mutex_t lock;
    pthread_cond_t arrived;
    _Atomic uint64_t expected; /* where a reader in order would go on */
    atomic_int held;
    struct ahead_block {
        struct reader *reader;
        uint64_t number;
        char *bytes;
        size_t first, unread; /* the reader was already past what comes before `first` */
        enum { BLOCK_FREE, BLOCK_LOADING, BLOCK_READY, BLOCK_FAILED, BLOCK_SPENT } state;
    } blocks[AHEAD_BLOCKS];
};

/* Takes over the node. */
struct reader *reader_open(struct node *node, const char *path) NEVER_NULL;
struct reader *reader_hold(struct reader *reader);
void reader_drop(struct reader *reader);

/* Reads in full, up to the end of the file, and returns the count. */
ssize_t reader_read(struct reader *reader, uint64_t offset, size_t length, void *out, struct error *err);

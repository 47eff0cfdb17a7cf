/* Writes a file or folder of the tree to disk, on several threads. It is built under a hidden name beside its
 * destination and renamed when it is whole and durable, so nothing unfinished ever has the final name. It is
 * no more readable than the files that it is made from. */
#pragma once

#include "tree/tree.h"

struct copy_options {
    bool link;           /* link the checkpoint's own files instead of copying them */
    int64_t part, parts; /* this process's share of a folder; parts is 0 for all of it */
    struct progress *progress;
};

/* Returns 1 if the destination is there now, and 0 if it waits for other parts. */
int tree_copy(struct node *node, const char *path, const char *destination, const struct copy_options *options,
              struct error *err);
/* How many different split exports to this destination are unfinished. */
size_t tree_copy_attempts(const char *destination);

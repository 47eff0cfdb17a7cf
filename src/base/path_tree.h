/* A tree of folders and files, made from the files' paths. A file and a folder may have the same name. All zeros is an
 * empty tree. Any number of threads may read a tree that none is changing. */
#pragma once

#include <stdbool.h>

#include "base/arena.h"
#include "base/map.h"

struct path_node {
    const char *name;
    const void *thing; /* what a file stands for; NULL for a folder */
    bool is_listed;    /* A folder is listed if some file below it is. */
    const struct path_node *first, *next;
};

struct path_tree {
    struct path_node root;
    struct map nodes;
    struct arena arena;
};

/* Adds a file and the folders above it. The path is borrowed, and the tree must not be moved afterwards. */
void path_tree_add(struct path_tree *tree, const char *path, const void *thing, bool is_listed);
/* These give NULL if the folder has no such child. */
const struct path_node *path_tree_file(const struct path_tree *tree, const struct path_node *folder, const char *name);
const struct path_node *path_tree_folder(const struct path_tree *tree, const struct path_node *folder,
                                         const char *name);
void path_tree_free(struct path_tree *tree);

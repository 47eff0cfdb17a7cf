/* Looks at a tree as a user would, but only at the start of each folder and the ends of each file. */
#pragma once

#include "base/checked.h"
#include "tree/tree.h"

static inline void walk(const struct node *node, size_t most_children)
{
    struct error err;
    if (node->type == NODE_FILE) {
        char bytes[1024];
        struct vfile *file = node_open(node, "file");
        size_t length = min_u64(sizeof bytes, file->size);
        vfile_read(file, 0, length, bytes, &err);
        vfile_read(file, file->size - length, length, bytes, &err);
        vfile_free(file);
        return;
    }
    struct arena arena = {0};
    children list = {0};
    node_list(node, &arena, &list);
    for (size_t i = 0; i < min_u64(list.count, most_children); i++) {
        struct node child;
        if (!text_is(list.at[i].name, "views") &&
            node_child(node, list.at[i].name, RESOLVE_FOLLOW, &child, &err) == 0) {
            walk(&child, most_children);
            node_release(&child);
        }
    }
    vec_free(&list);
    arena_free(&arena);
}

static inline void walk_path(struct tree *tree, const char *path, size_t most_children)
{
    struct node node;
    struct error err;
    if (tree_resolve(tree, path, RESOLVE_FOLLOW, &node, &err) == 0)
        walk(&node, most_children);
    node_release(&node);
}

static inline void walk_checkpoint(const char *path, size_t most_children)
{
    static const struct settings settings = {.overlay = {.ignored = true}};
    struct error err;
    unsetenv("HOME"); /* Without a home, the index stays in memory. */
    unsetenv("XDG_CACHE_HOME");
    struct tree *tree = tree_open(path, &settings, &err);
    if (!tree)
        return;
    walk_path(tree, "", most_children);
    walk_path(tree, "views/saved/rank1", most_children / 2 + 1);
    walk_path(tree, "views/dim0=2,dim1=2,dtype=bfloat16/rank3", most_children / 2 + 1);
    tree_free(tree);
}

#include "base/path_tree.h"

#include <string.h>

/* A folder's files are filed under one of its addresses, and its folders under another. */
const struct path_node *path_tree_file(const struct path_tree *tree, const struct path_node *folder, const char *name)
{
    return map_get_in(&tree->nodes, &folder->first, name);
}

const struct path_node *path_tree_folder(const struct path_tree *tree, const struct path_node *folder, const char *name)
{
    return map_get_in(&tree->nodes, folder, name);
}

static struct path_node *add_node(struct path_tree *tree, struct path_node *folder, const char *name, const void *thing)
{
    struct path_node *node = arena_new(&tree->arena, struct path_node);
    *node = (struct path_node){.name = name, .thing = thing, .next = folder->first};
    folder->first = node;
    map_put_in(&tree->nodes, thing ? (const void *)&folder->first : folder, name, node);
    return node;
}

void path_tree_add(struct path_tree *tree, const char *path, const void *thing, bool is_listed)
{
    struct path_node *folder = &tree->root;
    for (const char *slash; (slash = strchr(path, '/')); path = slash + 1) {
        char *name = xstrndup(path, (size_t)(slash - path));
        struct path_node *child = map_get_in(&tree->nodes, folder, name);
        folder = child ? child : add_node(tree, folder, arena_strdup(&tree->arena, name), NULL);
        folder->is_listed |= is_listed;
        free(name);
    }
    add_node(tree, folder, path, thing)->is_listed = is_listed;
}

void path_tree_free(struct path_tree *tree)
{
    map_free(&tree->nodes);
    arena_free(&tree->arena);
}

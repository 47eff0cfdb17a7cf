/* A view's spec, through to the files of its last rank. */
#include "input.h"
#include "walk.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct settings settings = {.overlay = {.ignored = true}};
    static struct tree *tree;
    struct error err;
    if (!tree) {
        char *path = xformat("%s/torchrec-rowwise-adagrad/ckpt", getenv("CKPTFS_FIXTURES"));
        unsetenv("HOME"); /* so that the index stays in memory */
        unsetenv("XDG_CACHE_HOME");
        if (!(tree = tree_open(path, &settings, &err)))
            abort();
        free(path);
    }
    char *path = xformat("views/%.*s", (int)size, size ? (const char *)data : "");
    struct node view;
    if (tree_resolve(tree, path, 0, &view, &err) == 0 && view.subtree) {
        int64_t ranks = view.kind == KIND_ROOT && view.rank == WHOLE_VIEW ? view_ranks(view.subtree->view) : 0;
        char *inner = ranks ? xformat("%s/rank%lld", path, (long long)ranks - 1) : xformat("%s/export", path);
        walk_path(tree, inner, 8);
        free(inner);
    }
    node_release(&view);
    free(path);
    return 0;
}

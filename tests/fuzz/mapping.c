/* A mapping file, through to the tensors that it makes of a real checkpoint, there and back. */
#include "mapping/mapping.h"
#include "input.h"
#include "tree/tree.h"

static void read_weights(const struct model *model)
{
    size_t count = 0;
    model_each_param (param, model)
        if (param->weight && count++ < 32)
            read_tensor(param->weight->tensor);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct settings settings = {.overlay = {.ignored = true}};
    static struct node root;
    static char *assets;
    struct error err;
    if (!assets) {
        char *path = xformat("%s/../architectures/titan-llama3/ckpt", getenv("CKPTFS_FIXTURES"));
        assets = xformat("%s/../hf", path);
        unsetenv("HOME"); /* so that the index stays in memory */
        unsetenv("XDG_CACHE_HOME");
        struct tree *tree = tree_open(path, &settings, &err);
        if (!tree || tree_resolve(tree, "", 0, &root, &err) < 0 || node_enter(&root, &err) < 0)
            abort();
        free(path);
    }
    char *text = xstrndup(size ? (const char *)data : "", size);
    struct embedded file = {.name = "input", .text = text};
    struct arch_options options = {.maps = {.at = &file, .count = 1}, .assets = assets, .explains = true};
    struct mapping mapping;
    struct problems notes;
    problems_init(&notes);
    const struct model *there =
        mapping_parse(&mapping, &file, &err) < 0 ? NULL : arch_show(node_model(&root), ARCH_HF, &options, &notes, &err);
    const struct model *back = there ? arch_show(there, mapping.arch, &options, &notes, &err) : NULL;
    if (there)
        read_weights(there);
    if (back)
        read_weights(back);
    model_drop(back);
    model_drop(there);
    problems_free(&notes);
    mapping_free(&mapping);
    free(text);
    return 0;
}

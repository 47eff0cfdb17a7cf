#include <unistd.h>

#include "cli/cli.h"
#include "store/disk.h"
#include "tree/reader.h"

enum { BLOCK_BYTES = 256 << 10 };

static int write_parts(void *unused, const struct iovec *parts, int count, struct error *err)
{
    (void)unused;
    for (int i = 0; i < count; i++)
        if (disk_write(STDOUT_FILENO, parts[i].iov_base, parts[i].iov_len, -1, "to standard output", err) < 0)
            return -1;
    return 0;
}

static int write_out(struct reader *reader, struct error *err)
{
    for (uint64_t at = 0; at < reader->file->size; at += BLOCK_BYTES)
        if (reader_read(reader, at, BLOCK_BYTES, write_parts, NULL, err) < 0)
            return -1;
    return 0;
}

static int run(struct invocation *call, struct error *err)
{
    const char *path = call->operands.at[1];
    struct tree *tree = open_tree_for(call, path, err);
    struct node node = {0};
    int rc = tree ? open_path(call, tree, path, &node, err) : -1;
    if (rc == 0 && node.type != NODE_FILE)
        rc = fail(err, EISDIR, "%s: is a folder; `ckptfs export` writes one to disk, and `ckptfs ls` lists tensors",
                  path);
    if (rc == 0 && isatty(STDOUT_FILENO) &&
        (node.kind == KIND_TENSOR || (node_is_export(&node) && !text_has_suffix(path, ".json"))))
        rc = fail(err, EINVAL, "%s: is binary, and standard output is a terminal; send it to a file or a pipe", path);
    if (rc == 0) {
        struct reader *reader = reader_open(&node, path, CALLER_ONE_THREAD);
        rc = write_out(reader, err);
        for (size_t i = 0; rc == 0 && node_is_export(&reader->node) && i < node_export(&reader->node)->notes.count; i++)
            say("%s: %s", path, node_export(&reader->node)->notes.at[i]);
        if (rc == 0 && node_is_export(&reader->node))
            say_view_notes(&reader->node);
        reader_drop(reader);
    }
    node_release(&node);
    tree_free(tree);
    return rc;
}

const struct command COMMAND_CAT = {
    "cat",
    "CKPT PATH",
    2,
    2,
    TAKES_CAT,
    run,
    "write any file of the tree to standard output",
    "Writes the file that a mount of CKPT would have at PATH.",
    "ckptfs cat run/step-1000 model/layers.0.w1.weight.npy > w1.npy",
};

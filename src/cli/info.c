#include "cli/cli.h"

static json_t *describe_run(struct invocation *call, const struct tree *tree)
{
    strings steps = {0};
    json_t *names = json_array();
    run_list(tree->top->path, &call->arena, &steps);
    vec_each (step, &steps)
        json_array_append_new(names, json_text(*step));
    vec_free(&steps);
    return json_pack("{s:o,s:s,s:o}", "checkpoint", json_text(tree->top->path), "format", "run", "steps", names);
}

static void write_value(struct buffer *out, const char *key, json_t *value)
{
    const char *name;
    json_t *member;
    size_t i, start = out->length;
    if (json_is_string(value))
        text_escape(out, json_string_value(value), "");
    else if (text_is(key, "bytes"))
        text_size(out, (uint64_t)json_integer_value(value));
    else if (json_is_integer(value))
        buffer_int(out, json_integer_value(value));
    json_array_foreach (value, i, member) {
        buffer_puts(out, i ? ", " : "");
        write_value(out, "", member);
    }
    json_object_foreach (value, name, member)
        if (json_integer_value(member))
            buffer_printf(out, "%s%lld %s", out->length > start ? ", " : "", json_integer_value(member), name);
    if (out->length == start)
        buffer_char(out, '-');
}

static int run(struct invocation *call, struct error *err)
{
    struct tree *tree = open_tree(call, call->operands.at[0], err);
    if (!tree)
        return -1;
    struct node root = {0};
    if (open_path(call, tree, "", &root, err) < 0) {
        tree_free(tree);
        return -1;
    }
    json_t *info = root.subtree ? describe_info(&root) : describe_run(call, tree), *value;
    struct buffer text = {0};
    const char *key;
    if (call->json)
        json_write_pretty(&text, info);
    json_object_foreach (call->json ? NULL : info, key, value) {
        buffer_printf(&text, "%-18s ", key);
        write_value(&text, key, value);
        buffer_char(&text, '\n');
    }
    int rc = print(&text, err);
    if (root.subtree && !call->json) {
        say_problems(&root, 0);
        say_overlay(node_model(&root));
    }
    json_decref(info);
    node_release(&root);
    tree_free(tree);
    return rc;
}

const struct command COMMAND_INFO = {
    "info",
    "CKPT",
    1,
    1,
    TAKES_JSON,
    run,
    "format, world size, optimizer, counts and problems",
    "Says what CKPT is, and what is wrong with it as far as that shows without reading tensors.\nWith --json it prints "
    "info.json.",
    "ckptfs info run/step-1000",
};

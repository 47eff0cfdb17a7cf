#include "base/checked.h"
#include "cli/cli.h"

static void say_unplannable(const struct model *model)
{
    struct tally unplannable = {0};
    bool has_optimizer = false;
    model_each_param (param, model) {
        has_optimizer |= param_is_optimized(param);
        if (param->unplannable && unplannable.count++ == 0)
            unplannable.first = param->unplannable;
    }
    if (unplannable.count)
        say("the missing states of %zu parameters cannot be listed: %s", unplannable.count, unplannable.first);
    else if (!has_optimizer && !model->is_filtered)
        say("no optimizer was saved; `ckptfs prime --optimizer NAME --all` makes one");
}

static int list_tensors(struct invocation *call, struct error *err)
{
    struct opened opened;
    struct table table;
    entry_list listed;
    int rc = 0;
    if (open_selected(call, &opened, err) < 0)
        return -1;
    describe_index_begin(&opened.root, &call->globs.all, call->missing, &listed, &table);
    for (size_t i = 0; rc == 0 && i < listed.count; i++) {
        describe_index_add(&opened.root, listed.at[i], &table);
        rc = print_rows_so_far(call, &table, err);
    }
    rc = rc < 0 ? rc : print_table(call, &table, err);
    table_free(&table);
    vec_free(&listed);
    if (rc == 0 && call->missing)
        say_unplannable(opened.model);
    close_checkpoint(&opened);
    return rc;
}

static void add_row(struct table *table, const char *name, const struct node *node)
{
    static const char *const types[] = {[NODE_FOLDER] = "folder", [NODE_FILE] = "file", [NODE_LINK] = "link"};
    table_text(table, name, "");
    table_text(table, types[node->type], "");
    if (node->type == NODE_FILE)
        table_int(table, (int64_t)node_size(node));
    else
        table_text(table, NULL, "");
}

static void say_absent_exports(const struct node *exports)
{
    for (const struct export_kind *kind = EXPORT_KINDS; kind < EXPORT_KINDS + EXPORT_KIND_COUNT; kind++) {
        const char *absence = subtree_export_absence(exports->subtree, kind);
        if (absence)
            say("%s is absent: %s", kind->name, absence);
    }
}

static int list_folder(struct invocation *call, const char *path, struct node *node, struct error *err)
{
    static const struct column columns[] = {
        {.name = "name"}, {.name = "type"}, {.name = "bytes", .type = COLUMN_NUMBER}};
    struct table table = {.columns = columns, .width = COUNT_OF(columns)};
    children list = {0};
    if (node_enter(node, err) < 0)
        return -1;
    if (node->type == NODE_FILE)
        add_row(&table, text_last(path, '/'), node);
    node_list(node, &call->arena, &list);
    vec_each (listed, &list) {
        struct node child;
        if (node_child(node, listed->name, 0, &child, err) == 0) /* A step may have been deleted meanwhile. */
            add_row(&table, listed->name, &child);
        node_release(&child);
    }
    vec_free(&list);
    if (print_table(call, &table, err) < 0)
        return -1;
    if (node->kind == KIND_EXPORTS)
        say_absent_exports(node);
    return 0;
}

static int list_tree(struct invocation *call, struct error *err)
{
    if (call->operands.count > 2 || call->missing)
        return fail(err, EINVAL, "usage: ckptfs ls --tree CKPT [PATH]; it takes one path, and no --missing");
    const char *path = call->operands.count > 1 ? call->operands.at[1] : "";
    struct tree *tree = open_tree_for(call, path, err);
    struct node node = {0};
    int rc = !tree || open_path(call, tree, path, &node, err) < 0 ? -1 : list_folder(call, path, &node, err);
    node_release(&node);
    tree_free(tree);
    return rc;
}

static int run(struct invocation *call, struct error *err)
{
    return call->tree ? list_tree(call, err) : list_tensors(call, err);
}

const struct command COMMAND_LS = {
    "ls",
    "CKPT [GLOB...]",
    1,
    SIZE_MAX,
    TAKES_JSON | TAKES_LS | TAKES_VIEW,
    run,
    "list the tensors, or any folder of the tree",
    "Prints the rows of index.tsv whose path matches a GLOB, in which * also crosses /.\n"
    "`ckptfs ls --tree CKPT [PATH]` lists the folder that a mount would have at PATH.",
    "ckptfs ls run/step-1000 'optim/*/exp_avg'",
};

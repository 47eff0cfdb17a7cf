/* Opens what a command names, and picks tensors by its globs. */
#include <unistd.h>

#include "cli/cli.h"
#include "store/disk.h"

int prepare_to_open(struct invocation *call, const char *path, struct error *err)
{
    char *resolved = path_resolve(path);
    bool is_mount = mount_is_ours(resolved);
    free(resolved);
    if (is_mount)
        return fail(err, EINVAL, "%s: is a ckptfs mount; give the checkpoint that it shows, or one of its exports",
                    path);
    /* A command that only reads goes on with the values that it started with, whatever is written meanwhile. */
    call->settings.overlay.keeps_values = call->command->takes & (TAKES_VIEW | TAKES_EXPORT | TAKES_CAT);
    struct meter meter;
    meter_start(&meter, "indexing");
    int rc = settings_complete(&call->settings, err);
    meter_stop(&meter);
    return rc;
}

struct tree *open_tree(struct invocation *call, const char *path, struct error *err)
{
    struct meter meter;
    if (prepare_to_open(call, path, err) < 0)
        return NULL;
    meter_start(&meter, "indexing");
    struct tree *tree = tree_open(path, &call->settings, err);
    meter_stop(&meter);
    if (tree && tree->top->checkpoint)
        say_index_trouble(index_trouble(tree->top->checkpoint->index));
    return tree;
}

struct tree *open_tree_for(struct invocation *call, const char *inner, struct error *err)
{
    const char *path = call->operands.at[0];
    struct tree *tree = open_tree(call, path, err);
    if (!tree || !tree->top->is_run)
        return tree;
    struct node first = {0};
    inner += strspn(inner, "./");
    bool is_there = tree_resolve(tree, arena_strndup(&call->arena, inner, strcspn(inner, "/")), 0, &first, err) == 0;
    node_release(&first);
    const char *latest = is_there && !call->as ? path : run_follow_latest(path, &call->arena, err);
    if (latest == path)
        return tree;
    tree_free(tree);
    return latest ? open_tree(call, latest, err) : NULL;
}

static int open_top(struct invocation *call, struct tree *tree, struct node *top, struct error *err)
{
    struct node root;
    if (tree_resolve(tree, "", 0, &root, err) < 0 || node_enter(&root, err) < 0)
        return -1;
    if (!call->as) {
        *top = root;
        return 0;
    }
    if (!root.subtree)
        return tree_refuse_run(tree, tree->top->path, err);
    int rc = node_view(&root, call->as, top, err);
    node_release(&root);
    if (rc < 0)
        return fail_in(err, "--as %s", call->as);
    say_view_notes(top);
    return 0;
}

int open_path(struct invocation *call, struct tree *tree, const char *path, struct node *node, struct error *err)
{
    struct node top = {0};
    int rc = open_top(call, tree, &top, err) < 0 ? -1 : node_resolve_typed(&top, path, node, err);
    node_release(&top);
    return rc;
}

int find_place(struct invocation *call, struct place *place, struct error *err)
{
    struct location location;
    const char *given = run_follow_latest(call->operands.at[0], &call->arena, err);
    *place = (struct place){0};
    if (!given)
        return -1;
    int rc = location_find(&location, given, err);
    char *path = location_path(&location);
    if (rc == 0 && location.is_run)
        rc = fail(err, EINVAL, "%s: is a run of checkpoints; name one of them", call->operands.at[0]);
    if (rc == 0 || (err->code == ENOENT && !location.is_run)) {
        place_find(place, call->settings.state, path, &call->settings.naming);
        rc = place->overlay && access(place->overlay, F_OK) == 0 ? 0 : rc;
    }
    location_free(&location);
    free(path);
    return rc;
}

int open_checkpoint(struct invocation *call, const char *path, struct opened *opened, struct error *err)
{
    path = run_follow_latest(path, &call->arena, err);
    *opened = (struct opened){.tree = path ? open_tree(call, path, err) : NULL};
    if (!opened->tree)
        return -1;
    if (opened->tree->top->is_run ? tree_refuse_run(opened->tree, path, err)
                                  : open_top(call, opened->tree, &opened->root, err)) {
        close_checkpoint(opened);
        return -1;
    }
    opened->model = node_model(&opened->root);
    return 0;
}

void close_checkpoint(struct opened *opened)
{
    node_release(&opened->root);
    tree_free(opened->tree);
    *opened = (struct opened){0};
}

const struct glob_set *select_operands(struct invocation *call, size_t first)
{
    for (size_t i = first; i < call->operands.count; i++)
        glob_set_add(&call->globs, call->operands.at[i]);
    return &call->globs;
}

int open_selected(struct invocation *call, struct opened *opened, struct error *err)
{
    if (open_checkpoint(call, call->operands.at[0], opened, err) < 0)
        return -1;
    if (glob_set_check(select_operands(call, 1), opened->model, NULL, err) == 0)
        return 0;
    close_checkpoint(opened);
    return -1;
}

int selection_status(struct invocation *call, const struct model *model)
{
    const struct provenance *from = model->from;
    if (call->globs.typed.count || model->is_filtered || !(from->traits.lost_weights || from->traits.lost_states) ||
        !problems_have_damage(from->problems))
        return 0;
    say("tensors may be lost that cannot even be listed: %s", problems_first(from->problems, &call->arena));
    return EXIT_TROUBLE;
}

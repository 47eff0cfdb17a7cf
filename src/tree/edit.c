#include "tree/edit.h"

#include "overlay/change.h"
#include "store/disk.h"

static int check_scene(const struct node *node, struct error *err)
{
    const struct settings *settings = node->tree->settings;
    if (settings->read_only || settings->overlay.ignored)
        return fail(err, EROFS, "it was mounted with %s", settings->read_only ? "-o ro" : "--no-overlay");
    if (!node->scene)
        return fail(err, EACCES, "only the trees of checkpoints take writes");
    const struct spec *spec = &node->scene->view->spec;
    if (spec->saved || !spec_keeps_values(spec))
        return fail(err, EROFS, "%s",
                    spec->saved ? "views/saved is read-only" : "a view with dtype, weights or rename is read-only");
    return 0;
}

/* A weight that stands for a master is that master. */
static const struct entry *entry_of(const struct node *node)
{
    const struct entry *entry = node->slot->member->entry;
    return entry->is_master ? parameter_state(map_get(&node->scene->moment->by_fqn, entry->fqn), MASTER) : entry;
}

int node_check_writable(const struct node *node, struct error *err)
{
    if (check_scene(node, err) < 0)
        return -1;
    const struct slot *slot = node->slot;
    if (slot->kind == SLOT_GROUPS && !*node->scene->name)
        return 0;
    if (slot->kind != SLOT_TENSOR)
        return fail(err, EACCES, "only tensors, and the root's param_groups.json, can be written");
    if (slot->member->form == FORM_PER_SHARD && node->scene->rank >= 0 &&
        shape_count(&slot->region.tensor->shape) != scene_ranks(node->scene))
        return fail(err, EACCES, "this rank's value is only a repeat; write the whole state instead");
    if (catalog_find(node->scene->checkpoint->catalog, entry_of(node)->path) &&
        !node->tree->settings->overlay.allow_overwrite)
        return fail(err, EACCES,
                    "it was saved in the checkpoint; mount with --allow-overwrite to replace it in the overlay");
    return 0;
}

bool node_takes_files(const struct node *node)
{
    struct error ignored;
    const struct slot *top = node->slot;
    while (top && top->parent && top->parent->parent)
        top = top->parent;
    return node->type == NODE_FOLDER && check_scene(node, &ignored) == 0 && top && !(top->parent && top->unlisted);
}

/* Notes the refusal under the nearest node that has a problems.txt, and passes the result on. */
static int noted(struct tree *tree, const char *path, int rc, struct error *err)
{
    char *place = xstrdup(path);
    struct node node = {0};
    struct error ignored;
    while (rc < 0 && (tree_resolve(tree, place, 0, &node, &ignored) < 0 || node_enter(&node, &ignored) < 0) && *place) {
        node_release(&node);
        *(strchr(place, '/') ? strrchr(place, '/') : place) = '\0';
    }
    if (rc < 0) {
        char *text = xformat("refused: %s", err->text);
        node_note(&node, path, text);
        free(text);
    }
    node_release(&node);
    free(place);
    return rc;
}

static int resolve_parent(struct tree *tree, const char *path, struct node *parent, struct error *err)
{
    char *folder = path_parent(path);
    int rc = tree_resolve(tree, folder, RESOLVE_FOLLOW, parent, err);
    free(folder);
    return rc < 0 || node_enter(parent, err) < 0 ? -1 : 0;
}

static int explain_unknown_name(const struct node *folder, struct error *err)
{
    if (check_scene(folder, err) < 0)
        return -1;
    const struct view_parameter *parameter = folder->slot->parameter;
    if (!parameter)
        return fail(err, EACCES, "no tensor has this name, and only optimizer states can be added, under optim/<fqn>/");
    if (parameter->parameter->trouble)
        return fail(err, EINVAL, "%s", parameter->parameter->trouble);
    struct buffer names = {0};
    for (const struct slot *slot = folder->slot->first; slot; slot = slot->next)
        buffer_printf(&names, "%s%s", names.length ? ", " : "", slot->name);
    error_set(err, EINVAL, "the name must be that of a state (%s) and end in .npy, .bin, .safetensors or .pt",
              names.length ? buffer_text(&names) : "this optimizer has none");
    buffer_free(&names);
    return -1;
}

static int find_target(struct tree *tree, const char *path, struct node *node, struct error *err)
{
    struct node parent;
    int rc = resolve_parent(tree, path, &parent, err);
    *node = (struct node){0};
    if (rc == 0 && node_child(&parent, text_last(path, '/'), RESOLVE_MISSING, node, err) < 0)
        rc = explain_unknown_name(&parent, err);
    node_release(&parent);
    if (rc == 0 && node_check_writable(node, err) < 0) {
        node_release(node);
        rc = -1;
    }
    return rc;
}

int edit_target(struct tree *tree, const char *path, struct node *node, struct error *err)
{
    return noted(tree, path, find_target(tree, path, node, err), err);
}

int edit_open_scratch(const struct node *near, struct error *err)
{
    struct overlay *overlay = near->scene->checkpoint->overlay;
    return overlay_prepare(overlay, err) < 0 ? -1 : disk_open_scratch(overlay->data_folder, err);
}

static int commit_groups(const struct node *node, struct window window, struct error *err)
{
    struct buffer text = {0};
    json_t *groups = window_read_text(window, &text, err) < 0
                         ? NULL
                         : json_parse(buffer_text(&text), text.length, window.file->name, err);
    int rc = groups ? change_groups(node->scene->checkpoint->overlay, groups, err) : -1;
    json_decref(groups);
    buffer_free(&text);
    return rc;
}

static int commit_tensor(const struct node *node, struct window window, struct error *err)
{
    struct tensor value = {0};
    struct arena arena = {0};
    const struct region *region = &node->slot->region;
    int rc = form_read(node->form, window, region, &value, &arena, err) < 0
                 ? -1
                 : change_write(node->scene->checkpoint->overlay, entry_of(node)->path, region, &value, err);
    tensor_release(&value);
    arena_free(&arena);
    return rc;
}

int edit_commit(struct tree *tree, const char *path, int fd, struct error *err)
{
    struct node node;
    int rc = find_target(tree, path, &node, err);
    if (rc == 0) {
        struct file *file = file_adopt(fd, "what was written");
        rc = (node.slot->kind == SLOT_GROUPS ? commit_groups : commit_tensor)(&node, window_whole(file), err);
        file_free(file);
    }
    node_release(&node);
    return noted(tree, path, rc, err);
}

static int prime(const struct node *node, const char *fqn, struct error *err)
{
    struct priming priming = {0};
    vec_push(&priming.fqns, fqn);
    int rc = change_prime(node->scene->checkpoint->overlay, &priming, err);
    vec_free(&priming.fqns);
    return rc;
}

int edit_touch(struct tree *tree, const char *path, struct error *err)
{
    struct node node;
    if (tree_resolve(tree, path, RESOLVE_MISSING, &node, err) < 0)
        return -1;
    const struct slot *folder = node.slot && node.slot->kind == SLOT_TENSOR ? node.slot->parent : node.slot;
    int rc = !folder || !folder->parameter ? 0
             : check_scene(&node, err) < 0 ? -1
                                           : prime(&node, folder->parameter->parameter->fqn, err);
    node_release(&node);
    return noted(tree, path, rc, err);
}

static int make_parameter(const struct node *parent, const char *name, struct error *err)
{
    const struct slot *slot = parent->slot;
    struct snapshot *snapshot = parent->scene->moment;
    char *path = xformat("model/%s", name);
    const struct entry *weight = snapshot_find(snapshot, path);
    free(path);
    if (!slot || slot->parent != parent->scene->root || !text_is(slot->name, "optim"))
        return fail(err, EACCES, "folders can be made only under optim/ and views/");
    if (!weight)
        return fail(err, EINVAL, "the model has no parameter of this name");
    if (prime(parent, weight->fqn, err) < 0)
        return -1;
    if (json_array_size(snapshot->groups) > 1)
        node_note(parent, weight->fqn, "was primed, but is in none of the groups; add it to one in param_groups.json");
    return 0;
}

int edit_make_folder(struct tree *tree, const char *path, struct error *err)
{
    struct node parent, made = {0};
    const char *name = text_last(path, '/');
    int rc = resolve_parent(tree, path, &parent, err);
    if (rc == 0 && parent.slot && parent.slot->kind == SLOT_VIEWS) {
        rc = node_child(&parent, name, 0, &made, err);
        if (rc == 0)
            checkpoint_list_view(parent.scene->checkpoint, name, true);
    } else if (rc == 0) {
        rc = noted(tree, path, check_scene(&parent, err) < 0 ? -1 : make_parameter(&parent, name, err), err);
    }
    node_release(&made);
    node_release(&parent);
    return rc;
}

static int remove_node(const struct node *node, struct error *err)
{
    const struct slot *slot = node->slot;
    if (node->scene && slot == node->scene->root && *node->scene->name && node->scene->rank < 0) {
        checkpoint_list_view(node->scene->checkpoint, node->scene->name, false);
        return 0;
    }
    if (check_scene(node, err) < 0)
        return -1;
    struct overlay *overlay = node->scene->checkpoint->overlay;
    if (slot->kind == SLOT_GROUPS && !*node->scene->name)
        return change_groups(overlay, NULL, err);
    if (slot->kind == SLOT_TENSOR && node->scene->rank >= 0)
        return fail(err, EACCES, "one rank's part cannot be removed; remove the whole tensor");
    strings paths = {0};
    bool has_saved = false;
    if (slot->kind == SLOT_TENSOR && entry_of(node)->changed_ns)
        vec_push(&paths, entry_of(node)->path);
    for (size_t i = 0; slot->parameter && i < slot->parameter->states.count; i++) {
        const struct entry *entry = slot->parameter->states.at[i]->entry;
        has_saved |= !entry->changed_ns;
        if (entry->changed_ns)
            vec_push(&paths, entry->path);
    }
    int rc = paths.count ? change_revert(overlay, &paths, err)
             : slot->parameter && !has_saved
                 ? 0
                 : fail(err, slot->parameter ? ENOTEMPTY : EACCES, "only what was primed or written can be removed");
    vec_free(&paths);
    return rc;
}

int edit_remove(struct tree *tree, const char *path, struct error *err)
{
    struct node node;
    if (tree_resolve(tree, path, 0, &node, err) < 0)
        return -1;
    int rc = remove_node(&node, err);
    node_release(&node);
    return noted(tree, path, rc, err);
}

int edit_refuse_rename(struct tree *tree, const char *path, struct error *err)
{
    int rc = fail(err, EPERM, "it cannot be renamed or moved; copy it, or use a view with rename=");
    return noted(tree, path, rc, err);
}

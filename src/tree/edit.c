#include "tree/edit.h"

#include "overlay/change.h"
#include "store/disk.h"
#include "surgery/plan.h"
#include "tensor/derive.h"

static int check_view(const struct node *node, struct error *err)
{
    const struct settings *settings = node->tree->settings;
    if (settings->read_only || settings->overlay.ignored)
        return fail(err, EROFS, "it was mounted with %s", settings->read_only ? "-o ro" : "--no-overlay");
    if (!node->subtree)
        return fail(err, EACCES, "only the trees of checkpoints take writes");
    if (node->subtree->checkpoint->merged)
        return fail(err, EROFS, "a mean is computed from its steps, and is read-only");
    const struct spec *spec = &node->subtree->view->spec;
    if (spec->saved)
        return fail(err, EROFS, "views/saved is read-only");
    return spec_keeps_values(spec) ? 0 : fail(err, EROFS, "a view with dtype, weights, rename or arch is read-only");
}

static struct overlay *overlay_of(const struct node *node)
{
    return node->subtree->checkpoint->overlay;
}

static bool is_root_groups(const struct node *node)
{
    return node->kind == KIND_GROUPS && !*node->subtree->name;
}

/* A weight that stands for a master is that master. */
static const struct entry *entry_of(const struct node *node)
{
    const struct entry *entry = node->entry;
    return entry->is_master ? param_state(model_param_at(node->subtree->version, entry->number), MASTER) : entry;
}

int node_check_writable(const struct node *node, struct error *err)
{
    if (check_view(node, err) < 0)
        return -1;
    if (is_root_groups(node))
        return 0;
    if (node->kind != KIND_TENSOR)
        return fail(err, EACCES, "only tensors, and the root's param_groups.json, can be written");
    if (entry_of(node)->stored && !node->tree->settings->overlay.allow_overwrite)
        return fail(err, EACCES,
                    "it was saved in the checkpoint; mount with --allow-overwrite to replace it in the overlay");
    return 0;
}

bool node_takes_files(const struct node *node)
{
    struct error ignored;
    return node->type == NODE_FOLDER && check_view(node, &ignored) == 0 && node->kind != KIND_VIEWS &&
           node->kind != KIND_EXPORTS && node->kind != KIND_EXPORT;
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
    if (check_view(folder, err) < 0)
        return -1;
    const struct param *param = folder->param;
    if (!param)
        return fail(err, EACCES, "no tensor has this name, and only optimizer states can be added, under optim/<fqn>/");
    if (param->unplannable)
        return fail(err, EINVAL, "%s", param->unplannable);
    struct buffer names = {0};
    for (size_t i = 0; i < param->state_count + param->missing_count; i++)
        buffer_printf(&names, "%s%s", i ? ", " : "", text_last(param->states[i]->path, '/'));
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
    return overlay_open_scratch(overlay_of(near), err);
}

static int commit_groups(const struct node *node, struct window window, struct error *err)
{
    struct buffer text = {0};
    json_t *groups = window_read_text(window, &text, err) < 0
                         ? NULL
                         : json_parse(buffer_text(&text), text.length, window.file->name, err);
    int rc = groups ? change_groups(overlay_of(node), groups, err) : -1;
    const struct model *model = overlay_model(overlay_of(node));
    if (rc == 0 && written_rate_warning(model))
        node_note(node, "param_groups.json", written_rate_warning(model));
    model_drop(model);
    json_decref(groups);
    buffer_free(&text);
    return rc;
}

/* A rank's count stands for those of all shards, unless each rank has an element of its own that has a value. */
static bool sets_all_shards(const struct node *node)
{
    const struct entry *entry = node->entry;
    return entry->form == FORM_PER_SHARD && node->rank != WHOLE_VIEW &&
           (entry->origin == ORIGIN_MISSING || shape_count(&entry->tensor->shape) != view_ranks(node->subtree->view));
}

static int write_all_shards(const struct node *node, struct tensor *count, struct arena *arena, struct error *err)
{
    struct region given = region_whole(count), whole = region_whole(node->entry->tensor);
    uint8_t element[16];
    if (!shape_equal(&count->shape, &(struct shape){.ndim = 1, .dim = {1}}))
        return fail(err, EINVAL, "the value has shape %s, not [1]", shape_text(&count->shape).text);
    if (region_read(&given, count->dtype, 0, dtype_size(count->dtype), element, err) < 0)
        return -1;
    struct tensor *repeated = tensor_constant(arena, count->dtype, &whole.tensor->shape, element);
    return change_write(overlay_of(node), node->entry->path, &whole, repeated, err);
}

static int commit_tensor(const struct node *node, struct window window, struct error *err)
{
    struct tensor value = {0};
    struct arena arena = {0};
    const struct region *region = &node->shard.region;
    int rc = form_read(node->form, window, region, &value, &arena, err) < 0 ? -1
             : sets_all_shards(node) ? write_all_shards(node, &value, &arena, err)
                                     : change_write(overlay_of(node), entry_of(node)->path, region, &value, err);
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
        rc = (node.kind == KIND_GROUPS ? commit_groups : commit_tensor)(&node, window_whole(file), err);
        file_free(file);
    }
    node_release(&node);
    return noted(tree, path, rc, err);
}

static int prime(const struct node *node, const char *fqn, struct error *err)
{
    struct priming priming = {.state = node->kind == KIND_TENSOR ? node->entry->state : NULL};
    vec_push(&priming.fqns, fqn);
    int rc = change_prime(overlay_of(node), &priming, err);
    vec_free(&priming.fqns);
    return rc;
}

int edit_touch(struct tree *tree, const char *path, struct error *err)
{
    struct node node;
    if (tree_resolve(tree, path, RESOLVE_MISSING, &node, err) < 0)
        return -1;
    int rc = 0;
    if (node.param)
        rc = check_view(&node, err) < 0 ? -1 : prime(&node, node.param->fqn, err);
    node_release(&node);
    return noted(tree, path, rc, err);
}

static int make_param(const struct node *parent, const char *name, struct error *err)
{
    if (check_view(parent, err) < 0)
        return -1;
    const struct model *model = parent->subtree->version;
    const struct param *param = model_param_in_path(model, name);
    if (parent->kind != KIND_OPTIM)
        return fail(err, EACCES, "folders can be made only under optim/ and views/");
    if (!param || !param->weight)
        return fail(err, EINVAL, "the model has no parameter of this name");
    if (prime(parent, param->fqn, err) < 0)
        return -1;
    if (model->groups.count > 1)
        node_note(parent, param->fqn, "was primed, but is in none of the groups; add it to one in param_groups.json");
    return 0;
}

int edit_make_folder(struct tree *tree, const char *path, struct error *err)
{
    struct node parent, made = {0};
    const char *name = text_last(path, '/');
    int rc = resolve_parent(tree, path, &parent, err);
    if (rc == 0 && parent.kind == KIND_VIEWS) {
        rc = node_child(&parent, name, 0, &made, err);
        if (rc == 0)
            checkpoint_list_view(parent.subtree->checkpoint, name, true);
    } else if (rc == 0) {
        rc = noted(tree, path, make_param(&parent, name, err), err);
    }
    node_release(&made);
    node_release(&parent);
    return rc;
}

static int remove_changes(const struct node *node, struct error *err)
{
    strings paths = {0};
    bool has_saved = false;
    if (node->kind == KIND_TENSOR && node->entry->changed_ns)
        vec_push(&paths, node->entry->path);
    for (size_t i = 0; node->kind == KIND_PARAM && i < node->param->state_count; i++) {
        const struct entry *state = node->param->states[i];
        has_saved |= !state->changed_ns;
        if (state->changed_ns)
            vec_push(&paths, state->path);
    }
    int rc = 0;
    if (paths.count)
        rc = change_revert(overlay_of(node), &paths, err) < 0 ? -1 : 0;
    else if (node->kind != KIND_PARAM || has_saved)
        rc = fail(err, has_saved ? ENOTEMPTY : EACCES, "only what was primed or written can be removed");
    vec_free(&paths);
    return rc;
}

static int remove_node(const struct node *node, struct error *err)
{
    if (node->kind == KIND_ROOT && *node->subtree->name && node->rank == WHOLE_VIEW) {
        checkpoint_list_view(node->subtree->checkpoint, node->subtree->name, false);
        return 0;
    }
    if (check_view(node, err) < 0)
        return -1;
    if (is_root_groups(node))
        return change_groups(overlay_of(node), NULL, err);
    if (node->kind == KIND_TENSOR && node->rank != WHOLE_VIEW)
        return fail(err, EACCES, "one rank's part cannot be removed; remove the whole tensor");
    return remove_changes(node, err);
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

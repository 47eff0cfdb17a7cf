#include "tree/tree.h"

#include "base/checked.h"
#include "base/nearest.h"

static const char PROBLEMS[] = "problems.txt";
/* What shells, git and desktops look for in any folder. */
static const char *const PROBES[] = {".*", "HEAD", "objects", "refs", "autorun.inf", "desktop.ini", NULL};

struct node node_copy(const struct node *node)
{
    struct node copy = *node;
    copy.scene = node->scene ? scene_hold(node->scene) : NULL;
    copy.failure = node->failure ? xstrdup(node->failure) : NULL;
    return copy;
}

void node_release(struct node *node)
{
    scene_drop(node->scene);
    free(node->failure);
    memset(node, 0, sizeof *node);
}

static struct node node_at(const struct node *from, struct scene *held, struct slot *slot, enum form form)
{
    bool is_folder = slot->kind == SLOT_FOLDER || slot->kind == SLOT_VIEWS ||
                     (slot->kind == SLOT_EXPORT && slot->export_kind->is_folder);
    return (struct node){is_folder ? NODE_FOLDER : slot->kind == SLOT_LINK ? NODE_LINK : NODE_FILE,
                         from->tree,
                         from->step,
                         held,
                         slot,
                         form};
}

int node_enter(struct node *node, struct error *err)
{
    if (node->scene || node->failure || step_is_run(node->step))
        return 0;
    struct checkpoint *checkpoint = step_checkpoint(node->tree, node->step, err);
    if (!checkpoint)
        return -1;
    node->scene = checkpoint_root(checkpoint);
    node->slot = node->scene->root;
    checkpoint_drop(checkpoint);
    return 0;
}

static int not_found(const char *name, struct error *err)
{
    return fail(err, ENOENT, "%s: there is no such file or folder", name);
}

static int child_view(const struct node *folder, const char *name, struct node *child, struct error *err)
{
    struct scene *scene = checkpoint_view(folder->scene, name, err);
    if (scene) {
        *child = node_at(folder, scene, scene->root, FORM_COUNT);
        return 0;
    }
    error_prefix(err, "views/%s", name);
    if (strchr(name, '=') || !text_matches_any(name, PROBES))
        node_note(folder, NULL, err->text);
    return -1;
}

static int child_in_scene(const struct node *folder, const char *name, unsigned flags, struct node *child,
                          struct error *err)
{
    struct scene *scene = folder->scene;
    enum form form;
    int64_t rank;
    if (folder->slot->kind == SLOT_VIEWS)
        return child_view(folder, name, child, err);
    bool is_rank = folder->slot == scene->root && text_after(name, "rank") &&
                   text_to_count(name + strlen("rank"), &rank) &&
                   (name[strlen("rank")] != '0' || text_is(name, "rank0")) && rank < scene_ranks(scene);
    if (is_rank) {
        scene = checkpoint_rank(scene, rank);
        *child = node_at(folder, scene, scene->root, FORM_COUNT);
        return 0;
    }
    struct slot *slot = scene_child(scene, folder->slot, name, &form);
    if (slot && slot->kind == SLOT_LINK && flags & RESOLVE_FOLLOW)
        slot = scene_child(scene, folder->slot, slot->path, &form);
    if (slot && slot->kind == SLOT_TENSOR && slot->unlisted && !(flags & RESOLVE_MISSING))
        return fail(err, ENOENT, "%s: is a missing state; `ckptfs prime` makes it", slot->path);
    if (!slot)
        return not_found(name, err);
    *child = node_at(folder, scene_hold(scene), slot, form);
    return 0;
}

int node_child(const struct node *folder, const char *name, unsigned flags, struct node *child, struct error *err)
{
    *child = (struct node){NODE_FOLDER, folder->tree, folder->step};
    if (folder->type != NODE_FOLDER)
        return fail(err, ENOTDIR, "%s: what comes before it is not a folder", name);
    if (folder->scene)
        return child_in_scene(folder, name, flags, child, err);
    struct node entered = *child;
    if (node_enter(&entered, err) < 0) {
        child->type = NODE_FILE;
        child->failure = text_is(name, PROBLEMS) ? xformat("%s\n", err->text) : NULL;
        err->code = EIO;
        return child->failure ? 0 : -1;
    }
    if (!entered.scene)
        return !text_is(name, "..") && (child->step = step_child(folder->tree, folder->step, name))
                   ? 0
                   : not_found(name, err);
    int rc = child_in_scene(&entered, name, flags, child, err);
    node_release(&entered);
    return rc;
}

int tree_resolve(struct tree *tree, const char *path, unsigned flags, struct node *node, struct error *err)
{
    char *copy = xstrdup(path), *rest = copy;
    int rc = 0;
    *node = (struct node){NODE_FOLDER, tree, tree->top};
    for (const char *name; rc == 0 && (name = strsep(&rest, "/"));) {
        if (!*name || text_is(name, "."))
            continue;
        struct node child = {0};
        rc = node_child(node, name, flags | (rest ? RESOLVE_FOLLOW : 0), &child, err);
        node_release(node);
        if (rc == 0)
            *node = child;
    }
    free(copy);
    return rc;
}

static int compare_children(const void *a, const void *b)
{
    return text_compare_natural(((const struct child *)a)->name, ((const struct child *)b)->name);
}

void node_list(const struct node *folder, struct arena *arena, children *list)
{
    struct node entered = node_copy(folder);
    strings files = {0}, folders = {0};
    struct error ignored;
    if (node_enter(&entered, &ignored) < 0)
        vec_push(&files, PROBLEMS);
    else if (!entered.scene)
        run_list(folder->step->path, arena, &folders);
    else if (entered.slot->kind == SLOT_VIEWS)
        checkpoint_listed_views(entered.scene->checkpoint, arena, &folders);
    else
        scene_list(entered.scene, entered.slot, arena, &files, &folders);
    bool has_links = entered.scene && entered.slot == entered.scene->root;
    vec_each (name, &files)
        vec_push(list, (struct child){*name, has_links && !strchr(*name, '.') ? NODE_LINK : NODE_FILE});
    vec_each (name, &folders)
        vec_push(list, (struct child){*name, NODE_FOLDER});
    vec_sort(list, compare_children);
    vec_free(&files);
    vec_free(&folders);
    node_release(&entered);
}

bool node_is_report(const struct node *node)
{
    return node->failure || (node->slot && node->slot->kind >= SLOT_INDEX && node->slot->kind <= SLOT_GROUPS);
}

bool node_is_export(const struct node *node)
{
    return node->slot && (node->slot->kind == SLOT_EXPORT || node->slot->kind == SLOT_EXPORT_FILE);
}

bool node_is_missing(const struct node *node)
{
    return node->slot && node->slot->kind == SLOT_TENSOR && node->slot->unlisted;
}

bool node_is_unlisted_view(const struct node *node)
{
    const struct scene *scene = node->scene;
    return scene && node->slot == scene->root && *scene->name && scene->rank < 0 &&
           !checkpoint_lists_view(scene->checkpoint, scene->name);
}

static struct vfile *build(const struct node *node)
{
    const struct slot *slot = node->slot;
    if (!node->failure && node_is_export(node)) {
        scene_plan(node->scene, node->slot);
        return export_build(slot->export, slot->file);
    }
    if (!node->failure && slot->kind == SLOT_TENSOR) {
        const struct member *member = slot->member;
        char *key = member->entry->state ? xformat("%s.%s", member->fqn, member->entry->state) : xstrdup(member->fqn);
        struct vfile *file = form_make(node->form, &slot->region, key, slot->path);
        free(key);
        return file;
    }
    struct vfile *file = vfile_new();
    if (node->failure)
        buffer_puts(&file->bytes, node->failure);
    else
        scene_text(node->scene, slot, &file->bytes);
    vfile_finish(file);
    return file;
}

uint64_t node_size(const struct node *node)
{
    if (node->type != NODE_FILE)
        return node->type == NODE_LINK ? strlen(node->slot->path) : 0;
    if (node_is_export(node)) {
        scene_plan(node->scene, node->slot);
        return export_size(node->slot->export, node->slot->file);
    }
    struct vfile *file = build(node);
    uint64_t size = file->size;
    vfile_free(file);
    return size;
}

int64_t node_time(const struct node *node)
{
    struct stat status;
    if (!node->scene)
        return stat(node->step->path, &status) == 0 ? timespec_ns(status.st_mtim) : 0;
    const struct slot *slot = node->slot;
    int64_t changed = slot->member ? slot->member->source->changed_ns : node->scene->view->snapshot->changed_ns;
    return changed ? changed : node->scene->checkpoint->catalog->saved_ns;
}

void node_note(const struct node *node, const char *path, const char *text)
{
    struct buffer shown = {0};
    for (const char *at = path; at && *at; at++) /* users know the folders by the names of their links */
        if (*at != '.' || (at > path && at[-1] != '/') || !(text_after(at, ".views/") || text_after(at, ".export/")))
            buffer_char(&shown, *at);
    if (node->scene)
        checkpoint_note(node->scene->checkpoint, path ? buffer_text(&shown) : NULL, text);
    buffer_free(&shown);
}

struct vfile *node_open(const struct node *node, const char *path)
{
    struct vfile *file = build(node);
    if (node_is_export(node)) { /* said once for the whole export, not for each of its files */
        const char *inner = strchr(node->slot->file->name, '/');
        char *name = xstrndup(path, strlen(path) - (inner && strlen(inner) < strlen(path) ? strlen(inner) : 0));
        vec_each (note, &node->slot->export->notes)
            node_note(node, name, *note);
        free(name);
    }
    return file;
}

static bool is_there(struct tree *tree, const char *path)
{
    struct node node = {0};
    struct error ignored;
    bool found = tree_resolve(tree, path, 0, &node, &ignored) == 0;
    node_release(&node);
    return found;
}

void tree_suggest(struct tree *tree, const char *path, struct error *err)
{
    char *copy = xstrdup(path), *rest = copy;
    struct node node = {NODE_FOLDER, tree, tree->top}, child;
    struct error ignored;
    const char *name;
    while ((name = strsep(&rest, "/")) && (!*name || node_child(&node, name, RESOLVE_FOLLOW, &child, &ignored) == 0)) {
        if (*name) {
            node_release(&node);
            node = child;
        }
    }
    if (name && node.type == NODE_FOLDER && !(node.slot && node.slot->kind == SLOT_VIEWS) &&
        strstr(err->text, "no such file")) {
        struct arena arena = {0};
        struct nearest nearest = {name};
        children list = {0};
        node_list(&node, &arena, &list);
        const char *with_suffix = arena_format(&arena, "%s%s", name, form_suffix(tree->settings->form));
        vec_each (other, &list)
            nearest_consider(&nearest, other->name);
        vec_each (other, &list)
            nearest.best = text_is(other->name, with_suffix) ? other->name : nearest.best;
        const char *exported = arena_format(&arena, "%.*sexport/%s", (int)(name - copy), path, name);
        if (!nearest.best || !text_is(nearest.best, with_suffix))
            nearest.best = is_there(tree, exported) ? exported + (name - copy) : nearest.best;
        error_set(err, ENOENT, "%s: there is no such file or folder; %s%.*s%s%s%s", path,
                  nearest.best ? "the nearest is " : "`ckptfs ls` lists the tensors",
                  nearest.best ? (int)(name - copy) : 0, path, nearest.best ? nearest.best : "",
                  nearest.best && rest ? "/" : "", nearest.best && rest ? rest : "");
        vec_free(&list);
        arena_free(&arena);
    }
    node_release(&node);
    free(copy);
}

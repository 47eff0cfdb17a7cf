#include "tree/scene.h"

#include "base/checked.h"
#include "export/exporter.h"

/* Tensors are filed apart from the rest, since their names have no suffix yet. */
static const void *scope_of(const struct slot *folder, bool for_tensor)
{
    return for_tensor ? (const void *)&folder->first : folder;
}

static struct slot *add_slot(struct scene *scene, struct slot *parent, enum slot_kind kind, const char *name)
{
    struct slot *slot = arena_new(&scene->arena, struct slot);
    *slot = (struct slot){kind, name, .parent = parent, .next = parent->first};
    parent->first = slot;
    map_put_in(&scene->slots, scope_of(parent, kind == SLOT_TENSOR), name, slot);
    return slot;
}

/* Makes the folders of the first `length` bytes of a path. */
static struct slot *add_folders(struct scene *scene, struct slot *folder, const char *path, size_t length)
{
    for (size_t at = 0, size; at < length; at += size + 1) {
        char name[256] = "";
        size = strcspn(path + at, "/");
        memcpy(name, path + at, min_u64(size, sizeof name - 1));
        struct slot *child = map_get_in(&scene->slots, folder, name);
        folder = child ? child : add_slot(scene, folder, SLOT_FOLDER, arena_strdup(&scene->arena, name));
    }
    return folder;
}

static struct slot *add_at(struct scene *scene, struct slot *top, enum slot_kind kind, const char *path)
{
    const char *name = text_last(path, '/');
    return add_slot(scene, add_folders(scene, top, path, name > path ? (size_t)(name - path) - 1 : 0), kind, name);
}

static struct slot *add_tensor(struct scene *scene, const char *path, const struct member *member,
                               const struct region *region)
{
    struct slot *slot = add_at(scene, scene->root, SLOT_TENSOR, path);
    slot->path = path;
    slot->member = member;
    slot->region = *region;
    slot->unlisted = member->entry->origin == ORIGIN_MISSING;
    vec_push(&scene->rows, slot);
    return slot;
}

static void add_link(struct scene *scene, const char *name, const char *target, enum slot_kind kind)
{
    add_slot(scene, scene->root, SLOT_LINK, name)->path = target;
    add_slot(scene, scene->root, kind, target)->unlisted = true;
}

static struct scene *new_scene(struct checkpoint *checkpoint, struct snapshot *moment, const char *name, int64_t rank,
                               struct view *view)
{
    struct scene *scene = xmalloc(sizeof *scene);
    *scene = (struct scene){1, checkpoint_hold(checkpoint), snapshot_hold(moment), .rank = rank, .view = view};
    lock_init(&scene->lock, LOCK_VIEW);
    scene->name = arena_strdup(&scene->arena, name);
    scene->root = arena_new(&scene->arena, struct slot);
    add_slot(scene, scene->root, SLOT_INDEX, "index.tsv");
    add_slot(scene, scene->root, SLOT_FOLDER, "model");
    add_slot(scene, scene->root, SLOT_FOLDER, "optim");
    for (size_t i = 0; !(view->spec.saved && rank >= 0) && has_optimizer(view) && i < view->parameters.count; i++) {
        const struct view_parameter *parameter = &view->parameters.at[i];
        add_folders(scene, scene->root, parameter->path, strlen(parameter->path))->parameter = parameter;
    }
    return scene;
}

struct scene *scene_of_view(struct checkpoint *checkpoint, struct snapshot *moment, const char *name, struct view *view)
{
    struct scene *scene = new_scene(checkpoint, moment, name, -1, view);
    add_slot(scene, scene->root, SLOT_INFO, "info.json");
    add_slot(scene, scene->root, SLOT_PROBLEMS, "problems.txt");
    add_slot(scene, scene->root, SLOT_GROUPS, "param_groups.json");
    add_slot(scene, scene->root, SLOT_FOLDER, "extra");
    if (!*name)
        add_link(scene, "views", ".views", SLOT_VIEWS);
    add_link(scene, "export", ".export", SLOT_FOLDER);
    struct slot *exports = scene->root->first;
    for (const struct export_kind *kind = EXPORT_KINDS; kind < EXPORT_KINDS + EXPORT_KIND_COUNT; kind++)
        if (kind->is_offered(view))
            add_slot(scene, exports, SLOT_EXPORT, kind->name)->export_kind = kind;
    vec_each (member, &view->members) {
        if (member->whole.tensor)
            add_tensor(scene, member->path, member, &member->whole);
        else
            add_at(scene, scene->root, SLOT_VALUE, arena_format(&scene->arena, "%s.json", member->path))->member =
                member;
    }
    return scene;
}

static void add_saved_pieces(struct scene *scene, const struct member *member)
{
    struct tensor *whole = member->whole.tensor;
    struct error err;
    size_t count = 0, number = 0;
    if (tensor_pieces(whole, &err) < 0) {
        checkpoint_note(scene->checkpoint, member->path, err.text);
        return;
    }
    vec_each (piece, &whole->pieces)
        count += piece->rank == scene->rank;
    vec_each (piece, &whole->pieces) {
        if (piece->rank != scene->rank)
            continue;
        struct tensor *part = arena_new(&scene->arena, struct tensor);
        tensor_of_piece(part, &scene->arena, whole, piece);
        part->damaged = piece_check(piece, whole, &err) < 0;
        vec_push(&scene->tensors, part);
        struct region region = region_whole(part);
        add_tensor(scene, count > 1 ? arena_format(&scene->arena, "%s@%zu", member->path, number++) : member->path,
                   member, &region)
            ->piece = piece;
    }
}

struct scene *scene_of_rank(struct scene *whole, int64_t rank)
{
    struct view *view = whole->view;
    struct scene *scene = new_scene(whole->checkpoint, whole->moment, whole->name, rank, view);
    scene->whole = scene_hold(whole);
    vec_each (member, &view->members) {
        struct region region;
        if (view->spec.saved && member_is_present(member))
            add_saved_pieces(scene, member);
        else if (!view->spec.saved && view_cut(view, member, rank, &scene->arena, &region))
            add_tensor(scene, member->path, member, &region);
    }
    return scene;
}

struct scene *scene_hold(struct scene *scene)
{
    scene->references++;
    return scene;
}

void scene_drop(struct scene *scene)
{
    if (!scene || --scene->references > 0)
        return;
    vec_each (export, &scene->exports)
        export_free(*export);
    vec_each (tensor, &scene->tensors)
        tensor_release(*tensor);
    vec_free(&scene->exports);
    vec_free(&scene->tensors);
    vec_free(&scene->rows);
    map_free(&scene->slots);
    arena_free(&scene->arena);
    if (!scene->whole)
        view_free(scene->view);
    scene_drop(scene->whole);
    snapshot_drop(scene->moment);
    checkpoint_drop(scene->checkpoint);
    lock_destroy(&scene->lock);
    free(scene);
}

int64_t scene_ranks(const struct scene *scene)
{
    if (scene->rank >= 0)
        return 0;
    return scene->view->spec.saved ? json_integer_value(json_object_get(scene->checkpoint->catalog->facts, "ranks"))
                                   : scene->view->spec.ranks;
}

/* Planning can take seconds, so it is done outside the lock, and the loser of a race throws its plan away. */
void scene_plan(struct scene *scene, struct slot *slot)
{
    lock_take(&scene->lock);
    bool needed = slot->kind == SLOT_EXPORT && !slot->export;
    lock_release(&scene->lock);
    if (!needed)
        return;
    struct export *export = export_make(slot->export_kind, scene->view, &scene->checkpoint->settings->exports);
    lock_take(&scene->lock);
    if (!slot->export) {
        vec_each (file, &export->files) {
            struct slot *target = slot->export_kind->is_folder
                                      ? add_at(scene, slot, SLOT_EXPORT_FILE, strchr((*file)->name, '/') + 1)
                                      : slot;
            target->export = export;
            target->file = *file;
        }
        slot->export = export;
        vec_push(&scene->exports, export);
        export = NULL;
    }
    lock_release(&scene->lock);
    export_free(export);
}

struct slot *scene_child(struct scene *scene, struct slot *folder, const char *name, enum form *form)
{
    scene_plan(scene, folder);
    *form = form_of_name(name);
    char *stem = *form < FORM_COUNT ? xstrndup(name, strlen(name) - strlen(form_suffix(*form))) : NULL;
    lock_take(&scene->lock);
    struct slot *slot = stem ? map_get_in(&scene->slots, scope_of(folder, true), stem) : NULL;
    if (!slot || !form_holds(*form, &slot->region))
        slot = map_get_in(&scene->slots, folder, name);
    lock_release(&scene->lock);
    free(stem);
    return slot;
}

void scene_list(struct scene *scene, struct slot *folder, struct arena *arena, strings *names, strings *folders)
{
    enum form form = scene->checkpoint->settings->form;
    scene_plan(scene, folder);
    for (const struct slot *slot = folder->first; slot; slot = slot->next) {
        const char *suffix =
            slot->kind != SLOT_TENSOR ? "" : form_suffix(form_holds(form, &slot->region) ? form : FORM_BIN);
        bool is_folder = slot->kind == SLOT_FOLDER || (slot->kind == SLOT_EXPORT && slot->export_kind->is_folder);
        if (!slot->unlisted)
            vec_push(is_folder ? folders : names, arena_format(arena, "%s%s", slot->name, suffix));
    }
    for (int64_t rank = 0; folder == scene->root && rank < scene_ranks(scene); rank++)
        vec_push(folders, arena_format(arena, "rank%lld", (long long)rank));
}

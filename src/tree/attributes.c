#include "tree/attributes.h"

#include <assert.h>

#include "base/checked.h"

const char *tree_path(const struct tree *tree)
{
    return tree->top->path;
}

size_t tree_problem_count(const struct tree *tree)
{
    return tree->top->is_run ? 0 : problems_count(&tree->top->checkpoint->catalog->problems);
}

const char *tree_overlay_folder(const struct tree *tree, struct arena *arena)
{
    struct place place;
    place_find(&place, tree->settings->state, tree->top->path, &tree->settings->naming);
    const char *folder = arena_strdup(arena, place.overlay);
    place_free(&place);
    return folder;
}

void tree_other_paths(const struct tree *tree, struct arena *arena, strings *paths)
{
    const struct export_options *exports = &tree->settings->exports;
    struct place place;
    place_find(&place, tree->settings->state, tree->top->path, &tree->settings->naming);
    const char *all[] = {place.index, place.overlay, exports->like ? exports->like->path : NULL, exports->hf_assets};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        if (all[i])
            vec_push(paths, arena_strdup(arena, all[i]));
    place_free(&place);
}

static void add_sources(const struct catalog *catalog, struct arena *arena, strings *paths)
{
    vec_each (listing, &catalog->files.listings)
        vec_push(paths, arena_format(arena, "%s/%s", catalog->location.root, (*listing)->folder));
    vec_each (file, &catalog->files.files)
        vec_push(paths, arena_strdup(arena, (*file)->path));
}

void tree_sources(const struct tree *tree, struct arena *arena, strings *paths)
{
    if (!tree->top->is_run)
        add_sources(tree->top->checkpoint->catalog, arena, paths);
}

void node_side_files(const struct node *node, struct arena *arena, strings *paths)
{
    if (!node_is_export(node))
        return;
    scene_plan(node->scene, node->slot);
    vec_each (file, &node->slot->export->opened)
        vec_push(paths, arena_strdup(arena, (*file)->path));
    if (node->tree->settings->exports.like)
        add_sources(node->tree->settings->exports.like, arena, paths);
}

uint64_t node_checkpoint_serial(const struct node *node)
{
    return node->scene ? node->scene->checkpoint->serial : 0;
}

static bool has_saved_state(const struct view_parameter *parameter)
{
    vec_each (state, &parameter->states)
        if (!(*state)->entry->changed_ns)
            return true;
    return false;
}

bool node_is_fixed(const struct node *node)
{
    const struct slot *slot = node->slot;
    if (!slot || node->step != node->tree->top)
        return false;
    if (slot->member)
        return !slot->member->source->changed_ns && !node_is_missing(node) &&
               !node->tree->settings->overlay.allow_overwrite && !node->scene->view->spec.masters;
    if (slot->parameter)
        return has_saved_state(slot->parameter);
    return (slot->kind == SLOT_FOLDER && (!slot->parent || !slot->parent->parent) && slot != node->scene->root) ||
           slot->kind == SLOT_LINK || slot->kind == SLOT_VIEWS;
}

const char *node_link_target(const struct node *node)
{
    assert(node->type == NODE_LINK);
    return node->slot->path;
}

const struct region *node_region(const struct node *node)
{
    return node->slot && node->slot->kind == SLOT_TENSOR ? &node->slot->region : NULL;
}

bool node_is_in_rank(const struct node *node)
{
    assert(node_region(node));
    return node->scene->rank >= 0;
}

const char *node_origin(const struct node *node)
{
    assert(node_region(node));
    return entry_origin_name(node->slot->member->source);
}

int node_digest(const struct node *node, char digest[DIGEST_SIZE], struct error *err)
{
    const struct region *region = node_region(node);
    assert(region);
    const struct entry *source = node->slot->member->source;
    if (node->scene->rank < 0 && region->dtype == source->tensor->dtype)
        return snapshot_digest(node->scene->moment, source, digest, NULL, err);
    return digest_region(region, digest, NULL, err);
}

#include "tree/attributes.h"

#include <assert.h>

#include "base/checked.h"

const char *tree_path(const struct tree *tree)
{
    return tree->top->path;
}

bool tree_is_run(const struct tree *tree)
{
    return tree->top->is_run;
}

size_t tree_problem_count(const struct tree *tree)
{
    return tree->top->is_run ? 0 : problems_count(checkpoint_problems(tree->top->checkpoint));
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
    const char *all[] = {place.index, place.overlay, exports->like ? exports->like->from->path : NULL,
                         exports->hf_assets};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        if (all[i])
            vec_push(paths, arena_strdup(arena, all[i]));
    place_free(&place);
}

static void add_sources(const struct model *model, struct arena *arena, strings *paths)
{
    const struct fileset *files = model->from->files;
    vec_each (listing, &files->listings)
        vec_push(paths, arena_format(arena, "%s/%s", files->root, (*listing)->folder));
    vec_each (file, &files->files)
        vec_push(paths, arena_strdup(arena, (*file)->path));
}

void tree_sources(const struct tree *tree, struct arena *arena, strings *paths)
{
    if (!tree->top->is_run)
        add_sources(index_model(tree->top->checkpoint->index), arena, paths);
}

void node_sources(const struct node *node, struct arena *arena, strings *paths)
{
    const struct checkpoint *checkpoint = node->subtree ? node->subtree->checkpoint : NULL;
    if (!checkpoint)
        return;
    if (!checkpoint->merged)
        add_sources(index_model(checkpoint->index), arena, paths);
    vec_each (input, &checkpoint->inputs)
        add_sources(index_model(input->subtree->checkpoint->index), arena, paths);
}

void node_side_files(const struct node *node, struct arena *arena, strings *paths)
{
    if (!node_is_export(node))
        return;
    vec_each (path, &node_export(node)->side_files)
        vec_push(paths, arena_strdup(arena, *path));
    if (node->tree->settings->exports.like)
        add_sources(node->tree->settings->exports.like, arena, paths);
}

bool node_is_in_steps(const struct node *node)
{
    return node->step != node->tree->top;
}

uint64_t node_checkpoint_serial(const struct node *node)
{
    return node->subtree ? node->subtree->checkpoint->serial : 0;
}

static bool has_saved_state(const struct param *param)
{
    for (size_t i = 0; i < param->state_count; i++)
        if (!param->states[i]->changed_ns)
            return true;
    return false;
}

bool node_is_fixed(const struct node *node)
{
    if (!node->subtree || node->step != node->tree->top)
        return false;
    if (node->entry)
        return !node->entry->changed_ns && !node_is_missing(node) && !node->tree->settings->overlay.allow_overwrite &&
               !node->subtree->view->spec.masters;
    if (node->kind == KIND_PARAM)
        return has_saved_state(node->param);
    return node->kind == KIND_WEIGHTS || node->kind == KIND_OPTIM || node->kind == KIND_EXTRAS ||
           node->kind == KIND_EXPORTS || node->kind == KIND_LINK || node->kind == KIND_VIEWS;
}

const char *node_link_target(const struct node *node)
{
    assert(node->type == NODE_LINK);
    return node->text;
}

const struct region *node_region(const struct node *node)
{
    return node->kind == KIND_TENSOR ? &node->shard.region : NULL;
}

bool node_is_in_rank(const struct node *node)
{
    assert(node_region(node));
    return node->rank != WHOLE_VIEW;
}

const char *node_origin(const struct node *node)
{
    assert(node_region(node));
    return entry_origin_name(node->entry);
}

int node_digest(const struct node *node, char digest[DIGEST_SIZE], struct error *err)
{
    assert(node_region(node));
    if (node->rank == WHOLE_VIEW)
        return index_digest(node->subtree->checkpoint->index, node->entry, digest, NULL, err);
    return digest_region(&node->shard.region, digest, NULL, err);
}

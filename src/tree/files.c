/* The files of the tree: their contents, sizes and times. */
#include "tree/describe.h"

bool node_is_report(const struct node *node)
{
    return node->kind == KIND_FAILURE || (node->kind >= KIND_INDEX && node->kind <= KIND_GROUPS);
}

bool node_is_export(const struct node *node)
{
    return node->kind == KIND_EXPORT && (node->type == NODE_FILE || !node->place);
}

bool node_is_missing(const struct node *node)
{
    return node->kind == KIND_TENSOR && node->entry->origin == ORIGIN_MISSING;
}

bool node_is_unlisted_view(const struct node *node)
{
    return node->kind == KIND_ROOT && *node->subtree->name && node->rank == WHOLE_VIEW &&
           !checkpoint_lists_view(node->subtree->checkpoint, node->subtree->name);
}

static struct vfile *build(const struct node *node)
{
    if (node->kind == KIND_EXPORT)
        return export_build(node_export(node), node_export_file(node));
    if (node->kind == KIND_TENSOR) {
        const struct entry *entry = node->entry;
        char *key = entry->state ? xformat("%s.%s", entry->fqn, entry->state) : xstrdup(entry->fqn);
        struct vfile *file = form_make(node->form, &node->shard.region, key, node->shard.path);
        free(key);
        return file;
    }
    struct vfile *file = vfile_new();
    describe_text(node, &file->bytes);
    vfile_finish(file);
    return file;
}

uint64_t node_size(const struct node *node)
{
    if (node->type != NODE_FILE)
        return node->type == NODE_LINK ? strlen(node->text) : 0;
    if (node->kind == KIND_EXPORT)
        return export_size(node_export(node), node_export_file(node));
    struct vfile *file = build(node);
    uint64_t size = file->size;
    vfile_free(file);
    return size;
}

int64_t node_time(const struct node *node)
{
    struct stat status;
    const struct step *run = node->step->run; /* A mean has no folder of its own. */
    if (!node->subtree)
        return stat((run ? run : node->step)->path, &status) == 0 ? timespec_ns(status.st_mtim) : 0;
    int64_t changed = node->entry ? node->entry->changed_ns : node_model(node)->changed_ns;
    return changed ? changed : node_model(node)->from->saved_ns;
}

void node_note(const struct node *node, const char *path, const char *text)
{
    if (!node->subtree)
        return;
    struct buffer shown = {0};
    for (const char *at = path; at && *at; at++) /* Users know the unlisted folders by the names of their links. */
        if (*at != '.' || (at > path && at[-1] != '/') || !(text_after(at, ".views/") || text_after(at, ".export/")))
            buffer_char(&shown, *at);
    problems_add_about(checkpoint_problems(node->subtree->checkpoint),
                       (struct problem){.severity = PROBLEM_NOTE, .path = path ? buffer_text(&shown) : NULL}, "%s",
                       text);
    buffer_free(&shown);
}

/* An export's notes are said once for all of it, and not for each of its files. */
static void note_export(const struct node *node, const char *path)
{
    const char *inner = strchr(node_export_file(node)->name, '/');
    char *name = xstrndup(path, strlen(path) - (inner && strlen(inner) < strlen(path) ? strlen(inner) : 0));
    vec_each (note, &node_export(node)->notes)
        node_note(node, name, *note);
    free(name);
}

static void release_values(void *overlay)
{
    overlay_release_values(overlay);
}

bool node_reads_overlay(const struct node *node)
{
    bool reads_values = node->kind == KIND_EXPORT || (node->entry && node->entry->changed_ns);
    return reads_values && node_model(node)->patched_count;
}

struct vfile *node_open(const struct node *node, const char *path)
{
    struct vfile *file = build(node);
    if (node->kind == KIND_EXPORT)
        note_export(node, path);
    if (node_reads_overlay(node)) {
        overlay_keep_values(node->subtree->checkpoint->overlay);
        arena_defer(&file->arena, release_values, node->subtree->checkpoint->overlay);
    }
    return file;
}

#include "tree/checkpoint.h"

#include <inttypes.h>

/* A view that edits the model, or has planned an export, has a record for most entries, so fewer of those are kept when
 * the model is large. */
enum { MOST_SUBTREES = 32, FEWEST_SUBTREES = 4, MOST_COPIED_ENTRIES = 100000 };

static struct checkpoint *new_checkpoint(const struct settings *settings, struct index *index, struct overlay *overlay)
{
    static _Atomic uint64_t serial;
    struct checkpoint *checkpoint = xmalloc(sizeof *checkpoint);
    *checkpoint = (struct checkpoint){
        .references = 1, .serial = ++serial, .settings = settings, .index = index, .overlay = overlay};
    lock_init(&checkpoint->lock, LOCK_CHECKPOINT);
    return checkpoint;
}

struct checkpoint *checkpoint_open(struct location *location, const struct settings *settings, struct error *err)
{
    struct index *index = index_open(location, settings->state, &settings->naming, err);
    struct overlay *overlay = index ? overlay_open(index, &settings->overlay, err) : NULL;
    if (!overlay) {
        index_free(index);
        return NULL;
    }
    return new_checkpoint(settings, index, overlay);
}

struct checkpoint *checkpoint_of_merge(const struct model *merged, const struct checkpoint *main)
{
    struct checkpoint *checkpoint = new_checkpoint(main->settings, main->index, main->overlay);
    checkpoint->merged = merged;
    return checkpoint;
}

/* What was written to an input stays readable for as long as the merge may read it. */
void checkpoint_add_input(struct checkpoint *merge, struct subtree *input, double weight)
{
    vec_push(&merge->inputs, (struct merged_input){.subtree = subtree_hold(input), .weight = weight});
    if (input->version->patched_count)
        overlay_keep_values(input->checkpoint->overlay);
}

static void free_merge(struct checkpoint *merge)
{
    model_drop(merge->merged);
    vec_each (input, &merge->inputs) {
        if (input->subtree->version->patched_count)
            overlay_release_values(input->subtree->checkpoint->overlay);
        subtree_drop(input->subtree);
    }
    vec_free(&merge->inputs);
}

struct checkpoint *checkpoint_hold(struct checkpoint *checkpoint)
{
    checkpoint->references++;
    return checkpoint;
}

void checkpoint_drop(struct checkpoint *checkpoint)
{
    if (!checkpoint || --checkpoint->references > 0)
        return;
    vec_each (name, &checkpoint->listed_views)
        free((char *)*name);
    vec_free(&checkpoint->listed_views);
    vec_free(&checkpoint->subtrees);
    if (checkpoint->merged) {
        free_merge(checkpoint);
    } else {
        overlay_free(checkpoint->overlay);
        index_free(checkpoint->index);
    }
    lock_destroy(&checkpoint->lock);
    free(checkpoint);
}

struct problems *checkpoint_problems(const struct checkpoint *checkpoint)
{
    return (checkpoint->merged ? checkpoint->merged : index_model(checkpoint->index))->from->problems;
}

/* Takes over the view. */
static struct subtree *new_subtree(struct checkpoint *checkpoint, const struct model *version, const char *name,
                                   struct view *view)
{
    struct subtree *subtree = xmalloc(sizeof *subtree);
    *subtree = (struct subtree){.references = 1, .name = xstrdup(name), .view = view};
    subtree->checkpoint = checkpoint_hold(checkpoint);
    subtree->version = model_hold(version);
    lock_init(&subtree->lock, LOCK_VIEW);
    return subtree;
}

struct subtree *subtree_hold(struct subtree *subtree)
{
    subtree->references++;
    return subtree;
}

void subtree_drop(struct subtree *subtree)
{
    if (!subtree || --subtree->references > 0)
        return;
    for (size_t i = 0; i < EXPORT_KIND_COUNT; i++)
        export_free(subtree->exports[i]);
    view_free(subtree->view);
    model_drop(subtree->version);
    checkpoint_drop(subtree->checkpoint);
    lock_destroy(&subtree->lock);
    free(subtree->name);
    free(subtree);
}

const char *subtree_export_absence(struct subtree *subtree, const struct export_kind *kind)
{
    lock_take(&subtree->lock);
    bool *is_offered = &subtree->is_offered[kind - EXPORT_KINDS];
    const char *absence =
        *is_offered ? NULL : export_absence(kind, subtree->view->model, &subtree->checkpoint->settings->exports);
    *is_offered = !absence;
    lock_release(&subtree->lock);
    return absence || !kind->is_conversion ? absence : subtree_export(subtree, kind)->refusal;
}

/* Planning can take seconds, so it is done outside the lock, and the loser of a race throws its plan away. */
const struct export *subtree_export(struct subtree *subtree, const struct export_kind *kind)
{
    struct export **place = &subtree->exports[kind - EXPORT_KINDS];
    lock_take(&subtree->lock);
    struct export *known = *place;
    lock_release(&subtree->lock);
    if (known)
        return known;
    struct export *made = export_make(kind, subtree->view, &subtree->checkpoint->settings->exports);
    lock_take(&subtree->lock);
    known = *place = *place ? *place : made;
    subtree->exports_planned = true;
    lock_release(&subtree->lock);
    if (known != made)
        export_free(made);
    return known;
}

static struct subtree *take_subtree(struct checkpoint *checkpoint, size_t index)
{
    struct subtree **subtrees = checkpoint->subtrees.at, *subtree = subtrees[index];
    memmove(subtrees + index, subtrees + index + 1, (--checkpoint->subtrees.count - index) * sizeof *subtrees);
    return subtree;
}

static void forget_subtrees(struct checkpoint *checkpoint)
{
    while (checkpoint->subtrees.count)
        subtree_drop(checkpoint->subtrees.at[--checkpoint->subtrees.count]);
}

void checkpoint_close(struct checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    lock_take(&checkpoint->lock);
    checkpoint->closed = true;
    forget_subtrees(checkpoint);
    lock_release(&checkpoint->lock);
    checkpoint_drop(checkpoint);
}

static struct subtree *find_subtree(struct checkpoint *checkpoint, const struct model *version, const char *name)
{
    struct subtree *found = NULL;
    lock_take(&checkpoint->lock);
    for (size_t i = checkpoint->subtrees.count; !found && i-- > 0;) {
        const struct subtree *subtree = checkpoint->subtrees.at[i];
        if (subtree->version == version && text_is(subtree->name, name)) {
            found = subtree_hold(take_subtree(checkpoint, i));
            vec_push(&checkpoint->subtrees, found);
        }
    }
    lock_release(&checkpoint->lock);
    return found;
}

static size_t copied_entries(const struct checkpoint *checkpoint)
{
    size_t count = 0;
    vec_each (subtree, &checkpoint->subtrees) {
        const struct view *view = (*subtree)->view;
        count += view->model != view->base || view->spec.arch || (*subtree)->exports_planned
                     ? view->model->weight_count + view->model->state_count
                     : 0;
    }
    return count;
}

static struct subtree *keep_subtree(struct checkpoint *checkpoint, struct subtree *subtree)
{
    lock_take(&checkpoint->lock);
    if (checkpoint->subtrees.count && checkpoint->subtrees.at[0]->version != subtree->version && !*subtree->name)
        forget_subtrees(checkpoint);
    if (!checkpoint->closed && (!checkpoint->subtrees.count || checkpoint->subtrees.at[0]->version == subtree->version))
        vec_push(&checkpoint->subtrees, subtree_hold(subtree));
    while (checkpoint->subtrees.count > MOST_SUBTREES ||
           (checkpoint->subtrees.count > FEWEST_SUBTREES && copied_entries(checkpoint) > MOST_COPIED_ENTRIES))
        subtree_drop(take_subtree(checkpoint, 0));
    lock_release(&checkpoint->lock);
    return subtree;
}

struct subtree *checkpoint_root_at(struct checkpoint *checkpoint, const struct model *version)
{
    struct subtree *root = find_subtree(checkpoint, version, "");
    struct error cannot_fail;
    if (!root)
        root = keep_subtree(checkpoint,
                            new_subtree(checkpoint, version, "", view_make(version, &(struct spec){0}, &cannot_fail)));
    return root;
}

struct subtree *checkpoint_root(struct checkpoint *checkpoint)
{
    const struct model *version =
        checkpoint->merged ? model_hold(checkpoint->merged) : overlay_model(checkpoint->overlay);
    struct subtree *root = checkpoint_root_at(checkpoint, version);
    model_drop(version);
    return root;
}

static int parse_name(const struct settings *settings, const char *name, struct spec *spec, struct error *err)
{
    if (*name != '@')
        return spec_parse(spec, name, ",", err);
    vec_each (view, &settings->views)
        if (text_is(view->name, name + 1))
            return spec_parse(spec, view->text, "\r\n", err);
    return fail(err, ENOENT, "no view has that name; give it one with --view %s=FILE", name + 1);
}

struct subtree *subtree_of_view(struct subtree *root, const char *name, struct error *err)
{
    struct checkpoint *checkpoint = root->checkpoint;
    struct subtree *known = *name ? find_subtree(checkpoint, root->version, name) : NULL;
    if (known)
        return known;
    struct spec spec = {0};
    struct view *view = NULL;
    int rc = parse_name(checkpoint->settings, name, &spec, err);
    if (rc == 0 && spec.saved && checkpoint->merged)
        rc = fail(err, ENOENT, "a merge was never saved, so it has no ranks' shards");
    if (rc == 0) {
        spec.trusts_masters = checkpoint->settings->overlay.inexact;
        spec.arch_options = &checkpoint->settings->exports.arch;
        view = view_make(spec.saved ? overlay_base(checkpoint->overlay) : root->version, &spec, err);
    }
    spec_free(&spec);
    return view ? keep_subtree(checkpoint, new_subtree(checkpoint, root->version, name, view)) : NULL;
}

static bool is_always_listed(const char *name)
{
    return *name == '@' || text_is(name, "saved");
}

static const char **find_listed(struct checkpoint *checkpoint, const char *name)
{
    vec_each (listed, &checkpoint->listed_views)
        if (text_is(*listed, name))
            return listed;
    return NULL;
}

bool checkpoint_lists_view(struct checkpoint *checkpoint, const char *name)
{
    lock_take(&checkpoint->lock);
    bool listed = is_always_listed(name) || find_listed(checkpoint, name);
    lock_release(&checkpoint->lock);
    return listed;
}

void checkpoint_list_view(struct checkpoint *checkpoint, const char *name, bool listed)
{
    strings *names = &checkpoint->listed_views;
    lock_take(&checkpoint->lock);
    const char **known = find_listed(checkpoint, name);
    if (listed && !known && !is_always_listed(name))
        vec_push(names, xstrdup(name));
    if (!listed && known) {
        free((char *)*known);
        *known = names->at[--names->count];
    }
    lock_release(&checkpoint->lock);
}

void checkpoint_listed_views(struct checkpoint *checkpoint, struct arena *arena, strings *names)
{
    if (!checkpoint->merged)
        vec_push(names, "saved");
    vec_each (view, &checkpoint->settings->views)
        vec_push(names, arena_format(arena, "@%s", view->name));
    lock_take(&checkpoint->lock);
    vec_each (name, &checkpoint->listed_views)

        vec_push(names, arena_strdup(arena, *name));
    lock_release(&checkpoint->lock);
}

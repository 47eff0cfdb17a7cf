/* Opens what a command names, and picks tensors by its globs. */
#include "base/nearest.h"
#include "cli/cli.h"
#include "store/disk.h"

static int open_like(struct invocation *call, struct error *err)
{
    static const struct naming_options as_saved;
    struct location location;
    int rc = location_find(&location, call->like, err);
    if (rc == 0 && location.is_run)
        rc = fail(err, EINVAL, "%s: holds several checkpoints; name one of them", call->like);
    if (rc == 0 && !(call->like_catalog = catalog_open(&location, call->settings.state, &as_saved, err)))
        rc = -1;
    location_free(&location);
    call->settings.exports.like = call->like_catalog;
    return rc < 0 ? fail_in(err, "--like") : 0;
}

struct tree *open_tree(struct invocation *call, const char *path, struct error *err)
{
    char *resolved = path_resolve(path);
    bool is_mount = mount_is_ours(resolved);
    free(resolved);
    if (is_mount) {
        error_set(err, EINVAL, "%s: is a ckptfs mount; give the checkpoint that it shows, or one of its exports", path);
        return NULL;
    }
    struct meter meter;
    meter_start(&meter, "indexing");
    struct tree *tree =
        call->like && !call->like_catalog && open_like(call, err) < 0 ? NULL : tree_open(path, &call->settings, err);
    meter_stop(&meter);
    const struct checkpoint *checkpoint = tree ? tree->top->checkpoint : NULL;
    if (checkpoint && checkpoint->catalog->index_trouble)
        say("the index is kept in memory only (%s); --state DIR names another place for it",
            checkpoint->catalog->index_trouble);
    return tree;
}

int open_checkpoint(struct invocation *call, const char *path, struct opened *opened, struct error *err)
{
    *opened = (struct opened){open_tree(call, path, err)};
    if (!opened->tree)
        return -1;
    if (opened->tree->top->checkpoint) {
        opened->scene = checkpoint_root(opened->tree->top->checkpoint);
        return 0;
    }
    strings steps = {0};
    run_list(opened->tree->top->path, &call->arena, &steps);
    if (steps.count)
        error_set(err, EINVAL, "%s: is a run of %zu checkpoints; name one, such as %s/%s", path, steps.count,
                  opened->tree->top->path, steps.at[steps.count - 1]);
    else
        error_set(err, EINVAL, "%s: is a run in which no save has finished", path);
    vec_free(&steps);
    close_checkpoint(opened);
    return -1;
}

void close_checkpoint(struct opened *opened)
{
    scene_drop(opened->scene);
    tree_free(opened->tree);
    *opened = (struct opened){0};
}

static void add_globs(struct arena *arena, const char *glob, strings *globs)
{
    size_t length = strlen(glob);
    enum form form = form_of_name(glob);
    while (length > 1 && glob[length - 1] == '/')
        length--;
    vec_push(globs, glob);
    vec_push(globs, arena_format(arena, "%.*s/*", (int)length, glob));
    if (form < FORM_COUNT)
        vec_push(globs, arena_strndup(arena, glob, strlen(glob) - strlen(form_suffix(form))));
}

void selection_make(struct invocation *call, size_t first, struct selection *selection)
{
    strings globs = {0};
    for (size_t i = first; i < call->operands.count; i++)
        add_globs(&call->arena, call->operands.at[i], &globs);
    selection->globs = (strings){arena_copy(&call->arena, globs.at, globs.count * sizeof *globs.at), globs.count};
    vec_free(&globs);
}

bool selection_has(const struct selection *selection, const char *path)
{
    return !selection->globs.count || globs_match(&selection->globs, path);
}

static bool matches_any(const strings *globs, const struct snapshot *snapshot, struct nearest *nearest)
{
    for (size_t i = 0; snapshot && i < snapshot->entries.count; i++)
        if (globs_match(globs, snapshot->entries.at[i]->path))
            return true;
    for (size_t i = 0; snapshot && i < snapshot->entries.count; i++)
        nearest_consider(nearest, snapshot->entries.at[i]->path);
    return false;
}

int selection_check(struct invocation *call, size_t first, const struct snapshot *a, const struct snapshot *b,
                    struct error *err)
{
    for (size_t i = first; i < call->operands.count; i++) {
        struct nearest nearest = {call->operands.at[i]};
        strings globs = {0};
        add_globs(&call->arena, nearest.word, &globs);
        bool found = matches_any(&globs, a, &nearest) || matches_any(&globs, b, &nearest) ||
                     (b && text_after(nearest.word, "param_groups"));
        vec_free(&globs);
        if (!found && nearest.best)
            return fail(err, ENOENT, "%s: matches no path; the nearest is %s", nearest.word, nearest.best);
        if (!found)
            return fail(err, ENOENT,
                        "%s: matches no path; a glob is matched against whole paths, such as model/<fqn>, which "
                        "`ckptfs ls` lists",
                        nearest.word);
    }
    return 0;
}

int selection_status(struct invocation *call, const struct selection *selection, const struct snapshot *snapshot)
{
    struct catalog *catalog = snapshot->catalog;
    if (selection->globs.count || !(catalog_fact(catalog, "lost_model") || catalog_fact(catalog, "lost_optimizer")) ||
        !problems_have_damage(&catalog->problems))
        return 0;
    say("tensors may be lost that cannot even be listed: %s", problems_first(&catalog->problems, &call->arena));
    return EXIT_TROUBLE;
}

static int compare_entries(const void *a, const void *b)
{
    return text_compare_natural((*(const struct entry *const *)a)->path, (*(const struct entry *const *)b)->path);
}

void select_tensors(const struct selection *selection, const struct snapshot *snapshot, entry_list *list)
{
    vec_each (entry, &snapshot->entries)
        if ((*entry)->tensor && (*entry)->origin != ORIGIN_MISSING && selection_has(selection, (*entry)->path))
            vec_push(list, *entry);
    vec_sort(list, compare_entries);
}

int open_path(struct tree *tree, const char *path, struct node *node, struct error *err)
{
    if (tree_resolve(tree, path, RESOLVE_FOLLOW, node, err) == 0)
        return 0;
    tree_suggest(tree, path, err);
    return -1;
}

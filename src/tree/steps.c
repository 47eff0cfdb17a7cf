#include "tree/steps.h"

#include "base/lock.h"
#include "base/threads.h"
#include "tree/merged.h"

enum { MOST_OPEN = 32 };

static struct step *step_new(const char *path)
{
    struct step *step = xcalloc(1, sizeof *step);
    step->path = xstrdup(path);
    lock_init(&step->lock, LOCK_STEP);
    return step;
}

static void step_free(struct step *step)
{
    if (!step)
        return;
    checkpoint_close(step->checkpoint);
    lock_destroy(&step->lock);
    free(step->members);
    free(step->path);
    free(step);
}

struct step *step_known(struct tree *tree, const char *path)
{
    lock_take(&tree->lock);
    struct step *step = map_get(&tree->by_path, path);
    lock_release(&tree->lock);
    return step;
}

/* The top is not among these steps, so that it is never closed, even if steps/ has the same checkpoint. */
struct step *step_at(struct tree *tree, const char *path)
{
    lock_take(&tree->lock);
    struct step *step = map_get(&tree->by_path, path);
    if (!step) {
        step = step_new(path);
        map_put(&tree->by_path, step->path, step);
        vec_push(&tree->steps, step);
    }
    lock_release(&tree->lock);
    return step;
}

struct tree *tree_open(const char *path, const struct settings *settings, struct error *err)
{
    struct location location;
    struct tree *tree = xcalloc(1, sizeof *tree);
    tree->settings = settings;
    lock_init(&tree->lock, LOCK_STEPS);
    int rc = location_find(&location, path, err);
    if (json_array_size(location.siblings)) {
        tree->saves = step_new(location.folder);
        tree->saves->is_run = true;
    }
    char *resolved = location_path(&location);
    tree->top = step_new(resolved);
    tree->top->is_run = location.is_run;
    if (rc == 0 && !location.is_run && !(tree->top->checkpoint = checkpoint_open(&location, settings, err)))
        rc = -1;
    free(resolved);
    location_free(&location);
    if (rc < 0)
        tree_free(tree);
    return rc < 0 ? NULL : tree;
}

void tree_free(struct tree *tree)
{
    if (!tree)
        return;
    vec_each (step, &tree->steps)
        step_free(*step);
    step_free(tree->top);
    step_free(tree->saves);
    vec_free(&tree->steps);
    map_free(&tree->by_path);
    lock_destroy(&tree->lock);
    free(tree);
}

void tree_hide_saves(struct tree *tree)
{
    step_free(tree->saves);
    tree->saves = NULL;
}

/* The files at the top of a folder of saves are the checkpoint itself, and none of its steps. */
static bool may_be_step(const struct tree *tree, const struct step *run, const char *name)
{
    return run != tree->saves || run_has_folder(run->path, name);
}

void step_list(const struct tree *tree, const struct step *run, struct arena *arena, strings *names)
{
    strings all = {0};
    run_list(run->path, arena, &all);
    vec_each (name, &all)
        if (may_be_step(tree, run, *name))
            vec_push(names, *name);
    vec_free(&all);
}

int tree_refuse_run(const struct tree *tree, const char *path, struct error *err)
{
    struct arena arena = {0};
    strings steps = {0};
    run_list(tree->top->path, &arena, &steps);
    if (steps.count)
        error_set(err, EINVAL, "%s: is a run of %zu checkpoint%s; name one, such as %s/%s", path, steps.count,
                  steps.count == 1 ? "" : "s", tree->top->path, steps.at[steps.count - 1]);
    else
        error_set(err, EINVAL, "%s: is a run in which no save has finished", path);
    vec_free(&steps);
    arena_free(&arena);
    return -1;
}

static void close_step(struct step *step)
{
    checkpoint_close(step->checkpoint);
    step->checkpoint = NULL;
}

static bool look_again(struct step *step, const char *run, const char *name)
{
    struct location location = {0};
    struct error ignored;
    bool present = run_has(run, name), located = present && location_find(&location, step->path, &ignored) == 0;
    step->is_run = location.is_run;
    step->checked_ns = present ? monotonic_ns() : 0;
    if (step->checkpoint && (!located || !index_is_current(step->checkpoint->index)))
        close_step(step);
    location_free(&location);
    return present;
}

struct step *step_child(struct tree *tree, struct step *run, const char *name)
{
    struct stat status;
    char *path = xformat("%s/%s", text_is(run->path, "/") ? "" : run->path, name);
    struct step *step = step_known(tree, path);
    if (!step && may_be_step(tree, run, name) && run_has(run->path, name))
        step = step_at(tree, path);
    free(path);
    if (!step)
        return NULL;
    lock_take(&step->lock);
    bool trusted = step->checked_ns && monotonic_ns() - step->checked_ns < STEP_TRUSTED_NS &&
                   stat(step->path, &status) == 0 && timespec_ns(status.st_ctim) == step->folder_ns;
    if (!trusted && stat(step->path, &status) == 0)
        step->folder_ns = timespec_ns(status.st_ctim);
    bool present = trusted || look_again(step, run->path, name);
    lock_release(&step->lock);
    return present ? step : NULL;
}

bool step_is_run(struct step *step)
{
    lock_take(&step->lock);
    bool is_run = step->is_run;
    lock_release(&step->lock);
    return is_run;
}

/* Each open step holds descriptors and memory, and a run can have thousands. */
static void close_least_used(struct tree *tree)
{
    struct step *oldest = NULL;
    int64_t oldest_ns = INT64_MAX;
    size_t open = 0;
    lock_take(&tree->lock);
    vec_each (each, &tree->steps) {
        if (!lock_try(&(*each)->lock))
            continue;
        open += (*each)->checkpoint != NULL;
        if ((*each)->checkpoint && (*each)->used_ns < oldest_ns) {
            oldest = *each;
            oldest_ns = oldest->used_ns;
        }
        lock_release(&(*each)->lock);
    }
    lock_release(&tree->lock);
    if (open > MOST_OPEN && oldest) {
        lock_take(&oldest->lock);
        close_step(oldest);
        lock_release(&oldest->lock);
    }
}

struct checkpoint *step_checkpoint(struct tree *tree, struct step *step, struct error *err)
{
    if (step->run) {
        bool is_new;
        struct checkpoint *mean = mean_checkpoint(tree, step, &is_new, err);
        if (is_new)
            close_least_used(tree);
        return mean;
    }
    lock_take(&step->lock);
    bool opens = !step->checkpoint;
    if (opens) {
        struct location location;
        if (location_find(&location, step->path, err) == 0)
            step->checkpoint = checkpoint_open(&location, tree->settings, err);
        location_free(&location);
    }
    step->used_ns = monotonic_ns();
    struct checkpoint *checkpoint = step->checkpoint ? checkpoint_hold(step->checkpoint) : NULL;
    lock_release(&step->lock);
    if (opens)
        close_least_used(tree);
    return checkpoint;
}

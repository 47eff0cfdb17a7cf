#include "tree/history.h"

#include <math.h>

#include "base/checked.h"
#include "base/threads.h"
#include "model/steps.h"

static const char DIGITS[] = "0123456789";

int history_open(const struct history_step *step, const struct settings *settings, const char *spec, struct node *root,
                 struct error *err)
{
    struct node top = {0};
    struct tree *tree = tree_open(step->path, settings, err);
    *root = (struct node){0};
    if (!tree)
        return -1;
    int rc = tree->top->is_run ? fail(err, EINVAL, "is a run itself; give it as RUN") : 0;
    if (rc == 0 && (tree_resolve(tree, "", 0, &top, err) < 0 || node_enter(&top, err) < 0))
        rc = -1;
    if (rc == 0 && !spec)
        *root = node_copy(&top);
    else if (rc == 0 && node_view(&top, spec, root, err) < 0)
        rc = fail_in(err, "--as %s", spec);
    node_release(&top);
    if (rc < 0) {
        *root = (struct node){0};
        tree_free(tree);
    }
    return rc;
}

struct opening {
    struct opened_step *two;
    const struct settings *settings;
    const char *spec;
};

static int open_one(void *context, size_t index, size_t worker, struct error *err)
{
    (void)worker, (void)err;
    const struct opening *opening = context;
    struct opened_step *one = &opening->two[index];
    one->root = (struct node){0};
    one->rc = one->step ? history_open(one->step, opening->settings, opening->spec, &one->root, &one->err) : 0;
    return 0;
}

void history_open_two(struct opened_step two[2], const struct settings *settings, const char *spec)
{
    struct error unused;
    parallel_for(2, threads_count(), open_one, &(struct opening){.two = two, .settings = settings, .spec = spec},
                 &unused);
}

void history_close(struct node *root)
{
    struct tree *tree = root->tree;
    node_release(root);
    tree_free(tree);
}

int history_check_weights(const struct history *history, const struct history_step *step, const struct model *model,
                          const struct settings *settings, const char *spec, struct error *err)
{
    size_t at = (size_t)(step - history->steps.at);
    for (size_t i = at ? at - 1 : 0; !model->weight_count && i <= at + 1 && i < history->steps.count; i++) {
        const struct history_step *other = &history->steps.at[i];
        struct node root;
        struct error ignored;
        if (i == at || !run_names_alike(step->name, other->name) ||
            history_open(other, settings, spec, &root, &ignored) < 0)
            continue;
        bool has_weights = node_model(&root)->weight_count > 0;
        history_close(&root);
        if (has_weights)
            return fail(err, EIO, "it has no weights, though %s has; restore their file from a copy", other->name);
    }
    return 0;
}

/* Whether two names that are alike differ nowhere but in the number that the first has at `place`. */
static bool differ_only_at(const char *first, size_t place, const char *other)
{
    return strncmp(first, other, place) == 0 &&
           text_is(first + place + strspn(first + place, DIGITS), other + place + strspn(other + place, DIGITS));
}

/* Names such as checkpoint-500 give the order, so that no step has to be opened for it. */
static bool count_by_names(struct history *history)
{
    const char *first = history->steps.at[0].name;
    for (size_t place = strcspn(first, DIGITS); first[place]; place += strcspn(first + place, DIGITS)) {
        bool fits = place < 2 || first[place - 1] != '.' || !strchr(DIGITS, first[place - 2]); /* 0.31 is a metric. */
        vec_each (step, &history->steps)
            fits = fits && run_names_alike(first, step->name) && differ_only_at(first, place, step->name);
        for (size_t i = 0; fits && i < history->steps.count; i++) {
            struct history_step *step = &history->steps.at[i];
            step->count =
                strtod(arena_strndup(&history->arena, step->name + place, strspn(step->name + place, DIGITS)), NULL);
        }
        if (fits)
            return true;
        place += strspn(first + place, DIGITS);
    }
    return false;
}

static double saved_count(const struct history_step *step, const struct settings *settings)
{
    struct node root;
    struct error ignored;
    double count = NAN;
    if (history_open(step, settings, NULL, &root, &ignored) < 0)
        return NAN;
    struct index *index = root.subtree->checkpoint->index;
    struct memo memo = {.key = index_key(index, NULL), .bytes = &count, .size = sizeof count};
    index_recall(index, &memo, 1);
    if (!memo.is_known) {
        struct trainer_step trainer = model_trainer_step(index_model(index));
        count = trainer.path ? trainer.count : model_optimizer_step(index_model(index));
        index_remember(index, &memo, 1);
    }
    history_close(&root);
    return count >= 0 && isfinite(count) ? count : NAN;
}

/* Names without a number, such as `final`, come last. */
static int compare_names(const void *left, const void *right)
{
    const struct history_step *a = left, *b = right;
    int order = !strpbrk(a->name, DIGITS) - !strpbrk(b->name, DIGITS);
    return order ? order : text_compare_natural(a->name, b->name);
}

static int compare_counts(const void *left, const void *right)
{
    const struct history_step *a = left, *b = right;
    return a->count != b->count ? (a->count > b->count) - (a->count < b->count) : compare_names(a, b);
}

/* A step that shows no count, as a damaged one, stays behind the one that comes before it by name. */
static void sort_steps(struct history *history, const struct settings *settings)
{
    struct map uncounted = {0};
    double last = -1;
    bool are_named = count_by_names(history);
    vec_sort(&history->steps, compare_names);
    vec_each (step, &history->steps) {
        step->count = are_named ? step->count : saved_count(step, settings);
        if (isnan(step->count))
            map_put(&uncounted, step->name, history);
        last = step->count = isnan(step->count) ? last : step->count;
    }
    vec_sort(&history->steps, compare_counts);
    vec_each (step, &history->steps)
        step->count = map_get(&uncounted, step->name) ? NAN : step->count;
    map_free(&uncounted);
}

bool path_is_run(const char *path)
{
    struct location location;
    struct error ignored;
    bool found = location_find(&location, path, &ignored) == 0 && location.is_run;
    location_free(&location);
    return found;
}

/* A trainer ends one save before the next. So an earlier one that is not whole is damaged, however new its files. */
static bool is_overtaken(const char *name, const strings *finished)
{
    vec_each (other, finished)
        if (run_names_alike(name, *other) && text_compare_natural(name, *other) < 0)
            return true;
    return false;
}

static void list_steps(struct history *history, bool only_folders)
{
    strings names = {0}, others = {0};
    run_list(history->folder, &history->arena, &names);
    run_list_unfinished(history->folder, &history->arena, &others);
    vec_each (other, &others) {
        strings *list = is_overtaken(*other, &names) ? &names : &history->unfinished;
        vec_push(list, *other);
    }
    vec_free(&others);
    vec_each (name, &names)
        if (!only_folders || run_has_folder(history->folder, *name))
            vec_push(&history->steps,
                     (struct history_step){.name = *name,
                                           .path = arena_format(&history->arena, "%s/%s", history->folder, *name)});
    vec_free(&names);
    /* Trainers often keep their saves one folder down, as in checkpoints/. */
    if (history->steps.count == 1 && !history->unfinished.count && path_is_run(history->steps.at[0].path)) {
        history->folder = history->steps.at[--history->steps.count].path;
        list_steps(history, false);
    }
}

int history_find(struct history *history, const char *path, const struct settings *settings, struct error *err)
{
    struct location location;
    *history = (struct history){0};
    int rc = location_find(&location, path, err);
    history->folder = arena_strdup(&history->arena, location.folder);
    if (rc == 0 && !location.only)
        list_steps(history, !location.is_run);
    if (rc == 0 && !history->steps.count)
        rc = location.is_run
                 ? fail(err, EINVAL, "%s: is a run in which no save has finished", path)
                 : fail(err, EINVAL, "%s: is one checkpoint, and has no steps; give the folder of the run", path);
    if (rc == 0)
        sort_steps(history, settings);
    location_free(&location);
    return rc;
}

void history_free(struct history *history)
{
    vec_free(&history->steps);
    vec_free(&history->unfinished);
    arena_free(&history->arena);
}

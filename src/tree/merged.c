#include "tree/merged.h"

#include <assert.h>

#include "base/checked.h"
#include "base/threads.h"

static struct checkpoint *merge_subtrees(const struct merge_plan *plan, struct error *err)
{
    assert(plan->inputs && plan->count > 0);
    const struct settings *settings = plan->inputs[0]->checkpoint->settings;
    struct merge_options options = {.inexact = settings->overlay.inexact,
                                    .if_not_finite = plan->if_not_finite,
                                    .arch = &settings->exports.arch,
                                    .adapter_config = plan->adapter_config};
    struct merge_input *inputs = xcalloc(plan->count, sizeof *inputs);
    for (size_t i = 0; i < plan->count; i++)
        inputs[i] = (struct merge_input){plan->inputs[i]->view->model, plan->weights ? plan->weights[i] : 1};
    const struct model *model = plan->is_lora ? merge_lora(inputs[0].model, inputs[1].model, &options, err)
                                              : merge_mean(inputs, plan->count, &options, err);
    struct checkpoint *checkpoint =
        model ? checkpoint_of_merge(model, plan->inputs[plan->is_lora ? 0 : plan->count - 1]->checkpoint) : NULL;
    for (size_t i = 0; checkpoint && i < plan->count; i++)
        checkpoint_add_input(checkpoint, plan->inputs[i], inputs[i].weight);
    free(inputs);
    return checkpoint;
}

int node_merge(const struct node *near, const struct merge_plan *plan, struct node *root, struct error *err)
{
    struct checkpoint *checkpoint = merge_subtrees(plan, err);
    if (!checkpoint)
        return -1;
    *root = (struct node){.type = NODE_FOLDER,
                          .kind = KIND_ROOT,
                          .tree = near->tree,
                          .step = near->step,
                          .subtree = checkpoint_root(checkpoint),
                          .rank = WHOLE_VIEW};
    checkpoint_close(checkpoint);
    return 0;
}

/* Which steps a mean is of. */

struct name_family {
    const char *first;
    size_t count;
};

/* Keeps the largest family of names that differ in their digits alone. */
static int keep_usual_names(const struct step *run, strings *names, struct error *err)
{
    VEC(struct name_family) families = {0};
    vec_each (name, names) {
        size_t i = 0;
        while (i < families.count && !run_names_alike(families.at[i].first, *name))
            i++;
        if (i < families.count)
            families.at[i].count++;
        else if (strpbrk(*name, "0123456789"))
            vec_push(&families, (struct name_family){.first = *name, .count = 1});
    }
    struct name_family usual = {0}, rival = {0};
    vec_each (family, &families) {
        rival = family->count == usual.count ? *family : rival;
        usual = family->count > usual.count ? *family : usual;
    }
    vec_free(&families);
    if (rival.count && rival.count == usual.count)
        return fail(err, ENOENT, "%s: has as many steps named like %s as like %s, so name the steps themselves",
                    run->path, usual.first, rival.first);
    size_t kept = 0;
    for (size_t i = 0; usual.count && i < names->count; i++)
        if (run_names_alike(usual.first, names->at[i]))
            names->at[kept++] = names->at[i];
    names->count = kept;
    return 0;
}

/* Lightning may put a metric before the step, as in loss=0.31-step=900.ckpt. */
static const char *from_counter(const char *name)
{
    const char *step = strcasestr(name, "step"), *epoch = strcasestr(name, "epoch");
    return step && (!epoch || step < epoch) && strpbrk(step, "0123456789") ? step
           : epoch && strpbrk(epoch, "0123456789")                         ? epoch
                                                                           : name;
}

static int compare_ages(const void *a, const void *b)
{
    return text_compare_natural(from_counter(*(const char *const *)a), from_counter(*(const char *const *)b));
}

static int add_step(struct tree *tree, struct step *run, const char *name, step_vector *steps, struct error *err)
{
    struct step *step = step_child(tree, run, name);
    if (!step)
        return fail(err, ENOENT, "%s: has no finished step called '%s'", run->path, name);
    if (step_is_run(step))
        return fail(err, ENOENT, "%s: holds several checkpoints; give `ckptfs merge` one of them from each step",
                    step->path);
    vec_push(steps, step);
    return 0;
}

int steps_last(struct tree *tree, struct step *run, int64_t count, step_vector *steps, struct error *err)
{
    struct arena arena = {0};
    strings names = {0};
    step_list(tree, run, &arena, &names);
    int rc = keep_usual_names(run, &names, err);
    vec_sort(&names, compare_ages);
    if (rc == 0 && (count < 1 || (size_t)count > names.count))
        rc = fail(err, ENOENT, "%s: has %zu finished steps with a number, so there are no last %lld", run->path,
                  names.count, (long long)count);
    for (size_t i = names.count - (size_t)count; rc == 0 && i < names.count; i++)
        rc = add_step(tree, run, names.at[i], steps, err);
    vec_free(&names);
    arena_free(&arena);
    return rc;
}

/* A step's own name may hold a '+', as in loss=1e+03. */
static int steps_named(struct tree *tree, struct step *run, const char *list, step_vector *steps, struct error *err)
{
    for (const char *end = list;; end++) {
        end += strcspn(end, "+");
        char *name = xstrndup(list, (size_t)(end - list));
        bool is_whole = !*end || run_has(run->path, name);
        int rc = is_whole ? add_step(tree, run, name, steps, err) : 0;
        free(name);
        if (rc < 0 || !*end)
            return rc;
        list = is_whole ? end + 1 : list;
    }
}

static bool is_trusted(struct step *mean, int64_t folder_ns)
{
    lock_take(&mean->lock);
    bool trusted =
        mean->checked_ns && monotonic_ns() - mean->checked_ns < STEP_TRUSTED_NS && mean->folder_ns == folder_ns;
    lock_release(&mean->lock);
    return trusted;
}

static struct step *mean_step(struct tree *tree, struct step *run, const char *name, struct error *err)
{
    const char *spec = text_after(name, MEAN_PREFIX);
    char *path = xformat("%s//%s", run->path, name); /* No folder's step has a path with two slashes. */
    struct stat status;
    int64_t folder_ns = stat(run->path, &status) == 0 ? timespec_ns(status.st_ctim) : 0, count;
    struct step *mean = step_known(tree, path);
    step_vector members = {0};
    if (mean && is_trusted(mean, folder_ns)) {
        free(path);
        return mean;
    }
    int rc = text_to_count(text_after(spec, "last"), &count) ? steps_last(tree, run, count, &members, err)
                                                             : steps_named(tree, run, spec, &members, err);
    mean = rc < 0 ? NULL : step_at(tree, path);
    free(path);
    if (!mean) {
        vec_free(&members);
        return NULL;
    }
    lock_take(&mean->lock);
    free(mean->members);
    mean->members = members.at;
    mean->member_count = members.count;
    mean->run = run;
    mean->folder_ns = folder_ns;
    mean->checked_ns = monotonic_ns();
    lock_release(&mean->lock);
    return mean;
}

int node_mean(struct tree *tree, struct step *run, const char *name, struct node *folder, struct error *err)
{
    struct step *mean = mean_step(tree, run, name, err);
    if (mean)
        *folder = (struct node){.type = NODE_FOLDER, .kind = KIND_STEP, .tree = tree, .step = mean, .rank = WHOLE_VIEW};
    return mean ? 0 : -1;
}

/* The checkpoint of a mean. No lock of one step is held while another is looked at. */

/* The step may have been closed only to make room, and its files then tell. */
static bool shows_step(const struct subtree *input, struct step *step)
{
    struct checkpoint *checkpoint = input->checkpoint;
    lock_take(&step->lock);
    bool is_open = step->checkpoint == checkpoint;
    lock_release(&step->lock);
    const struct model *version = overlay_model(checkpoint->overlay);
    bool same = version == input->version && (is_open || index_is_current(checkpoint->index));
    model_drop(version);
    return same;
}

static bool is_current(const struct checkpoint *known, const step_vector *members)
{
    bool current = known && known->inputs.count == members->count;
    for (size_t i = 0; current && i < members->count; i++)
        current = known->inputs.at[i].step == members->at[i] && shows_step(known->inputs.at[i].subtree, members->at[i]);
    return current;
}

static struct checkpoint *make_mean(struct tree *tree, const step_vector *members, struct error *err)
{
    VEC(struct subtree *) roots = {0};
    for (struct checkpoint *each; roots.count < members->count; checkpoint_drop(each)) {
        if (!(each = step_checkpoint(tree, members->at[roots.count], err)))
            break;
        vec_push(&roots, checkpoint_root(each));
    }
    struct checkpoint *made = roots.count < members->count
                                  ? NULL
                                  : merge_subtrees(&(struct merge_plan){.inputs = roots.at, .count = roots.count}, err);
    for (size_t i = 0; made && i < members->count; i++)
        made->inputs.at[i].step = members->at[i];
    vec_each (root, &roots)
        subtree_drop(*root);
    vec_free(&roots);
    return made;
}

/* Puts `made` in the place of `known`. If another thread has done so first, its mean counts, so that all agree. */
static struct checkpoint *replace(struct step *mean, const struct checkpoint *known, struct checkpoint *made)
{
    lock_take(&mean->lock);
    bool has_lost = mean->checkpoint && mean->checkpoint != known;
    struct checkpoint *unwanted = has_lost ? made : mean->checkpoint;
    mean->checkpoint = has_lost ? mean->checkpoint : made;
    mean->used_ns = monotonic_ns(); /* Its own steps were opened since it was asked for, and should go first. */
    struct checkpoint *held = mean->checkpoint ? checkpoint_hold(mean->checkpoint) : NULL;
    lock_release(&mean->lock);
    checkpoint_close(unwanted);
    return held;
}

struct checkpoint *mean_checkpoint(struct tree *tree, struct step *mean, bool *is_new, struct error *err)
{
    step_vector members = {0};
    lock_take(&mean->lock);
    for (size_t i = 0; i < mean->member_count; i++)
        vec_push(&members, mean->members[i]);
    struct checkpoint *known = mean->checkpoint ? checkpoint_hold(mean->checkpoint) : NULL, *checkpoint = known;
    mean->used_ns = monotonic_ns();
    lock_release(&mean->lock);
    vec_each (member, &members) /* This closes a step that has been saved again. */
        step_child(tree, mean->run, text_last((*member)->path, '/'));
    *is_new = !is_current(known, &members);
    if (*is_new) {
        checkpoint = replace(mean, known, make_mean(tree, &members, err));
        checkpoint_drop(known);
    }
    vec_free(&members);
    return checkpoint;
}

/* Opens a checkpoint with the caller's options. */
#include <float.h>

#include "base/checked.h"
#include "base/nearest.h"
#include "library/handles.h"
#include "model/edit.h"
#include "tree/glob_set.h"

static struct ckptfs_checkpoint *owner_of(struct settings *settings)
{
    return (struct ckptfs_checkpoint *)((char *)settings - offsetof(struct ckptfs_checkpoint, settings));
}

static int parse_prime(struct settings *settings, const char *value, struct error *err)
{
    (void)value, (void)err;
    owner_of(settings)->primes = true;
    return 0;
}

static int parse_step(struct settings *settings, const char *value, struct error *err)
{
    int64_t *step = &owner_of(settings)->step;
    settings->overlay.step = step;
    return text_to_count(value, step) && *step <= (int64_t)1 << DBL_MANT_DIG
               ? 0
               : fail(err, EINVAL, "--step %s: must be a count, from 0 up", value);
}

/* The library takes these besides the reading options. */
static const struct reading_option OWN_OPTIONS[] = {
    {.name = "--inexact", .field = offsetof(struct settings, overlay.inexact)},
    {.name = "--prime", .parse = parse_prime},
    {.name = "--step", .value = "N", .parse = parse_step},
};

static int apply_option(struct settings *settings, const char *word, struct error *err)
{
    const char *equals = strchr(word, '=');
    struct nearest nearest = {.word = arena_strndup(&settings->arena, word, strcspn(word, "="))};
    for (size_t i = 0; i < READING_OPTION_COUNT + COUNT_OF(OWN_OPTIONS); i++) {
        const struct reading_option *option =
            i < READING_OPTION_COUNT ? &READING_OPTIONS[i] : &OWN_OPTIONS[i - READING_OPTION_COUNT];
        const char *name = text_after(option->name, "--");
        nearest_consider(&nearest, name);
        if (!text_is(name, nearest.word))
            continue;
        if (option->value && !equals)
            return fail(err, EINVAL, "the option %s needs a value, as in %s=%s", name, name, option->value);
        if (!option->value && equals)
            return fail(err, EINVAL, "the option %s takes no value", name);
        return settings_apply(settings, option, equals ? equals + 1 : NULL, err);
    }
    if (nearest.best)
        return fail(err, EINVAL, "there is no option '%s'; the nearest is '%s'", nearest.word, nearest.best);
    return fail(err, EINVAL, "there is no option '%s'; `ckptfs info --help` lists those of every command",
                nearest.word);
}

static int prime_param(struct editor *editor, const struct node *root, const char *fqn, const struct asking *asking,
                       struct error *err)
{
    const struct model *model = node_model(root);
    const struct param *param = model_param(model, fqn);
    initial_states plan = {0};
    int rc = plan_missing(model, param, asking, &plan, err);
    vec_each (state, &plan) {
        if (rc == 0 && state->inexact && !root->tree->settings->overlay.inexact)
            rc = fail(err, EINVAL, "optim/%s/%s: %s; pass --inexact to prime it all the same", fqn, state->name,
                      state->inexact);
        if (state->caveat)
            node_note(root, NULL, state->caveat);
    }
    struct edit edit = {.kind = EDIT_PRIME, .priming = {.number = param->number, .plan = &plan}};
    if (rc == 0 && plan.count)
        rc = editor_apply(editor, &edit, err);
    vec_free(&plan);
    return rc;
}

/* Moves the root to a version with the states that `ckptfs prime` would add. That version is in memory only. */
static int prime(struct node *root, struct error *err)
{
    const struct model *model = node_model(root);
    if (!model_shows_optimizer(model))
        return fail(err, EINVAL,
                    "%s: has no optimizer whose states could be missing; `ckptfs prime --optimizer NAME --all` makes "
                    "one",
                    model->from->path);
    struct glob_set everything = {0};
    struct asking asking = {.witnesses = &(struct iter_witnesses){0}};
    struct editor *editor = editor_begin(model, NULL);
    strings fqns = {0};
    int rc = select_for_priming(&everything, model, false, &fqns, err);
    if (rc < 0 && !model->groups.count) /* Nothing shows that a state is missing. */
        rc = 0;
    for (size_t i = 0; rc == 0 && i < fqns.count; i++)
        rc = prime_param(editor, root, fqns.at[i], &asking, err);
    const struct model *primed = editor_end(editor, 0);
    struct subtree *saved = root->subtree;
    root->subtree = checkpoint_root_at(saved->checkpoint, primed);
    subtree_drop(saved);
    model_drop(primed);
    vec_free(&fqns);
    glob_set_free(&everything);
    return rc;
}

static int open_top(struct ckptfs_checkpoint *checkpoint, const char *path, const char *view, struct error *err)
{
    struct node root = {0};
    int rc = tree_resolve(checkpoint->tree, "", 0, &root, err) < 0 ? -1 : node_enter(&root, err);
    if (rc == 0 && !root.subtree)
        rc = tree_refuse_run(checkpoint->tree, path, err);
    else if (rc == 0 && checkpoint->primes)
        rc = prime(&root, err);
    if (rc == 0 && (!view || !*view)) {
        checkpoint->top = node_copy(&root);
    } else if (rc == 0 && node_view(&root, view, &checkpoint->top, err) < 0) {
        rc = fail_in(err, "view %s", view);
        err->code = err->code == ENOENT ? EINVAL : err->code; /* In a mount, a bad spec is an absent folder. */
    }
    node_release(&root);
    return rc;
}

static int open_checkpoint(void *context, struct error *err)
{
    struct request *request = context;
    struct ckptfs_checkpoint *checkpoint = xcalloc(1, sizeof *checkpoint);
    struct settings *settings = &checkpoint->settings;
    int rc = 0;
    checkpoint->references = 1;
    settings->overlay.keeps_values = true;
    for (const char *const *word = request->words; rc == 0 && word && *word; word++)
        rc = apply_option(settings, *word, err);
    const char *path = rc < 0 ? NULL : run_follow_latest(request->path, &settings->arena, err);
    if (!path || settings_complete(settings, err) < 0 || !(checkpoint->tree = tree_open(path, settings, err)) ||
        open_top(checkpoint, path, request->view, err) < 0) {
        handle_drop(checkpoint);
        return -1;
    }
    checkpoint->dcp_options = settings->exports;
    checkpoint->dcp_options.whole_chunks = true;
    checkpoint->dcp_options.torch_states = true;
    request->result = checkpoint;
    return 0;
}

struct ckptfs_checkpoint *ckptfs_open(const char *path, const char *view, const char *const *options,
                                      struct ckptfs_error *error)
{
    return library_request(open_checkpoint, (struct request){.path = path, .view = view, .words = options}, error);
}

struct ckptfs_checkpoint *handle_hold(struct ckptfs_checkpoint *checkpoint)
{
    checkpoint->references++;
    return checkpoint;
}

void handle_drop(struct ckptfs_checkpoint *checkpoint)
{
    if (--checkpoint->references > 0)
        return;
    export_free(checkpoint->dcp);
    node_release(&checkpoint->top);
    tree_free(checkpoint->tree);
    settings_free(&checkpoint->settings);
    free(checkpoint);
}

static int close_checkpoint(void *checkpoint, struct error *err)
{
    (void)err;
    handle_drop(checkpoint);
    return 0;
}

void ckptfs_close(struct ckptfs_checkpoint *checkpoint)
{
    if (checkpoint)
        library_call(close_checkpoint, checkpoint, NULL);
}

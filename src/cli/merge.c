#include <math.h>

#include "base/checked.h"
#include "cli/cli.h"
#include "tree/merged.h"

static const char IF_NOT_FINITE[] = "`ckptfs check` finds where, and --inexact writes it all the same";

struct inputs {
    VEC(struct tree *) trees;
    VEC(struct node) roots;
};

static int check_options(struct invocation *call, struct error *err)
{
    const struct merge_request *merge = &call->merge;
    const struct target *target = call->settings.exports.target;
    size_t count = call->operands.count;
    if (!call->out)
        return fail(err, EINVAL, "merge needs -o OUT; see `ckptfs merge --help`");
    if (merge->weights && merge->ema != 0)
        return fail(err, EINVAL, "--weights and --ema both give the weights; use one of them");
    if (merge->lora && (count > 1 || merge->last || merge->weights || merge->ema != 0))
        return fail(err, EINVAL, "--lora takes one BASE, and no option of a mean; merge in two commands");
    if (merge->lora_config && !merge->lora)
        return fail(err, EINVAL, "--lora-config is for --lora ADAPTER");
    if (merge->last && count > 1)
        return fail(err, EINVAL, "--last takes one RUN, and not a list of checkpoints");
    if (!merge->last && !merge->lora && count < 2)
        return fail(err, EINVAL, "merge needs two checkpoints or more, or a RUN with --last N, or --lora ADAPTER");
    if ((target && !text_is(target->name, "hf")) || (call->settings.like && !merge->path))
        return fail(
            err, EINVAL,
            "a merge has no optimizer, so it is written as --to hf; --path picks another export of its weights");
    for (target = TARGETS; !call->settings.like && target < TARGETS + TARGET_COUNT; target++)
        if (text_is(target->name, "hf"))
            call->settings.exports.target = target;
    return 0;
}

/* A shell expands step-* to step-10 step-8 step-9, and the shares go by place. */
static int check_order(const struct invocation *call, struct error *err)
{
    const char *const *early = NULL;
    for (size_t i = 1; i < call->operands.count; i++) {
        const char *const *path = &call->operands.at[i];
        if (!run_names_alike(path[-1], *path) || strcmp(path[-1], *path) >= 0)
            return 0;
        early = text_compare_natural(path[-1], *path) > 0 ? path : early;
    }
    if (early && call->merge.ema != 0)
        return fail(err, EINVAL,
                    "--ema takes the oldest checkpoint first, but %s comes after %s, as a shell sorts them; give the "
                    "run with --last N, or list them in order",
                    *early, early[-1]);
    if (early && call->merge.weights)
        say("%s comes after %s, as a shell sorts them, and --weights goes by that order", *early, early[-1]);
    return 0;
}

/* With --ema, each checkpoint counts that much of the next. */
static int find_weights(struct invocation *call, double *weights, size_t count, struct error *err)
{
    const char *given = call->merge.weights;
    size_t found = 0;
    double total = 0;
    for (size_t i = 0; i < count; i++)
        weights[i] = call->merge.ema != 0 ? pow(call->merge.ema, (double)(count - 1 - i)) : 1;
    for (char *rest = arena_strdup(&call->arena, given), *word, *end; (word = strsep(&rest, ",")); found++) {
        double weight = strtod(word, &end);
        if (end == word || end[strspn(end, " \t\r\n")] || !(fabs(weight) <= 1e30))
            return fail(err, EINVAL, "--weights %s: must be numbers between commas, such as 1,2,5", given);
        total += weight;
        weights[min_u64(found, count - 1)] = weight;
    }
    if (given && found != count)
        return fail(err, EINVAL, "--weights %s: has %zu weights for %zu checkpoints", given, found, count);
    return given && total < 1e-30 ? fail(err, EINVAL, "--weights %s: must add up to more than 0", given) : 0;
}

/* The terms of --as that decide which weights meet act on each input. The others act on the merge, so that a cast
 * rounds only once. Returns the first kind, or NULL, and leaves the second in the call. */
static const char *split_spec(struct invocation *call)
{
    static const char *const of_base[] = {"rename=*", "arch=*", NULL};
    static const char *const of_mean[] = {"rename=*", "arch=*", "only=*", "skip=*", "weights=*", NULL};
    const char *specs[2] = {0};
    char *terms = arena_format(&call->arena, "%s%s%s", call->as ? call->as : "", call->dtype ? ",dtype=" : "",
                               call->dtype ? call->dtype : "");
    for (const char *term; (term = strsep(&terms, ","));) {
        const char **spec = &specs[text_matches_any(term, call->merge.lora ? of_base : of_mean)];
        if (*term)
            *spec = *spec ? arena_format(&call->arena, "%s,%s", *spec, term) : term;
    }
    call->as = specs[0];
    /* Picking some weights should not cost them their masters. */
    bool drops_masters = specs[1] && strstr(specs[1], "only=") && !strstr(specs[1], "weights=");
    return drops_masters ? arena_format(&call->arena, "weights=master,%s", specs[1]) : specs[1];
}

static int enter_view(struct node *root, const char *spec, struct error *err)
{
    struct node view;
    if (!spec)
        return 0;
    if (node_view(root, spec, &view, err) < 0)
        return fail_in(err, "--as %s", spec);
    node_release(root);
    *root = view;
    return 0;
}

static int add_step(struct inputs *inputs, struct tree *tree, struct step *step, const char *spec, struct error *err)
{
    struct node root = {.type = NODE_FOLDER, .kind = KIND_STEP, .tree = tree, .step = step, .rank = WHOLE_VIEW};
    int rc = node_enter(&root, err) < 0 ? -1 : enter_view(&root, spec, err);
    vec_push(&inputs->roots, root);
    return rc;
}

static int add_last_steps(struct invocation *call, struct inputs *inputs, struct tree *tree, const char *spec,
                          struct error *err)
{
    struct step *run = tree->top->is_run ? tree->top : tree->saves;
    step_vector steps = {0};
    if (!run)
        return fail(err, EINVAL, "%s: is one checkpoint; --last takes the folder that holds a run's checkpoints",
                    call->operands.at[0]);
    int rc = steps_last(tree, run, call->merge.last, &steps, err);
    for (size_t i = 0; rc == 0 && i < steps.count; i++)
        rc = add_step(inputs, tree, steps.at[i], spec, err);
    vec_free(&steps);
    return rc;
}

static int add_path(struct invocation *call, struct inputs *inputs, const char *path, const char *spec,
                    struct error *err)
{
    path = call->merge.last ? path : run_follow_latest(path, &call->arena, err);
    struct tree *tree = path ? open_tree(call, path, err) : NULL;
    if (!tree)
        return -1;
    vec_push(&inputs->trees, tree);
    if (call->merge.last)
        return add_last_steps(call, inputs, tree, spec, err);
    return tree->top->is_run ? tree_refuse_run(tree, path, err) : add_step(inputs, tree, tree->top, spec, err);
}

static int open_inputs(struct invocation *call, struct inputs *inputs, struct error *err)
{
    const char *spec = split_spec(call);
    bool all_have_notes = true; /* A term may be meant for only some of the inputs. */
    vec_each (path, &call->operands)
        if (add_path(call, inputs, *path, spec, err) < 0)
            return -1;
    vec_each (root, &inputs->roots)
        all_have_notes &= problems_count(&root->subtree->view->notes) > 0;
    if (all_have_notes)
        say_view_notes(inputs->roots.at);
    if (call->merge.lora && add_path(call, inputs, call->merge.lora, NULL, err) < 0)
        return -1;
    vec_each (root, &inputs->roots)
        say_overlay(node_model(root));
    return 0;
}

static int print_shares(const struct inputs *inputs, const double *weights, struct error *err)
{
    struct buffer text = {0};
    double total = 0;
    for (size_t i = 0; i < inputs->roots.count; i++)
        total += weights[i];
    for (size_t i = 0; i < inputs->roots.count; i++) {
        buffer_printf(&text, "%s %.6f * ", i ? "     +" : "mean =", weights[i] / total);
        json_write_string(&text, inputs->roots.at[i].step->path);
        buffer_char(&text, '\n');
    }
    return print(&text, err);
}

static int merge(struct invocation *call, const struct inputs *inputs, struct node *root, struct error *err)
{
    size_t count = inputs->roots.count;
    struct subtree **subtrees = arena_alloc(&call->arena, count, sizeof *subtrees);
    double *weights = arena_alloc(&call->arena, count, sizeof *weights);
    /* NaN is found as OUT is written, which spares a second reading of all the inputs. */
    bool checks = !call->merge.path && !call->dry_run && !call->settings.overlay.inexact;
    struct merge_plan plan = {.inputs = subtrees,
                              .weights = weights,
                              .count = count,
                              .is_lora = call->merge.lora,
                              .if_not_finite = checks ? IF_NOT_FINITE : NULL,
                              .adapter_config = call->merge.lora_config};
    for (size_t i = 0; i < count; i++)
        subtrees[i] = inputs->roots.at[i].subtree;
    if (find_weights(call, weights, count, err) < 0 ||
        node_merge(&inputs->roots.at[plan.is_lora ? 0 : count - 1], &plan, root, err) < 0 ||
        enter_view(root, call->as, err) < 0)
        return -1;
    say_problems(root, 0);
    say_view_notes(root);
    return plan.is_lora ? 0 : print_shares(inputs, weights, err);
}

static int write_path(struct invocation *call, const struct node *root, struct error *err)
{
    struct node node;
    size_t known = problems_count(node_model(root)->from->problems);
    if (node_resolve_typed(root, call->merge.path, &node, err) < 0)
        return -1;
    int rc = call->dry_run ? 0 : copy_out(call, &node, call->merge.path, call->out, err);
    node_release(&node);
    if (rc >= 0)
        say_problems(root, known);
    return rc < 0 ? -1 : 0;
}

static int run(struct invocation *call, struct error *err)
{
    struct inputs inputs = {0};
    struct node root = {0};
    int rc = -1;
    if (check_options(call, err) == 0 && check_order(call, err) == 0 && open_inputs(call, &inputs, err) == 0 &&
        merge(call, &inputs, &root, err) == 0)
        rc = call->merge.path ? write_path(call, &root, err) : convert_root(call, &root, "the merge", call->out, err);
    node_release(&root);
    vec_each (input, &inputs.roots)
        node_release(input);
    vec_each (tree, &inputs.trees)
        tree_free(*tree);
    vec_free(&inputs.roots);
    vec_free(&inputs.trees);
    return rc;
}

const struct command COMMAND_MERGE = {
    "merge",
    "CKPT... -o OUT",
    1,
    SIZE_MAX,
    TAKES_MERGE | TAKES_EXPORT | TAKES_VIEW,
    run,
    "average checkpoints, or fold a LoRA adapter into its base",
    "Writes the weighted mean of the checkpoints, or of the last N of a run, as `convert --to hf` would write one.\n"
    "They may differ in format and world size. Masters are used where there are any, and the sum is rounded once.\n"
    "With --lora, CKPT is the base model, and OUT is what PEFT's merge_and_unload() gives.",
    "ckptfs merge run --last 3 -o averaged --dtype bfloat16",
};

#include <signal.h>

#include "base/checked.h"
#include "cli/cli.h"
#include "tree/copy.h"

static struct meter meter; /* the signal handler needs it */

static void cancel(int signal_number)
{
    (void)signal_number;
    meter.progress.cancelled = true;
}

static int parse_part(const char *text, struct copy_options *options, struct error *err)
{
    /* torchrun's come first, since it often runs inside a Slurm job. */
    static const char *const launchers[][2] = {{"RANK", "WORLD_SIZE"}, {"SLURM_PROCID", "SLURM_NTASKS"}};
    int64_t numbers[2] = {0};
    bool found = text_scan(text, "#/#", numbers);
    for (size_t i = 0; !found && text_is(text, "auto") && i < COUNT_OF(launchers); i++)
        found =
            text_to_count(getenv(launchers[i][0]), &numbers[0]) && text_to_count(getenv(launchers[i][1]), &numbers[1]);
    if (!found && text_is(text, "auto"))
        return fail(err, EINVAL,
                    "--part auto: neither RANK and WORLD_SIZE nor SLURM_PROCID and SLURM_NTASKS are set; run it under "
                    "torchrun or srun, or give I/N");
    if (!found || numbers[0] >= numbers[1] || numbers[1] > MAX_RANKS)
        return fail(err, EINVAL, "--part %s: must be I/N, with I from 0 to N-1, or auto", text);
    options->part = numbers[0];
    options->parts = numbers[1];
    return 0;
}

int copy_out(struct invocation *call, struct node *node, const char *path, const char *out, struct error *err)
{
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    struct copy_options options = {.link = call->link, .progress = &meter.progress};
    if (call->part && parse_part(call->part, &options, err) < 0)
        return -1;
    meter_start(&meter, call->command == &COMMAND_CONVERT ? "converting"
                        : call->command == &COMMAND_MERGE ? "merging"
                                                          : "exporting");
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        sigaction(signals[i], &(struct sigaction){.sa_handler = cancel, .sa_flags = SA_RESTART | (int)SA_RESETHAND},
                  NULL);
    int rc = tree_copy(node, path, out, &options, err);
    meter_stop(&meter);
    if (rc == 0)
        say("part %lld of %lld is written; %s appears when all are", (long long)options.part, (long long)options.parts,
            out);
    if (rc == 0 && tree_copy_attempts(out) > 1)
        say("other parts for %s were written from another checkpoint, PATH, N or overlay state, and will not complete "
            "this one; run every part alike, and remove the hidden folders .*.tmp.ckptfs-* that are left over",
            out);
    return rc;
}

/* Of a split export, only the first part says what the export lacks. */
static int copy(struct invocation *call, struct node *node, bool is_first, struct error *err)
{
    if (node_enter(node, err) < 0)
        return -1;
    struct node source = node_copy(node);
    size_t known = source.subtree ? problems_count(node_model(&source)->from->problems) : 0;
    int rc = copy_out(call, node, call->operands.at[1], call->operands.at[2], err);
    if (rc >= 0 && source.subtree && is_first) {
        say_problems(&source, known);
        say_view_notes(&source);
        say_overlay(node_model(&source));
    }
    node_release(&source);
    return rc < 0 ? -1 : 0;
}

static int run(struct invocation *call, struct error *err)
{
    struct copy_options options = {0};
    struct tree *tree =
        call->part && parse_part(call->part, &options, err) < 0 ? NULL : open_tree_for(call, call->operands.at[1], err);
    struct node node = {0};
    int rc = !tree || open_path(call, tree, call->operands.at[1], &node, err) < 0
                 ? -1
                 : copy(call, &node, options.part == 0, err);
    node_release(&node);
    tree_free(tree);
    return rc;
}

const struct command COMMAND_EXPORT = {
    "export",
    "CKPT PATH OUT",
    3,
    3,
    TAKES_EXPORT,
    run,
    "write any file or folder of the tree to disk",
    "Writes what a mount of CKPT would have at PATH to OUT, which must not exist yet.\n"
    "OUT appears only when it is whole. PATH is usually under export/ or views/<spec>/export/.",
    "ckptfs export run/step-1000 views/dtype=bfloat16/export/model.safetensors model.safetensors",
};

#include "cli/cli.h"

struct filter {
    struct selection selection;
    bool missing;
};

static bool is_wanted(const void *context, const struct slot *slot)
{
    const struct filter *filter = context;
    return selection_has(&filter->selection, slot->path) &&
           (!filter->missing || slot->member->entry->origin == ORIGIN_MISSING);
}

static void say_unlistable(const struct snapshot *snapshot)
{
    const char *first = NULL;
    size_t count = 0;
    vec_each (parameter, &snapshot->parameters)
        if ((*parameter)->trouble && count++ == 0)
            first = (*parameter)->trouble;
    if (count)
        say("the missing states of %zu parameters cannot be listed: %s", count, first);
    else if (!snapshot->parameters.count)
        say("no optimizer was saved; `ckptfs prime --optimizer NAME --all` makes one");
}

static int run(struct invocation *call, struct error *err)
{
    struct opened opened;
    struct filter filter = {.missing = call->missing};
    if (open_checkpoint(call, call->operands.at[0], &opened, err) < 0)
        return -1;
    selection_make(call, 1, &filter.selection);
    int rc = selection_check(call, 1, opened.scene->moment, NULL, err);
    if (rc == 0) {
        struct table table;
        scene_index(opened.scene, &table, is_wanted, &filter);
        rc = print_table(call, &table, err);
    }
    if (rc == 0 && call->missing)
        say_unlistable(opened.scene->moment);
    close_checkpoint(&opened);
    return rc;
}

const struct command COMMAND_LS = {
    "ls",
    "CKPT [GLOB...]",
    1,
    SIZE_MAX,
    TAKES_JSON | TAKES_LS,
    run,
    "list the tensors",
    "Prints the rows of index.tsv whose path matches a GLOB, in which * also crosses /.",
    "ckptfs ls run/step-1000 'optim/*/exp_avg'",
};

#include "base/checked.h"
#include "cli/cli.h"
#include "overlay/edits.h"

static const struct column COLUMNS[] = {{"edit"}, {"path"}, {"change"}};

static int print_plan(struct invocation *call, const struct edit_plan *plan, struct error *err)
{
    struct table table = {.columns = COLUMNS, .width = COUNT_OF(COLUMNS)};
    vec_each (change, &plan->changes) {
        const char *name = text_after(change->request->option, "--"); /* A table would escape a leading dash. */
        table_text(&table, arena_format(&table.arena, "%s %s", name, change->request->argument), "");
        table_text(&table, change->path, "");
        table_text(&table, change->text, "");
    }
    int rc = print_table(call, &table, err);
    vec_each (note, &plan->notes)
        say("%s", *note);
    if (call->dry_run)
        say("nothing was stored, since this is a dry run");
    return rc;
}

static int edit(struct invocation *call, struct overlay *overlay, struct error *err)
{
    const struct model *model = overlay_model(overlay);
    struct edit_plan plan = {.hf_assets = call->settings.exports.hf_assets, .inexact = call->settings.overlay.inexact};
    int rc = edit_plan_make(&plan, model, &call->edits, err);
    if (rc < 0 && call->edits.count > 1)
        error_append(err, ". None of the edits was stored");
    if (rc == 0 && !call->dry_run && plan.surgeries.count) {
        rc = edits_store(overlay, model, plan.surgeries.at, plan.surgeries.count, err);
        if (rc == 0)
            mount_await_lookups(model->from->path);
    }
    rc = rc < 0 ? rc : print_plan(call, &plan, err);
    edit_plan_free(&plan);
    model_drop(model);
    return rc;
}

static int run(struct invocation *call, struct error *err)
{
    enum { MOST_TRIES = 20 };
    struct opened opened;
    if (!call->edits.count)
        return fail(err, EINVAL, "edit needs an option that says what to change; see `ckptfs edit --help`");
    if (call->settings.overlay.ignored)
        return fail(err, EINVAL, "edit changes the overlay, so it cannot be given --no-overlay");
    if (open_checkpoint(call, call->operands.at[0], &opened, err) < 0)
        return -1;
    struct overlay *overlay = opened.root.subtree->checkpoint->overlay;
    int rc, tries = 0;
    overlay_keep_values(overlay);
    do /* The edits are planned outside any lock, and so again if another process has come between. */
        rc = edit(call, overlay, err);
    while (rc < 0 && err->code == EAGAIN && ++tries < MOST_TRIES);
    overlay_release_values(overlay);
    close_checkpoint(&opened);
    return rc;
}

const struct command COMMAND_EDIT = {
    "edit",
    "CKPT",
    1,
    1,
    TAKES_JSON | TAKES_EDIT,
    run,
    "resize, drop, rename, tie or set parameters, with their states",
    "Applies its options in order, all or none, and lists what they change. Each moves the weight, its master, its "
    "ties,\n"
    "its states, the groups and config.json together. The edits are kept in the overlay, and show in every view and "
    "in\n"
    "`ckptfs convert`. CKPT itself is not changed. `ckptfs status` lists them, and `ckptfs revert` undoes them.",
    "ckptfs edit run/checkpoint-9000 --resize model.embed_tokens.weight:0=32064 --drop-layer 30 --lr-scale 0.5",
};

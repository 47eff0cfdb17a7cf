#include "cli/cli.h"
#include "overlay/change.h"
#include "overlay/edits.h"
#include "store/disk.h"

/* It does not open the checkpoint, so that it is the way out when the overlay no longer fits. */
static int revert_all(struct invocation *call, struct error *err)
{
    struct place place;
    overlay_records records = {0};
    bool had_edits = false;
    int rc = find_place(call, &place, err);
    if (rc == 0)
        overlay_list(&place, &call->arena, &records, &(struct error){0}); /* A damaged overlay can be dropped too. */
    vec_each (record, &records)
        had_edits |= text_is(record->kind, "edit");
    rc = rc < 0 ? rc : overlay_discard(&place, err);
    if (rc > 0 && had_edits) {
        char *path = path_resolve(call->operands.at[0]);
        mount_await_lookups(path);
        free(path);
    }
    vec_free(&records);
    place_free(&place);
    return rc;
}

/* Returns how many changes it dropped. */
static int revert_selected(const struct glob_set *globs, const struct opened *opened, struct error *err)
{
    struct overlay *overlay = opened->root.subtree->checkpoint->overlay;
    bool of_groups = glob_set_has(globs, "param_groups.json");
    if (!of_groups && glob_set_check(globs, opened->model, NULL, err) < 0)
        return -1;
    entry_list tensors = {0};
    strings paths = {0};
    select_tensors(globs, opened->model, &tensors);
    const struct entry *edited = NULL;
    vec_each (entry, &tensors) {
        if ((*entry)->change_path)
            vec_push(&paths, (*entry)->path);
        else if ((*entry)->changed_ns && !edited)
            edited = *entry;
    }
    if (edited && !paths.count) /* The overlay refuses this, and says why. */
        vec_push(&paths, edited->path);
    else if (edited)
        say("what an edit has made or rests on stays, such as %s; `ckptfs revert --last` undoes the last edit",
            edited->path);
    int count = paths.count ? change_revert(overlay, &paths, err) : 0;
    vec_free(&tensors);
    vec_free(&paths);
    if (count < 0 || !of_groups || !opened->model->groups_replaced)
        return count;
    return change_groups(overlay, NULL, err) < 0 ? -1 : count + 1;
}

static int revert_some(struct invocation *call, struct error *err)
{
    struct opened opened;
    if (open_checkpoint(call, call->operands.at[0], &opened, err) < 0)
        return -1;
    int count = call->last ? edits_undo_last(opened.root.subtree->checkpoint->overlay, err)
                           : revert_selected(select_operands(call, 1), &opened, err);
    if (count > 0 && call->last)
        mount_await_lookups(opened.model->from->path);
    close_checkpoint(&opened);
    return count;
}

static int run(struct invocation *call, struct error *err)
{
    if (call->settings.overlay.ignored)
        return fail(err, EINVAL, "revert changes the overlay, so it cannot be given --no-overlay");
    if (call->last && call->operands.count > 1)
        return fail(err, EINVAL, "--last undoes a whole `ckptfs edit`, and so takes no GLOB");
    int count = call->operands.count == 1 && !call->last ? revert_all(call, err) : revert_some(call, err);
    if (count < 0)
        return -1;
    struct buffer text = {0};
    buffer_printf(&text, "dropped %d change%s\n", count, count == 1 ? "" : "s");
    return print(&text, err);
}

const struct command COMMAND_REVERT = {
    "revert",
    "CKPT [GLOB...]",
    1,
    SIZE_MAX,
    TAKES_REVERT,
    run,
    "drop what was edited, primed or written",
    "Drops the whole overlay. With GLOBs, it drops what was primed or written at those paths (param_groups.json is "
    "one).",
    "ckptfs revert run/step-1000 'optim/aux_head.*'",
};

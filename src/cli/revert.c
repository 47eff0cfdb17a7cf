#include <unistd.h>

#include "cli/cli.h"
#include "overlay/change.h"

/* It does not open the checkpoint, so that it is the way out when the overlay no longer fits. */
static int revert_all(struct invocation *call, struct error *err)
{
    struct location location;
    struct place place = {0};
    const char *given = run_follow_latest(call->operands.at[0], &call->arena, err);
    if (!given)
        return -1;
    int rc = location_find(&location, given, err);
    char *path = location_path(&location);
    if (rc == 0 && location.is_run)
        rc = fail(err, EINVAL, "%s: is a run of checkpoints; name one of them", call->operands.at[0]);
    if (rc == 0 || (err->code == ENOENT && !location.is_run)) { /* the overlay of a deleted checkpoint can go too */
        place_find(&place, call->settings.state, path, &call->settings.naming);
        rc = rc == 0 || (place.overlay && access(place.overlay, F_OK) == 0) ? overlay_discard(&place, err) : rc;
    }
    place_free(&place);
    location_free(&location);
    free(path);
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
    vec_each (entry, &tensors)
        if ((*entry)->changed_ns)
            vec_push(&paths, (*entry)->path);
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
    int count = revert_selected(select_operands(call, 1), &opened, err);
    close_checkpoint(&opened);
    return count;
}

static int run(struct invocation *call, struct error *err)
{
    if (call->settings.overlay.ignored)
        return fail(err, EINVAL, "revert changes the overlay, so it cannot be given --no-overlay");
    int count = call->operands.count == 1 ? revert_all(call, err) : revert_some(call, err);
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
    0,
    run,
    "drop what was primed or written",
    "Drops the changes whose path matches a GLOB (param_groups.json is one), or without any the whole overlay.",
    "ckptfs revert run/step-1000 'optim/aux_head.*'",
};

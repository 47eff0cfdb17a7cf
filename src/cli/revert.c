#include <unistd.h>

#include "cli/cli.h"
#include "overlay/change.h"

/* It does not open the checkpoint, so that it is the way out when the overlay no longer fits. */
static int revert_all(struct invocation *call, struct error *err)
{
    struct location location;
    struct place place = {0};
    int rc = location_find(&location, call->operands.at[0], err);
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

static int revert_some(struct invocation *call, struct error *err)
{
    struct opened opened;
    struct selection selection;
    strings paths = {0};
    if (open_checkpoint(call, call->operands.at[0], &opened, err) < 0)
        return -1;
    const struct snapshot *snapshot = opened.scene->moment;
    struct overlay *overlay = opened.scene->checkpoint->overlay;
    selection_make(call, 1, &selection);
    vec_each (entry, &snapshot->entries)
        if ((*entry)->changed_ns && selection_has(&selection, (*entry)->path))
            vec_push(&paths, (*entry)->is_master ? path_of_state(&call->arena, (*entry)->fqn, MASTER) : (*entry)->path);
    bool groups = selection_has(&selection, "param_groups.json");
    int rc = groups ? 0 : selection_check(call, 1, snapshot, NULL, err);
    if (rc == 0 && paths.count)
        rc = change_revert(overlay, &paths, err);
    if (rc == 0 && groups && snapshot->changed_ns)
        rc = change_groups(overlay, NULL, err);
    int count = (int)paths.count + (groups && snapshot->changed_ns);
    vec_free(&paths);
    close_checkpoint(&opened);
    return rc < 0 ? -1 : count;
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

#include "cli/cli.h"
#include "format/claims.h"
#include "overlay/change.h"
#include "tensor/cast.h"

static const struct column COLUMNS[] = {{"path"}, {"dtype"}, {"shape", COLUMN_LIST}, {"value"}};

static void add_row(void *context, const char *path, const struct initial_state *state)
{
    struct table *table = context;
    double value;
    cast_to_doubles(&value, state->value, dtype_part(state->dtype), 1);
    table_text(table, path, "");
    table_text(table, dtype_name(state->dtype), "");
    table_text(table, shape_text(&state->shape).text, "");
    table_text(table, state->is_master ? "weight" : arena_format(&table->arena, "%.7g", value), "");
}

static bool could_be_trained(const struct entry *weight)
{
    return weight->role == ROLE_MODEL && !weight->tied_to && !name_is_rank_local(weight->fqn) &&
           cast_is_target(dtype_part(weight->tensor->dtype));
}

/* A glob may name a parameter by its weight, its folder, or one of its states. */
static bool is_selected(const struct selection *selection, const struct snapshot *snapshot, const char *fqn,
                        struct arena *arena)
{
    const char *folder = path_of_state(arena, fqn, NULL);
    if (selection_has(selection, folder) || selection_has(selection, arena_format(arena, "%s/", folder)) ||
        selection_has(selection, path_of_weight(arena, fqn)))
        return true;
    const struct parameter *parameter = map_get(&snapshot->by_fqn, fqn);
    for (size_t i = 0; parameter && i < parameter->missing.count; i++)
        if (selection_has(selection, parameter->missing.at[i]->path))
            return true;
    return false;
}

static int choose(struct invocation *call, const struct snapshot *snapshot, strings *fqns, struct error *err)
{
    struct selection selection;
    selection_make(call, 1, &selection);
    bool has_groups = json_array_size(json_object_get(snapshot->catalog->facts, "groups")) > 0,
         has_globs = selection.globs.count > 0, lacks_any = false;
    vec_each (parameter, &snapshot->parameters) {
        lacks_any |= (*parameter)->missing.count > 0;
        if (is_selected(&selection, snapshot, (*parameter)->fqn, &call->arena))
            vec_push(fqns, (*parameter)->fqn);
    }
    /* Where groups say what is trained, a weight outside them is primed only if it is asked for by its very name. */
    vec_each (each, &snapshot->entries) {
        const struct entry *entry = *each;
        if (!could_be_trained(entry) || map_get(&snapshot->by_fqn, entry->fqn))
            continue;
        bool by_name = false;
        vec_each (glob, &selection.globs)
            by_name |= text_is(*glob, entry->path) || text_is(*glob, path_of_state(&call->arena, entry->fqn, NULL));
        if (by_name ||
            (!has_groups && (has_globs || call->all) && is_selected(&selection, snapshot, entry->fqn, &call->arena)))
            vec_push(fqns, entry->fqn);
    }
    if (!has_globs && !call->all && !json_array_size(snapshot->groups) && !lacks_any)
        return fail(err, EINVAL,
                    "the checkpoint has no groups, and its buffers and ties are not marked; say which parameters are "
                    "trained with GLOBs, or pass --all");
    return has_globs && !fqns->count
               ? fail(err, ENOENT, "%s: matches no parameter; give paths such as 'model/layers.*' or optim/<fqn>",
                      call->operands.at[1])
               : 0;
}

static void warn_of_new_group(const struct invocation *call, const struct snapshot *snapshot)
{
    json_t *defaults = optimizer_defaults(snapshot->chosen), *value;
    const char *key;
    if (!call->group_options)
        say("the new group has torch's default options, and loading it replaces the trainer's own; give yours with "
            "--set lr=..., or edit param_groups.json");
    json_object_foreach (call->group_options, key, value)
        if (!json_object_get(defaults, key))
            say("--set %s: this optimizer has no such option, so it changes nothing unless your trainer reads it", key);
    if (call->all)
        say("--all has taken buffers, and ties that the files do not show, for parameters too; if the model has any, "
            "`ckptfs revert` and give GLOBs instead");
    json_decref(defaults);
}

static int run(struct invocation *call, struct error *err)
{
    struct opened opened;
    if (open_checkpoint(call, call->operands.at[0], &opened, err) < 0)
        return -1;
    struct table table = {COLUMNS, sizeof COLUMNS / sizeof *COLUMNS};
    struct priming priming = {
        .dry_run = call->dry_run, .options = call->group_options, .report = add_row, .context = &table};
    int rc = choose(call, opened.scene->moment, &priming.fqns, err) < 0
                 ? -1
                 : change_prime(opened.scene->checkpoint->overlay, &priming, err);
    if (rc == 0 && priming.made_group)
        warn_of_new_group(call, opened.scene->moment);
    else if (rc == 0 && !table.cells.count)
        say("no state is missing");
    rc = rc < 0 ? rc : print_table(call, &table, err);
    table_free(&table);
    vec_free(&priming.fqns);
    close_checkpoint(&opened);
    return rc;
}

const struct command COMMAND_PRIME = {
    "prime",
    "CKPT [GLOB...]",
    1,
    SIZE_MAX,
    TAKES_JSON | TAKES_PRIME,
    run,
    "make the missing optimizer states, as a fresh optimizer has them",
    "Gives each parameter that is in a group and has no state the values that its optimizer starts with, and lists "
    "them.\n"
    "They are kept in the overlay and show in every view and export. CKPT itself is not changed.",
    "ckptfs prime run/step-1000 && ckptfs export --link run/step-1000 export/dcp repaired",
};

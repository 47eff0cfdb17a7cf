#include "cli/cli.h"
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

static void warn_of_new_group(const struct invocation *call, const struct model *model)
{
    json_t *defaults = optimizer_defaults(model->chosen), *value;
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
    select_operands(call, 1);
    int rc = select_for_priming(&call->globs, opened.model, call->all, &priming.fqns, err) < 0
                 ? -1
                 : change_prime(opened.root.subtree->checkpoint->overlay, &priming, err);
    if (rc == 0 && priming.made_group)
        warn_of_new_group(call, opened.model);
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

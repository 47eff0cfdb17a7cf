#include "cli/cli.h"
#include "overlay/change.h"
#include "tensor/cast.h"

static const struct column COLUMNS[] = {{"path"}, {"dtype"}, {"shape", COLUMN_LIST}, {"value"}};

struct primed {
    struct table table;
    bool has_iter;
    const char *caveat;
};

static void add_row(void *context, const char *path, const struct initial_state *state)
{
    struct primed *report = context;
    struct table *table = &report->table;
    int digits = dtype_is_float(dtype_part(state->dtype)) ? 7 : 17;
    report->has_iter |= text_has_suffix(state->name, ".iter");
    report->caveat = state->caveat ? state->caveat : report->caveat;
    double value;
    cast_to_doubles(&value, state->value, dtype_part(state->dtype), 1);
    table_text(table, path, "");
    table_text(table, dtype_name(state->dtype), "");
    table_text(table, shape_text(&state->shape).text, "");
    table_text(table, state->is_master ? "weight" : arena_format(&table->arena, "%.*g", digits, value), "");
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

static void say_tables_passed_over(const struct model *model)
{
    struct tally tables = {0};
    model_each_param (param, model)
        if (param->weight && param->group == NONE && param_may_be_stateless(model, param) && tables.count++ == 0)
            tables.first = param->weight->path;
    if (tables.count)
        say("tables without state are left as they are (%zu, such as %s), since FBGEMM's SGD has none; to prime one, "
            "give its path and --optimizer",
            tables.count, tables.first);
}

static int run(struct invocation *call, struct error *err)
{
    struct opened opened;
    if (open_checkpoint(call, call->operands.at[0], &opened, err) < 0)
        return -1;
    struct primed report = {.table = {COLUMNS, sizeof COLUMNS / sizeof *COLUMNS}};
    struct priming priming = {
        .dry_run = call->dry_run, .options = call->group_options, .report = add_row, .context = &report};
    select_operands(call, 1);
    int rc = select_for_priming(&call->globs, opened.model, call->all, &priming.fqns, err) < 0
                 ? -1
                 : change_prime(opened.root.subtree->checkpoint->overlay, &priming, err);
    if (rc == 0 && priming.made_group)
        warn_of_new_group(call, opened.model);
    else if (rc == 0 && !report.table.cells.count)
        say("no state is missing");
    if (rc == 0 && report.caveat)
        say("%s", report.caveat);
    if (rc == 0 && call->settings.overlay.step && !report.has_iter)
        say("--step has changed nothing: it is only for a TorchRec table that lacks `iter`");
    if (rc == 0 && !call->globs.typed.count && !opened.model->chosen)
        say_tables_passed_over(opened.model);
    rc = rc < 0 ? rc : print_table(call, &report.table, err);
    table_free(&report.table);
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

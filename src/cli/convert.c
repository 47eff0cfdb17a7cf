#include "audit/measure.h"
#include "base/checked.h"
#include "cli/cli.h"
#include "export/resume.h"
#include "store/disk.h"
#include "tensor/derive.h"

static const struct column COLUMNS[] = {{"difference"}, {"name"}, {"source"}, {"template"}};

static bool is_within(const char *inner, const char *outer)
{
    char *paths[] = {path_resolve(inner), path_resolve(outer)};
    bool within = path_is_within(paths[0], paths[1]);
    free(paths[0]);
    free(paths[1]);
    return within;
}

static int check_options(struct invocation *call, struct error *err)
{
    const struct export_options *exports = &call->settings.exports;
    if (!call->settings.like == !exports->target)
        return fail(err, EINVAL, "convert needs either --like TEMPLATE or --to TARGET; see `ckptfs convert --help`");
    if (call->settings.like && (exports->world_size || call->dtype))
        return fail(err, EINVAL, "%s is for --to; with --like, the template shows it",
                    call->dtype ? "--dtype" : "--world-size");
    if (exports->megatron_args && !(exports->target && exports->target->plan == plan_megatron))
        return fail(err, EINVAL, "--megatron-args is for --to megatron");
    if (exports->world_size && exports->target->holds == HOLDS_WEIGHTS)
        return fail(err, EINVAL, "--world-size is for a run that resumes; any number of ranks loads --to hf");
    if (call->dtype && exports->target->holds != HOLDS_WEIGHTS)
        return fail(err, EINVAL, "--dtype is for --to hf; a resumed run keeps its precision");
    if (call->settings.like && is_within(call->operands.at[1], call->settings.like))
        return fail(err, EINVAL, "%s: is inside the template; name a place outside it", call->operands.at[1]);
    if (call->dtype)
        call->as = arena_format(&call->arena, "%s%sweights=master,skip=optim,dtype=%s", call->as ? call->as : "",
                                call->as ? "," : "", call->dtype);
    return 0;
}

static int print_differences(struct invocation *call, const struct report *report, struct error *err)
{
    struct table table = {.columns = COLUMNS, .width = COUNT_OF(COLUMNS)};
    vec_each (difference, &report->differences) {
        table_text(&table, difference->what, "");
        table_text(&table, difference->name, "");
        table_text(&table, difference->in_source, "");
        table_text(&table, difference->in_template, "");
    }
    if (print_table(call, &table, err) < 0)
        return -1;
    return fail(
        err, EINVAL,
        "%s and %s are not of the same model and optimizer: they differ in the %s of %s%s. Nothing was written%s",
        call->operands.at[0], call->settings.like ? call->settings.like : "the target", report->differences.at[0].what,
        report->differences.at[0].name,
        report->differences.count > 1
            ? arena_format(&call->arena, ", and in %zu more ways", report->differences.count - 1)
            : "",
        text_is(report->differences.at[0].what, "name") ? ". --as rename=FROM:TO renames weights, --as skip=GLOB drops "
                                                          "some, and --model-key picks another model of the source"
                                                        : "");
}

/* A published model is loaded by strangers, who cannot tell that it was broken before they got it. */
static int refuse_nan(const struct model *model, struct error *err)
{
    VEC(struct measurement) weights = {0};
    struct meter meter;
    int rc = 0;
    model_each_param (param, model)
        if (param->weight && dtype_is_float(param->weight->tensor->dtype) && !tensor_refuses_nan(param->weight->tensor))
            vec_push(&weights, (struct measurement){.entry = param->weight});
    meter_start(&meter, "checking");
    measure(weights.at, weights.count, &meter.progress);
    meter_stop(&meter);
    vec_each (weight, &weights) {
        if (rc == 0 && (weight->stats.nan || weight->stats.positive_inf))
            rc = fail(err, EINVAL, "%s has %s as %s; `ckptfs check` finds where, and --inexact writes it all the same",
                      weight->entry->path, weight->stats.nan ? "NaN" : "Inf", dtype_name(weight->entry->tensor->dtype));
        free(weight->failure);
    }
    vec_free(&weights);
    return rc;
}

static int check_plan(struct invocation *call, const struct export *export, const char *source, struct error *err)
{
    const struct report *report = &export->conversion->report;
    if (report->differences.count)
        return print_differences(call, report, err);
    if (export->refusal)
        return fail(err, EINVAL, "%s: cannot be converted: %s", source, export->refusal);
    return export->holds == HOLDS_WEIGHTS && !export->options->inexact ? refuse_nan(export->model, err) : 0;
}

static int print_ending(struct invocation *call, const struct export *export, const char *out, struct error *err)
{
    struct buffer text = {0};
    uint64_t bytes = 0;
    vec_each (note, &export->notes)
        say("%s %s", out, *note);
    vec_each (file, &export->files)
        bytes += export_size(export, *file);
    buffer_printf(&text, "%s %zu file%s (", call->dry_run ? "would write" : "wrote", export->files.count,
                  export->files.count == 1 ? "" : "s");
    text_size(&text, bytes);
    buffer_printf(&text, ")%s",
                  export->holds == HOLDS_ALL && export->conversion->fit.step >= 0
                      ? arena_format(&call->arena, " at step %.0f", export->conversion->fit.step)
                      : "");
    buffer_puts(&text, export->holds == HOLDS_ALL ? "\nresume with: " : "\nload with: ");
    export_describe_resume(export, out, &text);
    buffer_char(&text, '\n');
    return print(&text, err);
}

int convert_root(struct invocation *call, const struct node *root, const char *source, const char *out,
                 struct error *err)
{
    const struct export_kind *kind = export_kind_named("resume");
    const char *absence = export_absence(kind, node_model(root), &call->settings.exports);
    if (absence)
        return fail(err, EINVAL, "%s: cannot be converted: %s", source, absence);
    const struct export *export = subtree_export(root->subtree, kind);
    say_overlay(node_model(root));
    if (check_plan(call, export, source, err) < 0)
        return -1;
    const char *path =
        export->is_one_file ? arena_format(&call->arena, "export/%s", export->files.at[0]->name) : "export/resume";
    struct node node;
    if (node_resolve(root, path, RESOLVE_FOLLOW, &node, err) < 0)
        return -1;
    int rc = call->dry_run ? 1 : copy_out(call, &node, path, out, err);
    node_release(&node);
    return rc <= 0 ? rc : print_ending(call, export, out, err);
}

static int run(struct invocation *call, struct error *err)
{
    struct opened opened;
    if (check_options(call, err) < 0 || open_checkpoint(call, call->operands.at[0], &opened, err) < 0)
        return -1;
    int rc = convert_root(call, &opened.root, call->operands.at[0], call->operands.at[1], err);
    close_checkpoint(&opened);
    return rc;
}

const struct command COMMAND_CONVERT = {
    "convert",
    "CKPT OUT",
    2,
    2,
    TAKES_CONVERT | TAKES_EXPORT | TAKES_VIEW,
    run,
    "write a checkpoint that another trainer resumes from",
    "With --like TEMPLATE, OUT has the layout of TEMPLATE, which is any checkpoint of the same model that the new job\n"
    "has saved, and the weights, states, options, scheduler and step of CKPT. --to TARGET needs no template.\n"
    "If the two differ in names, shapes, groups or optimizer, it prints a table of that and writes nothing.",
    "ckptfs convert zero3-run/checkpoint-9000 resumed --like fsdp-run/checkpoint-1",
};

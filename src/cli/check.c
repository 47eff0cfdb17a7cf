#include "audit/check.h"
#include "base/checked.h"
#include "cli/runs.h"

/* One checkpoint has all but the first. */
static const struct column COLUMNS[] = {
    {"step"}, {"severity"}, {"path"}, {"element", COLUMN_LIST}, {"rank", COLUMN_NUMBER}, {"file"}, {"problem"}};

static void add_names(struct buffer *out, const char *heading, const strings *names)
{
    enum { MOST_NAMED = 4 };
    for (size_t i = 0; i < min_u64(names->count, MOST_NAMED); i++) {
        buffer_puts(out, i ? ", " : heading);
        text_escape(out, names->at[i], "");
    }
    if (names->count > MOST_NAMED)
        buffer_printf(out, " and %zu more", names->count - MOST_NAMED);
    buffer_fill(out, '\n', names->count > 0);
}

/* Tells a person how much a clean result is worth. */
static int print_coverage(struct invocation *call, const struct model *model, const struct coverage *coverage,
                          struct error *err)
{
    const struct fileset *files = model->from->files;
    const struct listing *top = map_get(&files->listings_by_name, "");
    struct buffer text = {0};
    strings unread = {0};
    for (size_t i = 0; top && text_is(model->from->path, files->root) && i < top->files.count; i++)
        if (!map_get(&files->files_by_name, top->files.at[i]))
            vec_push(&unread, top->files.at[i]);
    buffer_printf(&text, "checked: %zu tensors (", coverage->tensors);
    text_size(&text, coverage->bytes);
    buffer_printf(&text, "), the CRCs in %zu files, %zu masters against their weights%s\n", coverage->files_with_crc,
                  coverage->masters, call->resumable ? ", and the parts that a resume needs" : "");
    add_names(&text, "passed over: flipped bits in files that have no checksum: ", &coverage->files_without_crc);
    add_names(&text, "passed over: files that are no part of the checkpoint: ", &unread);
    if (!call->resumable)
        buffer_puts(&text,
                    "passed over: whether the trainer has all that it needs to resume; --resumable checks that\n");
    vec_free(&unread);
    return print(&text, err);
}

/* Returns whether there is an error among them. `step` is NULL for one checkpoint. */
static bool add_rows(struct table *table, const char *step, const struct findings *findings)
{
    bool failed = false;
    vec_each (finding, &findings->list) {
        failed |= finding->severity == PROBLEM_DAMAGE;
        if (step)
            table_text(table, step, "");
        table_text(table, finding->severity == PROBLEM_DAMAGE ? "error" : "note", "");
        table_text(table, finding->path, "");
        table_text(table, finding->element, "");
        table_index(table, finding->rank);
        table_text(table, finding->file, "");
        table_text(table, finding->text, "");
    }
    return failed;
}

static int print_findings(struct invocation *call, struct table *table, struct error *err)
{
    return !table->cells.count && prints_for_eyes(call) ? conclude(call, err, "no fault found")
                                                        : print_table(call, table, err);
}

static void check_model(const struct invocation *call, const struct model *model, const char *label,
                        struct findings *findings, struct coverage *coverage)
{
    struct meter meter;
    meter_start(&meter, label);
    check_contents(model, findings, coverage, &meter.progress);
    check_training(model, findings, coverage, &meter.progress);
    meter_stop(&meter);
    if (call->resumable)
        check_resumable(model, findings);
    findings_sort(findings);
}

static int check_checkpoint(struct invocation *call, struct error *err)
{
    struct table table = {.columns = COLUMNS + 1, .width = COUNT_OF(COLUMNS) - 1};
    struct opened opened;
    struct findings findings;
    struct coverage coverage = {0};
    if (open_checkpoint(call, call->operands.at[0], &opened, err) < 0)
        return -1;
    findings_init(&findings);
    check_model(call, opened.model, "checking", &findings, &coverage);
    int rc = add_rows(&table, NULL, &findings) ? EXIT_FOUND : 0;
    if (print_findings(call, &table, err) < 0 ||
        (prints_for_eyes(call) && print_coverage(call, opened.model, &coverage, err) < 0))
        rc = -1;
    vec_free(&coverage.files_without_crc);
    findings_free(&findings);
    close_checkpoint(&opened);
    return rc;
}

/* Returns whether the step has an error. One that is NULL has not finished. */
static bool check_step(struct invocation *call, const struct history *history, const char *name,
                       const struct history_step *step, const char *label, struct table *table)
{
    struct findings findings;
    struct coverage coverage = {0};
    struct node root = {0};
    struct error err;
    findings_init(&findings);
    if (!step)
        findings_add(&findings, (struct finding){.severity = PROBLEM_NOTE, .rank = -1},
                     "its save has not finished, or was damaged in the last ten minutes, so it is skipped; check it by "
                     "itself to see what it lacks");
    else if (history_open(step, &call->settings, NULL, &root, &err) < 0)
        findings_add(&findings, (struct finding){.severity = PROBLEM_DAMAGE, .rank = -1}, "%s", err.text);
    else
        check_model(call, node_model(&root), label, &findings, &coverage);
    if (root.tree && history_check_weights(history, step, node_model(&root), &call->settings, NULL, &err) < 0)
        findings_add(&findings, (struct finding){.severity = PROBLEM_DAMAGE, .rank = -1}, "%s", err.text);
    bool failed = add_rows(table, name, &findings);
    vec_free(&coverage.files_without_crc);
    findings_free(&findings);
    history_close(&root);
    return failed;
}

static int check_run(struct invocation *call, struct error *err)
{
    struct table table = {.columns = COLUMNS, .width = COUNT_OF(COLUMNS)};
    struct history history;
    const char *last_good = NULL;
    int rc = open_history(call, &history, err);
    for (size_t i = 0; rc >= 0 && i < history.steps.count; i++) {
        const struct history_step *step = &history.steps.at[i];
        const char *label = arena_format(&call->arena, "checking step %zu of %zu", i + 1, history.steps.count);
        if (check_step(call, &history, step->name, step, label, &table))
            rc = EXIT_FOUND;
        else
            last_good = step->name;
    }
    for (size_t i = 0; rc >= 0 && i < history.unfinished.count; i++)
        check_step(call, &history, history.unfinished.at[i], NULL, NULL, &table);
    if (rc >= 0 && (print_findings(call, &table, err) < 0 ||
                    conclude(call, err, "%s%s", last_good ? "last good step: " : "no step is good",
                             last_good ? last_good : "") < 0))
        rc = -1;
    history_free(&history);
    return rc;
}

static int run(struct invocation *call, struct error *err)
{
    call->settings.overlay.ignored = true; /* It checks what was saved. */
    return wants_steps(call) ? check_run(call, err) : check_checkpoint(call, err);
}

const struct command COMMAND_CHECK = {
    "check",
    "CKPT",
    1,
    1,
    TAKES_JSON | TAKES_CHECK,
    run,
    "find damage, NaN and Inf, with rank and file",
    "Reads all that was saved. It finds lost, short and swapped files, gaps, overlaps, replicas that disagree,\n"
    "wrong CRCs, NaN, Inf, a negative exp_avg_sq, and stale masters. Exits 1 if there is an error; notes do not "
    "count.\n"
    "For a run, it checks every step, and ends with the last good one.",
    "ckptfs check --resumable run/step-1000 || echo 'resume from an earlier step'",
};

#include <stdio.h>
#include <unistd.h>

#include "audit/check.h"
#include "base/checked.h"
#include "cli/cli.h"

static const struct column COLUMNS[] = {{"severity"}, {"path"},   {"element", COLUMN_LIST}, {"rank", COLUMN_NUMBER},
                                        {"file"},     {"problem"}};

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

/* Returns whether there is an error among them. */
static int print_findings(struct invocation *call, const struct findings *findings, struct error *err)
{
    struct table table = {.columns = COLUMNS, .width = COUNT_OF(COLUMNS)};
    bool failed = false;
    if (!findings->list.count && !call->json && isatty(STDOUT_FILENO)) {
        struct buffer text = {0};
        buffer_puts(&text, "no fault found\n");
        return print(&text, err);
    }
    vec_each (finding, &findings->list) {
        failed |= finding->severity == PROBLEM_DAMAGE;
        table_text(&table, finding->severity == PROBLEM_DAMAGE ? "error" : "note", "");
        table_text(&table, finding->path, "");
        table_text(&table, finding->element, "");
        table_text(&table, finding->rank < 0 ? NULL : arena_format(&table.arena, "%d", finding->rank), "");
        table_text(&table, finding->file, "");
        table_text(&table, finding->text, "");
    }
    return print_table(call, &table, err) < 0 ? -1 : failed ? EXIT_FOUND : 0;
}

static int run(struct invocation *call, struct error *err)
{
    struct opened opened;
    struct findings findings;
    struct coverage coverage = {0};
    struct meter meter;
    call->settings.overlay.ignored = true; /* It checks what was saved. */
    if (open_checkpoint(call, call->operands.at[0], &opened, err) < 0)
        return -1;
    findings_init(&findings);
    meter_start(&meter, "checking");
    check_contents(opened.model, &findings, &coverage, &meter.progress);
    check_training(opened.model, &findings, &coverage, &meter.progress);
    meter_stop(&meter);
    if (call->resumable)
        check_resumable(opened.model, &findings);
    findings_sort(&findings);
    int rc = print_findings(call, &findings, err);
    if (rc >= 0 && !call->json && isatty(STDOUT_FILENO) && print_coverage(call, opened.model, &coverage, err) < 0)
        rc = -1;
    vec_free(&coverage.files_without_crc);
    findings_free(&findings);
    close_checkpoint(&opened);
    return rc;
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
    "wrong CRCs, NaN, Inf, a negative exp_avg_sq, and stale masters. Exits 1 if there is an error; notes do not count.",
    "ckptfs check --resumable run/step-1000 || echo 'resume from an earlier step'",
};

#include <stdio.h>
#include <unistd.h>

#include "audit/check.h"
#include "cli/cli.h"

static const struct column COLUMNS[] = {{"severity"}, {"path"},   {"element", COLUMN_LIST}, {"rank", COLUMN_NUMBER},
                                        {"file"},     {"problem"}};

static int run(struct invocation *call, struct error *err)
{
    struct opened opened;
    struct findings findings = {0};
    struct table table = {COLUMNS, sizeof COLUMNS / sizeof *COLUMNS};
    struct meter meter;
    bool failed = false;
    call->settings.overlay.ignored = true; /* it is of what was saved */
    if (open_checkpoint(call, call->operands.at[0], &opened, err) < 0)
        return -1;
    meter_start(&meter, "checking");
    check_model(opened.model->saved, &findings, &meter.progress);
    meter_stop(&meter);
    vec_each (finding, &findings.list) {
        failed |= finding->severity == PROBLEM_DAMAGE;
        table_text(&table, finding->severity == PROBLEM_DAMAGE ? "error" : "note", "");
        table_text(&table, finding->path, "");
        table_text(&table, finding->element, "");
        table_text(&table, finding->rank < 0 ? NULL : arena_format(&table.arena, "%d", finding->rank), "");
        table_text(&table, finding->file, "");
        table_text(&table, finding->text, "");
    }
    int rc = 0;
    if (findings.list.count || call->json || !isatty(STDOUT_FILENO))
        rc = print_table(call, &table, err);
    else
        puts("no fault found");
    findings_free(&findings);
    close_checkpoint(&opened);
    return rc < 0 ? -1 : failed ? EXIT_FOUND : 0;
}

const struct command COMMAND_CHECK = {
    "check",
    "CKPT",
    1,
    1,
    TAKES_JSON,
    run,
    "find damage, NaN and Inf, with rank and file",
    "Reads all that was saved. It finds lost, short and swapped files, gaps, overlaps, replicas that disagree, wrong "
    "CRCs,\n"
    "NaN, Inf and a negative exp_avg_sq. Exits 1 if there is an error; notes do not count.",
    "ckptfs check run/step-1000 || echo 'resume from an earlier step'",
};

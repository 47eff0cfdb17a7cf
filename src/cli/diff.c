#include <math.h>

#include "audit/diff.h"
#include "base/checked.h"
#include "cli/cli.h"
#include "tensor/region.h"

static const struct column COLUMNS[] = {
    {"path"}, {"status"}, {"max_abs", COLUMN_NUMBER}, {"rel_l2", COLUMN_NUMBER}, {"detail"}};

static void add_row(struct table *table, const struct difference *row)
{
    static const char *const statuses[] = {
        [DIFF_ADDED] = "added",     [DIFF_REMOVED] = "removed", [DIFF_RESHAPED] = "reshaped",
        [DIFF_CHANGED] = "changed", [DIFF_CLOSE] = "close",     [DIFF_UNCHANGED] = "unchanged"};
    const struct comparison *comparison = row->comparison;
    table_text(table, row->path, "");
    table_text(table, statuses[row->status], "");
    if (comparison) {
        table_real(table, comparison->largest);
        table_real(table, comparison->distance == 0 ? 0 : sqrt(comparison->distance) / sqrt(comparison->length));
    } else {
        table_text(table, NULL, "");
        table_text(table, NULL, "");
    }
    table_text(table, row->detail, "");
}

static int report(struct invocation *call, const struct model *a, const struct model *b, struct error *err)
{
    struct table table = {.columns = COLUMNS, .width = COUNT_OF(COLUMNS)};
    struct differences differences;
    struct meter meter;
    bool differs = false, is_unread = false;
    if (glob_set_check(select_operands(call, 2), a, b, err) < 0)
        return -1;
    meter_start(&meter, "comparing");
    diff_models(a, b, &call->globs.all, (struct tolerance){.relative = call->rtol, .absolute = call->atol},
                &meter.progress, &differences);
    meter_stop(&meter);
    vec_each (row, &differences.list) {
        if (row->status == DIFF_UNREADABLE)
            say("%s: %s", row->path, row->detail);
        else
            add_row(&table, row);
        is_unread |= row->status == DIFF_UNREADABLE;
        differs |= row->status != DIFF_CLOSE && row->status != DIFF_UNCHANGED;
    }
    differences_free(&differences);
    if (print_table(call, &table, err) < 0)
        return -1;
    say_overlay(a);
    say_overlay(b);
    return is_unread ? EXIT_TROUBLE : differs ? EXIT_FOUND : 0;
}

static int run(struct invocation *call, struct error *err)
{
    struct opened a, b = {0};
    bool are_open = open_checkpoint(call, call->operands.at[0], &a, err) == 0 &&
                    open_checkpoint(call, call->operands.at[1], &b, err) == 0;
    int rc = are_open ? report(call, a.model, b.model, err) : -1;
    close_checkpoint(&a);
    close_checkpoint(&b);
    return rc;
}

const struct command COMMAND_DIFF = {
    "diff",
    "A B [GLOB...]",
    2,
    SIZE_MAX,
    TAKES_JSON | TAKES_DIFF | TAKES_VIEW,
    run,
    "compare two checkpoints, of any format and world size",
    "Prints a row for each tensor: added, removed, reshaped, changed, close (within the tolerances) or unchanged, with "
    "the\n"
    "largest difference and |B - A| / |A|. Then come the group options that differ. Exits 1 if anything differs.",
    "ckptfs diff run/step-1000 run/step-2000 'model/*'",
};

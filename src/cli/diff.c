#include <math.h>

#include "audit/diff.h"
#include "base/checked.h"
#include "cli/cli.h"
#include "tensor/region.h"

enum { PATH, STATUS, MAX_ABS, REL_L2, DETAIL };

static const struct column COLUMNS[] = {
    {"path"}, {"status"}, {"max_abs", COLUMN_NUMBER}, {"rel_l2", COLUMN_NUMBER}, {"detail"}};

static const char *const STATUSES[] = {
    [DIFF_ADDED] = "added", [DIFF_REMOVED] = "removed",     [DIFF_RESHAPED] = "reshaped", [DIFF_CHANGED] = "changed",
    [DIFF_CLOSE] = "close", [DIFF_UNCHANGED] = "unchanged", [DIFF_UNREADABLE] = ""};

static double figure(const struct comparison *comparison, int column)
{
    if (column == MAX_ABS)
        return comparison->largest;
    return comparison->distance == 0 ? 0 : sqrt(comparison->distance) / sqrt(comparison->length);
}

static const char *text_in(const struct difference *row, int column)
{
    return column == PATH ? row->path : column == STATUS ? STATUSES[row->status] : row->detail;
}

/* NaN is what the user is looking for, and a row without figures is not. */
static int urgency(const struct difference *row, int column)
{
    return !row->comparison ? -1 : isnan(figure(row->comparison, column)) != 0;
}

static int compare_rows(const void *left, const void *right, void *context)
{
    const struct difference *a = left, *b = right;
    int column = *(int *)context, order;
    if (COLUMNS[column].type == COLUMN_TEXT) {
        order = text_compare_natural(text_in(a, column), text_in(b, column));
    } else if (!a->comparison || !b->comparison || urgency(a, column) || urgency(b, column)) {
        order = urgency(b, column) - urgency(a, column);
    } else {
        double ours = figure(a->comparison, column), theirs = figure(b->comparison, column);
        order = (ours < theirs) - (ours > theirs);
    }
    return order ? order : text_compare_natural(a->path, b->path);
}

static void add_row(struct table *table, const struct difference *row)
{
    for (int column = PATH; column <= DETAIL; column++) {
        if (COLUMNS[column].type == COLUMN_TEXT)
            table_text(table, text_in(row, column), "");
        else if (row->comparison)
            table_real(table, figure(row->comparison, column));
        else
            table_text(table, NULL, "");
    }
}

static int report(struct invocation *call, const struct model *a, const struct model *b, struct error *err)
{
    struct table table = {.columns = COLUMNS, .width = COUNT_OF(COLUMNS)};
    struct differences differences;
    struct meter meter;
    bool differs = false, is_unread = false;
    int column = find_sort_column(call, COLUMNS, COUNT_OF(COLUMNS), err);
    if (column < 0 || glob_set_check(select_operands(call, 2), a, b, err) < 0)
        return -1;
    meter_start(&meter, "comparing");
    diff_models(a, b, &call->globs.all, (struct tolerance){.relative = call->rtol, .absolute = call->atol},
                &meter.progress, &differences);
    meter_stop(&meter);
    if (call->sort && differences.list.count)
        qsort_r(differences.list.at, differences.list.count, sizeof *differences.list.at, compare_rows, &column);
    vec_each (row, &differences.list) {
        if (row->status == DIFF_UNREADABLE)
            say("%s: %s", row->path, row->detail);
        else if (!call->top || table.cells.count / table.width < (uint64_t)call->top)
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

/* If one side lacks the config that `arch=` needs, it borrows the other's, as it would a template's. The lender must
 * stay open for as long as the side. */
static int open_side(struct invocation *call, size_t side, struct opened *opened, struct opened *lender,
                     struct error *err)
{
    struct arch_options *arch = &call->settings.exports.arch;
    const char *spec = call->as;
    struct error ignored;
    if (open_checkpoint(call, call->operands.at[side], opened, err) == 0)
        return 0;
    if (!spec || !strstr(spec, "arch=") || arch->like || arch->assets)
        return -1;
    call->as = NULL;
    int rc = open_checkpoint(call, call->operands.at[!side], lender, &ignored);
    call->as = spec;
    arch->like = lender->model;
    rc = rc < 0 ? -1 : open_checkpoint(call, call->operands.at[side], opened, &ignored);
    arch->like = NULL;
    return rc;
}

static int run(struct invocation *call, struct error *err)
{
    struct opened a, b = {0}, lenders[2] = {0};
    bool are_open = open_side(call, 0, &a, &lenders[0], err) == 0 && open_side(call, 1, &b, &lenders[1], err) == 0;
    int rc = are_open ? report(call, a.model, b.model, err) : -1;
    close_checkpoint(&a);
    close_checkpoint(&b);
    close_checkpoint(&lenders[0]);
    close_checkpoint(&lenders[1]);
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
    "ckptfs diff run/step-1000 run/step-2000 'model/*' --sort rel_l2 --top 5",
};

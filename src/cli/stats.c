#include <math.h>

#include "audit/stats_table.h"
#include "base/checked.h"
#include "cli/cli.h"

/* A tensor with nothing finite in it is what the user is looking for; an empty one is not. */
static int urgency(const struct stats *stats)
{
    return stats_finite(stats) ? 0 : stats->count ? 1 : -1;
}

static int compare_rows(const void *left, const void *right, void *context)
{
    const struct measurement *a = left, *b = right;
    int column = *(int *)context,
        order = column == STATS_DTYPE ? strcmp(dtype_name(a->entry->tensor->dtype), dtype_name(b->entry->tensor->dtype))
                                      : 0;
    double ours = stats_figure(&a->stats, column), theirs = stats_figure(&b->stats, column);
    if (column > STATS_DTYPE)
        order = isnan(ours) || isnan(theirs) ? urgency(&b->stats) - urgency(&a->stats)
                                             : ((ours < theirs) - (ours > theirs)) * (column == STATS_MIN ? -1 : 1);
    return order ? order : text_compare_natural(a->entry->path, b->entry->path);
}

static int find_column(const char *name, struct error *err)
{
    for (int column = 0; column < STATS_WIDTH; column++)
        if (!name || strcasecmp(name, STATS_COLUMNS[column].name) == 0)
            return column;
    return fail(err, EINVAL,
                "--sort %s: the columns are path, dtype, shape, count, nan, inf, zeros, min, max, mean and rms", name);
}

static int report(struct invocation *call, const entry_list *tensors, int column, struct error *err)
{
    struct measurement *rows = xcalloc(tensors->count, sizeof *rows);
    struct table table = {STATS_COLUMNS, STATS_WIDTH};
    struct meter meter;
    size_t unread = 0;
    for (size_t i = 0; i < tensors->count; i++)
        rows[i].entry = tensors->at[i];
    meter_start(&meter, "reading");
    measure(rows, tensors->count, &meter.progress);
    meter_stop(&meter);
    qsort_r(rows, tensors->count, sizeof *rows, compare_rows, &column);
    for (size_t i = 0; i < tensors->count; i++) {
        if (rows[i].failure)
            say("%s: %s", rows[i].entry->path, rows[i].failure);
        else if (!call->top || i - unread < (size_t)call->top)
            measurement_add_row(&table, &rows[i]);
        unread += rows[i].failure != NULL;
        free(rows[i].failure);
    }
    free(rows);
    return print_table(call, &table, err) < 0 ? -1 : unread ? EXIT_TROUBLE : 0;
}

static int run(struct invocation *call, struct error *err)
{
    struct opened opened;
    entry_list tensors = {0};
    int column = find_column(call->sort, err);
    if (column < 0 || open_selected(call, &opened, err) < 0)
        return -1;
    select_tensors(&call->globs, opened.model, &tensors);
    int rc = report(call, &tensors, column, err);
    rc = rc ? rc : selection_status(call, opened.model);
    vec_free(&tensors);
    close_checkpoint(&opened);
    return rc;
}

const struct command COMMAND_STATS = {
    "stats",
    "CKPT [GLOB...]",
    1,
    SIZE_MAX,
    TAKES_JSON | TAKES_STATS | TAKES_VIEW,
    run,
    "NaN, Inf and zero counts, min, max, mean and RMS of each tensor",
    "Reads the tensors and prints a row for each. min, max, mean and rms are of the finite elements, in float64;\n"
    "a complex element counts as its magnitude.",
    "ckptfs stats run/step-1000 'optim/*/exp_avg_sq' --sort max --top 5",
};

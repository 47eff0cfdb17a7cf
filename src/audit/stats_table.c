#include "audit/stats_table.h"

#include <math.h>

const struct column STATS_COLUMNS[STATS_WIDTH] = {
    {"path"},
    {"dtype"},
    {"shape", COLUMN_LIST},
    {"count", COLUMN_NUMBER},
    {"nan", COLUMN_NUMBER},
    {"inf", COLUMN_NUMBER},
    {"zeros", COLUMN_NUMBER},
    {"min", COLUMN_NUMBER},
    {"max", COLUMN_NUMBER},
    {"mean", COLUMN_NUMBER},
    {"rms", COLUMN_NUMBER},
};

double stats_figure(const struct stats *stats, int column)
{
    double finite = (double)stats_finite(stats);
    const double figures[STATS_WIDTH] = {
        [STATS_SHAPE] = (double)stats->count, [STATS_COUNT] = (double)stats->count,
        [STATS_NANS] = (double)stats->nan,    [STATS_INFS] = (double)(stats->positive_inf + stats->negative_inf),
        [STATS_ZEROS] = (double)stats->zeros, [STATS_MIN] = stats->min + 0.0,
        [STATS_MAX] = stats->max + 0.0, /* which zero comes first must not matter */
        [STATS_MEAN] = stats->sum / finite,   [STATS_RMS] = sqrt(stats->squares / finite),
    };
    return column >= STATS_MIN && finite == 0 ? NAN : figures[column];
}

void measurement_add_row(struct table *table, const struct measurement *row)
{
    table_text(table, row->entry->path, "");
    table_text(table, dtype_name(row->entry->tensor->dtype), "");
    table_text(table, shape_text(&row->entry->tensor->shape).text, "");
    for (int column = STATS_COUNT; column < STATS_WIDTH; column++) {
        double value = stats_figure(&row->stats, column);
        if (column < STATS_MIN)
            table_int(table, (int64_t)value);
        else
            table_real(table, value);
    }
}

/* The table that `ckptfs stats` prints. */
#pragma once

#include "audit/measure.h"
#include "base/table.h"

enum {
    STATS_PATH,
    STATS_DTYPE,
    STATS_SHAPE,
    STATS_COUNT,
    STATS_NANS,
    STATS_INFS,
    STATS_ZEROS,
    STATS_MIN,
    STATS_MAX,
    STATS_MEAN,
    STATS_RMS,
    STATS_WIDTH
};

extern const struct column STATS_COLUMNS[STATS_WIDTH];

/* The number in a column. It is NaN where there is no finite element. */
double stats_figure(const struct stats *stats, int column);
void measurement_add_row(struct table *table, const struct measurement *row);

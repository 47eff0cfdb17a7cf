/* Statistics of elements, accumulated in float64 in a fixed order, so that no processor or thread count changes them.
 */
#pragma once

#include "base/dtype.h"

struct stats {
    int64_t count, nan, positive_inf, negative_inf, zeros;
    double min, max, sum, squares; /* of the finite ones */
};

struct stats stats_empty(void);
void stats_add(struct stats *stats, const void *elements, enum dtype dtype, size_t count);
void stats_merge(struct stats *stats, const struct stats *later);
int64_t stats_finite(const struct stats *stats);

#include "tensor/stats.h"

#include <math.h>

#include "base/checked.h"
#include "tensor/cast.h"
#include "tensor/kernels.h"

enum { STEP = 4096 };

struct stats stats_empty(void)
{
    return (struct stats){.min = INFINITY, .max = -INFINITY};
}

int64_t stats_finite(const struct stats *stats)
{
    return stats->count - stats->nan - stats->positive_inf - stats->negative_inf;
}

void stats_merge(struct stats *stats, const struct stats *later)
{
    stats->count += later->count;
    stats->nan += later->nan;
    stats->positive_inf += later->positive_inf;
    stats->negative_inf += later->negative_inf;
    stats->zeros += later->zeros;
    stats->min = later->min < stats->min ? later->min : stats->min;
    stats->max = later->max > stats->max ? later->max : stats->max;
    stats->sum += later->sum;
    stats->squares += later->squares;
}

static void add_carefully(struct stats *stats, const void *elements, enum dtype dtype, size_t count)
{
    double values[STEP];
    struct stats part = stats_empty();
    cast_to_doubles(values, elements, dtype, count);
    part.count = (int64_t)count;
    for (const double *value = values; value < values + count; value++) {
        if (!isfinite(*value)) {
            ++*(isnan(*value) ? &part.nan : *value > 0 ? &part.positive_inf : &part.negative_inf);
            continue;
        }
        part.zeros += *value == 0;
        part.min = *value < part.min ? *value : part.min;
        part.max = *value > part.max ? *value : part.max;
        part.sum += *value;
        part.squares += *value * *value;
    }
    stats_merge(stats, &part);
}

/* False, with nothing added, if some value is not finite. */
static bool add_quickly(struct stats *stats, const void *elements, enum dtype dtype, size_t count)
{
    float widened[STEP];
    struct lanes lanes = {.min = INFINITY, .max = -INFINITY};
    bool in_place = dtype == DT_FLOAT32 && (uintptr_t)elements % sizeof(float) == 0;
    if (!in_place)
        cast(widened, DT_FLOAT32, elements, dtype, count);
    best_kernels()->add_floats(&lanes, in_place ? elements : widened, count);
    struct stats part = {.count = (int64_t)count, .zeros = lanes.zeros, .min = lanes.min, .max = lanes.max};
    for (int lane = 0; lane < LANES; lane++) {
        part.sum += lanes.sum[lane];
        part.squares += lanes.squares[lane];
    }
    if (isfinite(part.squares))
        stats_merge(stats, &part);
    return isfinite(part.squares);
}

void stats_add(struct stats *stats, const void *elements, enum dtype dtype, size_t count)
{
    bool fits_float = dtype_is_float(dtype) && dtype != DT_FLOAT64;
    for (size_t done = 0, now; done < count; done += now) {
        const char *next = (const char *)elements + done * dtype_size(dtype);
        now = min_u64(STEP, count - done);
        now -= now > LANES ? now % LANES : 0;
        if (!fits_float || now % LANES || !add_quickly(stats, next, dtype, now))
            add_carefully(stats, next, dtype, now);
    }
}

/* The statistics of many tensors, each alone or beside a second one, in one pass over all cores. What is learnt of
 * whole saved tensors is kept in their index, and is not read again. */
#pragma once

#include "model/entry.h"
#include "tensor/region.h"
#include "tensor/stats.h"

/* What is worked out from each element a of a tensor and the element b of the other. Both are taken as float32. */
enum pairing {
    PAIRING_NONE,
    PAIRING_MOVEMENT, /* a - b */
    PAIRING_UPDATE,   /* a / (sqrt(b) + epsilon), which is Adam's update */
};

struct summary {
    struct stats stats;
    int64_t first_odd; /* The place of the first element that is not finite, or NONE. */
};

/* The sums of the squares of what the pairing gives. A row is an index of the first axis. */
struct spread {
    double total;
    double peak, runner_up; /* The two largest sums of a row. */
    int64_t peak_row;
};

struct scan {
    /* The caller sets these, and zeros the rest. The two regions of a pairing have one shape, and float dtypes. */
    struct region region, other;
    enum pairing pairing;
    float epsilon;

    struct summary own, of_other; /* The second is set only for PAIRING_UPDATE. */
    struct spread spread;
    char *failure; /* Why it could not be read, or NULL. The caller frees it. */
};

typedef VEC(struct scan) scan_list;

/* `progress` may be NULL. */
void scan_tensors(struct scan *scans, size_t count, struct progress *progress);
void scans_free(scan_list *list);

/* The number of elements in a row of the region. */
int64_t region_row_length(const struct region *region);
/* The part of a tensor that a piece holds. The tensor may be another one of the same shape. */
struct region region_of_piece(struct tensor *tensor, const struct piece *piece);

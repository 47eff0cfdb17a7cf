/* A weight is its master, rounded. Where it is not, one of the two is stale. That happens when a plain optimizer has
 * loaded an `fp32` state: it keeps the state, never updates it, and saves it again. */
#pragma once

#include "base/threads.h"
#include "model/model.h"

/* Whether the parameter has a saved weight and a saved master of its own that can be compared. */
bool master_is_comparable(const struct param *param);

/* The elements of a weight that are more than one unit in the last place from their master's rounded value. That unit
 * allows for stochastic rounding and for truncation. */
struct master_gap {
    int64_t count, first;
};

/* Adds what it finds among elements [first, first + count) of a comparable parameter. */
int master_compare(const struct param *param, int64_t first, int64_t count, struct master_gap *gap, struct error *err);
/* Compares a few thousand elements of up to a few hundred of the masters that the model takes from the checkpoint, and
 * fails, naming the first that is stale. What cannot be read is passed over. */
int masters_check_sample(const struct model *model, struct error *err);

/* Tensor subclasses that have no data of their own, and keep their values in other tensors: torchao's quantized weights
 * and 8-bit optimizer states. Such an item has a child for each of those tensors, and is marked `in_parts`. */
#pragma once

#include "format/unfold.h"

/* Where one rank's or one chunk's value lies in a larger tensor. */
struct shard_place {
    struct shape whole;
    struct box box;
    bool is_known; /* Otherwise the files do not say, and the rest is unset. */
};

/* Whether the value is such a subclass, or a DTensor around one. */
bool subclass_is_in_parts(struct value value);
/* Makes claims for the parts. `place` is NULL unless the value is a chunk of a larger tensor. */
int subclass_unfold(struct unfolder *unfolder, struct value value, const struct shard_place *place, struct item *item,
                    int depth, struct error *err);

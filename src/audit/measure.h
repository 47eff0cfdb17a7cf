/* The statistics of many tensors. */
#pragma once

#include "model/entry.h"
#include "tensor/stats.h"

struct measurement {
    const struct entry *entry;
    struct stats stats;
    char *failure; /* why it could not be read, or NULL; the caller frees it */
};

/* The caller sets each entry. */
void measure(struct measurement *measurements, size_t count, struct progress *progress);

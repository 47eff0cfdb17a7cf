/* Moves a strided block of elements from a file or from memory to strided memory, with as few reads as it can. */
#pragma once

#include "codec/array.h"

struct transfer {
    enum dtype dtype;
    int ndim;
    struct transfer_axis {
        int64_t size, from, to; /* the strides are in bytes */
    } axes[MAX_AXES];
};

void transfer_from_memory(struct transfer *transfer, const void *from, void *to);
/* `offset` is the first element's place in the window; the block must lie within the window. */
int transfer_from_file(struct transfer *transfer, struct window window, uint64_t offset, unsigned fixes, void *to,
                       struct error *err);

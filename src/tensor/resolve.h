/* Resolves a derived tensor to the stored pieces that it is made of, which is the form that the index keeps. */
#pragma once

#include "tensor/tensor.h"

/* Says where the pieces go in the stored tensor. All zeros is the origin and the first copy. */
struct destination {
    int64_t start[MAX_AXES];
    uint32_t copy; /* It is added to the copy number of each piece. */
};

/* Adds to `stored`, which is still being made, pieces that read as `derived` does. Replicas, lost shards and gaps are
 * kept, and so are each piece's rank and file. A piece that is only moved stays as it was stored. A reshape turns a
 * run of elements into a flat range, unless the run is the whole tensor and was stored as a box.
 *
 * The new pieces borrow nothing from the derived tensors. Fails if `stored` would have more than `most` pieces, or if
 * some element is computed, as by a cast, rather than stored. */
int tensor_resolve(struct tensor *stored, struct arena *arena, struct tensor *derived,
                   const struct destination *destination, size_t most, struct error *err);

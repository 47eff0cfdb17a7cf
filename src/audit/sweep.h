/* Streams many tensors through all cores in bounded memory. Each is cut into spans of a fixed length, whose results
 * the caller joins in order, so that the thread count cannot change them. */
#pragma once

#include "tensor/region.h"

enum {
    SWEEP_BLOCK = 64 << 10,
    SWEEP_SPAN = 64 * SWEEP_BLOCK,
    SWEEP_BLOCK_BYTES = 16 * SWEEP_BLOCK
}; /* the first two count elements */

struct span {
    size_t tensor;
    int64_t first, count;
};

typedef VEC(struct span) spans;

void spans_add(spans *list, size_t tensor, int64_t count);
/* Room for `blocks` blocks of any dtype, for the calling worker alone. */
struct scratch {
    char *of_worker[MOST_THREADS];
};
char *scratch_for(struct scratch *scratch, size_t worker, size_t blocks) NEVER_NULL;
void scratch_free(struct scratch *scratch);

/* Reads up to a block of elements, from `first` to at most `end`, and returns how many. */
int64_t read_block(const struct region *region, int64_t first, int64_t end, void *block, struct progress *progress,
                   struct error *err);

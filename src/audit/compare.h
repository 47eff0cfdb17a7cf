/* How far pairs of tensors of equal shape differ. The dtypes may differ. NaN equals NaN. */
#pragma once

#include "model/entry.h"

struct tolerance {
    double relative, absolute; /* close means |a - b| <= absolute + relative * |b|, as in torch.allclose */
};

struct comparison {
    const struct entry *a, *b;
    bool bits_differ;
    int64_t far;                      /* elements that are not close */
    double largest, distance, length; /* max |a - b|; the sums of (a - b)^2 and of a^2 */
    char *failure;                    /* the caller frees it */
};

/* The caller sets a and b, and zeros the rest. */
void compare(struct comparison *comparisons, size_t count, struct tolerance tolerance, struct progress *progress);

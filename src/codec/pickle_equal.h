/* Compares many values of one heap with those of another, as value_equal does. What they share is compared once, and
 * all the comparisons together take time in proportion to the two heaps. */
#pragma once

#include "codec/pickle.h"
#include "codec/ref_map.h"

/* All zeros is a new one. */
struct comparer {
    struct ref_map equal;  /* pairs that are equal, or are being compared */
    VEC(uint64_t) assumed; /* the same pairs in order, so that those which rest on a false one can be taken back */
    uint64_t steps, most_steps;
};

/* In all calls, `b` must be of one heap, and `a` either of that heap or of one other. */
bool comparer_equal(struct comparer *comparer, struct value a, struct value b);
void comparer_free(struct comparer *comparer);

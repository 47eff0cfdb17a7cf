/* How tensor parallelism cuts a parameter, for loaders that must be told. The numbers are as a file gave them, so
 * whoever uses them checks them against the parameter's shape. */
#pragma once

#include "codec/pickle.h"

/* All zeros is a cut of axis 0 into one block for each rank. */
struct parallel_cut {
    int64_t axis;
    int64_t parts;      /* If above 1, the axis holds so many sub-parameters, and each is cut by itself. */
    struct value sizes; /* A tuple of their sizes; absent if all have one size. */
    bool is_padded;     /* It is a vocabulary, to which each number of ranks adds its own padding. */
};

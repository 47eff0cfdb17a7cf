/* NumPy arrays in a pickle. Their bytes lie in the pickle itself, and are read from there. */
#pragma once

#include "codec/array.h"
#include "codec/pickle.h"

/* Whether the value is an array of a known dtype. */
bool ndarray_is(struct value value);
/* Whether it is an array whose data the parser did not keep, so that it cannot be carried as a value. */
bool ndarray_is_large(struct value value);
/* Describes an array of the pickle that was parsed from `plain`, the bytes that `packed` unpacks to. Returns false if
 * the value is no such array, or its bytes cannot be read in place. */
bool ndarray_locate(struct value value, struct packed packed, struct window plain, struct array *array);

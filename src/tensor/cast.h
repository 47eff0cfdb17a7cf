/* Converts elements, rounding as torch does: to the nearest, ties to even. No pointer need be aligned. */
#pragma once

#include "base/dtype.h"

/* Whether floats can be cast to it. */
bool cast_is_target(enum dtype dtype);
/* Between float dtypes, between complex ones, or from a dtype to itself. */
void cast(void *out, enum dtype to, const void *in, enum dtype from, size_t count);
/* From a float, integer or boolean dtype. */
void cast_to_floats(float *out, const void *in, enum dtype from, size_t count);
/* From any dtype. A complex number gives its magnitude, and a packed one its bits as an integer. */
void cast_to_doubles(double *out, const void *in, enum dtype from, size_t count);
/* Makes one element of a float, integer or complex dtype. False if an integer dtype cannot hold it exactly. */
bool cast_from_double(void *out, enum dtype to, double number);

/* NumPy's .npy: a magic, a Python dict as text, then the data. */
#pragma once

#include "codec/array.h"

/* Either byte order, C or Fortran order. Fails unless the data fills the rest of the window exactly. */
int npy_read(struct window window, struct array *array, struct error *err);
/* Whether it ends just where a header does. */
bool npy_is_header(struct window window);
/* The bytes that np.save would write before the data. The dtype must be one that NumPy has. */
void npy_write_header(struct buffer *out, enum dtype dtype, const struct shape *shape);

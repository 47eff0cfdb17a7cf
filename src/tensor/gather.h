/* The one routine that reads tensors: box -> pieces -> reads. Safe from any thread. */
#pragma once

#include "tensor/tensor.h"

/* Fills `out` with the box in C order. If it fails, `out` holds nothing of use. */
int gather_box(struct tensor *tensor, const struct box *box, void *out, struct error *err);
/* The same for elements [first, first + count) of the box. */
int gather_range(struct tensor *tensor, const struct box *box, int64_t first, int64_t count, void *out,
                 struct error *err);

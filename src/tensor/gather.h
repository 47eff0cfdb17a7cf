/* The one routine that reads tensors. It follows a box through derived tensors to stored ones, and through their
 * pieces to reads that land in the caller's buffer. Safe from any thread. */
#pragma once

#include "tensor/selection.h"
#include "tensor/tensor.h"

/* Fills `out`, which need not be aligned, with the box in C order. After a failure it holds nothing of use. */
int gather_box(struct tensor *tensor, const struct box *box, void *out, struct error *err);
/* Does the same for elements [first, first + count) of the box. */
int gather_range(struct tensor *tensor, const struct box *box, int64_t first, int64_t count, void *out,
                 struct error *err);
/* Puts each element of a selection at its position in `out`. */
int gather_selection(struct tensor *tensor, const struct selection *selection, void *out, struct error *err);

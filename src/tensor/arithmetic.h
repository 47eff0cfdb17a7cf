/* Computes the elements of weighted sums and of matrix products. This header is private to src/tensor. */
#pragma once

#include "tensor/derivation.h"

/* The most elements of a sum or a product that should be computed at once. */
int64_t arithmetic_block(const struct tensor *tensor);
/* Fills `out`, which need not be aligned, with a packed selection that is not empty. An element does not depend on the
 * selection that it is read in. */
int arithmetic_compute(struct tensor *tensor, const struct selection *block, char *out, struct error *err);
/* Gives the packed selection of one factor, 0 or 1, that a selection from a product needs. */
struct selection arithmetic_factor_of(const struct derivation *product, int factor, const struct selection *selection);

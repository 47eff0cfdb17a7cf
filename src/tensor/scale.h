/* The arithmetic of block-scaled tensors. */
#pragma once

#include "tensor/selection.h"

/* Multiplies the values of a selection, which lie in C order, each by the scale of its block. `scales` holds the box
 * `held` of the tensor of scales, in C order. */
void scale_blocks(float *values, const struct selection *selection, const int64_t *block, const float *scales,
                  const struct box *held);

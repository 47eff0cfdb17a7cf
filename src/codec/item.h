/* An item is one array that was serialised by itself inside a larger file. Only its own header says where its
 * elements start and in which order they lie, so readers of tensors ask here and need not know the codec. */
#pragma once

#include "codec/array.h"

/* Reads the header alone. Safe from any thread. */
int item_locate(struct packed item, struct array *array, struct error *err);

/* An item is one array that was serialised by itself inside a larger file. Only its own header says where its
 * elements start and in which order they lie, so readers of tensors ask here and need not know the codec. */
#pragma once

#include "codec/array.h"
#include "store/nearby.h"

/* Reads the header alone. Safe from any thread. */
int item_locate(struct packed item, struct array *array, struct error *err);

enum { SMALL_ITEM_BYTES = NEARBY_MOST_BYTES };

/* Reads a small item whole, with one read, into `bytes`, where its first element is then at the result's `skip`. The
 * result has no storage and no CRC, and is valid until this thread calls again. It is NULL for an item that is larger,
 * that is not stored plainly, or that cannot be read; item_locate() takes all of those. Safe from any thread. */
const struct array *item_read_small(struct packed item, uint8_t bytes[SMALL_ITEM_BYTES]);

/* Small items, read together with their neighbours. Where a file holds thousands of them, the system calls cost far
 * more than the bytes. Safe from any thread. */
#pragma once

#include "store/window.h"

enum { NEARBY_MOST_BYTES = 8 << 10 };

/* From now on an item may come from an earlier read. Its bytes are those that the file had when it was opened, but they
 * no longer show that it has changed since. That suits a command, and not a mount. Call it before there are threads. */
void nearby_enable(void);
/* Reads a whole window of at most NEARBY_MOST_BYTES. */
int nearby_read(struct window item, void *bytes, struct error *err);
/* A hint that this item is read next, so that the processor can fetch it meanwhile. It reads nothing from the file. */
void nearby_expect(struct window item);
/* Gives back what a file has kept. Accepts NULL. */
void nearby_free(struct nearby *nearby);

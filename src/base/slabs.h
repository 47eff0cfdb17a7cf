/* Buffers for bytes on their way to the kernel, which copies fastest from whole, huge pages that are still in cache.
 * There is a fixed number for the process. Safe from any thread. */
#pragma once

enum { SLAB_BYTES = 1 << 20, MOST_SLABS = 40 };

/* NULL while all are taken. */
void *slab_take(void);
void slab_give_back(void *slab);

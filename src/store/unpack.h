/* Compressed data has no random access, so it is unpacked into one nameless temporary file for the process.
 * What was used longest ago is dropped when that grows large. Safe from any thread. */
#pragma once

#include "store/window.h"

enum packing { PACKING_NONE, PACKING_DEFLATE, PACKING_ZSTD };

/* Bytes as they lie in a file, and the most that they may unpack to. */
struct packed {
    struct window window;
    enum packing packing;
    uint64_t most;
};

/* Gives a window on the plain bytes, valid until it is released. For PACKING_NONE that is the window itself. */
int unpack_acquire(const struct packed *packed, struct window *plain, struct error *err);
/* Takes any window that unpack_acquire gave. */
void unpack_release(struct window plain);

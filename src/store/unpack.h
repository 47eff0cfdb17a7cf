/* Compressed data has no random access, so it is unpacked into one nameless temporary file for the process.
 * What was used longest ago is dropped when that grows large. Safe from any thread. */
#pragma once

#include "store/window.h"

/* PACKING_LATIN1 is how older pickle protocols hold bytes: each is a character of UTF-8. */
enum packing { PACKING_NONE, PACKING_DEFLATE, PACKING_ZSTD, PACKING_LATIN1 };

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

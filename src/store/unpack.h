/* Compressed data as a file that can be read anywhere. It is unpacked in memory, as far as reads need it, and through
 * one bounded cache. Different streams are unpacked at the same time. Safe from any thread.
 *
 * A stream that is read from start to end costs one pass and little memory, however long it is. One that has to be
 * started again and again, as a large matrix does when it is read transposed, moves to a temporary file. */
#pragma once

#include "store/window.h"

/* The index stores these numbers. */
enum packing {
    PACKING_NONE,
    PACKING_DEFLATE,
    PACKING_ZSTD,
    PACKING_LATIN1,     /* how older pickle protocols hold bytes: each is a character of UTF-8 */
    PACKING_ZSTD_CHUNK, /* zstd that must unpack to exactly `most` bytes */
};

/* A range of what a window of zstd unpacks to. Its length is 0 where there is no such range. */
struct inner_range {
    uint32_t offset, length;
};

/* Bytes as they lie in a file, and the most that they may unpack to. */
struct packed {
    struct window window;
    enum packing packing;
    uint64_t most;
    struct inner_range inner; /* If set, the packed bytes are this range, within a window that is compressed too. */
};

/* Gives a window on the plain bytes, valid until it is released. For PACKING_NONE that is the window itself. The whole
 * stream is checked first, unless it is a large PACKING_ZSTD_CHUNK without a checksum. */
int unpack_acquire(const struct packed *packed, struct window *plain, struct error *err);
/* Takes any window that unpack_acquire gave. */
void unpack_release(struct window plain);
/* Call this in a forked child, which must not share the temporary file. Nothing may have been reading. */
void unpack_after_fork(void);

/* How many plain bytes this process has produced, and how many of those went to the temporary file. */
struct unpack_totals {
    uint64_t unpacked, spilt;
};
struct unpack_totals unpack_totals(void);

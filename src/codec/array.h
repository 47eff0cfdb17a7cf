/* One array as a file stores it: what every codec gives for a tensor. */
#pragma once

#include "base/shape.h"
#include "store/unpack.h"

/* What must be done to stored elements to get their values. */
enum { FIX_SWAP = 1, FIX_CONJUGATE = 2, FIX_NEGATE = 4 };

struct array {
    enum dtype dtype;
    struct shape shape;
    int64_t strides[MAX_AXES]; /* in elements, never negative; all of it lies within the storage */
    struct packed storage;
    uint64_t skip; /* bytes of the plain storage before the first element */
    unsigned fixes;
    uint32_t crc; /* of the whole storage; 0 if none is recorded */
    bool lost;    /* its description survives, its bytes do not */
};

/* A C-order array that fills a window. False if its size is not the window's. */
bool array_fill(struct array *array, enum dtype dtype, const struct shape *shape, struct window window);
/* Bytes from the first element to past the last; false if that overflows. */
bool array_span(const struct array *array, uint64_t *bytes);

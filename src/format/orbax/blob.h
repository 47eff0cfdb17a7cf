/* The values of the key-value store in which zarr keeps an array. */
#pragma once

#include "store/unpack.h"

/* Its bytes are the window. If `inner` has a length, they are that range of what the window unpacks to instead. */
struct blob {
    struct window window;
    struct inner_range inner;
    int rank; /* the process that wrote it */
};

uint64_t blob_length(const struct blob *blob);
/* False if the part does not lie within the whole. */
bool blob_part(const struct blob *whole, uint64_t offset, uint64_t length, struct blob *part);
/* Safe from any thread. */
int blob_read(const struct blob *blob, void *bytes, struct error *err);
/* Whether the last four bytes are the CRC-32C of all the others. */
bool ends_in_crc32c(const void *bytes, size_t length);
uint32_t crc32c(const void *bytes, size_t length);

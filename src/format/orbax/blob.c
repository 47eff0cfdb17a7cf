#include "format/orbax/blob.h"

#include <pthread.h>

#include "base/checked.h"
#include "base/limits.h"

uint64_t blob_length(const struct blob *blob)
{
    return blob->inner.length ? blob->inner.length : blob->window.length;
}

bool blob_part(const struct blob *whole, uint64_t offset, uint64_t length, struct blob *part)
{
    if (!range_fits(offset, length, blob_length(whole)))
        return false;
    *part = *whole;
    if (!whole->inner.length)
        return window_part(whole->window, offset, length, &part->window);
    part->inner = (struct inner_range){.offset = whole->inner.offset + (uint32_t)offset, .length = (uint32_t)length};
    if (!length)
        part->window.length = 0;
    return true;
}

int blob_read(const struct blob *blob, void *bytes, struct error *err)
{
    struct window plain;
    struct packed packed = {.window = blob->window,
                            .packing = blob->inner.length ? PACKING_ZSTD : PACKING_NONE,
                            .most = MAX_UNPACKED_OTHER};
    if (unpack_acquire(&packed, &plain, err) < 0)
        return -1;
    int rc = window_read(plain, blob->inner.offset, bytes, blob_length(blob), err);
    unpack_release(plain);
    return rc;
}

/* zlib has only the other CRC-32. */
static uint32_t castagnoli[256];

static void make_table(void)
{
    for (uint32_t byte = 0; byte < COUNT_OF(castagnoli); byte++) {
        castagnoli[byte] = byte;
        for (int bit = 0; bit < 8; bit++)
            castagnoli[byte] = castagnoli[byte] >> 1 ^ (castagnoli[byte] & 1 ? 0x82f63b78 : 0);
    }
}

uint32_t crc32c(const void *bytes, size_t length)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_table);
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < length; i++)
        crc = crc >> 8 ^ castagnoli[(crc ^ ((const uint8_t *)bytes)[i]) & 0xff];
    return ~crc;
}

bool ends_in_crc32c(const void *bytes, size_t length)
{
    return length >= 4 && crc32c(bytes, length - 4) == load_le((const char *)bytes + length - 4, 4);
}

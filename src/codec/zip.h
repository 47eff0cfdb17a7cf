/* Zip archives inside any window: says where each entry's bytes lie, and lays out new ones. */
#pragma once

#include "base/arena.h"
#include "base/map.h"
#include "store/unpack.h"

struct zip_entry {
    const char *name;
    uint64_t header, packed_size, size;
    uint64_t data; /* 0 until the local header has been read */
    uint32_t crc;
    uint16_t method;
};

struct zip {
    struct window window;
    VEC(struct zip_entry) entries;
    struct map by_name;
    struct arena arena;
};

/* Reads the central directory. The zip needs closing even on failure. */
int zip_open(struct zip *zip, struct window window, struct error *err);
/* For a zip that has lost its end: finds the entries that are whole by reading it from the start. */
int zip_salvage(struct zip *zip, struct window window, struct error *err);
void zip_close(struct zip *zip);
/* Whether it ends as a finished zip does. */
bool zip_is_complete(struct window window);
/* Zeroes the CRCs in the directory of a whole zip in memory, so that zips which differ only in their data have equal
 * directories. Returns where the directory starts, or 0 if the zip ends in a comment or needs its zip64 record. */
size_t zip_blank_checksums(uint8_t *bytes, size_t length);

struct zip_entry *zip_find(const struct zip *zip, const char *name);
int zip_locate(const struct zip *zip, struct zip_entry *entry, struct packed *data, struct error *err);

/* Writes stored entries with zero CRCs, each aligned to 64 bytes. The caller keeps the bytes in between. */
struct zip_writer {
    struct buffer directory;
    uint64_t position, count;
};

/* Appends the local header of an entry. Its `size` bytes must follow. */
void zip_write_header(struct zip_writer *writer, struct buffer *out, const char *name, uint64_t size);
/* Appends the central directory, and frees the writer. */
void zip_write_end(struct zip_writer *writer, struct buffer *out);

/* Unpacks one stream from its start to its end, a part at a time. Not for several threads at once. */
#pragma once

#include "store/unpack.h"

struct decoder;

/* What decoder_read returns if the fault is in the data, so that trying again cannot help. */
enum { DECODER_DAMAGED = -2 };

/* It ignores `packed->inner`. The file must be there whenever the decoder is read. */
struct decoder *decoder_new(const struct packed *packed) NEVER_NULL;
void decoder_free(struct decoder *decoder);

/* Fills the buffer unless the stream ends first, and sets `*length`. Once `most` bytes have come, it makes sure that
 * the stream ends there. */
int decoder_read(struct decoder *decoder, void *bytes, size_t capacity, size_t *length, struct error *err);
/* How many plain bytes it has given. */
uint64_t decoder_position(const struct decoder *decoder);
bool decoder_has_ended(const struct decoder *decoder);
size_t decoder_memory(const struct decoder *decoder);

/* Whether the window starts with a zstd frame that has no checksum at its end. */
bool zstd_lacks_checksum(struct window window);

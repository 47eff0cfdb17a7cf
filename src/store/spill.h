/* One nameless temporary file for the process, for unpacked data that is read in no order and is too large to stay in
 * memory. Safe from any thread. */
#pragma once

#include "store/decoder.h"

/* Runs a new decoder into the file. The stream is known to be `length` bytes long. Fails as decoder_read does. */
int spill_write(struct decoder *decoder, uint64_t length, struct window *spilt, struct error *err);
void spill_drop(struct window spilt);
/* Whether it holds more than its share of the disk. */
bool spill_is_full(void);
/* Leaves the file to the parent of a forked child, which must forget every window on it. */
void spill_after_fork(void);

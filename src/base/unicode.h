/* Text as UTF-8: checking it, making it safe to show, and converting to it. */
#pragma once

#include "base/buffer.h"

/* The number of bytes in the UTF-8 character at `text`, or 0 if it is not valid. */
size_t text_utf8_length(const char *text, size_t available);
/* Appends the text with control characters, invalid UTF-8 and the bytes of `also` percent-encoded. */
void text_escape(struct buffer *out, const char *text, const char *also);
/* Rewrites a file's bytes as plain UTF-8: it drops a byte-order mark, and converts UTF-16 that has one. Half of a
 * surrogate pair becomes U+FFFD. */
void text_decode(struct buffer *text);
/* The length of the run of printable ASCII at the start of the text, up to the first of the ASCII `stops`. */
size_t text_plain_length(const char *text, size_t available, const char *stops);

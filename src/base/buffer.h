/* Growing bytes or text. All zeros is an empty buffer. */
#pragma once

#include <stdint.h>

#include "base/memory.h"

struct buffer {
    char *data;
    size_t length, capacity;
};

/* Appends `size` bytes for the caller to fill. */
char *buffer_extend(struct buffer *buffer, size_t size) NEVER_NULL;
void buffer_add(struct buffer *buffer, const void *bytes, size_t size);
void buffer_fill(struct buffer *buffer, char byte, size_t count);
void buffer_char(struct buffer *buffer, char byte);
void buffer_puts(struct buffer *buffer, const char *text);
void buffer_printf(struct buffer *buffer, const char *format, ...) PRINTF_LIKE(2);
void buffer_int(struct buffer *buffer, int64_t number);
/* As "[4,8]". */
void buffer_ints(struct buffer *buffer, const int64_t *numbers, int count);
/* The shortest digits that read back as the same number. */
void buffer_double(struct buffer *buffer, double number);
void buffer_le(struct buffer *buffer, uint64_t number, size_t size);

/* The contents as a string, valid until the next change. */
char *buffer_text(struct buffer *buffer) NEVER_NULL;
void buffer_free(struct buffer *buffer);

enum { MOST_INT_BYTES = 20 };
/* Writes a number in decimal, with no terminator, and returns its end. */
char *put_int(char *at, int64_t number);

#include "base/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

char *buffer_extend(struct buffer *buffer, size_t size)
{
    if (size >= buffer->capacity - buffer->length) { /* There is always room for the terminator. */
        size_t capacity = buffer->length + buffer->length / 2 + size + 64;
        buffer->data = xrealloc(buffer->data, capacity, 1);
        buffer->capacity = capacity;
    }
    buffer->length += size;
    return buffer->data + buffer->length - size;
}

void buffer_add(struct buffer *buffer, const void *bytes, size_t size)
{
    if (size)
        memcpy(buffer_extend(buffer, size), bytes, size);
}

void buffer_fill(struct buffer *buffer, char byte, size_t count)
{
    memset(buffer_extend(buffer, count), byte, count);
}

void buffer_char(struct buffer *buffer, char byte)
{
    *buffer_extend(buffer, 1) = byte;
}

void buffer_puts(struct buffer *buffer, const char *text)
{
    buffer_add(buffer, text, strlen(text));
}

void buffer_printf(struct buffer *buffer, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    size_t length = (size_t)vsnprintf(NULL, 0, format, args);
    va_end(args);
    va_start(args, format);
    vsnprintf(buffer_extend(buffer, length), length + 1, format, args);
    va_end(args);
}

char *put_int(char *at, int64_t number)
{
    uint64_t rest = number < 0 ? 0 - (uint64_t)number : (uint64_t)number;
    char *end = at + 1 + (number < 0);
    for (uint64_t power = 10; power <= rest; power *= 10) /* 10^19 fits, and is more than any magnitude. */
        end++;
    *at = '-';
    at = end;
    do
        *--at = (char)('0' + rest % 10);
    while (rest /= 10);
    return end;
}

void buffer_int(struct buffer *buffer, int64_t number)
{
    char *end = put_int(buffer_extend(buffer, MOST_INT_BYTES), number);
    buffer->length = (size_t)(end - buffer->data);
}

void buffer_ints(struct buffer *buffer, const int64_t *numbers, int count)
{
    buffer_char(buffer, '[');
    for (int i = 0; i < count; i++) {
        if (i)
            buffer_char(buffer, ',');
        buffer_int(buffer, numbers[i]);
    }
    buffer_char(buffer, ']');
}

void buffer_double(struct buffer *buffer, double number)
{
    char digits[32];
    for (int precision = 15; precision <= 17; precision++) {
        snprintf(digits, sizeof digits, "%.*g", precision, number);
        if (strtod(digits, NULL) == number)
            break;
    }
    buffer_puts(buffer, digits);
}

void buffer_le(struct buffer *buffer, uint64_t number, size_t size)
{
    buffer_add(buffer, &number, size);
}

char *buffer_text(struct buffer *buffer)
{
    *buffer_extend(buffer, 0) = '\0';
    return buffer->data;
}

void buffer_free(struct buffer *buffer)
{
    free(buffer->data);
    *buffer = (struct buffer){0};
}

#include "base/unicode.h"

#include <endian.h>
#include <stdbool.h>
#include <string.h>
#include <unistr.h>

size_t text_utf8_length(const char *text, size_t available)
{
    ucs4_t point;
    int length = (unsigned char)*text < 0x80 ? 1 : u8_mbtoucr(&point, (const uint8_t *)text, available);
    return length > 0 ? (size_t)length : 0;
}

/* Tests eight bytes at once. A subtraction that borrows sets the high bit of a byte. */
static bool is_plain_word(uint64_t word, const char *stops)
{
    const uint64_t ones = UINT64_MAX / 0xff;
    uint64_t odd = word | (word + ones) | (word - 0x20 * ones);
    for (; *stops; stops++)
        odd |= (word ^ (uint8_t)*stops * ones) - ones;
    return !(odd & 0x80 * ones);
}

size_t text_plain_length(const char *text, size_t available, const char *stops)
{
    uint64_t word = 0;
    size_t length = 0;
    for (; length + sizeof word <= available; length += sizeof word) {
        memcpy(&word, text + length, sizeof word);
        if (!is_plain_word(word, stops))
            break;
    }
    while (length < available && is_plain_word((uint8_t)text[length] * (UINT64_MAX / 0xff), stops))
        length++;
    return length;
}

void text_escape(struct buffer *out, const char *text, const char *also)
{
    for (const char *end = text + strlen(text); text < end;) {
        unsigned char byte = (unsigned char)*text;
        size_t length = text_plain_length(text, (size_t)(end - text), also);
        length = length ? length : text_utf8_length(text, (size_t)(end - text));
        bool control = byte < 0x20 || byte == 0x7f || (byte == 0xc2 && (unsigned char)text[1] < 0xa0);
        if (length == 0 || control || strchr(also, byte)) {
            buffer_printf(out, "%%%02X", byte);
            text++;
        } else {
            buffer_add(out, text, length);
            text += length;
        }
    }
}

static bool starts_with(const struct buffer *text, const char *mark)
{
    return text->length >= strlen(mark) && memcmp(text->data, mark, strlen(mark)) == 0;
}

static void convert_utf16(struct buffer *text, bool big_endian)
{
    uint16_t *units = (uint16_t *)(void *)text->data; /* A buffer's memory is aligned for any type. */
    size_t count = text->length / sizeof *units;
    for (size_t i = 0; i < count; i++)
        units[i] = big_endian ? be16toh(units[i]) : le16toh(units[i]);
    struct buffer plain = {0};
    for (size_t i = 1; i < count;) {
        ucs4_t point;
        uint8_t bytes[4];
        i += (size_t)u16_mbtouc(&point, units + i, count - i);
        buffer_add(&plain, bytes, (size_t)u8_uctomb(bytes, point, sizeof bytes));
    }
    buffer_free(text);
    *text = plain;
}

void text_decode(struct buffer *text)
{
    static const char utf8_mark[] = "\xef\xbb\xbf", big_endian_mark[] = "\xfe\xff", little_endian_mark[] = "\xff\xfe";
    if (starts_with(text, utf8_mark)) {
        text->length -= strlen(utf8_mark);
        memmove(text->data, text->data + strlen(utf8_mark), text->length);
    } else if (starts_with(text, big_endian_mark) || starts_with(text, little_endian_mark)) {
        convert_utf16(text, starts_with(text, big_endian_mark));
    }
    text->data = buffer_text(text); /* This adds the terminator. */
}

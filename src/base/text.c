#include "base/text.h"

#include <ctype.h>
#include <fnmatch.h>

#include "base/checked.h"

static const char DIGITS[] = "0123456789";

const char *text_after(const char *text, const char *prefix)
{
    size_t length = strlen(prefix);
    return text && strncmp(text, prefix, length) == 0 ? text + length : NULL;
}

bool text_has_suffix(const char *text, const char *suffix)
{
    size_t length = strlen(text), wanted = strlen(suffix);
    return length >= wanted && strcasecmp(text + length - wanted, suffix) == 0;
}

const char *text_last(const char *text, char separator)
{
    const char *found = strrchr(text, separator);
    return found ? found + 1 : text;
}

bool text_matches_any(const char *text, const char *const *patterns)
{
    for (; *patterns; patterns++)
        if (fnmatch(*patterns, text, FNM_CASEFOLD) == 0)
            return true;
    return false;
}

bool text_to_count(const char *text, int64_t *number)
{
    return text && text_scan(text, "#", number);
}

bool text_scan(const char *name, const char *pattern, int64_t *numbers)
{
    for (; *pattern; pattern++) {
        if (*pattern == '#') {
            size_t digits = strspn(name, DIGITS);
            if (digits == 0 || digits > 18)
                return false;
            *numbers++ = strtoll(name, NULL, 10);
            name += digits;
        } else if (tolower((unsigned char)*name++) != tolower((unsigned char)*pattern)) {
            return false;
        }
    }
    return *name == '\0';
}

/* '/' sorts first, so that a folder's contents stay together. */
static int weight(char c)
{
    return c == '/' ? 1 : c ? (unsigned char)c + 1 : 0;
}

int text_compare_natural(const char *a, const char *b)
{
    while (*a || *b) {
        if (isdigit((unsigned char)*a) && isdigit((unsigned char)*b)) {
            size_t a_zeros = strspn(a, "0"), b_zeros = strspn(b, "0");
            size_t a_digits = strspn(a + a_zeros, DIGITS), b_digits = strspn(b + b_zeros, DIGITS);
            int order = compare_i64((int64_t)a_digits, (int64_t)b_digits);
            if (order == 0)
                order = memcmp(a + a_zeros, b + b_zeros, a_digits);
            if (order == 0)
                order = compare_i64((int64_t)a_zeros, (int64_t)b_zeros);
            if (order)
                return order;
            a += a_zeros + a_digits;
            b += b_zeros + b_digits;
        } else if (*a++ != *b++) {
            return weight(a[-1]) - weight(b[-1]);
        }
    }
    return 0;
}

static int compare_strings(const void *a, const void *b)
{
    return text_compare_natural(*(const char *const *)a, *(const char *const *)b);
}

void strings_sort(strings *list)
{
    vec_sort(list, compare_strings);
}

size_t text_utf8_length(const char *text, size_t available)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    if (bytes[0] < 0x80)
        return 1;
    size_t length = bytes[0] >= 0xf8 ? 0 : bytes[0] >= 0xf0 ? 4 : bytes[0] >= 0xe0 ? 3 : bytes[0] >= 0xc0 ? 2 : 0;
    if (length == 0 || length > available)
        return 0;
    uint32_t point = bytes[0] & (0xffU >> (length + 1));
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        point = point << 6 | (bytes[i] & 0x3f);
    }
    bool surrogate = point >= 0xd800 && point <= 0xdfff;
    return point < smallest[length] || point > 0x10ffff || surrogate ? 0 : length;
}

void text_escape(struct buffer *out, const char *text, const char *also)
{
    for (const char *end = text + strlen(text); text < end;) {
        unsigned char byte = (unsigned char)*text;
        size_t length = text_utf8_length(text, (size_t)(end - text));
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

void text_size(struct buffer *out, uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double size = (double)bytes;
    size_t unit = 0;
    for (; size >= 1024 && unit + 1 < COUNT_OF(units); unit++)
        size /= 1024;
    buffer_printf(out, "%.*f %s", unit > 0, size, units[unit]);
}

static void add_utf8(struct buffer *out, uint32_t point)
{
    static const unsigned char lead[] = {0, 0xc0, 0xe0, 0xf0};
    int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    buffer_char(out, (char)(lead[more] | point >> 6 * more));
    while (more--)
        buffer_char(out, (char)(0x80 | (point >> 6 * more & 0x3f)));
}

static uint32_t utf16_unit(const char *at, bool big_endian)
{
    uint16_t unit = (uint16_t)load_le(at, 2);
    return big_endian ? __builtin_bswap16(unit) : unit;
}

void text_decode(struct buffer *text)
{
    const char *bytes = buffer_text(text);
    bool big_endian = text_after(bytes, "\xfe\xff");
    struct buffer plain = {0};
    if (text_after(bytes, "\xef\xbb\xbf")) {
        buffer_add(&plain, bytes + 3, text->length - 3);
    } else if (big_endian || text_after(bytes, "\xff\xfe")) {
        for (size_t i = 2; i + 2 <= text->length; i += 2) {
            uint32_t point = utf16_unit(bytes + i, big_endian);
            if (point >> 10 == 0x36 && i + 4 <= text->length) {
                i += 2;
                point = 0x10000 + ((point & 0x3ff) << 10 | (utf16_unit(bytes + i, big_endian) & 0x3ff));
            }
            add_utf8(&plain, point);
        }
    } else {
        return;
    }
    buffer_free(text);
    *text = plain;
}

void text_lines(char *text, strings *lines)
{
    for (char *line; (line = strsep(&text, "\r\n"));) {
        line += strspn(line, " \t");
        size_t length = strlen(line);
        while (length && strchr(" \t", line[length - 1]))
            line[--length] = '\0';
        if (length)
            vec_push(lines, line);
    }
}

/* Insertions, deletions, changes and swaps of neighbours. */
static size_t edit_distance(const char *a, size_t a_length, const char *b, size_t b_length)
{
    size_t width = b_length + 1, *rows = xcalloc(3 * width, sizeof *rows), distance = 0;
    for (size_t i = 0; i <= a_length; i++) {
        size_t *row = rows + i % 3 * width, *above = rows + (i + 2) % 3 * width, *older = rows + (i + 1) % 3 * width;
        for (size_t j = 0; j <= b_length; j++) {
            distance = i + j;
            if (i && j)
                distance = min_u64(min_u64(above[j], row[j - 1]) + 1, above[j - 1] + (a[i - 1] != b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                distance = min_u64(distance, older[j - 2] + 1);
            row[j] = distance;
        }
    }
    free(rows);
    return distance;
}

void nearest_consider(struct nearest *nearest, const char *candidate)
{
    size_t length = strlen(nearest->word), other = strlen(candidate);
    size_t bound = nearest->best ? nearest->distance : length / 3 + 2;
    if ((length > other ? length - other : other - length) >= bound)
        return;
    size_t distance = edit_distance(nearest->word, length, candidate, other);
    if (distance < bound) {
        nearest->best = candidate;
        nearest->distance = distance;
    }
}

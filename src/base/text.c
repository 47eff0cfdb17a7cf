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

static bool ends_differ(char of_pattern, char of_text)
{
    return isalnum((unsigned char)of_pattern) && tolower((unsigned char)of_pattern) != tolower((unsigned char)of_text);
}

/* Every name of a folder meets dozens of patterns, and most are ruled out by their first or last letter. */
bool text_matches_any(const char *text, const char *const *patterns)
{
    size_t length = strlen(text);
    for (; *patterns; patterns++) {
        const char *pattern = *patterns;
        bool cannot = length && *pattern &&
                      (ends_differ(*pattern, *text) || ends_differ(pattern[strlen(pattern) - 1], text[length - 1]));
        if (!cannot && fnmatch(pattern, text, FNM_CASEFOLD) == 0)
            return true;
    }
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

static size_t count_digits(const char *text, char highest)
{
    size_t count = 0;
    while (text[count] >= '0' && text[count] <= highest)
        count++;
    return count;
}

int text_compare_natural(const char *a, const char *b)
{
    size_t shared = 0;
    while (a[shared] && a[shared] == b[shared])
        shared++;
    while (shared && isdigit((unsigned char)a[shared - 1])) /* A number is compared whole. */
        shared--;
    for (a += shared, b += shared; *a || *b;) {
        if (isdigit((unsigned char)*a) && isdigit((unsigned char)*b)) {
            size_t a_zeros = count_digits(a, '0'), b_zeros = count_digits(b, '0');
            size_t a_digits = count_digits(a + a_zeros, '9'), b_digits = count_digits(b + b_zeros, '9');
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

void text_size(struct buffer *out, uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double size = (double)bytes;
    size_t unit = 0;
    for (; size >= 1024 && unit + 1 < COUNT_OF(units); unit++)
        size /= 1024;
    buffer_printf(out, "%.*f %s", unit > 0, size, units[unit]);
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

/* Small things to do with strings. */
#pragma once

#include <stdbool.h>
#include <string.h>

#include "base/arena.h"
#include "base/buffer.h"
#include "base/unicode.h"

typedef VEC(const char *) strings;

/* False if either is NULL. */
static inline bool text_is(const char *a, const char *b)
{
    return a && b && strcmp(a, b) == 0;
}

/* What follows the prefix, or NULL if the text lacks it or is NULL. */
const char *text_after(const char *text, const char *prefix);
/* Ignores letter case: for the suffixes of file names. */
bool text_has_suffix(const char *text, const char *suffix);
/* What follows the last separator, or the whole text. */
const char *text_last(const char *text, char separator);
/* Whether the text matches one of the fnmatch patterns in a NULL-ended list, ignoring letter case. */
bool text_matches_any(const char *text, const char *const *patterns);
/* Whether the whole text is a decimal number of at most 18 digits. */
bool text_to_count(const char *text, int64_t *number);
/* Matches a whole name, ignoring letter case. Each '#' of the pattern takes a number, stored in turn. */
bool text_scan(const char *name, const char *pattern, int64_t *numbers);

/* Orders runs of digits by value: layer 2 before layer 10. Zero only for equal strings. */
int text_compare_natural(const char *a, const char *b);
void strings_sort(strings *list);

/* As "1.5 GiB". */
void text_size(struct buffer *out, uint64_t bytes);

/* Cuts text in place into lines, trimmed of spaces and CR. Empty lines are left out. */
void text_lines(char *text, strings *lines);

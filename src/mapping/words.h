/* Cuts a mapping file into statements, and those into words. This header is private to the parser. */
#pragma once

#include "mapping/mapping.h"

struct words {
    const char *rest; /* of the text */
    size_t line;      /* on which the statement starts; the first is 1 */
    size_t lines_read;
    strings all; /* of the statement */
    size_t next;
};

/* Moves to the next statement, and returns false at the end. A line that ends in `=` or `,` goes on in the next. */
bool words_advance(struct words *words, struct arena *arena);
/* The next word, or NULL at the end of the statement. */
const char *words_peek(const struct words *words);
/* Takes the next word if it is this one. */
bool words_take(struct words *words, const char *word);
/* Takes the next word unless it is a mark such as `=`, and otherwise gives NULL. */
const char *words_take_name(struct words *words);
/* Fails with "expected WHAT", and names the word that stands there. */
int words_fail(const struct words *words, const char *what, struct error *err);

/* Takes a pattern in brackets, if one comes next. */
int words_take_pattern(struct words *words, struct arena *arena, struct pattern *pattern, struct error *err);

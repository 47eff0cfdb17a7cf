/* Names with placeholders, such as "layers.{layer}.norm". A placeholder stands for a number. */
#pragma once

#include "base/text.h"

enum { MOST_PLACEHOLDERS = 4 };

/* The numbers that a name has in the places of a pattern. It borrows the pattern. */
struct binding {
    struct {
        const char *placeholder; /* at its opening brace */
        int64_t number;
    } at[MOST_PLACEHOLDERS];
    size_t count;
};

/* Lists the placeholders of a pattern, each with the number 0. Returns false if one is malformed or comes twice, or if
 * there are too many. The other functions take only patterns that have passed this. */
bool name_placeholders(const char *pattern, struct binding *binding);
/* Whether the binding has a number for each placeholder of the pattern. */
bool name_is_bound(const char *pattern, const struct binding *binding);

bool name_matches(const char *pattern, const char *name, struct binding *binding);
const char *name_fill(struct arena *arena, const char *pattern, const struct binding *binding) NEVER_NULL;
/* Replaces the first run of whole components that matches `from`, and gives NULL if there is none. A placeholder of
 * `to` gets its number from that match, or else from what the binding held before. */
const char *name_replace(struct arena *arena, const char *name, const char *from, const char *to,
                         struct binding *binding);

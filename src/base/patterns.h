/* Finds which of a list of Python regular expressions matches a parameter's name, as re.match would. */
#pragma once

#include <stdbool.h>

#include "base/arena.h"
#include "base/map.h"

/* All zeros is an empty list. It is not for several threads at once. */
struct patterns {
    struct map literals; /* AutoTP writes one escaped name for each parameter, so these are looked up. */
    VEC(struct regex *) regexes;
    struct arena arena;
    bool unreadable; /* A pattern is not understood, or took too long, so no answer can be trusted. */
};

/* A NULL pattern makes the list unreadable. */
void patterns_add(struct patterns *patterns, const char *pattern, const void *meaning);
/* Returns the meaning of the first pattern that matches at the start of the name, or NULL. A literal name goes before
 * any other pattern. The caller looks at `unreadable` afterwards. */
const void *patterns_match(struct patterns *patterns, const char *name);
void patterns_free(struct patterns *patterns);

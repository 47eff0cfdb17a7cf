/* Finds which of a list of Python regular expressions matches a parameter's name. */
#pragma once

#include <regex.h>

#include "base/map.h"
#include "base/text.h"

/* All zeros is an empty list. */
struct patterns {
    struct map exact; /* AutoTP writes one escaped name for each parameter */
    VEC(struct loose_pattern {
        regex_t regex;
        const void *meaning;
    } *) loose;
    struct arena arena;
    bool unreadable; /* some pattern uses more than is understood, so no answer can be trusted */
};

void patterns_add(struct patterns *patterns, const char *pattern, const void *meaning);
/* The meaning of the first that matches at the start of the name, or NULL. */
const void *patterns_match(const struct patterns *patterns, const char *name);
void patterns_free(struct patterns *patterns);

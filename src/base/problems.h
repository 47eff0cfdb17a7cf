/* A list of things to tell the user, each once: what problems.txt shows. Safe from any thread. */
#pragma once

#include "base/lock.h"
#include "base/map.h"
#include "base/text.h"

enum severity {
    PROBLEM_NOTE,   /* the checkpoint is sound, but something could not be named, shown or done */
    PROBLEM_DAMAGE, /* `check` fails on it */
};

struct problem {
    enum severity severity;
    char *text; /* one line, safe for a terminal */
};

struct problems {
    struct lock lock;
    VEC(struct problem) list;
    struct map seen;
    size_t dropped;
};

void problems_init(struct problems *problems);
void problems_free(struct problems *problems);
/* Past ten thousand lines the oldest notes make way, so that a long-lived mount stays bounded. */
void problems_add(struct problems *problems, enum severity severity, const char *format, ...) PRINTF_LIKE(3);
void problems_write(struct problems *problems, struct buffer *out);
bool problems_have_damage(struct problems *problems);
size_t problems_count(struct problems *problems);
/* A copy of the first line of damage, or else of the first line. */
const char *problems_first(struct problems *problems, struct arena *arena);

/* A list of things to tell the user, each once: what problems.txt shows. Safe from any thread. */
#pragma once

#include "base/lock.h"
#include "base/map.h"
#include "base/text.h"

enum severity {
    PROBLEM_NOTE,   /* The checkpoint is sound, but something could not be named, shown or done. */
    PROBLEM_DAMAGE, /* `check` fails on it. */
};

/* The index stores these numbers, so new kinds go at the end. */
enum problem_kind {
    PROBLEM_OTHER,
    PROBLEM_UNREADABLE, /* A tensor has a gap or a lost shard. */
    PROBLEM_OVERLAP,    /* Two shards claim the same elements. */
};

/* It is shown as one line, "path: file: text", without the parts that are NULL. */
struct problem {
    enum severity severity;
    enum problem_kind kind;
    const char *path; /* The path in the tree that it is about, or NULL. */
    const char *file; /* The file of the checkpoint that it is about, or NULL. */
    const char *text; /* The cause alone. It is one line, and safe for a terminal. */
};

/* The fields are private to problems.c. */
struct problems {
    struct lock lock;
    VEC(struct problem_line *) list;
    struct map by_line;
    size_t dropped;
};

void problems_init(struct problems *problems);
void problems_free(struct problems *problems);

/* Adds a copy of `about`, whose text is made from the format. A line that is already listed is not added again. Past
 * ten thousand lines the oldest notes make way, so that a long-lived mount stays bounded. */
void problems_add_about(struct problems *problems, struct problem about, const char *format, ...) PRINTF_LIKE(3);
/* Adds a problem that has no path and no file. */
void problems_add(struct problems *problems, enum severity severity, const char *format, ...) PRINTF_LIKE(3);
/* Adds an error as a problem, with the file that the error is about. */
void problems_add_error(struct problems *problems, enum severity severity, const struct error *err);

/* Visits copies of the problems in the order in which they were added. No lock is held during a visit, so `visit` may
 * take any. The record and its strings are valid only until `visit` returns. */
void problems_each(struct problems *problems, void (*visit)(void *context, const struct problem *), void *context);
void problems_write(struct problems *problems, struct buffer *out);
bool problems_have_damage(struct problems *problems);
size_t problems_count(struct problems *problems);
/* A copy of the first line of damage, or else of the first line. */
const char *problems_first(struct problems *problems, struct arena *arena);

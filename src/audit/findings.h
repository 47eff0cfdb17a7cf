/* What `check` has found. Findings may be added from any thread. */
#pragma once

#include "base/problems.h"

struct finding {
    enum severity severity;
    const char *path, *element, *file; /* each NULL where it does not apply */
    int rank;                          /* or -1 */
    const char *text;
};

struct findings {
    struct lock lock;
    VEC(struct finding) list;
    struct arena arena;
};

void findings_init(struct findings *findings);
void findings_free(struct findings *findings);
/* Adds a copy of the finding, whose text is made from the format. */
void findings_add(struct findings *findings, struct finding finding, const char *format, ...) PRINTF_LIKE(3);
/* Puts the errors first, and each severity in natural order. */
void findings_sort(struct findings *findings);

/* Reads all that was saved, piece by piece, and says what is wrong with it and where. */
#pragma once

#include "base/threads.h"
#include "model/model.h"

struct finding {
    enum severity severity;
    const char *path, *element, *file; /* each NULL where it does not apply */
    int rank;                          /* or -1 */
    const char *text;
};

struct findings {
    VEC(struct finding) list; /* failures first, in natural order */
    struct arena arena;
};

/* The model must be one that no edit has touched. */
void check_model(const struct model *model, struct findings *findings, struct progress *progress);
void findings_free(struct findings *findings);

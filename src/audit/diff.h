/* What differs between two models: their tensors, their plain values and their groups' options. */
#pragma once

#include "audit/compare.h"
#include "model/model.h"

enum difference_status {
    DIFF_ADDED,
    DIFF_REMOVED,
    DIFF_RESHAPED,
    DIFF_CHANGED,
    DIFF_CLOSE,
    DIFF_UNCHANGED,
    DIFF_UNREADABLE
};

struct difference {
    const char *path;
    enum difference_status status;
    const struct comparison *comparison; /* set for two tensors of one shape */
    const char *detail;                  /* for DIFF_UNREADABLE, why */
};

struct differences {
    VEC(struct difference) list; /* in natural order, with the options last */
    VEC(struct comparison) comparisons;
    struct arena arena;
};

/* Every tensor gets a row, and a value or an option only if it differs. If there is a glob, a path must match one. */
void diff_models(const struct model *a, const struct model *b, const strings *globs, struct tolerance tolerance,
                 struct progress *progress, struct differences *differences);
void differences_free(struct differences *differences);

/* Where ckptfs keeps what it keeps for one checkpoint. */
#pragma once

#include "naming/naming.h"

struct place {
    char *index;   /* a file; NULL where there is no home */
    char *overlay; /* a folder; likewise */
    char *naming;  /* the naming options, as text that differs whenever they do; "" for none */
};

/* `state` is --state, resolved, or NULL. `checkpoint` is a resolved path. */
void place_find(struct place *place, const char *state, const char *checkpoint, const struct naming_options *options);
void place_free(struct place *place);

/* Shows a pickled value as JSON. What JSON lacks becomes an object whose first key starts with '$'. */
#pragma once

#include "base/json.h"
#include "codec/pickle.h"

/* One walk over a pickle: it bounds the expansion of shared references and finds cycles. */
struct pickle_walk {
    const char *name; /* for errors */
    uint8_t *marks;
    uint64_t budget;
};

enum { MARK_ON_PATH = 1, MARK_SHOWN = 2, MARK_FIRST_FREE = 4 }; /* the higher bits are the caller's */

void pickle_walk_begin(struct pickle_walk *walk, const struct pickle *pickle, const char *name);
void pickle_walk_end(struct pickle_walk *walk);
/* Accounts for visiting a value at a depth; fails past a limit. */
int pickle_walk_step(struct pickle_walk *walk, uint64_t cost, int depth, struct error *err);

/* NULL past a limit. */
json_t *pickle_to_json(struct pickle_walk *walk, struct value value, int depth, struct error *err);
/* Appends a dict's key as Python's str() would give a string or a number, and any other as JSON. */
int pickle_key_text(struct pickle_walk *walk, struct value key, int depth, struct buffer *out, struct error *err);

/* One walk over a file's pickle, which takes values out of it. Shared references let a short pickle describe a vast
 * value, so the walk has a budget, and each value is charged what it would cost to show. */
#pragma once

#include "codec/pickle_copy.h"
#include "codec/pickle_equal.h"

struct pickle_walk {
    const char *name; /* for errors */
    uint8_t *marks;   /* one for each value_slot() */
    uint64_t budget;
    struct copier copier;
    struct comparer comparer;
    struct ref_map stand_ins;
};

/* The caller sets these two marks on what it opens, and a copy holds a stand-in in place of such a value. */
enum {
    MARK_ON_PATH = 1,   /* It is open now, around the value at hand. */
    MARK_OPENED = 2,    /* It is an object that has been opened. */
    MARK_FIRST_FREE = 4 /* The higher bits are the caller's. */
};

/* Copies go into `heap`. The walk must not move until it ends. */
void pickle_walk_begin(struct pickle_walk *walk, const struct pickle *pickle, const char *name, struct pickle *heap);
void pickle_walk_end(struct pickle_walk *walk);
/* Charges for a visit at a depth. These three fail only with PAST_LIMIT. */
int pickle_walk_step(struct pickle_walk *walk, uint64_t cost, int depth, struct error *err);
/* Charges for all of a value. */
int pickle_walk_charge(struct pickle_walk *walk, struct value value, int depth, struct error *err);
/* Charges for a value and copies it. If `*copy` is an equal value already, it stays, and nothing is stored. */
int pickle_walk_copy(struct pickle_walk *walk, struct value value, int depth, struct value *copy, struct error *err);

/* Which states a parameter lacks, and what a fresh optimizer would start them with. */
#pragma once

#include "overlay/snapshot.h"

struct initial_state {
    char name[256];
    enum dtype dtype;
    struct shape shape;
    uint8_t value[16]; /* one element */
    bool is_master;    /* it starts as the weight instead */
    bool is_number;
    const char *inexact; /* why no value gives an exact resume, or NULL */
};

typedef VEC(struct initial_state) initial_states;

/* Fills in the snapshot's exemplars, has_masters and any_group. */
void find_exemplars(struct snapshot *snapshot);

/* Appends what is missing. A parameter in no group lacks nothing unless it is `asked` for by name.
 * Fails if states are lacking and the optimizer is not known: it is never guessed. */
int plan_missing(const struct snapshot *snapshot, const struct parameter *parameter, bool asked, initial_states *plan,
                 struct error *err);

/* The optimizers that the groups and states show, as "adamw" or "adam|adamw+muon"; nothing if none is known. */
void describe_optimizers(const struct snapshot *snapshot, struct buffer *out);

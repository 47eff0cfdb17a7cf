/* Which states a parameter lacks, and what a fresh optimizer would start them with. */
#pragma once

#include "model/model.h"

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

/* The user has named the parameter, so it is primed even if it is in no group. */
struct asking {
    struct value new_group; /* the options of the group that is being made for it, if one is */
};

/* Appends the states that a parameter lacks. `asked` may be NULL. Fails if some are lacking and the optimizer is not
 * known, which is never guessed. The model must be one that no view has edited. */
int plan_missing(const struct model *model, const struct param *param, const struct asking *asked, initial_states *plan,
                 struct error *err);
/* Whether there are groups, or states of a torch optimizer. */
bool model_shows_optimizer(const struct model *model);
/* Appends the optimizers that the groups and states show, as "adamw" or "adam|adamw+muon"; nothing if none is known. */
void describe_optimizers(const struct model *model, struct buffer *out);

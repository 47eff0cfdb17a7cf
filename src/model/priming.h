/* Which states a parameter lacks, and what a fresh optimizer would start them with. */
#pragma once

#include "model/iter.h"
#include "model/model.h"

struct initial_state {
    char name[256];
    enum dtype dtype;
    struct shape shape;
    uint8_t value[16]; /* one element */
    bool is_master;    /* it starts as the weight instead */
    bool is_number;
    const char *inexact; /* why no value gives an exact resume, or NULL */
    const char *caveat;  /* what the user should be told of an exact value, or NULL */
};

typedef VEC(struct initial_state) initial_states;

/* The user has named the parameter, so it is primed even if it is in no group. */
struct asking {
    struct value new_group; /* the options of the group that is being made for it, if one is */
    const char *state;      /* the state that the user has named, which may be an addable one; or NULL */
    /* Calls that share this read the tensors that show TorchRec's `iter` only once. It starts zeroed, and may be NULL.
     */
    struct iter_witnesses *witnesses;
};

/* Appends the states that a parameter lacks. `asked` may be NULL. Fails if some are lacking and the optimizer is not
 * known, which is never guessed. The model must be one that no view has edited. The user's --optimizer and --step are
 * taken from the model, and tensors are read only if `iter` is among the states. */
int plan_missing(const struct model *model, const struct param *param, const struct asking *asked, initial_states *plan,
                 struct error *err);
/* Appends what a fresh optimizer would hold in each present state but the master, in that state's dtype. */
int plan_fresh(const struct model *model, const struct param *param, initial_states *plan, struct error *err);
/* Whether it is a TorchRec table without states, of which nothing shows that it should have any. */
bool param_may_be_stateless(const struct model *model, const struct param *param);
/* Whether there are groups, or states of a torch optimizer. */
bool model_shows_optimizer(const struct model *model);
/* Appends the optimizers that the groups and states show, as "adamw" or "adam|adamw+muon"; nothing if none is known. */
void describe_optimizers(const struct model *model, struct buffer *out);

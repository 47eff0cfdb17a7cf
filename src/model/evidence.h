/* What a checkpoint shows of each parameter's optimizer. This header is private to src/model. */
#pragma once

#include "model/model.h"

/* A set of optimizers, with a bit for each row of OPTIMIZERS. */
typedef uint64_t kind_set;

static inline kind_set kind_bit(const struct optimizer_kind *kind)
{
    return kind ? (kind_set)1 << (kind - OPTIMIZERS) : 0;
}

struct evidence {
    struct value group;
    const struct param *sibling; /* the parameter whose states show most; it may be the parameter itself, or NULL */
    bool sibling_is_near;        /* It is surely of the same optimizer. */
    bool sibling_is_saved;
    bool is_table;     /* Its optimizer is one of FBGEMM's, or may be. */
    bool is_undecided; /* It is a table that may well have no state at all, as under FBGEMM's SGD. */
};

/* `new_group` has the options of a group that is being made for the parameter, or is absent. */
struct evidence evidence_for(const struct model *model, const struct param *param, struct value new_group);
/* The optimizers that fit. The states of the sibling count first, and the group's options second. */
kind_set evidence_candidates(const struct evidence *evidence);
/* The optimizers that make each of these states. With `whole`, they also make no other that is always there. */
kind_set kinds_of_states(const struct param *param, bool whole);

/* Sets the model's exemplars, and the other facts that priming goes by. */
void evidence_gather(struct model *model);
/* Whether a change to one parameter alters what evidence_gather() finds. A new value does not. */
bool evidence_changes(const struct model *model, const struct param *before, const struct param *after);

/* The exemplars of a group. For NONE they are those of the whole model. */
struct exemplars *exemplars_of(const struct model *model, int64_t group);
/* The first state that is no master; with `only_saved`, the first such that the checkpoint has. */
const struct entry *first_state(const struct param *param, bool only_saved);
/* Finds a present state by its name without the table's. The parameter may be NULL. */
const struct entry *state_called(const struct param *param, const char *name);
bool have_same_states(const struct param *a, const struct param *b);

/* Checkpoints that are merged from others as they are read: those of `ckptfs merge`, and mean=.../ in a run. They are
 * read-only. Safe from any thread. */
#pragma once

#include "merge/merge.h"
#include "tree/tree.h"

#define MEAN_PREFIX "mean="

struct merge_plan {
    struct subtree *const *inputs; /* Each is held for as long as the merge lives. */
    const double *weights;         /* NULL if they are equal. */
    size_t count;
    bool is_lora; /* The two inputs are the base and the adapter. */
    const char *if_not_finite, *adapter_config;
};

/* Gives the root of a merge, in the tree and the step of `near`. */
int node_merge(const struct node *near, const struct merge_plan *plan, struct node *root, struct error *err);

typedef VEC(struct step *) step_vector;

/* Appends the newest `count` finished steps of a run, the oldest first. Only steps that are numbered like most of the
 * others count, so `best` and `final` do not. */
int steps_last(struct tree *tree, struct step *run, int64_t count, step_vector *steps, struct error *err);
/* Gives the folder that "mean=lastN" or "mean=STEP+STEP" stands for in a run. Fails with ENOENT if the run lacks some
 * step. */
int node_mean(struct tree *tree, struct step *run, const char *name, struct node *folder, struct error *err);
/* Does what step_checkpoint() does, for the step of such a folder. The mean is made again whenever one of its steps has
 * changed. */
struct checkpoint *mean_checkpoint(struct tree *tree, struct step *mean, bool *is_new, struct error *err);

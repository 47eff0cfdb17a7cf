/* Makes a model with other parameters than its base has: split, joined, resized, added or left out. Each new parameter
 * is made from some of the base's, and their weights, masters, states and places in the optimizer go along together.
 *
 * The result counts as saved: it has numbers of its own, and model->saved is no longer the checkpoint's. It holds the
 * base, shares its groups and extras, and reads nothing but single-valued states. */
#pragma once

#include "model/model.h"

struct remake;

/* Makes the tensor of a new entry from those of its sources, in their order. `like` is the first source's entry.
 * Returns NULL on failure. */
typedef struct tensor *tensor_maker(void *context, struct arena *arena, const struct entry *like,
                                    struct tensor **inputs, struct error *err);

struct recipe {
    const char *fqn;
    const struct param *const *sources; /* They need not be the base's, but must then outlive the result. */
    size_t count;                       /* at least 1 */
    /* It is called for the weight, and for each state of the weight's shape. If it is NULL, the one source keeps its
     * tensors. A single-valued state is never passed to it, and must be equal in all sources. */
    tensor_maker *make;
    void *context;
    bool takes_any_form; /* `make` also gets states of other forms, which are otherwise an error. */
    bool only_weight;    /* It gets no state and no place in the optimizer. */
    const char *tied_to; /* The FQN of an earlier new parameter, or NULL. A tie of the base stays by itself. */
};

struct remake_options {
    bool keeps_keys;    /* The flat keys under which the base was saved still describe it. */
    bool keeps_order;   /* The optimizer's order is still that of the trainer that saved it. */
    bool no_optimizer;  /* Of the states, only the masters go along. */
    const char *config; /* The text of a new config.json, or NULL. */
};

struct remake *remake_begin(const struct model *base, struct remake_options options) NEVER_NULL;
/* These two live as long as the result. */
struct arena *remake_arena(struct remake *remake) NEVER_NULL;
struct pickle *remake_heap(struct remake *remake) NEVER_NULL;
/* That of the result, which starts as a copy of the base's. */
struct provenance *remake_provenance(struct remake *remake) NEVER_NULL;
/* All that the result is put together from. The extras and the groups may be changed here just before the end. */
struct model_parts *remake_parts(struct remake *remake) NEVER_NULL;
/* Appends a parameter. Fails if its name is taken, or if its sources differ in their states or groups. */
int remake_add(struct remake *remake, const struct recipe *recipe, struct error *err);
/* Appends a weight that the base does not have, and that is not trained. */
int remake_add_weight(struct remake *remake, const char *fqn, struct tensor *weight, struct error *err);
/* The same, as a second name of an earlier new parameter unless `tied_to` is NULL. */
int remake_add_tied_weight(struct remake *remake, const char *fqn, struct tensor *weight, const char *tied_to,
                           struct error *err);
/* Gives the extra at this path another plain value, and adds it if need be. */
void remake_set_extra(struct remake *remake, const char *path, struct value value);
void remake_set_group(struct remake *remake, size_t group, struct value options);
/* Both free the remake. The caller drops the model. */
const struct model *remake_end(struct remake *remake) NEVER_NULL;
void remake_abandon(struct remake *remake);

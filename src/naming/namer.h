/* Shared by the files that do the naming. */
#pragma once

#include "naming/naming.h"

struct weight {
    struct item *item;
    const char *saved_name, *fqn, *former_fqn, *tied_to;
};

struct saved_state {
    const char *name;
    struct item *item;
};

/* A parameter as an optimizer knows it. */
struct owner {
    const char *saved_name, *fqn, *former_fqn;
    const char *numbered;           /* its "#<id>", if nothing in its groups names it */
    const struct tensor *parameter; /* its own copy of the weight, which only a pickled optimizer has */
    const struct item *item;        /* the dict of its states, where they are nested */
    int64_t id;                     /* -1 where it is keyed by name */
    int64_t group;                  /* among those of its optimizer, or NONE */
    VEC(struct saved_state) states;
};

struct saved_group {
    struct value options; /* with `params` as it was saved */
    struct item *item;    /* NULL unless its options are items of their own */
};

struct optimizer {
    struct item *item;
    struct part *part;
    enum key_style style;
    enum groups_style groups_style;
    VEC(struct saved_group) groups;
    bool by_id, is_placed;
    bool is_object;   /* It was pickled whole, and not as its state dict. */
    int64_t first_id; /* What is added to its ids, so that they follow those of the other optimizers. */
    enum named_by named_by;
    VEC(struct owner *) owners; /* those in groups come first, in order */
    size_t grouped;
};

struct namer {
    struct saved *saved;
    const struct naming_options *options;
    struct item *model;
    struct item *twin; /* Beside Lightning's averaged weights, the trained ones, and the other way round; or NULL. */
    struct part *model_part;
    VEC(struct weight) weights;
    struct map weights_by_saved_name, weights_by_fqn, owners, optimizers_by_item;
    struct map weights_by_storage; /* It gives the FQN of the first name. */
    VEC(struct optimizer) optimizers;
    const char *not_dense_weight, *not_dense_state; /* as in struct traits */
    const char *why_unnamed;                        /* What kept config.json from naming the ids, or NULL. */
    bool lost_model, lost_optimizer;
};

#define each_unnamed(it, namer)         \
    vec_each (it, &(namer)->optimizers) \
        if (it->named_by == NAMED_NONE)

/* naming.c: equal for two names of one stored view; NULL where the pieces cannot show that. */
const char *storage_identity(struct arena *arena, const struct tensor *tensor);

/* containers.c */
int find_containers(struct namer *namer, struct error *err);
/* The rest of a key such as "optimizer.state.<rest>", or NULL. */
const char *after_state_prefix(const char *key);
bool is_optimizer_key(const char *key);
/* Whether it lies under a name that is usual for weights which no optimizer steps, such as "ema". */
bool is_copy_of_model(const struct item *item);
/* The key of the trained weights, if the model is their average and the user has not asked for that; else NULL. */
const char *key_of_trained_weights(const struct namer *namer);

/* owners.c: reads an optimizer's groups and states. The weights must be known. */
void collect_owners(struct namer *namer, struct optimizer *optimizer);
/* The `path` of an item that shows only in the groups. */
extern const char IN_GROUPS[];
/* Undoes the placing of the groups' items, so that they show under extra/. */
void unplace(struct item *item);

/* fqn.c: replaces each name by its FQN. */
void shorten_names(struct arena *arena, const char **names, size_t count);
/* The same as release 0.1 did it. */
void shorten_names_as_before(struct arena *arena, const char **names, size_t count);
/* Takes out of a name the wrappers that the weights have lost. NULL if it lacks a prefix that they all had. */
const char *shorten_like_weights(struct namer *namer, const char *name);
/* The sub-folder that holds the model's files, or "". */
const char *folder_of_model(struct namer *namer);
/* Sets the FQNs of owners from these names, in the spelling that the weights have. */
void adopt_names(struct namer *namer, struct owner **owners, const char **names, size_t count);

/* ids.c: names the owners of every optimizer. */
int name_owners(struct namer *namer, struct error *err);
/* user_names.c */
int name_from_user(struct namer *namer, struct error *err);
/* order.c: names the owners of all the optimizers that are still unnamed, or returns false. */
bool name_from_order(struct namer *namer);
/* Whether something saved outside the model, such as a head or a second net, has the shape of a weight that they got.
 */
bool has_rival(struct namer *namer);
/* trainer.c: the same for the optimizer of a Hugging Face Trainer. It may set `why_unnamed`. */
bool name_from_architecture(struct namer *namer);
/* Adds to `weights_by_fqn` the weights that are trained under other names than they are saved. */
void learn_trained_names(struct namer *namer);
/* lora.c: the same for the only optimizer, if the model is a LoRA adapter. */
bool name_lora_pairs(struct namer *namer);

/* deal.c */
struct candidate_weight {
    const struct weight *weight;
    int64_t group; /* The only group that it can be in, or NONE. */
};
typedef VEC(struct candidate_weight) candidate_weights;
/* DEAL_SEVERAL also stands for one that cannot be shown to be the only one. */
enum deal { DEAL_NONE, DEAL_ONE, DEAL_SEVERAL };
/* Sets the FQNs of the owners of all unnamed optimizers. They hold only for DEAL_ONE. */
enum deal deal_weights(const struct namer *namer, const candidate_weights *weights);
bool could_be_trained(const struct weight *weight);
/* A state that cannot be this weight's, or NULL. */
const struct saved_state *misfit(const struct owner *owner, const struct weight *weight);

/* structures.c */
typedef struct value leaf_reader(struct namer *namer, struct item *item);
/* Builds the container that an item was, from what `read_leaf` gives for each item without children. */
struct value item_value(struct namer *namer, struct item *item, leaf_reader *read_leaf);
bool item_has_value(const struct item *item);
/* The rest give values in which a reference stands for each entry, so every item must have its place by then. */
struct value item_template(struct namer *namer, struct item *item);
struct value nested_states_of(struct namer *namer, const struct owner *owner);
struct value tensor_options_of(struct namer *namer, const struct item *group);
struct value module_metadata_of(struct namer *namer);

/* topics.c */
enum topic topic_of(const struct entry *extra);

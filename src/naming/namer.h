/* Shared by the files that do the naming. */
#pragma once

#include "naming/naming.h"

struct weight {
    struct item *item;
    const char *saved_name, *fqn, *tied_to;
};

struct saved_state {
    const char *name;
    struct item *item;
};

/* A parameter as an optimizer knows it. */
struct owner {
    const char *saved_name, *fqn;
    const struct item *item; /* the dict of its states, where they are nested */
    int64_t id;              /* -1 where it is keyed by name */
    int64_t group;           /* among those of its optimizer, or NONE */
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
    enum named_by named_by;
    VEC(struct owner *) owners; /* those in groups come first, in order */
    size_t grouped;
};

struct namer {
    struct saved *saved;
    const struct naming_options *options;
    struct item *model;
    struct part *model_part;
    VEC(struct weight) weights;
    struct map weights_by_saved_name, weights_by_fqn, owners;
    VEC(struct optimizer) optimizers;
    const char *not_dense_weight, *not_dense_state; /* as in struct traits */
    bool lost_model, lost_optimizer;
};

/* containers.c */
int find_containers(struct namer *namer, struct error *err);
/* The rest of a key such as "optimizer.state.<rest>", or NULL. */
const char *after_state_prefix(const char *key);
bool is_optimizer_key(const char *key);
/* Whether it lies under a name that is usual for weights which no optimizer steps, such as "ema". */
bool is_copy_of_model(const struct item *item);

/* owners.c: reads an optimizer's groups and states. The weights must be known. */
void collect_owners(struct namer *namer, struct optimizer *optimizer);
/* The `path` of an item that shows only in the groups. */
extern const char IN_GROUPS[];
/* Undoes the placing of the groups' items, so that they show under extra/. */
void unplace(struct item *item);

/* fqn.c: replaces each name by its FQN. */
void shorten_names(struct arena *arena, const char **names, size_t count);
/* Takes out of a name the wrappers that the weights have lost. NULL if it lacks a prefix that they all had. */
const char *shorten_like_weights(struct namer *namer, const char *name);
/* Sets the FQNs of owners from these names, in the spelling that the weights have. */
void adopt_names(struct namer *namer, struct owner **owners, const char **names, size_t count);

/* ids.c: names the owners of every optimizer. */
int name_owners(struct namer *namer, struct error *err);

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

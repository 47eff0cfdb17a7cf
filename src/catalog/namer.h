/* Shared by the files that do the naming. */
#pragma once

#include "catalog/naming.h"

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
    VEC(struct saved_state) states;
};

enum key_style {
    KEYS_NESTED,   /* state: {F: {S: value}} */
    KEYS_FLAT,     /* "state.F.S": value */
    KEYS_PREFIXED, /* "optimizer.state.F.S" or Megatron's "optimizer.state.S.F", among the model's keys */
};

struct optimizer {
    struct item *item;
    struct part *part;
    enum key_style style;
    const char *groups_as;
    json_t *groups; /* with `params` as saved; an empty array if there are none */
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
/* The owner that a member of a group's `params` stands for; NULL if that is neither an id nor a name. */
struct owner *owner_of_param(struct namer *namer, struct optimizer *optimizer, const json_t *param);

/* Undoes the placing of the groups' items, so that they show under extra/. */
void unplace(struct item *item);

/* fqn.c: replaces each name by its FQN. */
void shorten_names(struct arena *arena, const char **names, size_t count);
/* Sets the FQNs of owners from these names, in the spelling that the weights have. */
void adopt_names(struct namer *namer, struct owner **owners, const char **names, size_t count);

/* ids.c: names the owners of every optimizer. */
int name_owners(struct namer *namer, struct error *err);

/* structures.c: the fact of that name. Every item must have its place. */
json_t *describe_structures(struct namer *namer);

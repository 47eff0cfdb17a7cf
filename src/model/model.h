/* The model is the one description of a checkpoint that every stage takes and gives: the index loads one, the overlay
 * and views edit it into others, and exports, audits and the tree read those.
 *
 * A model never changes, so its holders need no lock. An edited model shares all that the edit did not touch. A
 * parameter or an extra keeps its number through every edit; one that was dropped leaves a hole. */
#pragma once

#include "base/path_tree.h"
#include "model/optimizers.h"
#include "model/parallel_cut.h"
#include "model/provenance.h"

/* What few parameters have. It is kept apart, since a model can have millions of those. */
struct param_details {
    int64_t number;               /* of the parameter that they were made for */
    const char *former_fqn;       /* the name that an earlier release gave it, under which it still opens; or NULL */
    const char *former_optim_fqn; /* the same for its folder under optim/, such as "#3" */
    struct parallel_cut cut;

    /* In these two, a reference stands for each entry. */
    struct value nested_states; /* a dict of the states that were not one tensor or number, as they were saved */
    struct value extra_state;   /* set if this is no tensor but a module's `_extra_state` */
};

/* A name in the model's state dict or in an optimizer, with all that belongs to it. Buffers count as parameters. */
struct param {
    struct pool *pool;
    int64_t number;
    const char *fqn;
    const struct entry *weight;  /* NULL for a tie that only the optimizer names, and where a view has dropped it */
    const struct entry **states; /* the present states, and after them the missing ones */
    uint32_t state_count, missing_count;
    const struct entry *addable; /* a state that is not missing, but that a write may add; or NULL */
    const char *lost_state;      /* the name of a state that its saved ones should have beside them, or NULL */
    const char *unplannable;     /* why its missing states cannot be listed, or NULL */
    const struct shape *shape;   /* NULL if nothing shows it */

    int64_t group;           /* or NONE */
    int64_t position;        /* orders the parameters of the optimizer; NONE if it is not one of them */
    bool is_listed;          /* its group lists it; a primed parameter can also join the only group by itself */
    int32_t optimizer;       /* the saved optimizer that it belongs to */
    struct value saved_name; /* its name or id in that optimizer; absent if it is the FQN or there is none */

    const struct param_details *details; /* NULL if all are zero; read them through param_details() */
};

typedef VEC(const struct param *) param_list;

struct param_group {
    struct value options;        /* a dict; `params` only marks its place, and a tensor is given as its number */
    struct value tensor_options; /* a dict of the options that hold tensors, with references for those; or absent */
    int64_t optimizer;
};

struct groups {
    struct pool *pool;
    const struct param_group *at;
    size_t count;
};

/* For one group: the parameters whose states show best which optimizer it has. Each may be NONE. */
struct exemplars {
    int64_t plain, fused;
};

/* The records of a model, in pages that models share. */
struct pages {
    struct page **at;
    size_t count; /* of records */
};

struct model {
    atomic_size_t references;
    const struct provenance *from;
    const struct model *saved; /* the model before any edit; it outlives this one */
    struct pool *storage;      /* set if `saved` was remade (remake.h); each model that is made from it then holds it */
    const char *config;        /* the text of its config.json, where that is not the file beside the checkpoint */
    struct pages params, extras;
    struct groups groups;
    struct value module_metadata; /* the `_metadata` of the model's state dict, keyed by the modules' FQNs */
    struct names *names;
    size_t weight_count, state_count, master_count; /* of those that are present */

    /* What the overlay has done. */
    int64_t changed_ns; /* the time of its last commit, or 0 */
    size_t change_count, patched_count;
    bool groups_replaced;

    /* What a view has done. */
    bool is_filtered, is_renamed, lacks_groups;
    size_t scaled_count;    /* float8 weights whose scales a cast has applied */
    size_t quantized_count; /* codes and scales that a cast has left as they were */

    /* What priming goes by. */
    const struct optimizer_kind *chosen; /* by --optimizer, or NULL */
    int64_t step;                        /* by --step, or NONE */
    bool has_scheduler;
    bool states_alike;           /* There are groups, or the states of all but the tables fit one optimizer. */
    bool groups_alike;           /* all groups have the same options, switched on alike */
    struct exemplars *exemplars; /* for each group, and last for the whole model */
};

/* What a model is put together from. A parameter's weight and states are found by their `number`. */
struct model_parts {
    struct provenance from;
    VEC(struct param) params;
    VEC(struct entry) entries;
    VEC(struct param_group) groups;
    flat_keys keys; /* These go to the index; a model has its own through `from`. */
};

void model_parts_free(struct model_parts *parts);
/* Makes the model as it was saved. The parts and the arena must outlive it and all that is made from it. */
struct model *model_assemble(struct model_parts *parts, struct arena *arena) NEVER_NULL;
const struct model *model_hold(const struct model *model);
void model_drop(const struct model *model);
/* Hands a reference, which may be NULL, to the arena. */
void model_keep(struct arena *arena, const struct model *model);

/* These give NULL for NONE, for a hole and for an unknown name. What they give lives as long as the model. */
const struct param *model_param_at(const struct model *model, int64_t number);
const struct entry *model_extra_at(const struct model *model, int64_t number);
const struct param *model_param(const struct model *model, const char *fqn);
/* Takes the name as it stands in a path, under model/ or optim/. */
const struct param *model_param_in_path(const struct model *model, const char *name);
/* Missing and addable states are found too. */
const struct entry *model_find(const struct model *model, const char *path);
/* Finds an entry by its `root_path`. */
const struct entry *model_follow(const struct model *model, const char *root_path);
/* The folders and entries under extra/. A file's `thing` is the entry as it was named; look it up by its number. */
const struct path_tree *model_extras(const struct model *model);

#define model_each_param(it, model) \
    for (const struct param *it = model_next_param(model, NONE); it; it = model_next_param(model, it->number))
const struct param *model_next_param(const struct model *model, int64_t number);

/* Appends every entry: each parameter's weight, states and missing states, and then the extras. */
void model_entries(const struct model *model, entry_list *list);
/* Appends the parameters of the optimizer in its order: those of each group, and then those that only have states. */
void model_optimized(const struct model *model, param_list *list);
/* How many entries were primed or written, one more if the groups were replaced, and one for each surgery. */
size_t model_overlay_changes(const struct model *model);
/* Whether there are states or groups to show. */
bool model_has_optimizer(const struct model *model);

const struct param_details *param_details(const struct param *param) NEVER_NULL;
/* For a parameter that is being made: gives it a copy of its details, which the caller may change. */
struct param_details *param_edit_details(struct param *param, struct arena *arena) NEVER_NULL;
/* Renames a parameter that is being made, which then no longer opens under its former names. */
void param_set_fqn(struct param *param, const char *fqn, struct arena *arena);
/* Present states only. NULL if there is none, or for a NULL parameter. */
const struct entry *param_state(const struct param *param, const char *state);
/* Finds a present, missing or addable state by the last component of its path. */
const struct entry *param_state_in_path(const struct param *param, const char *name);
/* Whether it is in a group or has states, and so has a folder under optim/. */
bool param_is_optimized(const struct param *param);
/* The parameter's own master, else that of its tie; NULL unless there is one of the weight's shape. */
const struct entry *param_master(const struct model *model, const struct param *param);

/* An entry is one named thing in the tree: a weight, an optimizer state, or anything else that was saved. */
#pragma once

#include "base/text.h"
#include "codec/pickle.h"
#include "model/pool.h"
#include "model/states.h"
#include "tensor/tensor.h"

/* The index stores the numbers of these four enums. */
enum SMALL_ENUM role { ROLE_MODEL, ROLE_STATE, ROLE_EXTRA };
enum SMALL_ENUM origin { ORIGIN_SAVED, ORIGIN_PRIMED, ORIGIN_WRITTEN, ORIGIN_PARTIAL, ORIGIN_MISSING, ORIGIN_EDITED };
enum SMALL_ENUM named_by { NAMED_SAVED, NAMED_USER, NAMED_ORDER, NAMED_NONE, NAMED_ARCHITECTURE };
/* What an extra is about, where a resumed run would differ without it. */
enum SMALL_ENUM topic { TOPIC_OTHER, TOPIC_SCHEDULER, TOPIC_RNG, TOPIC_DATA_POSITION, TOPIC_LOSS_SCALE, TOPIC_COUNT };

/* The state that holds a parameter's master weights. */
#define MASTER "fp32"
/* Stands where there is no parameter, group or position. */
#define NONE (-1)

/* A model can have millions of these, so the small fields stand together. */
struct entry {
    struct pool *pool;
    int64_t number;          /* the place of its parameter in the model; for an extra, its own place */
    const char *path;        /* without a suffix */
    const char *root_path;   /* its path before any view renamed it; references and model_follow() use this */
    const char *former_path; /* the path that an earlier release gave it, under which it still opens; or NULL */
    const char *fqn;         /* "#<id>" where the parameter has no name; for an extra, the saved key */
    const char *state;       /* the state's name, for ROLE_STATE */

    struct tensor *tensor; /* NULL for an extra that is a plain value */
    struct value value;    /* that plain value */
    struct tensor *stored; /* the saved tensor that `tensor` is or was made from; NULL for a primed state */
    int64_t tied_to;       /* the earlier parameter whose weight has the same storage, or NONE */
    const char *saved_key;

    int32_t shards;
    enum role role;
    enum origin origin;
    enum named_by named_by;
    enum topic topic;
    enum state_form form; /* how its axes relate to those of its parameter; see entry_axis_along() */
    int8_t param_ndim;    /* how many axes that has; 0 if nothing shows it */
    bool is_number;       /* it was saved as a Python int or float */
    bool is_master;       /* it is a weight that stands for its parameter's master */
    bool has_flat_key;    /* it was saved under a flat key, alone or within a larger item */
    bool is_unlisted;     /* it is an extra that other entries show in a better form, so it only opens by its path */

    /* These are set if the overlay has changed it. */
    int64_t changed_ns;
    int64_t change_number; /* rises with each entry that the overlay takes in */
    const char
        *change_path; /* the path under which the overlay keeps it; NULL if it is a surgery's, or sealed by one */
};

typedef VEC(const struct entry *) entry_list;

/* Whether it is a tensor that can be read: not a plain value, and not a missing state. */
bool entry_is_present(const struct entry *entry);
/* Its axis that runs along an axis of its parameter, or -1. */
int entry_axis_along(const struct entry *entry, int param_axis);
/* Whether its path, or its former one, ends in this component. */
bool entry_is_called(const struct entry *entry, const char *name);
const char *entry_origin_name(const struct entry *entry);
const char *named_by_name(enum named_by named_by);
/* Sorts by path, in natural order. */
void entries_sort(entry_list *list);

/* Appends a name as one component of a path. */
void path_add_name(struct buffer *path, const char *name);
/* These give model/<fqn>, and optim/<fqn>/<state> or, for a NULL state, optim/<fqn>. */
const char *path_of_weight(struct arena *arena, const char *fqn) NEVER_NULL;
const char *path_of_state(struct arena *arena, const char *fqn, const char *state) NEVER_NULL;
/* Whether it is the "#<id>" that stands for a parameter without a name. */
bool fqn_is_id(const char *fqn);

/* A glob is matched against a whole path, `*` crosses '/', and a folder's own path matches what is in the folder. */
bool glob_matches(const char *glob, const char *path);
bool globs_match(const strings *globs, const char *path);

/* An entry is one named thing in the tree: a weight, an optimizer state, or anything else that was saved. */
#pragma once

#include "base/text.h"
#include "codec/pickle.h"
#include "model/pool.h"
#include "model/states.h"
#include "tensor/tensor.h"

/* The index stores the numbers of these four enums. */
enum role { ROLE_MODEL, ROLE_STATE, ROLE_EXTRA };
enum origin { ORIGIN_SAVED, ORIGIN_PRIMED, ORIGIN_WRITTEN, ORIGIN_PARTIAL, ORIGIN_MISSING, ORIGIN_EDITED };
enum named_by { NAMED_SAVED, NAMED_USER, NAMED_ORDER, NAMED_NONE, NAMED_ARCHITECTURE };
/* What an extra is about, where a resumed run would differ without it. */
enum topic { TOPIC_OTHER, TOPIC_SCHEDULER, TOPIC_RNG, TOPIC_DATA_POSITION, TOPIC_LOSS_SCALE, TOPIC_COUNT };

/* The state that holds a parameter's master weights. */
#define MASTER "fp32"
/* Stands where there is no parameter, group or position. */
#define NONE (-1)

struct entry {
    struct pool *pool;
    enum role role;
    int64_t number;          /* the place of its parameter in the model; for an extra, its own place */
    const char *path;        /* without a suffix */
    const char *root_path;   /* its path before any view renamed it; references and model_follow() use this */
    const char *former_path; /* the path that an earlier release gave it, under which it still opens; or NULL */
    const char *fqn;         /* "#<id>" where the parameter has no name; for an extra, the saved key */
    const char *state;       /* the state's name, for ROLE_STATE */

    struct tensor *tensor;    /* NULL for an extra that is a plain value */
    struct value value;       /* that plain value */
    struct tensor *stored;    /* the saved tensor that `tensor` is or was made from; NULL for a primed state */
    bool is_number;           /* it was saved as a Python int or float */
    bool is_master;           /* it is a weight that stands for its parameter's master */
    int64_t tied_to;          /* the earlier parameter whose weight has the same storage, or NONE */
    enum state_form form;     /* how its axes relate to those of its parameter */
    int8_t axis_of[MAX_AXES]; /* its axis that runs along each axis of its parameter, or -1 */

    enum origin origin;
    enum named_by named_by;
    enum topic topic;
    const char *saved_key;
    bool has_flat_key; /* it was saved under a flat key, alone or within a larger item */
    bool is_unlisted;  /* it is an extra that other entries show in a better form, so it only opens by its path */
    int64_t shards;

    /* These are set if the overlay has changed it. */
    int64_t changed_ns;
    int64_t change_number; /* rises with each entry that the overlay takes in */
    const char
        *change_path; /* the path under which the overlay keeps it; NULL if it is a surgery's, or sealed by one */
};

typedef VEC(const struct entry *) entry_list;

/* Whether it is a tensor that can be read: not a plain value, and not a missing state. */
bool entry_is_present(const struct entry *entry);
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

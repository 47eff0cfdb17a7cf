/* An entry is one named thing in the tree: a weight, an optimizer state, or anything else that was saved. */
#pragma once

#include "base/json.h"
#include "tensor/tensor.h"

/* The index stores these numbers. */
enum role { ROLE_MODEL, ROLE_STATE, ROLE_EXTRA };
enum origin { ORIGIN_SAVED, ORIGIN_PRIMED, ORIGIN_WRITTEN, ORIGIN_PARTIAL, ORIGIN_MISSING };
enum named_by { NAMED_SAVED, NAMED_USER, NAMED_ORDER, NAMED_NONE };

#define MASTER "fp32"

struct entry {
    const char *path; /* without a suffix */
    enum role role;
    const char *fqn;   /* "#<id>" where it has no name; under extra/, the saved key */
    const char *state; /* for ROLE_STATE */
    struct tensor *tensor;
    const char *json; /* in place of a tensor, under extra/ */

    enum origin origin;
    enum named_by named_by;
    const char *saved_key;
    const char *tied_to; /* the earlier weight that has the same storage, where the files show that */
    bool is_master;      /* a weight that stands for its `fp32` state */
    bool is_number;      /* saved as a Python int or float */
    int64_t shards;
    int64_t stored_id;  /* of its tensor in the index; 0 for one that was primed or written */
    int64_t changed_ns; /* when it was primed or written */
};

typedef VEC(struct entry) entries;

const char *entry_origin_name(const struct entry *entry);
const char *named_by_name(enum named_by named_by);

/* Appends a name as one component of a path. */
void path_add_name(struct buffer *path, const char *name);
/* model/<fqn>; optim/<fqn>/<state>; or optim/<fqn> for a NULL state. */
const char *path_of_weight(struct arena *arena, const char *fqn) NEVER_NULL;
const char *path_of_state(struct arena *arena, const char *fqn, const char *state) NEVER_NULL;
/* Whether it is the "#<id>" that stands for a parameter without a name. */
bool fqn_is_id(const char *fqn);

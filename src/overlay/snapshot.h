/* The checkpoint with its overlay applied, at one moment. A snapshot never changes, so its holders need no lock. */
#pragma once

#include "catalog/catalog.h"
#include "catalog/optimizers.h"

/* What a changed tensor is, under the patches that were written to it. The overlay stores these names. */
#define BASE_SAVED "saved"
#define BASE_CONSTANT "constant"
#define BASE_WEIGHT "weight" /* a master: the saved weight, cast */

/* Something that is in a group, or has state. */
struct parameter {
    const char *fqn, *path;
    const struct entry *weight; /* NULL for a tie that only the optimizer names */
    const json_t *group;        /* NULL if it is in none */
    size_t group_number;
    VEC(const struct entry *) states, missing;
    const char *trouble; /* why its missing states cannot be listed */
};

struct snapshot {
    atomic_int references;
    struct catalog *catalog;
    const struct optimizer_kind *chosen; /* by --optimizer */
    int64_t changed_ns;                  /* of the overlay's last commit, or 0 */

    VEC(struct entry *) entries; /* a missing one has the tensor that priming would give it */
    struct map by_path;
    json_t *groups;
    VEC(struct parameter *) parameters; /* in the order of the groups */
    struct map by_fqn;

    /* For each group, and last for none: the parameters whose states show what the optimizer is. */
    struct exemplars {
        const struct parameter *plain, *fused;
    } * exemplars;
    bool has_masters;
    json_t *any_group; /* what a parameter in no group may assume: the options, if all groups are alike; or NULL */

    VEC(struct tensor *) tensors;
    VEC(struct file *) files;
    struct arena arena;
};

/* Reads the overlay's tables if `db` is not NULL; `folder` holds its data files. NULL on failure. */
struct snapshot *snapshot_make(struct catalog *catalog, const struct optimizer_kind *chosen, struct database *db,
                               const char *folder, struct error *err);
struct snapshot *snapshot_hold(struct snapshot *snapshot);
void snapshot_drop(struct snapshot *snapshot);

/* NULL if there is none. Missing entries are found too. */
const struct entry *snapshot_find(const struct snapshot *snapshot, const char *path);
const struct entry *snapshot_weight(const struct snapshot *snapshot, const char *fqn);
const struct entry *parameter_state(const struct parameter *parameter, const char *state);
/* The weight's shape, or else that of a point-wise state; NULL if nothing shows it. */
const struct shape *parameter_shape(const struct parameter *parameter);

/* The digest of an entry's bytes, from the index where it is there. `done` is as for digest_region. */
int snapshot_digest(const struct snapshot *snapshot, const struct entry *entry, char digest[DIGEST_SIZE],
                    _Atomic uint64_t *done, struct error *err);

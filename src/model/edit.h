/* The one interpreter of edits. The terms of a view and the rows of an overlay are both turned into edits, and nothing
 * else makes one model from another. An edit acts on a parameter, so that its weight, states and ties stay together. */
#pragma once

#include "base/json.h"
#include "model/model.h"
#include "model/priming.h"

enum edit_kind {
    /* These borrow from the model that they are applied to. */
    EDIT_FILTER, /* keeps the entries that match `only`, if that has a glob, and do not match `skip` */
    EDIT_RENAME, /* replaces a prefix of the FQNs; the first renaming that matches counts */
    EDIT_CAST,   /* casts the floating-point weights and states, but for single values; float8 codes get their scales */
    EDIT_MASTERS, /* gives each weight the values of its master */
    EDIT_PRIME,   /* makes the missing states of one parameter present, with the values of a plan */

    /* These take a time that does not depend on the number of parameters. They cannot follow those above. */
    EDIT_SET,   /* gives a saved entry or a new state other values */
    EDIT_RESET, /* makes an entry again what was saved, which may be nothing */

    EDIT_GROUPS,    /* replaces the groups */
    EDIT_OPTIMIZER, /* names the optimizer, or leaves it to be recognised, and lists the missing states */
};

struct renaming {
    const char *from, *to;
};

/* Elements [first, first + count) of a box, as raw bytes in a file of their own. */
struct patch {
    struct box box;
    int64_t first, count;
    const char *file;
};

/* What a changed tensor holds where no patch covers it. */
enum base { BASE_SAVED, BASE_CONSTANT, BASE_WEIGHT };

struct change {
    const char *state; /* NULL unless it is an optimizer state */
    const char *fqn;
    enum dtype dtype;
    struct shape shape;
    bool is_number;
    enum base base;
    uint8_t constant[16];      /* one element, for BASE_CONSTANT */
    VEC(struct patch) patches; /* the newest first */
    int64_t changed_ns, number;
};

/* An edit borrows what it points at until it has been applied. */
struct edit {
    enum edit_kind kind;
    const char *path; /* for EDIT_SET and EDIT_RESET */
    union {
        struct {
            const strings *only, *skip;
        } filter;
        struct {
            const struct renaming *at;
            size_t count;
        } renamings;
        enum dtype dtype;
        bool trusts_masters; /* EDIT_MASTERS otherwise fails if a sample shows one to be stale */
        struct {
            int64_t number;
            const initial_states *plan;
        } priming;
        const struct change *change;
        const json_t *groups; /* as param_groups.json shows them; NULL brings back the saved ones */
        struct {
            const struct optimizer_kind *optimizer;
            const int64_t *step; /* the count for TorchRec's `iter`, or NULL */
        };
    };
};

/* Applies edits one after another, so that a long series need not be held in memory. */
struct editor;

/* `notes` gets a line for each edit that finds nothing to act on; it may be NULL. */
struct editor *editor_begin(const struct model *base, struct problems *notes) NEVER_NULL;
/* Fails if the edit does not fit the model. */
int editor_apply(struct editor *editor, const struct edit *edit, struct error *err);
/* Frees the editor and gives the new model, which the caller drops. `changed_ns` is the overlay's time, or 0 to keep
 * that of the base. */
const struct model *editor_end(struct editor *editor, int64_t changed_ns) NEVER_NULL;

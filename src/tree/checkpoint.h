/* An open checkpoint: its index, its overlay, and the views of it that were looked at lately. Safe from any thread. */
#pragma once

#include "tree/settings.h"

/* One of the checkpoints that a merge is made of. */
struct merged_input {
    struct subtree *subtree;
    double weight;
    const struct step *step; /* set in a run's mean */
};

struct checkpoint {
    atomic_int references;
    uint64_t serial; /* differs for each opening */
    const struct settings *settings;
    struct index *index;
    struct overlay *overlay;

    /* A merge (merged.h) has these. Its index and its overlay are borrowed from the input whose extras it has. */
    const struct model *merged;
    VEC(struct merged_input) inputs;

    struct lock lock;               /* Guards the rest. */
    VEC(struct subtree *) subtrees; /* all of one version; the last was used last */
    strings listed_views;           /* by mkdir */
    bool closed;
};

/* The folder of one view, at one version of the overlay. The root of the tree is the view that has no term. Nothing is
 * built for the files in it: each is looked up in the view's model when it is asked for. */
struct subtree {
    atomic_int references;
    struct checkpoint *checkpoint;
    const struct model *version; /* the overlay's model that it was made from */
    char *name;                  /* under views/; "" for the root */
    struct view *view;
    atomic_bool exports_planned;

    struct lock lock; /* Guards the rest. An export is planned when it is first looked into. */
    struct export *exports[EXPORT_KIND_COUNT];
    bool is_offered[EXPORT_KIND_COUNT]; /* set once that is known, since finding out looks at every parameter */
};

/* Takes over the location. NULL on failure. */
struct checkpoint *checkpoint_open(struct location *location, const struct settings *settings, struct error *err);
/* Takes over the model. Before anything else, the caller adds each input, among which must be one of `main`. */
struct checkpoint *checkpoint_of_merge(const struct model *merged, const struct checkpoint *main) NEVER_NULL;
void checkpoint_add_input(struct checkpoint *merge, struct subtree *input, double weight);
struct checkpoint *checkpoint_hold(struct checkpoint *checkpoint);
void checkpoint_drop(struct checkpoint *checkpoint);
/* Gives up the opener's reference. Subtrees that are still held keep the checkpoint alive. */
void checkpoint_close(struct checkpoint *checkpoint);
/* All that is known to be wrong with it: what problems.txt shows. */
struct problems *checkpoint_problems(const struct checkpoint *checkpoint);

/* The root, with all that the overlay holds now. The caller drops it. */
struct subtree *checkpoint_root(struct checkpoint *checkpoint) NEVER_NULL;
/* The root of a version that the caller has made from the overlay's model. */
struct subtree *checkpoint_root_at(struct checkpoint *checkpoint, const struct model *version) NEVER_NULL;
/* A view, named as under views/, of the version that `root` shows. NULL with ENOENT for a bad spec. */
struct subtree *subtree_of_view(struct subtree *root, const char *name, struct error *err);
struct subtree *subtree_hold(struct subtree *subtree);
void subtree_drop(struct subtree *subtree);
/* Says why the view has no export of this kind, or gives NULL if it has one. */
const char *subtree_export_absence(struct subtree *subtree, const struct export_kind *kind);
/* The export lives as long as the subtree. */
const struct export *subtree_export(struct subtree *subtree, const struct export_kind *kind) NEVER_NULL;

/* Adds a view to the listing of views/, or takes it out. */
void checkpoint_list_view(struct checkpoint *checkpoint, const char *name, bool listed);
bool checkpoint_lists_view(struct checkpoint *checkpoint, const char *name);
/* The names go into the arena. */
void checkpoint_listed_views(struct checkpoint *checkpoint, struct arena *arena, strings *names);

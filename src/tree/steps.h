/* The checkpoints under one path: just one, or the steps of a run, each opened when it is first looked into.
 * Safe from any thread. */
#pragma once

#include "base/lock.h"
#include "tree/checkpoint.h"

/* Within this long of a full look at a step, only a change to its own folder is noticed. */
#define STEP_TRUSTED_NS 1000000000LL

/* Lives as long as the tree. */
struct step {
    char *path;

    struct lock lock;
    bool is_run;
    int64_t checked_ns, used_ns, folder_ns;
    struct checkpoint *checkpoint;

    /* A mean (merged.h) has no folder. It has these, and goes by the folder of its run. */
    _Atomic(struct step *) run;
    struct step **members;
    size_t member_count;
};

struct tree {
    const struct settings *settings;
    struct step *top;
    /* What steps/ shows: the folder that the user gave, if it is one checkpoint and has others in its sub-folders. */
    struct step *saves;

    struct lock lock;
    struct map by_path;
    VEC(struct step *) steps;
};

/* A single checkpoint is opened now, so that what is wrong with it shows now. NULL on failure. */
struct tree *tree_open(const char *path, const struct settings *settings, struct error *err);
void tree_free(struct tree *tree);
/* Fails, for a caller that needs one checkpoint and was given the run at `path`. */
int tree_refuse_run(const struct tree *tree, const char *path, struct error *err);
/* Takes steps/ out of a tree that no other thread uses yet. */
void tree_hide_saves(struct tree *tree);

/* Appends the names of a run's finished steps, which go into the arena. */
void step_list(const struct tree *tree, const struct step *run, struct arena *arena, strings *names);
/* NULL if the run has no such finished step. */
struct step *step_child(struct tree *tree, struct step *run, const char *name);
/* The step at a path. The first gives NULL for one that is not yet known, and the second then makes it. */
struct step *step_known(struct tree *tree, const char *path);
struct step *step_at(struct tree *tree, const char *path) NEVER_NULL;
bool step_is_run(struct step *step);
/* The caller drops it. NULL on failure. */
struct checkpoint *step_checkpoint(struct tree *tree, struct step *step, struct error *err);

/* The steps under a path in the order in which they were trained, for commands that go through all of them. */
#pragma once

#include "tree/tree.h"

struct history_step {
    const char *name, *path;
    double count; /* How many steps had been trained, as the name or the checkpoint says; NaN if neither does. */
};

struct history {
    const char *folder;
    VEC(struct history_step) steps;
    strings unfinished; /* These may still be written. One that a later save has overtaken is among the steps. */
    struct arena arena;
};

/* Whether it is a folder of checkpoints that is not one itself. */
bool path_is_run(const char *path);
/* Takes a run, or a checkpoint's folder that has other saves in it. Fails if no save there has finished. The settings
 * must be complete. Free the history in either case. */
int history_find(struct history *history, const char *path, const struct settings *settings, struct error *err);
void history_free(struct history *history);

/* Opens a step in a tree of its own, and gives the root of a view of it, or with a NULL spec of the step itself. */
int history_open(const struct history_step *step, const struct settings *settings, const char *spec, struct node *root,
                 struct error *err);

/* A step to be opened, and what history_open gave for it. */
struct opened_step {
    const struct history_step *step; /* If this is NULL, nothing is opened. */
    struct node root;
    int rc;
    struct error err;
};

/* Opens both at once, since indexing a checkpoint keeps only one core busy. */
void history_open_two(struct opened_step two[2], const struct settings *settings, const char *spec);
/* Fails if an opened step has no weights, though a step beside it has. No file of its own need show such a loss. */
int history_check_weights(const struct history *history, const struct history_step *step, const struct model *model,
                          const struct settings *settings, const char *spec, struct error *err);
/* Releases the node and frees its tree. An empty node is left alone. */
void history_close(struct node *root);

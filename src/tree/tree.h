/* Paths to nodes: the one tree that the mount and the commands share. Safe from any thread. */
#pragma once

#include "tree/scene.h"
#include "tree/steps.h"

enum node_type { NODE_FOLDER, NODE_FILE, NODE_LINK };

/* What a path stood for when it was resolved. It keeps that moment alive until it is released. */
struct node {
    enum node_type type;
    struct tree *tree;
    struct step *step;
    struct scene *scene; /* NULL for a run's folder, and for a step that has not been looked into */
    struct slot *slot;
    enum form form;
    char *failure; /* it is the problems.txt of a step that cannot be opened */
};

enum {
    RESOLVE_FOLLOW = 1,  /* a link at the end too */
    RESOLVE_MISSING = 2, /* a missing state's file, which a write would make */
};

/* A path is relative to the top; "" is the top. Fails with ENOENT or ENOTDIR. */
int tree_resolve(struct tree *tree, const char *path, unsigned flags, struct node *node, struct error *err);
int node_child(const struct node *folder, const char *name, unsigned flags, struct node *child, struct error *err);
struct node node_copy(const struct node *node);
void node_release(struct node *node);
/* Opens the step that a folder stands for, if it is not open. */
int node_enter(struct node *node, struct error *err);

struct child {
    const char *name;
    enum node_type type;
};
typedef VEC(struct child) children;
/* In natural order. The names go into the arena. */
void node_list(const struct node *folder, struct arena *arena, children *list);

uint64_t node_size(const struct node *node);
/* Changes whenever the contents do, for tensors and exports. */
int64_t node_time(const struct node *node);
/* Whether its contents can change without any write, as a list of problems does. */
bool node_is_report(const struct node *node);
bool node_is_export(const struct node *node);
bool node_is_missing(const struct node *node);
bool node_is_unlisted_view(const struct node *node);

/* A file's contents, valid while the node is held. `path` is what notes call it. */
struct vfile *node_open(const struct node *node, const char *path) NEVER_NULL;
/* Tells the user, through problems.txt where the node has one. */
void node_note(const struct node *node, const char *path, const char *text);

/* Adds to a "not found" error the nearest path that does exist, if one is near. */
void tree_suggest(struct tree *tree, const char *path, struct error *err);

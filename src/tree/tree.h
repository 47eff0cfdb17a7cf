/* Paths to nodes: the one tree that the mount and the commands share. Safe from any thread. */
#pragma once

#include "tree/steps.h"

enum node_type { NODE_FOLDER, NODE_FILE, NODE_LINK };

/* Where in the tree a node stands. */
enum node_kind {
    KIND_STEP,    /* a run's folder, or a step that has not been looked into */
    KIND_FAILURE, /* the problems.txt of a step that cannot be opened */
    KIND_ROOT,    /* the top of a checkpoint, of a view or of a rank */
    KIND_WEIGHTS, /* model/ */
    KIND_OPTIM,   /* optim/ */
    KIND_PARAM,   /* optim/<fqn>/ */
    KIND_EXTRAS,  /* extra/, or a folder below it */
    KIND_TENSOR,
    KIND_VALUE,
    KIND_INDEX,
    KIND_INFO,
    KIND_PROBLEMS,
    KIND_GROUPS,
    KIND_LINK,
    KIND_VIEWS,
    KIND_EXPORTS, /* export/ */
    KIND_EXPORT,  /* a child of export/, or a file or folder below one */
};

/* What a path stood for when it was resolved. It keeps that version of the checkpoint alive until it is released. */
struct node {
    enum node_type type;
    enum node_kind kind;
    struct tree *tree;
    struct step *step;
    struct subtree *subtree; /* NULL for KIND_STEP and KIND_FAILURE */
    int64_t rank;            /* the rank whose folder it is in, or WHOLE_VIEW */

    const struct param *param;             /* of KIND_PARAM, and of a state's file */
    const struct entry *entry;             /* of KIND_TENSOR and KIND_VALUE */
    struct shard shard;                    /* of KIND_TENSOR */
    enum form form;                        /* of KIND_TENSOR */
    const struct export_kind *export_kind; /* of KIND_EXPORT */
    const struct path_node *place;         /* in extra/ or in an export; NULL at the top of an export */
    const char *text;                      /* a link's target, or the contents of KIND_FAILURE */
    struct pool *pool;                     /* holds what the node alone points at; often NULL */
};

enum {
    RESOLVE_FOLLOW = 1,  /* Follow a link at the end too. */
    RESOLVE_MISSING = 2, /* Find the file of a missing state, which a write would make. */
};

/* A path is relative to the top, and "" is the top. These fail with ENOENT or ENOTDIR, and then leave an empty node. */
int tree_resolve(struct tree *tree, const char *path, unsigned flags, struct node *node, struct error *err);
int node_resolve(const struct node *folder, const char *path, unsigned flags, struct node *node, struct error *err);
int node_child(const struct node *folder, const char *name, unsigned flags, struct node *child, struct error *err);
/* The view that a name under views/ would give. Here the spec may hold a '/'. `root` must have been entered. */
int node_view(const struct node *root, const char *name, struct node *view, struct error *err);
struct node node_copy(const struct node *node);
void node_release(struct node *node);
/* Opens the step that a folder stands for, if it is not open. A run's folder stays as it is. */
int node_enter(struct node *node, struct error *err);
/* The model of the view that the node is in. It must be in a checkpoint. */
const struct model *node_model(const struct node *node);

struct child {
    const char *name;
    enum node_type type;
};

typedef VEC(struct child) children;

/* Lists a folder in natural order. The names go into the arena. */
void node_list(const struct node *folder, struct arena *arena, children *list);

uint64_t node_size(const struct node *node);
/* For tensors and exports, this changes whenever the contents do. */
int64_t node_time(const struct node *node);
/* Whether its contents can change without any write, as a list of problems does. */
bool node_is_report(const struct node *node);
bool node_is_export(const struct node *node);
/* Whether a file may hold values that were written, whose data goes when they are replaced. */
bool node_reads_overlay(const struct node *node);
bool node_is_missing(const struct node *node);
bool node_is_unlisted_view(const struct node *node);
/* The export that a node of KIND_EXPORT belongs to, and the file that it is, or NULL for a folder. */
const struct export *node_export(const struct node *node);
struct export_file *node_export_file(const struct node *node);
/* A file's contents, valid while the node is held. They stay readable whatever is written or reverted meanwhile.
 * `path` is what notes call the file. */
struct vfile *node_open(const struct node *node, const char *path) NEVER_NULL;
/* Tells the user, through problems.txt where the node has one. */
void node_note(const struct node *node, const char *path, const char *text);
/* Like node_resolve() with RESOLVE_FOLLOW, for a path that a user typed: an error suggests the nearest that exists. */
int node_resolve_typed(const struct node *folder, const char *path, struct node *node, struct error *err);

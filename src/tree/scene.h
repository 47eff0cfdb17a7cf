/* A scene is one folder tree at one moment: the root, a view, or a rank of a view. Its slots are its files and
 * folders. Only exports are added after it is made, when they are first looked into. Safe from any thread. */
#pragma once

#include "base/lock.h"
#include "base/table.h"
#include "tree/checkpoint.h"

enum slot_kind {
    SLOT_FOLDER,
    SLOT_LINK,
    SLOT_TENSOR,
    SLOT_VALUE,
    SLOT_INDEX,
    SLOT_INFO,
    SLOT_PROBLEMS,
    SLOT_GROUPS,
    SLOT_VIEWS,
    SLOT_EXPORT, /* a child of export/, which is a file or a folder once it has been planned */
    SLOT_EXPORT_FILE,
};

struct slot {
    enum slot_kind kind;
    const char *name; /* of a tensor, without a suffix */
    const char *path; /* of a tensor or a link's target */
    bool unlisted;
    struct slot *parent, *first, *next;

    const struct member *member;
    struct region region;
    const struct piece *piece; /* in a saved rank */
    const struct view_parameter *parameter;
    const struct export_kind *export_kind;
    struct export *export;
    struct export_file *file;
};

struct scene {
    atomic_int references;
    struct checkpoint *checkpoint;
    struct snapshot *moment;
    const char *name;    /* under views/; "" for the root */
    int64_t rank;        /* or -1 */
    struct scene *whole; /* of a rank: the scene of its view */
    struct view *view;

    struct slot *root;
    VEC(struct slot *) rows; /* the tensors */
    struct lock lock;
    struct map slots;
    VEC(struct export *) exports;
    VEC(struct tensor *) tensors;
    struct arena arena;
};

/* Takes over the view. */
struct scene *scene_of_view(struct checkpoint *checkpoint, struct snapshot *moment, const char *name,
                            struct view *view) NEVER_NULL;
struct scene *scene_of_rank(struct scene *whole, int64_t rank) NEVER_NULL;
struct scene *scene_hold(struct scene *scene);
void scene_drop(struct scene *scene);

/* How many rank folders it has. */
int64_t scene_ranks(const struct scene *scene);
/* A child by its file name. For a tensor, `form` gets the form that the name asks for. NULL if there is none. */
struct slot *scene_child(struct scene *scene, struct slot *folder, const char *name, enum form *form);
/* Appends the listed names of a folder's slots. */
void scene_list(struct scene *scene, struct slot *folder, struct arena *arena, strings *names, strings *folders);
/* Plans the export that a SLOT_EXPORT stands for. */
void scene_plan(struct scene *scene, struct slot *slot);

/* The generated text of an index, info, problems, groups or value slot. */
void scene_text(struct scene *scene, const struct slot *slot, struct buffer *out);
/* Fills a table with the rows of index.tsv that `keep` accepts; a NULL `keep` accepts all. */
void scene_index(struct scene *scene, struct table *table, bool (*keep)(const void *context, const struct slot *),
                 const void *context);
json_t *scene_info(struct scene *scene);

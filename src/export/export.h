/* Whole checkpoints in other trainers' formats, as virtual files. */
#pragma once

#include "export/vfile.h"
#include "view/view.h"

struct export_options {
    const struct catalog *like; /* or NULL */
    const char *hf_assets;      /* a resolved folder, or NULL */
};

struct export;

struct export_file {
    const char *name; /* below export/ */
    void (*build)(const struct export *export, const struct export_file *file, struct vfile *out);
    const void *subject;   /* the builder's own */
    size_t first, count;   /* likewise */
    struct file *original; /* set if it is a whole file of the checkpoint, which a link could stand for */
    bool completes;        /* loaders take its presence to mean that the rest is there */
    _Atomic uint64_t size_plus_one;
};

struct export_kind {
    const char *name;
    bool is_folder;
    bool (*is_offered)(const struct view *view);
    void (*plan)(struct export *export);
};

extern const struct export_kind EXPORT_KINDS[];
extern const size_t EXPORT_KIND_COUNT;

/* Does not change once made, and is safe from any thread. It borrows the view and the options. */
struct export
{
    const struct view *view;
    const struct export_options *options;
    VEC(struct export_file *) files;
    strings notes;       /* what it cannot carry over */
    const char *refusal; /* why it would be wrong to load it, or NULL */

    void *plan; /* the kind's own, in the arena */
    void (*free_plan)(void *plan);
    struct map nested; /* paths of the catalog that it carries inside a list or dict */
    VEC(struct file *) opened;
    VEC(json_t *) values;
    struct arena arena;
};

/* Reads no tensor data. */
struct export *export_make(const struct export_kind *kind, const struct view *view,
                           const struct export_options *options) NEVER_NULL;
void export_free(struct export *export);
struct vfile *export_build(const struct export *export, struct export_file *file) NEVER_NULL;
uint64_t export_size(const struct export *export, struct export_file *file);

/* An export is a whole checkpoint in some trainer's format, as virtual files. It is planned from a view alone. */
#pragma once

#include "export/vfile.h"
#include "view/view.h"

struct export;

/* A layout that resume/ can have without a template. */
struct target {
    const char *name;
    unsigned holds;
    void (*plan)(struct export *export);
    const char *arch; /* that its loader wants, or NULL for the source's own */
};

enum { TARGET_COUNT = 7 };
extern const struct target TARGETS[TARGET_COUNT];

struct export_options {
    const struct target *target; /* or NULL */
    int64_t world_size;          /* of that target, or 0 */
    const char *megatron_args;   /* the arguments of a Megatron job as they are typed, or NULL */
    const struct model *like;    /* or NULL */
    const char *hf_assets;       /* a resolved folder, or NULL */
    bool inexact;                /* what would resume wrongly is noted instead of refused */
    bool whole_chunks;           /* dcp/ has one chunk for each tensor */
    bool torch_states;           /* optax's Adam has its states under torch's names, as in a conversion */
    bool deepspeed_joins_stages; /* from 0.20.4, all stages load the same files of universal/, and refuse any others */
    struct arch_options arch;
};

struct export_file {
    const char *name; /* below export/ */
    void (*build)(const struct export *export, const struct export_file *file, struct vfile *out);
    const void *subject;            /* the builder's own */
    size_t first, count;            /* likewise */
    struct file *original;          /* set if it is a whole file of the checkpoint, which a link could stand for */
    bool completes;                 /* loaders take its presence to mean that the rest is there */
    _Atomic uint64_t size_plus_one; /* 0 until it has been built once */
};

/* What an export is meant to hold, and so has to account for. */
enum { HOLDS_WEIGHTS = 1, HOLDS_OPTIMIZER = 2, HOLDS_ALL = HOLDS_WEIGHTS | HOLDS_OPTIMIZER };

struct export_kind {
    const char *name;
    bool is_folder;
    bool is_conversion; /* it needs a template or a target, and is absent where it would be refused */
    unsigned holds;
    /* What its loader does with `fp32` states. */
    enum { MASTERS_UNUSED, MASTERS_AS_STATES, MASTERS_AS_WEIGHTS } masters;
    bool
        forgives_lacks; /* its loader goes on with a freshly initialized weight in place of one that it does not find */
    /* Says why a model that has something of `holds` still cannot have this export, or gives NULL. It may be NULL. */
    const char *(*obstacle)(const struct model *model);
    void (*plan)(struct export *export);
};

enum { EXPORT_KIND_COUNT = 8 };
extern const struct export_kind EXPORT_KINDS[EXPORT_KIND_COUNT];
const struct export_kind *export_kind_named(const char *name);

/* How many things there are of some sort, and the name of the first. */
struct tally {
    size_t count;
    const char *first;
};

/* An export does not change once made, and is safe from any thread. It borrows the view and the options. */
struct export
{
    const struct export_kind *kind;
    const struct view *view;
    const struct model *model;  /* of the view: what is written */
    const struct model *source; /* what is accounted for; in a conversion, the model is made from it */
    const struct model *like;   /* the checkpoint whose keys dcp/ takes, or NULL */
    unsigned holds;
    const struct export_options *options;
    VEC(struct export_file *) files;
    struct path_tree tree;  /* of a folder: its files, by their names within it */
    strings notes;          /* what it lacks, and what else its user must know */
    const char *refusal;    /* why it would be wrong to load it, or NULL */
    bool has_source_layout; /* it is meant for the very trainer that saved the checkpoint */
    strings side_files;     /* the paths of the files that it reads besides the checkpoint's */

    /* These are set in a conversion only. */
    struct conversion *conversion;
    bool is_one_file;        /* its template was one file, and no folder */
    bool keeps_keys;         /* its DCP keys are the source's own */
    struct value more_items; /* a dict of what its DCP folder holds beside the model and the optimizer */

    void *plan;              /* the kind's own */
    struct pickle *values;   /* a heap for the values that the plan makes */
    struct map accounted;    /* the entries that it carries, or has said that it leaves out */
    struct tally unwritable; /* the values that it cannot write */
    struct arena arena;
};

/* Says why the model has no export of this kind, or gives NULL if it has one. */
const char *export_absence(const struct export_kind *kind, const struct model *model,
                           const struct export_options *options);
struct export *export_make(const struct export_kind *kind, const struct view *view,
                           const struct export_options *options) NEVER_NULL;
void export_free(struct export *export);

struct vfile *export_build(const struct export *export, struct export_file *file) NEVER_NULL;
uint64_t export_size(const struct export *export, struct export_file *file);
/* Appends the call that loads a conversion which was written to this path. */
void export_describe_resume(const struct export *export, const char *path, struct buffer *out);

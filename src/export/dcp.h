/* Shared by the files of the dcp/ export: the keys are chosen first, then cut into chunks and laid out in files. */
#pragma once

#include "export/resume.h"

/* Exactly one of `entry`, `value` and `bytes` is set. */
struct out_key {
    const char *folder, *key;
    struct value steps; /* absent where the source had none */
    const struct entry *entry;
    bool as_number;
    struct value value;
    const struct rewriter *rewriter; /* set if it has made the value */
    const struct packed *bytes;
    int64_t owner;      /* the rank whose own value this is, counted from 1; 0 for a key of all ranks */
    struct shape shape; /* of a tensor as exported */
    size_t first_chunk, chunk_count;
};

/* One item of a .distcp file. */
struct chunk {
    const struct out_key *key;
    const int64_t *start, *size; /* NULL for a bytes item */
    int64_t rank;
    const char *file; /* below dcp/ */
    uint64_t offset, length;
    bool is_zstd, is_original;
};

struct dcp_plan {
    VEC(struct out_key) keys;
    VEC(struct chunk) chunks; /* by key */
    struct chunk **by_file;   /* those that are written anew */
    bool keeps_files;
    int64_t owners; /* how many ranks have values of their own, and so metadata of their own; often 0 */
};

/* An export that chooses its keys itself adds them between these two calls. `cut` is then called for each tensor, with
 * the key's shape set, and calls dcp_add_box() for each of its chunks. A file is made for each rank. */
typedef void tensor_cutter(struct export *export, struct out_key *key);
struct dcp_plan *dcp_begin(struct export *export) NEVER_NULL;
void dcp_finish(struct export *export, tensor_cutter *cut);
void dcp_add_box(struct export *export, struct out_key *key, const struct box *box, int64_t rank);

void dcp_choose_keys(struct export *export, struct dcp_plan *plan);
/* Appends a chunk as a .distcp file holds it. */
void dcp_write_item(const struct export *export, const struct chunk *chunk, struct vfile *out);
/* The subject is the folder whose keys it lists, or NULL for all. `first` is the owner whose keys it lists too. */
void dcp_build_metadata(const struct export *export, const struct export_file *file, struct vfile *out);
/* dcp_extras.c: fills in what takes the place of a key of the fit's template. False if the template has lost that. */
bool dcp_carry_key(struct export *export, const struct fit *fit, struct report *report, const struct flat_key *known,
                   struct out_key *key);
/* Whether the keys are those of a template or a target, so that nothing of the source's files can be kept. */
static inline bool dcp_is_converted(const struct export *export)
{
    return export->conversion && !export->keeps_keys;
}

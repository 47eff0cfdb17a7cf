/* Shared by the files of the DCP reader. */
#pragma once

#include "format/unfold.h"
#include "format/unit.h"

/* What one rank's own metadata gives for a key that is not a tensor. */
struct rank_bytes {
    int rank;
    struct packed bytes;
};

struct key {
    size_t number;         /* Its place in saved->dcp_keys. */
    struct tensor *tensor; /* The tensor to which the metadata that is being read adds chunks. */
    size_t first;          /* The first of the pieces that this metadata has added. */
    bool sorted;           /* Those pieces are in the order of their offsets. */
    int rank;              /* The rank that wrote the bytes item which is shown. */

    /* These are filled only where each rank has metadata of its own. */
    VEC(struct tensor *) other_shapes; /* Earlier ranks' tensors, of another dtype or shape than `tensor`. */
    VEC(struct rank_bytes) copies;
};

struct dcp {
    struct saved *saved;
    const struct unit *unit;
    struct part *part;
    struct file *metadata; /* The one that is being read. */
    bool is_rank_local;    /* Each rank has metadata of its own. */
    struct map keys, files_by_name;
    VEC(struct key *) key_list;
    VEC(struct data_file *) files;
};

/* The format's `read`. */
int dcp_read(struct saved *saved, const struct unit *unit, struct error *err);
/* Makes the item of a key below `root`, marked as lost until its contents are read. `steps` may be absent. */
struct item *dcp_make_item(struct saved *saved, struct item *root, const char *key, struct value steps);
/* A torch_file_user for bytes items. The context is an array of the items that they go into. */
int dcp_use_item(void *context, size_t index, struct unfolder *unfolder, struct error *err);
/* Whether each of the tensor's pieces is all of it. */
bool dcp_is_unsharded(const struct tensor *tensor);
/* Finds the keys for which the ranks saved different values, shows each rank's, and fills saved->dcp_rank_keys. */
int dcp_keep_rank_values(struct dcp *dcp, struct error *err);

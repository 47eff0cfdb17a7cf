/* Reads torch.save and safetensors files into one part. The formats that are sets of such files all use it. */
#pragma once

#include "format/unit.h"

struct loader {
    struct saved *saved;
    const struct unit *unit;
    struct part *part;
    struct item *target; /* The top level of each torch.save goes here. It starts as the part's root. */
    bool has_offsets;    /* A safetensors file has recorded where its shards lie. */
    bool has_safetensors;
    int last_rank_read; /* The highest rank whose safetensors header was read, or -1. */

    VEC(struct unit_file) queue;
};

/* Adds the unit's part. */
struct loader loader_begin(struct saved *saved, const struct unit *unit);
/* Queues a file of the unit's folder. loader_read must follow. */
void loader_add(struct loader *loader, const char *name, int rank);
/* Reads the queued files. One that cannot be read is noted as lost; only a limit makes this fail. */
int loader_read(struct loader *loader, struct error *err);
/* Turns what the files have claimed into tensors. `ranks` is how many ranks wrote them. */
void loader_settle(struct loader *loader, int64_t ranks);

/* How many files the numbered unit should have, if the lowest number is `first`. */
int64_t unit_total(const struct unit *unit, int first);
/* Appends the paths of the files that it lacks, up to a hundred. */
void unit_missing_files(struct fileset *files, const struct unit *unit, int first, strings *paths);
/* Notes those files as lost. */
void loader_note_missing(struct loader *loader, int first);

/* Whether a torch.save or safetensors file ends as a finished one does. */
bool file_is_whole(struct file *file);
/* Whether the unit has as many files as their names promise, and each is whole. */
bool unit_is_whole(struct fileset *files, const struct unit *unit);

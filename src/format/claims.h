/* Where several files speak of one key, each makes a claim, and the claims are settled once all have been read:
 * shards and agreeing replicas become one tensor. What the files do not determine is never guessed: each rank's
 * tensor then goes to a side part of its own. */
#pragma once

#include "format/saved.h"

enum placement {
    PLACED_WHOLE,   /* an ordinary tensor, which says nothing of a cut */
    PLACED_SHARD,   /* a recorded box of a larger tensor */
    PLACED_UNKNOWN, /* a part of something, but not a box that the file gives */
};

/* For a shard, `whole` and `start` place it; otherwise they are NULL. */
void claim_array(struct saved *saved, struct item *item, int rank, const struct array *array, enum placement placement,
                 const struct shape *whole, const int64_t *start);
/* The value must be of saved->values. Claims agree only if they have the very same one, so a reader that meets a value
 * equal to claims_first_value() claims that again. */
void claim_value(struct saved *saved, struct item *item, int rank, struct value value);
/* It is absent if the item has no claim, or the first is a tensor. */
struct value claims_first_value(const struct item *item);
void claims_drop(struct item *item);
/* If some claim comes from this file, drops the others and returns true. */
bool claims_prefer_file(struct item *item, const struct file *file);
/* Whether no claim on the item has an offset. */
bool claims_start_at_origin(const struct item *item);
/* Gives each shard the smallest whole that holds them all, or makes them unplaced if that is not `certain`. */
void claims_infer_whole(struct item *item, bool certain);

/* Settles every item of a part. `ranks` is how many ranks are known to have written it. */
void claims_settle(struct saved *saved, struct part *part, int64_t ranks);

/* Buffers that each rank updates by itself, so that they may differ in a sound checkpoint. */
bool name_is_rank_local(const char *name);

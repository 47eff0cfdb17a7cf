/* The changes that can be made to an overlay. Each is one transaction: whole and durable, or not at all. */
#pragma once

#include "base/json.h"
#include "model/priming.h"
#include "overlay/overlay.h"

struct priming {
    strings fqns;
    const char *state; /* the one that the user has named, or NULL */
    bool dry_run;
    const json_t *options; /* for the group, if one has to be made */
    void (*report)(void *context, const char *path, const struct initial_state *state);
    void *context;
    bool made_group; /* set if the checkpoint had none */
};

/* Primes the missing states of these parameters. */
int change_prime(struct overlay *overlay, struct priming *priming, struct error *err);

/* Stores a value as the region `part` of the entry at `path`, priming the rest of its parameter first. The value has
 * the region's shape and any dtype that may be cast to the entry's. */
int change_write(struct overlay *overlay, const char *path, const struct region *part, struct tensor *value,
                 struct error *err);

/* Gives a value in the dtype of the part that it is to replace. A number of any type may go to a 0-dim tensor. */
int change_convert(const struct region *part, struct tensor *value, struct arena *arena, struct region *converted,
                   struct error *err);

/* Fails unless the JSON can be the model's groups. It makes an integer a real again where the option was one. */
int change_check_groups(const struct model *model, json_t *groups, struct error *err);
/* Replaces the groups. NULL brings back the saved ones, as the edits have left them. */
int change_groups(struct overlay *overlay, json_t *groups, struct error *err);
/* Drops what was primed or written at these paths. Returns how many changes that was. Fails for what an edit has
 * made or rests on. */
int change_revert(struct overlay *overlay, const strings *paths, struct error *err);

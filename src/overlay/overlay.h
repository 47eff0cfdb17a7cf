/* The overlay holds what was primed, written or edited. It is the user's data, kept apart from the checkpoint in a
 * folder of its own: overlay.sqlite, and a file under data/ for each written value. Many processes may share one. All
 * of this is safe from any thread. */
#pragma once

#include "index/index.h"

/* Every later build must open every earlier version. An overlay stays of version 1 while it has no edit. */
#define OVERLAY_VERSION 2

struct overlay_options {
    bool ignored; /* --no-overlay */
    const struct optimizer_kind *chosen;
    const int64_t *step; /* --step, or NULL */
    bool inexact, allow_overwrite;
    bool keeps_values; /* overlay_keep_values() holds from before the first model is loaded until the end */
};

struct overlay;

/* Fails, naming the remedy, if the overlay is of another save or was made under other naming options. */
struct overlay *overlay_open(struct index *index, const struct overlay_options *options, struct error *err);
void overlay_free(struct overlay *overlay);
/* Drops all of it, whatever it was made for. Returns how many changes it had. */
int overlay_discard(const struct place *place, struct error *err);

/* The model with all that has been committed, by this process or another. The caller drops it. */
const struct model *overlay_model(struct overlay *overlay) NEVER_NULL;
/* The model as it was saved, with its missing states. It lives as long as the overlay. */
const struct model *overlay_base(const struct overlay *overlay);
/* The `changed_ns` of the newest model that this process has seen. It does not look at the database. */
int64_t overlay_changed_ns(const struct overlay *overlay);
/* The overlay's folder; NULL if it is ignored, or there is no home. */
const char *overlay_folder(const struct overlay *overlay);
/* A private file without a name, on the overlay's disk. Returns the descriptor. */
int overlay_open_scratch(struct overlay *overlay, struct error *err);

/* Between these two calls no process removes a written value from the disk, even one that has been replaced or
 * reverted, so an older model stays readable. Calls may overlap. The second never runs out of memory. */
void overlay_keep_values(struct overlay *overlay);
void overlay_release_values(struct overlay *overlay);

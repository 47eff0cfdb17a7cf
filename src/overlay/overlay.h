/* The overlay: what was primed or written. It is the user's data, kept apart from the checkpoint in a folder of its
 * own: overlay.sqlite, and a file under data/ for each written value. Many processes may share one.
 * All of this is safe from any thread. */
#pragma once

#include "base/lock.h"
#include "overlay/snapshot.h"

/* Every later build must open every earlier version. */
#define OVERLAY_VERSION 1

struct overlay_options {
    bool ignored; /* --no-overlay */
    const struct optimizer_kind *chosen;
    bool inexact, allow_overwrite;
};

struct overlay {
    struct catalog *catalog;
    const struct overlay_options *options;
    char *db_path, *data_folder; /* NULL if it is ignored, or there is no home */
    _Atomic int64_t changed_ns;  /* of the current snapshot */

    struct lock lock;
    struct database db;
    ino_t inode;
    int64_t data_version;
    struct snapshot *current;
    bool stale; /* the database has moved on to something that could not be loaded */
    bool swept;
    strings dropped; /* data files that go once the transaction has committed */
};

/* Fails, naming the remedy, if the overlay is of another save or was made under other naming options. */
struct overlay *overlay_open(struct catalog *catalog, const struct overlay_options *options, struct error *err);
void overlay_free(struct overlay *overlay);
/* Drops all of it, whatever it was made for. Returns how many things were in it. */
int overlay_discard(const struct place *place, struct error *err);

/* The newest snapshot, with what other processes have committed. The caller drops it. */
struct snapshot *overlay_snapshot(struct overlay *overlay) NEVER_NULL;

/* A transaction: between the two, the caller alone uses `db`, and `current` is up to date. overlay_end commits if
 * `rc` is not negative, durably, and rolls back otherwise. If overlay_begin fails, there is nothing to end. */
int overlay_begin(struct overlay *overlay, int64_t *now, struct error *err);
int overlay_end(struct overlay *overlay, int rc, struct error *err);

/* Makes the folders. */
int overlay_prepare(struct overlay *overlay, struct error *err);
/* A new data file, safe from sweeping while the descriptor is open. The caller frees its name. */
int overlay_create_data(struct overlay *overlay, char **name, struct error *err);
void overlay_remove_data(const struct overlay *overlay, const char *name);

/* An open checkpoint: its catalog, its overlay, and the scenes that have been looked at lately.
 * Safe from any thread. */
#pragma once

#include "base/lock.h"
#include "tree/settings.h"

struct checkpoint {
    atomic_int references;
    uint64_t serial;
    const struct settings *settings;
    struct catalog *catalog;
    struct overlay *overlay;

    struct lock lock;
    VEC(struct scene *) scenes; /* of one snapshot; the last was used last */
    strings listed_views;       /* by mkdir */
    bool closed;
};

/* Takes over the location. NULL on failure. */
struct checkpoint *checkpoint_open(struct location *location, const struct settings *settings, struct error *err);
struct checkpoint *checkpoint_hold(struct checkpoint *checkpoint);
void checkpoint_drop(struct checkpoint *checkpoint);
/* Gives up the opener's reference. Scenes that are still held keep it alive. */
void checkpoint_close(struct checkpoint *checkpoint);

/* The root's scene, as of now. The caller drops it. */
struct scene *checkpoint_root(struct checkpoint *checkpoint) NEVER_NULL;
/* A view, named as under views/, of the snapshot that `root` shows. NULL with ENOENT for a bad spec. */
struct scene *checkpoint_view(struct scene *root, const char *name, struct error *err);
struct scene *checkpoint_rank(struct scene *view, int64_t rank) NEVER_NULL;

/* Adds a view to the listing, or takes it out. */
void checkpoint_list_view(struct checkpoint *checkpoint, const char *name, bool listed);
bool checkpoint_lists_view(struct checkpoint *checkpoint, const char *name);
/* The names go into the arena. */
void checkpoint_listed_views(struct checkpoint *checkpoint, struct arena *arena, strings *names);
void checkpoint_note(struct checkpoint *checkpoint, const char *path, const char *text);

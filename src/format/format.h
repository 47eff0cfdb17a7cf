/* The way in to the format readers: says what a path is, and reads the checkpoint there. */
#pragma once

#include "format/saved.h"

struct location {
    char *root;       /* a resolved folder; for DeepSpeed, that of the tag */
    char *only;       /* the file, or the common start of the names, that the user picked in it; or NULL */
    bool is_run;      /* it holds several checkpoints, and is not one itself */
    json_t *siblings; /* the names of other checkpoints in the folder that the user gave */
};

/* Fails, saying what was looked for, if the path is neither a checkpoint nor a run. Free it in either case. */
int location_find(struct location *location, const char *path, struct error *err);
void location_free(struct location *location);
/* The root, joined with `only`. The caller frees it. */
char *location_path(const struct location *location) NEVER_NULL;

/* The checkpoints of a run folder, but for saves that are still being written. The names go into the arena. */
void run_list(const char *root, struct arena *arena, strings *names);
/* Whether run_list would give this name. */
bool run_has(const char *root, const char *name);

/* saved->files must have the location's root. Fails if nothing there is usable. */
int format_read(const struct location *location, struct saved *saved, struct error *err);

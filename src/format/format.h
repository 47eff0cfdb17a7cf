/* The way in to the format readers: says what a path is, and reads the checkpoint there. */
#pragma once

#include "format/saved.h"

struct location {
    char *root;           /* A resolved folder. Where a pointer file names a sub-folder, it is that sub-folder. */
    char *folder;         /* The root, before any pointer was followed. The siblings lie in it. */
    char *only;           /* The file, or the step of several files, that the user picked in it; or NULL. */
    bool is_run;          /* It holds several checkpoints, and is not one itself. */
    bool includes_parent; /* A trainer has put its own files for this checkpoint in the folder above the root. */
    json_t *siblings;     /* The names of other checkpoints in the folder that the user gave. */
};

/* Fails, saying what was looked for, if the path is neither a checkpoint nor a run. Free it in either case. */
int location_find(struct location *location, const char *path, struct error *err);
void location_free(struct location *location);
/* Makes an empty fileset that admits the files of the location. */
void location_init_files(const struct location *location, struct fileset *files);
/* The root, joined with `only`. The caller frees it. */
char *location_path(const struct location *location) NEVER_NULL;

/* For a command that needs one checkpoint. If the path is a run whose trainer has recorded its last step, gives the
 * path of that step, in the arena. Otherwise it gives the path itself. NULL if the record is damaged. */
const char *run_follow_latest(const char *path, struct arena *arena, struct error *err);
/* The checkpoints of a run folder, but for saves that are still being written. The names go into the arena. */
void run_list(const char *root, struct arena *arena, strings *names);
/* What run_list leaves out, though it is named like a step that is listed or holds part of a checkpoint. */
void run_list_unfinished(const char *root, struct arena *arena, strings *names);
/* Whether two names differ in their digits alone, as those of a run's steps do. */
bool run_names_alike(const char *a, const char *b);
/* Whether run_list would give this name. */
bool run_has(const char *root, const char *name);
/* Whether the name is that of a sub-folder. */
bool run_has_folder(const char *root, const char *name);

/* saved->files must come from location_init_files. Fails if nothing there is usable. */
int format_read(const struct location *location, struct saved *saved, struct error *err);

/* The folder that holds one checkpoint's indexes, and the removal of those whose checkpoint is gone.
 *
 * Its file index.lock has two uses. A process locks it while it builds an index, so that others wait instead of
 * building too. And it holds the path of the checkpoint. */
#pragma once

#include "base/error.h"

struct index_folder {
    char *path;
    int lock_fd;
};

/* Makes the folder of that index file, and waits for its lock. */
int index_folder_lock(struct index_folder *folder, const char *index_file, struct error *err);
void index_folder_unlock(struct index_folder *folder);
/* Records the path whose disappearance makes the folder's indexes useless. */
void index_folder_label(const struct index_folder *folder, const char *checkpoint);
/* Removes the lock file, and the folder if nothing else is in it. */
void index_folder_remove_empty(const struct index_folder *folder);

/* Looks at the folders beside that of the index file, and removes the indexes of checkpoints that are gone. It never
 * touches an overlay. It does nothing if this process has done it within the last minute. */
void index_folders_prune(const char *index_file);
/* Call this in a forked child, in which no pruning goes on. */
void index_folders_after_fork(void);

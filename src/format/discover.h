/* Decides which units make up a checkpoint, and which sub-folders could be other checkpoints. */
#pragma once

#include "format/unit.h"

/* Appends the units of the root and of the sub-folders that hold its parts, the likeliest model first. */
void discover_folder(struct fileset *files, units *found);
/* Appends the units of one file of the root, with its optimizer's; or, if no file has the name, those of that step. */
int discover_step(struct fileset *files, const char *name, units *found, struct error *err);
/* Appends the names that the optimizer's file may have which goes with a model's, as optimizer_3.pt with model_3.pt. */
void discover_optimizer_names(struct arena *arena, const char *model_file, strings *names);
/* Appends the root's sub-folders, but for those that are hidden, temporary, or parts of the checkpoint `found`. */
void discover_other_folders(struct fileset *files, const units *found, strings *names);

/* Decides which units make up a checkpoint, and whether a folder is one checkpoint or a run of them. */
#pragma once

#include "format/unit.h"

/* The units of a folder and of its model and optimizer sub-folders, the model's first; `only` may be NULL. */
void discover_units(struct fileset *files, const char *only, units *found);
/* Whether its name says that a sub-folder holds only a model, or only an optimizer. */
bool is_part_folder(const char *name);
/* The name under which a run lists a unit. */
const char *step_name(struct fileset *files, const struct unit *unit);

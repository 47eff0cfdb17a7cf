/* What the rest of this folder needs of runs. run_list and run_has are in format.h. */
#pragma once

#include <stdbool.h>

#include "base/error.h"

/* Whether some files of the folder make up a step of this name, finished or not. Safe from any thread. */
bool run_has_units(const char *root, const char *step);
/* Whether a folder that could not be examined counts as a step, so that an older one is not taken for the latest. It
 * does if it is forbidden and has a number in its name, which lost+found has not. */
bool run_may_have_step(const char *name, const struct error *why);

/* What the rest of this folder needs of runs. run_list and run_has are in format.h. */
#pragma once

#include <stdbool.h>

/* Whether some files of the folder make up a step of this name, finished or not. Safe from any thread. */
bool run_has_units(const char *root, const char *step);

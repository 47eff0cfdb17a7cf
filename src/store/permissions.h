/* Which permissions a file may have, if it must not be more readable than the files that it is made from.
 *
 * A class of users (the file's group, or everyone else) keeps its bits only if each of its members could read every
 * source. A source is judged by its mode, its POSIX ACL, and those of every folder on the way to it. The paths of the
 * sources are absolute, and each result is a mask that always has the owner's bits. */
#pragma once

#include <sys/types.h>

#include "base/text.h"

/* The mask for a file of the given group, wherever it is. */
mode_t permissions_for_group(const strings *sources, gid_t group);
/* The mask for a new file in `folder`, a resolved path that this process has just made. The folders above it guard the
 * new file too, so they do not count against a source that lies in them. */
mode_t permissions_in_folder(const strings *sources, const char *folder);

/* How far other users may read a mount. The kernel enforces the modes that the mount shows, which follow the
 * rule of store/permissions.h for the daemon's group. Safe from any thread. */
#pragma once

#include "tree/tree.h"

/* `is_shared` says that the mount has allow_other. Otherwise the kernel keeps others out, and the modes matter only to
 * copies, so the sources' modes are read just once. */
struct privacy *privacy_new(const struct tree *tree, bool is_shared) NEVER_NULL;
void privacy_free(struct privacy *privacy);

/* The permission bits that any file may show. It lowers `seconds` to the time for which the answer may be cached. A bit
 * that has been taken away does not come back during the mount. It never runs out of memory. */
mode_t privacy_mask(struct privacy *privacy, double *seconds);
/* The bits that the side files of an export leave, to be combined with those. Steps are private, since a later one may
 * have any mode. */
mode_t privacy_export_mask(const struct privacy *privacy, const struct node *node);

/* The state of a learning rate scheduler: where it is, whether two are of one class, and its lists for each group. */
#pragma once

#include "convert/fit.h"

bool is_scheduler(struct cursor cursor);
/* The first one among the model's extras. */
struct cursor scheduler_find(const struct model *model);
/* How many different ones it has, counted up to two. */
int scheduler_count(const struct model *model);
/* A state does not name its class, but each class has keys of its own. Returns one that only one of the two has, or
 * NULL. */
const char *scheduler_mismatch(struct cursor ours, struct cursor theirs, struct arena *arena);
/* Whether the key holds a count of steps. */
bool scheduler_counts(const char *key);
/* Whether a state that lacks this key loses nothing that the groups and the step do not give. */
bool scheduler_can_lack(const char *key);

/* Gives a list with an item for each group in the order of the template's groups, or an absent value if the key has no
 * such list. `ours` is the source's, and may be absent; `theirs` is the template's. It sets `*doubt` if the groups of
 * the items are not known. */
struct value scheduler_group_list(const struct fit *fit, const char *key, struct value ours, struct value theirs,
                                  struct pickle *heap, const char **doubt);

/* Picks entries and parameters by the globs that a user typed. */
#pragma once

#include "model/model.h"

/* Without a glob, everything is selected. All zeros is such a set. */
struct glob_set {
    strings typed;
    strings all; /* each typed one, and what it means if it ends in a file's suffix or a folder's slash */
    struct arena arena;
};

/* The glob is borrowed. */
void glob_set_add(struct glob_set *globs, const char *glob);
void glob_set_free(struct glob_set *globs);
bool glob_set_has(const struct glob_set *globs, const char *path);
/* Fails, suggesting the nearest path, if some glob matches nothing in either model. With a second model, as for a
 * diff, a glob may also name the groups. */
int glob_set_check(const struct glob_set *globs, const struct model *a, const struct model *b, struct error *err);
/* Appends the selected tensors that are there, in natural order. */
void select_tensors(const struct glob_set *globs, const struct model *model, entry_list *list);
/* Appends the FQNs that `ckptfs prime` should prime. `all` takes every weight that could be trained, in a checkpoint
 * without groups. */
int select_for_priming(struct glob_set *globs, const struct model *model, bool all, strings *fqns, struct error *err);

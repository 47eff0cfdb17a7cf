/* Two names of a model may be one weight. Some formats store that once, and others store it twice without a mark. */
#pragma once

#include "model/model.h"

/* Whether transformers and its like tie a weight of this name to another, if they tie any. */
bool is_usual_alias(const char *fqn);
/* The parameter that this one is a second name of, or NULL. Where the files do not show it, it must have a usual name,
 * no state, and the very bytes of the other. So this may read both weights. */
const struct param *tie_owner(const struct model *model, const struct param *param);
/* Whether the model's config.json says that its embeddings are not tied. */
bool config_unties(const struct model *model);

struct alias {
    const char *fqn;
    const struct param *owner;
};

typedef VEC(struct alias) aliases;

/* Appends the second names that the model's config.json implies and that its files leave out. */
void implied_aliases(const struct model *model, struct arena *arena, aliases *found);

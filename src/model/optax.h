/* optax's Adam keeps `mu` and `nu` for each parameter, and one count for all. They are torch's `exp_avg`, `exp_avg_sq`
 * and `step`, and the two take the same step from them. */
#pragma once

#include "model/model.h"

/* Gives the model with those states under torch's names, which the caller drops. The moments keep their `root_path` and
 * `saved_key`, and each `step` has the saved key of its count. Any other model is given as it is. */
const struct model *optax_to_torch(const struct model *model) NEVER_NULL;
/* optax's name for one of torch's moments, or NULL. */
const char *optax_field(const char *state);
/* Whether an extra is the count of some transformation. */
bool optax_is_count(const struct entry *extra);
/* The one among these counts that goes with a state `mu`, or NULL. */
const struct entry *optax_count_of(const struct entry *mu, const entry_list *counts);

/* MaxText's adam_pax keeps its moments with the bias already corrected. */
enum optax_adam { OPTAX_NO_ADAM, OPTAX_ADAM, OPTAX_ADAM_PAX };
/* Whose moments a model has that optax_to_torch has given. */
enum optax_adam optax_adam_of(const struct model *model);

/* A surgery is what one option of `ckptfs edit` does, worked out down to steps that need no judgement and read nothing.
 * The overlay stores the steps, so every later release makes the same model of them. docs/state.md lists them.
 *
 * The steps of one surgery all speak of the names as they were before it. */
#pragma once

#include "base/json.h"
#include "model/model.h"

struct surgery {
    const char *option, *argument; /* as the user typed them */
    json_t *steps;
    VEC(struct tensor *) values; /* the new tensors, to which the steps refer by their places */
    struct pool *pool;           /* holds those and the two strings */
};

void surgery_init(struct surgery *surgery, const char *option, const char *argument);
void surgery_free(struct surgery *surgery);
/* Appends a value whose elements lie in a file, in C order. The file must last as long as the surgery's pool. */
void surgery_add_window(struct surgery *surgery, enum dtype dtype, const struct shape *shape, struct window window);
/* A tensor's dtype and shape as the members of a new JSON object, and the way back, which checks them. */
json_t *surgery_write_type(enum dtype dtype, const struct shape *shape) NEVER_NULL;
bool surgery_read_type(const json_t *object, enum dtype *dtype, struct shape *shape);

/* Gives the new model, which the caller drops, or NULL if a step does not fit. It counts as saved, as remake.h says.
 * The base must be one that no view has edited. */
const struct model *surgery_apply(const struct model *base, const struct surgery *surgery, int64_t changed_ns,
                                  struct error *err);
/* Adds to a map the FQNs of the parameters, and the paths of the extras, that the steps change or take values from. The
 * keys are borrowed from the steps. */
void surgery_subjects(const json_t *steps, struct map *subjects);

/* Whether a value is the config.json of a model, and not a script's own settings. */
bool is_model_config(struct value value);
/* Appends the checkpoint's own extras that an edit has changed or dropped. */
void model_edited_extras(const struct model *model, entry_list *list);

/* Finds for each parameter of a template the parameter of the source that it stands for. The two may spell a name
 * differently, store a tie once or twice, fuse their experts or not, or have only ids in their optimizers. */
#pragma once

#include "convert/report.h"
#include "model/model.h"

struct pair {
    struct tensor *weight, *master; /* the source's values for this name; either may be NULL */
    const struct param *owner;      /* the source's parameter of this name or its tie, for its states; or NULL */
    const struct param *named;      /* the template's parameter that has the weight: itself, unless it is an id */
};

/* Returns a pair for each of the template's parameters, by their numbers. Names and ties that differ are reported. */
struct pair *pairs_find(const struct model *source, const struct model *template, struct arena *arena,
                        struct report *report) NEVER_NULL;

/* The parsed config.json or adapter_config.json, by its path under extra/; NULL if there is none. The arena owns it. */
const json_t *model_settings(const struct model *model, const char *path, struct arena *arena);
const json_t *settings_json(struct value settings, struct arena *arena);

/* A fit is a source's values in a template's structure. Its model has the template's names, order, groups, dtypes and
 * provenance, and the source's weights, states and options. Each of its entries keeps in `stored` the template's tensor
 * whose place it takes. Its extras are still the template's; carry.h replaces those as the files are written. */
#pragma once

#include "convert/cursor.h"
#include "convert/pairs.h"

struct fit {
    const struct model *source, *template;
    const struct model *model; /* NULL if the two do not fit, and after fit_begin() alone */
    const struct pair *pairs;  /* by the numbers of the model's parameters */
    int64_t *source_group;     /* for each group of the model; NONE for an empty one */

    double step, template_step; /* of the trainers; negative if nothing shows it */
    struct cursor scheduler;    /* the source's first, if it has one */
    int scheduler_count;
    bool has_no_template; /* the model was made from the source alone, for a known target */
    struct map weights;   /* the fitted tensors, by every name that a file of the template may have for them */

    struct arena arena;
    struct pickle *heap;
};

/* Finds what is needed to carry the extras. It borrows both models. */
void fit_begin(struct fit *fit, const struct model *source, const struct model *template);
/* Makes the model, unless the report gets a difference or a refusal. The source must have been primed. */
void fit_model(struct fit *fit, struct report *report);
void fit_free(struct fit *fit);

/* Gives a model in which the missing states are present, which the caller drops. `base` is the model before its view.
 */
const struct model *prime_in_memory(const struct model *model, const struct model *base,
                                    struct report *report) NEVER_NULL;
/* The model lives as long as the arena, which takes over the parts. Their provenance is borrowed. */
const struct model *assemble_in(struct arena *arena, struct model_parts *parts) NEVER_NULL;

/* fit_groups.c: appends the template's groups with the source's options, and sets `source_group`. */
void fit_groups(struct fit *fit, struct model_parts *parts, struct report *report);
/* Reports it if the group adds its weight decay to the gradient, which the new optimizer is not known to do. */
void check_decoupled(struct value options, struct report *report);
/* Whether it is a group of Adam or AdamW, in any of their implementations. */
bool group_is_adam(struct value options);
/* Whether two groups of a model have the same options. */
bool same_options(const struct model *model, int64_t a, int64_t b, struct pickle *heap);

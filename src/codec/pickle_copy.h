/* Copies many values from one heap to another. Each part is copied once, however many values share it, so all the
 * copies together cost no more than their source. */
#pragma once

#include "codec/pickle.h"
#include "codec/ref_map.h"

/* Returns a value of the target heap to take the place of this one, or an absent one to have it copied. */
typedef struct value value_replacer(void *context, struct value value);

/* Set `heap`, and optionally `replace` and `context`, and zero the rest. */
struct copier {
    struct pickle *heap;
    value_replacer *replace;
    void *context;

    const struct pickle *source;
    struct ref_map copies;
    VEC(uint32_t) pending; /* the places of words that still hold refs of the source */
};

/* As value_copy. */
struct value copier_copy(struct copier *copier, struct value value);
/* As value_new_like. */
struct value copier_like(struct copier *copier, struct value like, const struct value *items, size_t count);
/* Makes an empty container that calls what `object` calls, with other arguments, of which the last is a dict of
 * attributes. It counts as a dict, and value_new_like makes the object, with its items as further attributes. */
struct value copier_attribute_holder(struct copier *copier, struct value object, struct value arguments);
void copier_free(struct copier *copier);

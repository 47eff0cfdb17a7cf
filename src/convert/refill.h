/* The reverse of reading. A template's pieces say where each part of each weight and state lies in its files, so for
 * any array in those files they also say which of the source's values belong there. No format needs a writer of its own
 * for that, whether it pads, flattens, interleaves or cuts. */
#pragma once

#include "convert/fit.h"

/* All the template's pieces, in the order of their files and offsets. It does not change once made. */
struct locations {
    const struct fit *fit;
    VEC(struct piece_location) sorted;
};

void locations_find(struct locations *locations, const struct fit *fit, struct report *report);
void locations_free(struct locations *locations);
/* Whether a weight or a state has a piece in the file. */
bool locations_include(const struct locations *locations, const struct file *file);

struct refill {
    const struct array *array;
    bool is_padded;            /* it is a flat buffer, in which what no piece covers is padding */
    const char *state;         /* if set, this state of each parameter takes the place of what the piece holds */
    int64_t count;             /* with `state`, the length to which the result is padded, or 0 */
    const struct param *param; /* with `state`, the parameter to take it from, if not that of the piece; or NULL */
};

/* Returns a tensor of the array's shape with the fitted values, or NULL if it is no array of weights or states. */
struct tensor *refill(const struct locations *locations, struct refill request, struct arena *arena,
                      struct report *report);
/* Gives the array's own values. */
struct tensor *tensor_of_array(struct arena *arena, const struct array *array) NEVER_NULL;

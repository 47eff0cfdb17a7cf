/* A selection is what one read asks of a tensor: evenly spaced elements on each axis, and the position that each of
 * them has in a strided array, usually the caller's buffer. Slices, concatenations, permutations and reshapes turn a
 * selection into selections of their inputs, which is why they copy nothing. Everything counts elements. */
#pragma once

#include "base/shape.h"

struct selected_axis {
    int64_t start, size, step; /* The indices in the tensor are start, start + step, and so on. */
    int64_t stride;            /* The distance in the array between two of them. */
};

struct selection {
    int ndim;
    int64_t offset; /* The position of the first element in the array. */
    struct selected_axis axes[MAX_AXES];
};

/* Selects a box for an array in C order. */
void selection_of_box(struct selection *selection, const struct box *box);
/* Keeps the same elements, but for an array in C order that holds nothing else. */
void selection_pack(struct selection *selection);
/* Whether the elements follow one another in the array, in C order and without gaps. */
bool selection_is_packed(const struct selection *selection);
int64_t selection_count(const struct selection *selection);
/* Gives the smallest box that holds a selection that is not empty. */
void selection_bounds(const struct selection *selection, struct box *bounds);

/* Counts the selected indices that are less than `limit`. */
int64_t selected_below(const struct selected_axis *selected, int64_t limit);
/* Keeps `count` of the selected indices of an axis, from number `first` on. */
void selection_narrow(struct selection *selection, int axis, int64_t first, int64_t count);
/* Keeps the selected indices of an axis that lie in [start, start + size). Returns false if there is none. */
bool selection_clip(struct selection *selection, int axis, int64_t start, int64_t size);
/* Gives the elements that lie within a box. Returns false if there is none. */
bool selection_intersect(const struct selection *selection, const int64_t *start, const int64_t *size,
                         struct selection *shared);

typedef int selection_visitor(void *context, const struct selection *part, struct error *err);

/* Visits disjoint parts of at most `most` elements, in C order, and stops at the first failure. */
int selection_split(const struct selection *selection, int64_t most, selection_visitor *visit, void *context,
                    struct error *err);
/* Restates a selection from a tensor of shape `from` as disjoint selections from the same elements in shape `to`.
 * Each element keeps its position in the array. Stops at the first failure. */
int selection_reshape(const struct selection *selection, const struct shape *from, const struct shape *to,
                      selection_visitor *visit, void *context, struct error *err);

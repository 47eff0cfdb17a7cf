/* Finds the pieces that hold a box of a tensor. Flat ranges are split into boxes here, so that the rest knows boxes
 * alone. A layout does not change once built. */
#pragma once

#include "tensor/tensor.h"

struct layout *layout_build(const struct tensor *tensor) NEVER_NULL;
void layout_free(struct layout *layout);

/* Is given the part of the box that the piece holds. A failure lets a later copy be tried for that part. */
typedef int piece_visitor(void *context, struct piece *piece, const struct box *part, struct error *err);

/* Visits pieces until each element of the box has had one visit that succeeded; fails if there is none to try.
 * With `may_overlap`, visits run at the same time once storage has turned out to be slow. */
int layout_cover(const struct layout *layout, const struct box *box, bool may_overlap, piece_visitor *visit,
                 void *context, struct error *err);

/* Calls `found` for pieces of one copy that share an element, at least once for each such piece. */
void layout_find_overlaps(const struct tensor *tensor, void (*found)(void *context, struct piece *, struct piece *),
                          void *context);

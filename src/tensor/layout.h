/* Finds the pieces that hold a box of a tensor. Flat ranges are split into boxes here, so that the rest knows boxes
 * alone. A layout does not change once built. */
#pragma once

#include "tensor/selection.h"
#include "tensor/tensor.h"

struct layout *layout_build(const struct tensor *tensor) NEVER_NULL;
void layout_free(struct layout *layout);

/* A visitor is given the part of the selection that the piece holds. If it fails, a later copy is tried for that part.
 */
typedef int piece_visitor(void *context, struct piece *piece, const struct selection *part, struct error *err);

/* Visits pieces until each selected element has had one visit that succeeded, and fails if there is none left to try.
 * With `in_parallel`, visits run at the same time once the storage has turned out to be slow. */
int layout_cover(const struct layout *layout, const struct selection *selection, bool in_parallel, piece_visitor *visit,
                 void *context, struct error *err);

/* Calls `found` for pieces of one copy that share an element, at least once for each such piece. */
void layout_find_overlaps(const struct tensor *tensor, void (*found)(void *context, struct piece *, struct piece *),
                          void *context);

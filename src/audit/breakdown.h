/* The rows of `stats`: one for each tensor, or for each rank's part of it, each of its rows, or each layer. */
#pragma once

#include "tensor/stats.h"
#include "view/view.h"

enum breakdown { BY_TENSOR, BY_RANK, BY_ROW, BY_LAYER };

/* Its text is valid only during the call that it is given to. */
struct portion {
    const char *path;  /* For a layer, a glob of its weights or of one of their states. */
    const char *dtype; /* It is NULL for a layer of several. */
    const char *shape; /* It is NULL for a layer. */
    const char *layer;
    int64_t number; /* The rank or the row, or NONE. */
    struct stats stats;
    const char *failure; /* Why it could not be read, or NULL. */
};

typedef void portion_visitor(void *context, const struct portion *portion);

/* Measures tensors of the view. Its ranks are those of its sharding terms, or without any, those that saved it. Fails
 * only if BY_RANK is asked of a tensor that neither cuts. */
int break_down(const struct view *view, const entry_list *tensors, enum breakdown by, struct progress *progress,
               portion_visitor *visit, void *context, struct error *err);

/* The layer of a parameter is its name up to the first number in it, as model.layers.3, or else its module. */
const char *fqn_layer(struct arena *arena, const char *fqn) NEVER_NULL;

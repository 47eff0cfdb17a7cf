/* Works out TorchRec's `iter` for a table that lacks it. FBGEMM adds 1 to it at every forward pass, so it is more than
 * the optimizer's step once gradients have been accumulated or the model has been evaluated. */
#pragma once

#include "model/model.h"
#include "tensor/stats.h"

/* The values of all the saved states of each name. */
struct iter_witnesses {
    bool were_read;
    struct stats iter, prev_iter, step;
};

struct iter_count {
    double value;
    const char *doubt;  /* why the value may be wrong, or NULL */
    const char *caveat; /* what the files cannot rule out although they give the value, or NULL */
};

/* Takes the count from --step or from the saved states, which it reads into `witnesses` unless they are there. Where
 * neither gives it, the value is the least that it can be. Fails if a state cannot be read. */
int iter_find(const struct model *model, struct iter_witnesses *witnesses, struct iter_count *count, struct error *err);

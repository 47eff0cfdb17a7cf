/* Gives every saved item its place in the tree: finds the model and the optimizers, and turns keys into FQNs. */
#pragma once

#include "format/saved.h"
#include "model/model.h"

struct naming_options {
    const char *model_key, *optim_key; /* or NULL */
    const char *names_file;            /* for messages */
    strings names;                     /* of the optimizer's ids */
    bool no_infer;
};

/* Fills in the parts of the model, which borrow from `saved`. They need freeing even on failure. */
int name_items(struct saved *saved, const struct naming_options *options, struct model_parts *parts, struct error *err);

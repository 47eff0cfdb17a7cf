/* Gives every saved item its place in the tree: finds the model and the optimizers, and turns keys into FQNs. */
#pragma once

#include "format/format.h"
#include "model/model.h"

struct naming_options {
    const char *model_key, *optim_key; /* or NULL */
    const char *names_file;            /* for messages */
    strings names;                     /* of the optimizer's ids */
    VEC(size_t) group_sizes;           /* How many of those names each group has, if that is known. */
    const char *assets;                /* A folder with the config.json of an adapter's base model, or NULL. */
    const char *base_config;           /* The text of that file, or NULL. */
    bool no_infer;
};

/* The Hugging Face Trainer writes this file into each of its checkpoints. */
#define TRAINER_STATE "trainer_state.json"

/* Adds to a copy of the user's options what lies beside the checkpoint: the lines of a ckptfs.names, and the base
 * config. All that it adds is in the arena. */
int naming_options_complete(struct naming_options *options, const struct location *location, struct arena *arena,
                            struct error *err);
/* It changes with the names and the base config, and is 0 without either. Overlays store it, so that for names alone it
 * must never change. */
uint64_t naming_inputs_digest(const struct naming_options *options);

/* Fills in the parts of the model, which borrow from `saved`. They need freeing even on failure. */
int name_items(struct saved *saved, const struct naming_options *options, struct model_parts *parts, struct error *err);

/* What a config.json says about a transformers model that its files leave out: the order of its parameters, which of
 * them the Trainer decays, and how its weights are trained where they are saved in another form.
 *
 * `config` is the parsed config.json. `adapter` is the parsed adapter_config.json of a PEFT model, or NULL. */
#pragma once

#include "base/json.h"
#include "base/text.h"
#include "tensor/tensor.h"

/* The Trainer has two groups, the decayed parameters and then the rest, each in the order of their ranks. */
struct param_place {
    size_t rank; /* The place of a name among those given, in the order of named_parameters(). It counts from 0. */
    bool decays;
};

/* Fills in a place for each name. The names are trained names, and may be any part of the model's. An adapter's may be
 * spelt with "default" or without it. Give one name of a tie: either has the rank of the first. Fails for an unknown
 * family or kind of adapter, and for a name that the family does not have. */
int architecture_order(const json_t *config, const json_t *adapter, const strings *names, struct param_place *places,
                       struct error *err);
/* Fails unless the releases that wrote these files are known to have that order and rule of decay. This matters for
 * reading their ids; the order that a new job wants does not depend on who wrote its config.json. With an adapter, the
 * config is not looked at. */
int architecture_check_release(const json_t *config, const json_t *adapter, struct error *err);
/* Whether the release that wrote the config trains what architecture_to_trained() gives. Earlier ones train what they
 * save. */
bool architecture_release_fuses(const json_t *config);

bool architecture_is_known(const json_t *config);
/* Whether the config, which may be NULL, ties the output layer to the embedding. */
bool architecture_ties(const json_t *config);
/* Whether a known family has a weight of this name, as trained or as saved. If it is in a layer, that sets `layer`. */
bool architecture_has_name(const json_t *config, const char *name, int64_t *layer);
/* Whether the name starts as those of a transformers model with a head do. */
bool architecture_has_prefix(const char *name);

struct named_tensor {
    const char *name;
    struct tensor *tensor;
};

typedef VEC(struct named_tensor) named_tensors;

/* transformers saves a matrix for each expert, but trains all the experts of a layer as one tensor, and FSDP and
 * DeepSpeed save that. These two append the other form of a list of weights to `out`, with new names and derived
 * tensors in the arena. What has that form already, or has only one, is passed on as it is, as is all of an unknown
 * family. They fail if an expert is absent or does not fit the others. */
int architecture_to_trained(const json_t *config, const named_tensors *saved, struct arena *arena, named_tensors *out,
                            struct error *err);
int architecture_to_saved(const json_t *config, const named_tensors *trained, struct arena *arena, named_tensors *out,
                          struct error *err);

/* The name under which PEFT saves a parameter: it leaves out the adapter's name and the wrapper of a copied module. */
const char *adapter_saved_name(struct arena *arena, const char *name, const char *adapter_name) NEVER_NULL;

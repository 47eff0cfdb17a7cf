/* Gives every saved item its place in the tree: finds the model and the optimizers, and turns keys into FQNs. */
#pragma once

#include "catalog/entry.h"
#include "format/saved.h"

struct naming_options {
    const char *model_key, *optim_key; /* or NULL */
    const char *names_file;            /* for messages */
    strings names;                     /* of the optimizer's ids */
    bool no_infer;
};

/* What the catalog knows beside its entries. As JSON:
 *
 *   format, world_size
 *   ranks                        past the highest that wrote a piece; the index adds it
 *   lost_model, lost_optimizer   damage has cost entries that the tree cannot even list
 *   groups                       with `params` as FQNs
 *   order_known                  the groups list the parameters as one optimizer has them
 *   named_by                     of the parameters in the groups
 *   model: {folder, steps}       where the model lies in the saved state dict
 *   optimizers: [{folder, steps, keys: nested|flat|prefixed, groups_as: nested|flat|whole, group_count,
 *                 saved_names: {fqn: its name or id there}}]
 *   structures: {model: {key: template}, states: {fqn: {key: template}}, options: [{key: template} for each group]}
 *
 * A template stands for what is no lone tensor (in a group: for what holds one). It is an entry's path, a list of
 * templates, {dict: {key: template}}, {value: JSON, path}, or null for what cannot be built again.
 */
int name_items(struct saved *saved, const struct naming_options *options, entries *named, json_t **facts,
               struct error *err);

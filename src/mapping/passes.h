/* The steps that a mapping is made of. Each gives a new model, which the caller drops, or NULL on failure. One that has
 * nothing to do gives its input, held once more. This header is private to src/mapping. */
#pragma once

#include "mapping/arch.h"
#include "mapping/mapping.h"
#include "model/remake.h"

/* What the steps of one mapping share. */
struct mapper {
    const struct arch_options *options;
    const json_t *config;    /* the model's config.json, or NULL */
    const char *config_text; /* the same as text, if no file has it */
    struct problems *notes;
    bool is_round_trip;         /* The model goes to Hugging Face's names and back, so nothing need be scaled. */
    const struct model *origin; /* what the rules of a round trip have started from, with its padding; or NULL */
    struct arena arena;         /* for what the steps need only while they run */
};

/* rules.c. A model's names are unstacked for both. `like` shows the names and the padding that are wanted; it may be
 * NULL. */
const struct model *rules_to_hf(struct mapper *mapper, const struct mapping *mapping, const struct model *model,
                                struct error *err);
const struct model *rules_from_hf(struct mapper *mapper, const struct mapping *mapping, const struct model *model,
                                  const struct model *like, struct error *err);
/* The first rule for an own name, or NULL. */
const struct rule *rules_find(const struct mapping *mapping, const json_t *config, const char *name);
struct remake *mapper_remake(const struct mapper *mapper, const struct model *model) NEVER_NULL;
/* Ends the remake if `rc` is 0, and otherwise abandons it. */
const struct model *mapper_finish(struct remake *remake, int rc);
/* Adds a parameter as it is, unless nothing of it is wanted. */
int mapper_keep(const struct mapper *mapper, struct remake *remake, const struct param *param, struct error *err);
/* Whether the parameter has a tensor that the result is to hold. */
bool mapper_wants(const struct mapper *mapper, const struct param *param);

/* stacks.c. Without `like`, tensors are stacked only if every name has the same numbers and one shape. */
const struct model *stack_undo(struct mapper *mapper, const struct stack *stack, const struct model *model,
                               struct error *err);
const struct model *stack_redo(struct mapper *mapper, const struct stack *stack, const struct model *model,
                               const struct model *like, struct error *err);
/* The name that the first layer or expert of a tensor gets. */
const char *stacks_first_name(struct mapper *mapper, const struct mapping *mapping, const char *name) NEVER_NULL;

/* scales.c. The model has Hugging Face's names, in either direction. */
const struct model *scales_apply(struct mapper *mapper, const struct mapping *mapping, bool to_hf,
                                 const struct model *model, struct error *err);

/* hf_forms.c: the ways in which models with Hugging Face's names differ. The first two act if the config ties the
 * output layer to the embedding. */
const struct model *hf_tie_once(struct mapper *mapper, const struct model *model, struct error *err);
const struct model *hf_tie_twice(struct mapper *mapper, const struct model *model, struct error *err);
/* The plain Trainer saves its experts' weights one by one, and their states fused. This fuses the weights too. */
const struct model *hf_fuse_weights(struct mapper *mapper, const struct model *model, struct error *err);

/* megatron_args.c: the options that a model's trainer has saved, as an object in the arena; or NULL. */
const json_t *args_of(const struct model *model, struct arena *arena);
/* The config.json of the model that they describe. Its dtype is that of the model's weights. */
const json_t *args_to_config(const json_t *args, const struct model *model, struct arena *arena) NEVER_NULL;
/* Fails if the config describes another model than the options do. `only_layout` passes over what moves no tensor. */
int args_check_config(const json_t *args, const json_t *config, bool only_layout, struct error *err);

/* Gives a model the names and layouts of another architecture, with its masters and states. Every mapping leads to or
 * from the names that Hugging Face saves, so any two architectures are at most two mappings apart. */
#pragma once

#include "base/embedded.h"
#include "model/model.h"

#define ARCH_HF "hf"
/* Hugging Face's names as transformers 5 trains them, with the experts of a layer in one tensor. */
#define ARCH_HF_FUSED "hf-fused"
#define ARCH_LAYERS "layers"

struct arch_options {
    VEC(struct embedded) maps; /* the user's mapping files, which come before the built-in ones */
    const char *assets;        /* a folder with the model's config.json, or NULL */
    const struct model *like;  /* it shows which names, stacks and padding are wanted; or NULL */
    bool inexact;              /* a config that disagrees with the saved options is noted, unless tensors would move */
    bool only_weights;         /* of the states, only the masters go along */
    bool renames;              /* without `like`, a model of the wanted architecture gets the first rules' names too */
    bool explains;             /* the notes also say which mappings were used, and what became of padding */
};

/* Fails, naming the line, unless the text is a mapping. */
int arch_check_map(const struct embedded *file, struct error *err);
/* Appends the names that `arch=` takes. */
void arch_list(const struct arch_options *options, struct arena *arena, strings *names);
/* The architecture that has most of the model's names, in the arena; NULL for Hugging Face's and for unknown names. */
const char *arch_of(const struct model *model, const struct arch_options *options, struct arena *arena);

/* These give a model that the caller drops, or NULL on failure. It is `model` itself if there is nothing to map. A new
 * one has `config` set if that was made from the trainer's options. */

/* Shows a model in the architecture of this name. */
const struct model *arch_show(const struct model *model, const char *arch, const struct arch_options *options,
                              struct problems *notes, struct error *err);
/* The same for a conversion: to `arch`, or if that is NULL, to the architecture of options->like. Names that no mapping
 * knows are left for the conversion to compare, unless a mapping has to lead from them. */
const struct model *arch_convert(const struct model *model, const char *arch, const struct arch_options *options,
                                 struct problems *notes, struct error *err);
/* Makes one stack of a model's tensors, as the line `stacked NUMBERED as STACKED` of a mapping would. */
const struct model *arch_stack(const struct model *model, const char *numbered, const char *stacked, struct error *err);

/* What both kinds of merge do: take the weights from each input, and put the new model together. This header is
 * private to src/merge. */
#pragma once

#include "merge/merge.h"
#include "model/architecture.h"
#include "tensor/derive.h"

struct merged_weight {
    const char *fqn;
    struct tensor *tensor;
    const char *tied_to; /* The FQN of another of the new weights, or NULL. */
};

struct merging {
    const struct merge_options *options;
    struct pool *pool;
    struct arena *arena; /* These three live as long as the result. */
    struct pickle *heap;
    struct problems *problems;

    VEC(struct merged_weight) weights;
    struct value new_config;    /* It is set if config.json has to change. */
    const char *adapter_folder; /* As in struct provenance. */
    int64_t saved_ns;
    const char *not_dense_weight;
};

/* One input. Its weights have the values to merge: masters, and float8 codes times their scales. */
struct ingredient {
    const char *path;
    const struct model *model;
    const struct model *decoded; /* The model with its scales applied, or the model itself if it has none. */
    named_tensors weights;
};

void merging_begin(struct merging *merging, const struct merge_options *options);
/* Fails for an input that has lost weights, stale masters or quantized weights. The last are allowed if only some of
 * its weights will be used, which the caller then checks. The caller frees `weights` in either case. */
int merging_take(struct merging *merging, const struct model *model, bool uses_all, struct ingredient *ingredient,
                 struct error *err);
/* Gives a model under Hugging Face's names, which lives as long as the result; or NULL on failure. */
const struct model *merging_map(struct merging *merging, const struct model *model, struct error *err);
/* The config.json that describes an input, or an absent value. */
struct value merging_config(struct merging *merging, const struct model *model);
/* Parses a file. Returns an absent value on failure. */
struct value merging_read_json(struct merging *merging, const char *path, struct error *err);
/* Whether a tensor is of floats or complex numbers that can be added. */
bool is_summable(const struct tensor *tensor);
/* Ends the merging, and gives the new model, which has all but its weights from `last`. If `rc` is negative, it only
 * frees what there is and returns NULL. */
const struct model *merging_end(struct merging *merging, int rc, const struct ingredient *last, const char *format,
                                struct error *err);

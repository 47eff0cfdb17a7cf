/* Makes one model from several: their weighted mean, or a base model with a LoRA adapter folded in. The new weights
 * are derived tensors, so nothing is stored and little is read.
 *
 * A merge is made from masters where there are any, and has no optimizer. It holds its inputs, and has a list of
 * problems of its own. The caller drops it. */
#pragma once

#include "mapping/arch.h"

struct merge_input {
    const struct model *model;
    double weight; /* in a mean */
};

struct merge_options {
    bool inexact;               /* What may give a wrong result is noted instead of refused. */
    const char *if_not_finite;  /* As in struct sum_rule. */
    const char *adapter_config; /* The path of a file that stands for the adapter's adapter_config.json, or NULL. */
    const struct arch_options *arch; /* The config.json in its `assets` stands for that of the inputs. */
};

/* The weights are finite, and their sum is positive. Each new weight has the widest dtype of those that it is made of.
 * Integer buffers and extras are the last input's. Inputs that differ in names or shapes are mapped to Hugging Face's,
 * and if they still differ it returns NULL. */
const struct model *merge_mean(const struct merge_input *inputs, size_t count, const struct merge_options *options,
                               struct error *err);
/* Gives what PEFT's merge_and_unload() does, under Hugging Face's names. Returns NULL for any other kind of adapter, or
 * one of another model. */
const struct model *merge_lora(const struct model *base, const struct model *adapter,
                               const struct merge_options *options, struct error *err);

/* A LoRA adapter, as PEFT describes it in adapter_config.json and in the names of its weights. This header is private
 * to src/merge. */
#pragma once

#include "merge/merging.h"

/* A module whose weight gets scale * B @ A added. */
struct lora_module {
    const char *name; /* in the base model */
    struct tensor *a, *b, *bias;
    bool is_embedding;
    float scale;
};

/* A weight that the adapter has whole. */
struct whole_weight {
    const char *fqn; /* in the base model */
    struct tensor *tensor;
    enum {
        WHOLE_FROZEN, /* A sharded trainer has saved the base model's weight along with the rest. */
        WHOLE_LOADED, /* PEFT loads it into the base model's weight, and so into both names of a tie. */
        WHOLE_COPY,   /* It is of `modules_to_save`, a copy of a module that takes the place of the original. */
    } kind;
};

struct adapter {
    const char *path;
    struct value config;
    VEC(struct lora_module *) modules;
    VEC(struct whole_weight) wholes;
};

/* What the adapter points at lives in the merging. Free it in either case. */
int adapter_read(struct merging *merging, const struct ingredient *input, struct adapter *adapter, struct error *err);
void adapter_free(struct adapter *adapter);
/* Whether a weight is one of LoRA's own. */
bool is_lora_name(const char *fqn);

/* adapter_config.c */
/* Sets `config`, and fails unless that is of plain LoRA. */
int adapter_read_config(struct merging *merging, const struct model *model, struct adapter *adapter, struct error *err);
/* Sets the scale of each module, and fails if one has another rank than the config gives it. */
int adapter_find_scales(struct adapter *adapter, struct error *err);
/* Whether the config has a weight's module, or one above it, in `modules_to_save`. */
bool adapter_saves_module(const struct adapter *adapter, const char *fqn);

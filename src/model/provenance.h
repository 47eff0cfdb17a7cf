/* How a checkpoint was saved. No edit changes this, so all the models of one checkpoint share it. */
#pragma once

#include "base/problems.h"
#include "model/entry.h"
#include "store/fileset.h"
#include "store/unpack.h"

/* What exports and priming ask about a checkpoint. The format's name is only ever shown. */
struct traits {
    const char *format;
    int64_t world_size;    /* 0 if nothing records it */
    int64_t ranks;         /* past the highest rank that wrote a piece */
    bool lost_weights;     /* damage has cost weights that the tree cannot even list */
    bool lost_states;      /* the same for optimizer states */
    bool order_known;      /* the groups list the parameters in the order of one optimizer */
    bool weights_in_order; /* the parameters are numbered in the order of the model's state dict */
    bool shares_step;      /* one step count serves a whole group */
    bool counts_in_ints;   /* its trainer's optimizers keep their steps as Python ints */
    bool assets_in_parent; /* config.json and the tokenizer may lie in the folder above */
    bool is_pytree;        /* a JAX job saved it: the states are optax's, and the options are in the job's code */
    /* The first weight and the first state that were saved as no dense tensor, each as "name (kind)"; or NULL. */
    const char *not_dense_weight, *not_dense_state;
    const char *trained_key; /* if the weights are only an average, the --model-key of the trained ones; else NULL */
    enum named_by named_by;  /* of the parameters in the groups */
};

/* Where a state dict lies among the flat keys of a checkpoint. */
struct container {
    const char *folder; /* NULL unless it was saved under flat keys */
    struct value steps; /* a tuple of the names and positions that lead to it; absent if there is no such state dict */
};

/* The index stores the numbers of these two enums. */
enum key_style {
    KEYS_NESTED,   /* state: {F: {S: value}} */
    KEYS_FLAT,     /* "state.F.S": value */
    KEYS_PREFIXED, /* "optimizer.state.F.S" or Megatron's "optimizer.state.S.F", among the model's keys */
};
enum groups_style {
    GROUPS_NESTED, /* a key for each option of each group */
    GROUPS_FLAT,   /* a key for each option of each parameter */
    GROUPS_WHOLE,  /* one key for the list of groups */
};

struct saved_optimizer {
    struct container container;
    enum key_style keys;
    enum groups_style groups;
    bool by_id; /* its parameters are keyed by integers */
};

/* A key of a checkpoint whose state dict was flattened when it was saved, as DCP does. */
struct flat_key {
    const char *folder, *key;
    struct value steps;  /* a tuple of the names and positions that were joined; absent if they were not saved */
    const char *path;    /* of the entry that it became, or NULL */
    struct packed bytes; /* the serialized item; it has no file if the key is a tensor's */
    int64_t rank;        /* NONE, unless this is one rank's own value of a key on which the ranks differ */
};

typedef VEC(struct flat_key) flat_keys;

/* Few commands look at the flat keys, so the index unpacks them when provenance_keys() is first called. */
struct key_source {
    size_t count;
    const flat_keys *(*load)(void *context); /* If it is NULL, the context is the list. */
    void *context;
};

struct provenance {
    const char *path;            /* of the checkpoint, resolved */
    const struct fileset *files; /* all that was read */
    struct problems *problems;   /* all that is known to be wrong; whoever learns more adds it here */
    int64_t saved_ns;            /* the time of the newest file */
    struct traits traits;
    struct container weights;
    struct value module_metadata; /* as it was saved; a model has it under its own names */
    struct value file_metadata;   /* the `__metadata__` of the model's safetensors files */
    VEC(struct saved_optimizer) optimizers;
    struct key_source keys;
    const struct model *remade_from; /* the checkpoint's own model, if this one was remade from it (remake.h) */
    size_t edit_count;               /* the surgeries (surgery.h) that it has been through */
    const char *adapter_folder;      /* of an adapter that has been merged in, or NULL */
};

/* Safe from any thread. */
static inline const flat_keys *provenance_keys(const struct provenance *from)
{
    static const flat_keys none;
    return !from->keys.count ? &none : from->keys.load ? from->keys.load(from->keys.context) : from->keys.context;
}

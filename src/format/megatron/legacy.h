/* Shared by the two files that read the legacy format. */
#pragma once

#include "format/megatron/megatron.h"

/* A rank's part of the model for one round of the pipeline. */
struct legacy_chunk {
    struct item *dict;
    rank_shards shards; /* Its parameters, in the order of their registration. */
};

/* One mp_rank_* folder. */
struct legacy_rank {
    const char *folder;
    int64_t tensor_rank, stage, expert_rank;
    struct item *saved;       /* model_optim_rng.pt */
    struct item *distributed; /* distrib_optim.pt, or NULL if the folder has none */
    bool is_read;             /* All keys of the first file are known. */
    VEC(struct legacy_chunk) chunks;
};

typedef VEC(struct legacy_rank) legacy_ranks;

#define LEGACY_OPTIMIZER_FILE "distrib_optim.pt"

/* Collects the groups, and makes the states. */
int legacy_read_optimizer(struct megatron *megatron, const legacy_ranks *ranks, struct error *err);

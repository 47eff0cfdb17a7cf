/* Reads universal_checkpoint_info, the only record of how tensor parallelism cut each parameter, and puts the ranks'
 * tensors together as it says. */
#pragma once

#include "base/json.h"
#include "base/patterns.h"
#include "model/parallel_cut.h"
#include "tensor/resolve.h"

enum rule {
    RULE_AFFINE,
    RULE_UNSUPPORTED,
    RULE_REPLICATED,
    RULE_AVERAGED,
    RULE_TWO_PARTS,
    RULE_SUB_PARTS,
    RULE_ROWS,
    RULE_VOCABULARY,
    RULE_COUNT
};

struct rules {
    const json_t *info;
    struct patterns patterns[RULE_COUNT];
    bool usable;
};

/* A tensor that is derived from the ranks' tensors, and where it lies in the whole. */
struct plan_part {
    struct tensor *tensor;
    struct destination destination;
};

/* A parameter is one part, unless the ranks hold replicas or an affine map describes it block by block. */
struct plan {
    struct shape whole;
    VEC(struct plan_part) parts;
    struct arena arena; /* It holds the derived tensors. */
};

void rules_read(struct rules *rules, const json_t *info);
void rules_free(struct rules *rules);

/* `shards` has each rank's tensor, and all have one dtype. A tensor that is `replicated` needs no rule. Returns false
 * if the record does not determine the cut. The plan needs freeing in either case. */
bool rules_plan(struct rules *rules, const char *name, struct tensor **shards, int ranks, bool replicated,
                struct plan *plan);
void plan_free(struct plan *plan);

/* Says how a parameter is to be cut for any number of ranks. Its `sizes` are made in the heap. */
struct parallel_cut rules_cut(struct rules *rules, const char *name, struct pickle *heap);
/* The same for one {shape, partition_dim} of parameter_with_sub_params. */
struct parallel_cut cut_of_sub_parts(const json_t *spec, struct pickle *heap);

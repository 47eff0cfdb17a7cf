/* Reads universal_checkpoint_info, the only record of how tensor parallelism cut each parameter, into a plan for
 * putting the parameter together: which box of which rank's tensor goes where. */
#pragma once

#include "base/json.h"
#include "base/shape.h"
#include "format/deepspeed/patterns.h"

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

struct move {
    int rank, copy;
    struct box from;
    int64_t to[MAX_AXES];
};

struct plan {
    struct shape whole;
    VEC(struct move) moves;
};

void rules_read(struct rules *rules, const json_t *info);
void rules_free(struct rules *rules);

/* `locals` has each rank's shape. A tensor that is `replicated` needs no rule. False if the record does not
 * determine the cut. The caller frees plan->moves in either case. */
bool rules_plan(const struct rules *rules, const char *name, const struct shape *locals, int ranks, bool replicated,
                struct plan *plan);

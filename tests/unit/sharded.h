/* Random sharded tensors, each beside a plain array of what it must read as.
 * Every piece gets bytes of its own, so reading the wrong copy of an element shows. */
#pragma once

#include "samples.h"
#include "tensor/tensor.h"

enum element_state { ELEMENT_ABSENT, ELEMENT_READABLE, ELEMENT_BLOCKED /* by a lost piece that is final */ };

struct recipe {
    struct shape shape;
    enum dtype dtype;
    int depth;       /* of cuts within cuts */
    uint32_t copies; /* each with cuts of its own */
    bool replicas;   /* pieces are repeated under several ranks, for the survey to number */
    bool losses;     /* some pieces are left out or cannot be read */
    bool stored;     /* no piece reads another tensor */
    bool plain;      /* uncompressed windows alone */
};

struct sharded {
    struct recipe recipe;
    struct tensor tensor;
    uint8_t *values, *states; /* by element, in C order */

    struct file *file, *missing;
    struct tensor other; /* what SOURCE_TENSOR pieces read, once one does */
    uint8_t *other_values;
    int ranks;
    struct arena arena;
};

void sharded_make(struct sharded *sharded, const struct recipe *recipe);
void sharded_free(struct sharded *sharded);

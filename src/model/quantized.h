/* Quantized weights and states are codes with scales beside them, and a cast must not take either for plain numbers.
 * This header is private to src/model. */
#pragma once

#include "model/model.h"

/* What a cast does with each quantized entry of a model. */
struct quantization {
    struct map rules; /* by the entry's `root_path` */
    size_t scaled_count, kept_count;
    const char *first_kept;
    struct arena arena;
};

struct quantized {
    enum {
        QUANTIZED_KEEP,  /* It stays as it was stored. */
        QUANTIZED_SCALE, /* It is float8 codes, which become their products with `scales`. */
        QUANTIZED_DROP,  /* It is the scales that go into such a product. */
    } action;
    struct tensor *scales;
    struct shape scales_shape; /* with an axis for each axis of the codes */
    int64_t block[MAX_AXES];
};

/* `to` is the dtype of the cast. */
void quantization_find(struct quantization *quantization, const struct model *model, enum dtype to);
/* NULL for an entry that is cast like any other. */
const struct quantized *quantization_of(const struct quantization *quantization, const struct entry *entry);
void quantization_free(struct quantization *quantization);

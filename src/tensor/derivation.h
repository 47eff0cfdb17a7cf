/* How a derived tensor is made. Only the files of this folder look inside. */
#pragma once

#include "tensor/derive.h"
#include "tensor/selection.h"

enum derivation_kind {
    DERIVED_SLICE,
    DERIVED_CONCAT,
    DERIVED_PERMUTE,
    DERIVED_RESHAPE,
    DERIVED_CAST,
    DERIVED_SCALED, /* The inputs are the codes and the scales. */
    DERIVED_CONSTANT,
    DERIVED_SUM,
    DERIVED_PRODUCT, /* The inputs are the left factor and the right one. */
};

struct derivation {
    enum derivation_kind kind;
    int axis; /* Of a slice or a concatenation. */
    union {
        struct {
            int64_t start, step;
        } slice;
        const int64_t *ends; /* Where each input of a concatenation ends on the axis. */
        uint8_t axes[MAX_AXES];
        const int64_t *block;
        uint8_t element[MAX_ELEMENT_BYTES];
        struct sum_rule sum;
        float scale; /* Of a product. */
    };
    size_t count;
    struct tensor *inputs[];
};

static inline bool tensor_is_derived_by(const struct tensor *tensor, enum derivation_kind kind)
{
    return tensor->derivation && tensor->derivation->kind == kind;
}

typedef int tensor_visitor(void *context, struct tensor *tensor, const struct selection *part, struct error *err);

/* Follows a selection down through slices, concatenations, permutations and reshapes, and visits the tensors that
 * hold or compute its elements, each with a part that is not empty. Stops at the first failure. */
int derivation_trace(struct tensor *tensor, const struct selection *selection, tensor_visitor *visit, void *context,
                     struct error *err);
/* Returns the number of the input of a concatenation that holds an index of its axis. */
size_t derivation_input_at(const struct derivation *concat, int64_t index);
/* Gives the box of the scales that a selection from a scaled tensor spans. */
struct box derivation_scales_of(const struct derivation *scaled, const struct selection *selection);

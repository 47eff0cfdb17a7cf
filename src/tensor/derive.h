/* Tensors that are made of other tensors. Nothing is copied: a read recurses into the caller's buffer.
 *
 * A derived tensor lives wholly in its arena, needs no release, and borrows its inputs, which must outlive it. Making
 * one reads nothing, and it is safe to read from any thread. An operation that changes nothing may return its input.
 * The arguments are asserted, so a caller checks numbers that come from a file or a user first. */
#pragma once

#include "tensor/tensor.h"

/* Takes `count` indices of an axis: start, start + step, and so on. The step is positive. */
struct tensor *tensor_slice(struct arena *arena, struct tensor *input, int axis, int64_t start, int64_t count,
                            int64_t step) NEVER_NULL;
/* There is at least one input, and all have the same dtype and the same length on every other axis. The result must
 * pass shape_is_sane(). The list is copied. */
struct tensor *tensor_concat(struct arena *arena, struct tensor **inputs, size_t count, int axis) NEVER_NULL;
/* Axis i of the result is axis axes[i] of the input, as in torch.permute. */
struct tensor *tensor_permute(struct arena *arena, struct tensor *input, const int *axes) NEVER_NULL;
/* Gives the same elements, in C order, another shape. */
struct tensor *tensor_reshape(struct arena *arena, struct tensor *input, const struct shape *shape) NEVER_NULL;
/* Converts as cast() does: between floats, or between complex numbers. Each cast of a chain rounds. Returns the input
 * if it has the dtype already. */
struct tensor *tensor_cast(struct arena *arena, struct tensor *input, enum dtype dtype) NEVER_NULL;
/* Multiplies each code by the scale of its block in float32, and rounds the product once to a float dtype. The codes
 * are floats or integers. The scales are floats, and there are ceil(dim / block) of them on each axis. */
struct tensor *tensor_scaled(struct arena *arena, struct tensor *codes, struct tensor *scales, const int64_t *block,
                             enum dtype dtype) NEVER_NULL;
/* Repeats one element, which is copied. */
struct tensor *tensor_constant(struct arena *arena, enum dtype dtype, const struct shape *shape,
                               const void *element) NEVER_NULL;

/* A sum is (weights[0] * terms[0] + weights[1] * terms[1] + ...) / divisor. It is computed in float64 in that order,
 * and rounded once. */
struct sum_rule {
    const double *weights;
    double divisor;
    bool through_float32; /* It is rounded to float32 first, as torch does when it adds to a narrower float. */
    /* If this is set, a read that would give NaN or +Inf fails with EDOM, and the message ends in this text. A writer
     * then needs no pass of its own to find those. The text is borrowed. */
    const char *if_not_finite;
};

/* There is at least one term. All have one shape, and either all are floats or all are complex, as `dtype` is. The
 * terms and their weights are copied. */
struct tensor *tensor_sum(struct arena *arena, struct tensor *const *terms, size_t count, struct sum_rule rule,
                          enum dtype dtype) NEVER_NULL;
/* Like tensor_cast(), but a sum is rounded to the new dtype instead of its own, and so still only once. */
struct tensor *tensor_recast(struct arena *arena, struct tensor *input, enum dtype dtype) NEVER_NULL;
/* Whether no read of it can give NaN or +Inf, because all that it is made of are sums that would fail instead. */
bool tensor_refuses_nan(const struct tensor *tensor);

enum { MAX_PRODUCT_RANK = 1 << 16 };
/* Gives (left @ right) * scale in float32, with fused multiply-adds in the order of the shared axis. The factors are
 * float matrices, that axis has 1 to MAX_PRODUCT_RANK indices, and the result must pass shape_is_sane(). */
struct tensor *tensor_product(struct arena *arena, struct tensor *left, struct tensor *right, float scale) NEVER_NULL;

/* Whether the tensor, or any that it is made of, is known to have an element that cannot be read. A slice may avoid
 * that element; tensor_check() tells. */
bool tensor_is_damaged(const struct tensor *tensor);
/* Whether its first piece is compressed, or that of the first tensor that it is made of. */
bool tensor_is_compressed(struct tensor *tensor);

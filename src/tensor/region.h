/* A region is a box or a flat range of a tensor, and a dtype. Views only make regions. */
#pragma once

#include "tensor/tensor.h"

struct region {
    struct tensor *tensor;
    enum dtype dtype;
    const int64_t *start, *size; /* of the box; NULL for the whole tensor */
    bool flat;                   /* it is 1-D: these elements of the box, then zeros up to flat_count */
    int64_t flat_start, flat_count;
};

struct region region_whole(struct tensor *tensor);
struct box region_box(const struct region *region);
struct shape region_shape(const struct region *region);
int64_t region_count(const struct region *region);
/* Its elements that are not padding. */
int64_t region_real_count(const struct region *region);
uint64_t region_bytes(const struct region *region);

/* Reads any byte range of the region's elements in C order, each cast to the region's dtype and then to `as`.
 * The range must lie within the region. Safe from any thread. */
int region_read(const struct region *region, enum dtype as, uint64_t offset, size_t length, void *out,
                struct error *err);
/* The first element, for scalars. */
int region_read_number(const struct region *region, double *number, struct error *err);

/* Whether two tensors have the same dtype, shape and bytes. What cannot be read counts as the same, since its loss is
 * reported by whoever needs it. */
bool tensors_agree(struct tensor *a, struct tensor *b);

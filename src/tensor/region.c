#include "tensor/region.h"

#include "base/checked.h"
#include "tensor/cast.h"
#include "tensor/derive.h"
#include "tensor/gather.h"

struct region region_whole(struct tensor *tensor)
{
    return (struct region){.tensor = tensor, .dtype = tensor->dtype};
}

struct box region_box(const struct region *region)
{
    const struct shape *shape = &region->tensor->shape;
    return box_of(region->start, region->size ? region->size : shape->dim, shape->ndim);
}

struct shape region_shape(const struct region *region)
{
    const struct shape *shape = &region->tensor->shape;
    return region->flat   ? shape_of(&region->flat_count, 1)
           : region->size ? shape_of(region->size, shape->ndim)
                          : *shape;
}

static int64_t box_count(const struct region *region)
{
    const struct shape *shape = &region->tensor->shape;
    return volume(region->size ? region->size : shape->dim, shape->ndim);
}

int64_t region_count(const struct region *region)
{
    return region->flat ? region->flat_count : box_count(region);
}

int64_t region_real_count(const struct region *region)
{
    return max_i64(min_i64(region_count(region), box_count(region) - region->flat_start), 0);
}

uint64_t region_bytes(const struct region *region)
{
    return (uint64_t)region_count(region) * dtype_size(region->dtype);
}

static int read_elements(const struct region *region, enum dtype as, int64_t first, int64_t count, char *out,
                         struct error *err)
{
    struct box box = region_box(region);
    int64_t real = max_i64(min_i64(count, region_real_count(region) - first), 0);
    memset(out + (size_t)real * dtype_size(as), 0, (size_t)(count - real) * dtype_size(as));
    struct arena arena = {0};
    struct tensor *tensor = tensor_cast(&arena, tensor_cast(&arena, region->tensor, region->dtype), as);
    int rc = gather_range(tensor, &box, region->flat_start + first, real, out, err);
    arena_free(&arena);
    return rc;
}

int region_read(const struct region *region, enum dtype as, uint64_t offset, size_t length, void *out,
                struct error *err)
{
    size_t size = dtype_size(as);
    for (char *next = out; length;) {
        size_t inside = offset % size, taken = length / size * size;
        if (inside || taken == 0) { /* the range begins or ends within an element */
            char element[MAX_ELEMENT_BYTES];
            taken = min_u64(size - inside, length);
            if (read_elements(region, as, (int64_t)(offset / size), 1, element, err) < 0)
                return -1;
            memcpy(next, element + inside, taken);
        } else if (read_elements(region, as, (int64_t)(offset / size), (int64_t)(taken / size), next, err) < 0) {
            return -1;
        }
        next += taken;
        offset += taken;
        length -= taken;
    }
    return 0;
}

int region_read_number(const struct region *region, double *number, struct error *err)
{
    char element[MAX_ELEMENT_BYTES];
    if (region_count(region) == 0)
        return fail(err, EINVAL, "an empty tensor stands where a number should be");
    if (read_elements(region, region->dtype, 0, 1, element, err) < 0)
        return -1;
    cast_to_doubles(number, element, region->dtype, 1);
    return 0;
}

bool tensors_agree(struct tensor *a, struct tensor *b)
{
    enum { COMPARE_BYTES = 64 << 10 };
    if (a->dtype != b->dtype || !shape_equal(&a->shape, &b->shape))
        return false;
    struct region ours = region_whole(a), theirs = region_whole(b);
    struct error unread = {0};
    char *blocks = xcalloc(2, COMPARE_BYTES);
    bool same = true;
    for (uint64_t at = 0, total = tensor_bytes(a); same && at < total; at += COMPARE_BYTES) {
        size_t length = min_u64(COMPARE_BYTES, total - at);
        if (region_read(&ours, a->dtype, at, length, blocks, &unread) < 0 ||
            region_read(&theirs, a->dtype, at, length, blocks + COMPARE_BYTES, &unread) < 0)
            break;
        same = memcmp(blocks, blocks + COMPARE_BYTES, length) == 0;
    }
    free(blocks);
    return same && unread.code != EDOM; /* A sum that refuses its NaN is not lost. */
}

#include "model/masters.h"

#include <math.h>

#include "base/checked.h"
#include "tensor/cast.h"
#include "tensor/region.h"

enum { BLOCK_ELEMENTS = 32 << 10, SAMPLE_ELEMENTS = 1024, MOST_SAMPLED = 256 };

/* A float8 weight is a code that needs its scale, so it says nothing about the master. */
static bool is_plain_float(const struct entry *entry)
{
    return entry && entry->stored && dtype_is_float(entry->stored->dtype) && dtype_size(entry->stored->dtype) > 1;
}

bool master_is_comparable(const struct param *param)
{
    const struct entry *weight = param->weight, *master = param_state(param, MASTER);
    return is_plain_float(weight) && is_plain_float(master) && weight->stored != master->stored &&
           shape_equal(&weight->stored->shape, &master->stored->shape);
}

/* Numbers the floats of one size so that neighbours differ by one, and both zeros are the same. */
static int64_t place_among_floats(const char *element, size_t size)
{
    uint64_t bits = load_le(element, size), sign = (uint64_t)1 << (8 * size - 1);
    return bits & sign ? -(int64_t)(bits & ~sign) : (int64_t)bits;
}

static bool are_near(const char *a, const char *b, enum dtype dtype)
{
    int64_t ours = place_among_floats(a, dtype_size(dtype)), theirs = place_among_floats(b, dtype_size(dtype));
    double values[2];
    if ((uint64_t)max_i64(ours, theirs) - (uint64_t)min_i64(ours, theirs) <= 1)
        return true;
    cast_to_doubles(&values[0], a, dtype, 1);
    cast_to_doubles(&values[1], b, dtype, 1);
    return isnan(values[0]) && isnan(values[1]); /* Any NaN is as good as another. */
}

int master_compare(const struct param *param, int64_t first, int64_t count, struct master_gap *gap, struct error *err)
{
    struct region weight = region_whole(param->weight->stored),
                  master = region_whole(param_state(param, MASTER)->stored);
    enum dtype narrower = dtype_size(weight.dtype) <= dtype_size(master.dtype) ? weight.dtype : master.dtype;
    size_t size = dtype_size(narrower), room = (size_t)min_i64(count, BLOCK_ELEMENTS) * size;
    char *ours = xmalloc(2 * room), *theirs = ours + room;
    int rc = 0;
    for (int64_t at = first; rc == 0 && at < first + count; at += BLOCK_ELEMENTS) {
        size_t length = (size_t)min_i64(BLOCK_ELEMENTS, first + count - at) * size;
        if (region_read(&weight, narrower, (uint64_t)at * size, length, ours, err) < 0 ||
            region_read(&master, narrower, (uint64_t)at * size, length, theirs, err) < 0)
            rc = -1;
        if (rc < 0 || memcmp(ours, theirs, length) == 0)
            continue;
        for (size_t i = 0; i < length; i += size)
            if (!are_near(ours + i, theirs + i, narrower) && gap->count++ == 0)
                gap->first = at + (int64_t)(i / size);
    }
    free(ours);
    return rc;
}

struct sampling {
    param_list params; /* of the saved model */
    size_t stride;
};

/* The start of an embedding table has its commonest tokens, and so has surely moved. */
static int sample_one(void *context, size_t index, size_t worker, struct error *err)
{
    (void)worker;
    const struct sampling *sampling = context;
    const struct param *param = sampling->params.at[index * sampling->stride];
    int64_t total = shape_count(&param->weight->stored->shape), count = min_i64(total, SAMPLE_ELEMENTS);
    struct master_gap gap = {0};
    struct error unreadable;
    master_compare(param, 0, count, &gap, &unreadable);
    if (total >= 2 * count + 1)
        master_compare(param, total / 2, count, &gap, &unreadable);
    if (!gap.count)
        return 0;
    return fail(err, EINVAL,
                "%s does not round to %s, so one of them is stale, and training could be rolled back; `ckptfs check` "
                "lists all such. If the masters are the stale ones, leave them out with skip=optim*fp32",
                param_state(param, MASTER)->path, param->weight->path);
}

int masters_check_sample(const struct model *model, struct error *err)
{
    struct sampling sampling = {0};
    model_each_param (param, model) {
        const struct entry *master = param_state(param, MASTER);
        const struct param *saved = model_param_at(model->saved, param->number);
        if (master && (!master->changed_ns || master->origin == ORIGIN_EDITED) && master_is_comparable(saved))
            vec_push(&sampling.params, saved);
    }
    sampling.stride = sampling.params.count / MOST_SAMPLED + 1;
    int rc = storage_for((sampling.params.count + sampling.stride - 1) / sampling.stride, sample_one, &sampling, err);
    vec_free(&sampling.params);
    return rc;
}

#include "audit/sweep.h"

#include "base/checked.h"

void spans_add(spans *list, size_t tensor, int64_t count)
{
    /* A tensor can claim any size by repeating one stored element, and the list must stay small. */
    int64_t each = SWEEP_SPAN * divide_up(divide_up(max_i64(count, 1), SWEEP_SPAN), 4096);
    for (int64_t first = 0; first < count; first += each)
        vec_push(list, (struct span){tensor, first, min_i64(each, count - first)});
}

char *scratch_for(struct scratch *scratch, size_t worker, size_t blocks)
{
    if (!scratch->of_worker[worker])
        scratch->of_worker[worker] = xmalloc(blocks * SWEEP_BLOCK_BYTES);
    return scratch->of_worker[worker];
}

void scratch_free(struct scratch *scratch)
{
    for (size_t worker = 0; worker < MOST_THREADS; worker++)
        free(scratch->of_worker[worker]);
}

int64_t read_block(const struct region *region, int64_t first, int64_t end, void *block, struct progress *progress,
                   struct error *err)
{
    int64_t count = min_i64(SWEEP_BLOCK, end - first);
    size_t size = dtype_size(region->dtype);
    if (region_read(region, region->dtype, (uint64_t)first * size, (size_t)count * size, block, err) < 0)
        return -1;
    if (progress)
        progress->done += (uint64_t)count * size;
    return count;
}

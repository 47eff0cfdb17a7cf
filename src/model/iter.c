#include "model/iter.h"

#include <float.h>
#include <math.h>

#include "base/checked.h"
#include "model/evidence.h"
#include "tensor/region.h"

enum { BLOCK_BYTES = 1 << 20 };

static int add_values(struct stats *stats, const struct entry *state, char *block, struct error *err)
{
    if (!state || !state->stored)
        return 0;
    struct region region = region_whole(state->stored);
    for (uint64_t at = 0, end = region_bytes(&region); at < end; at += BLOCK_BYTES) {
        size_t length = min_u64(BLOCK_BYTES, end - at);
        if (region_read(&region, region.dtype, at, length, block, err) < 0)
            return fail_in(err, "%s", state->path);
        stats_add(stats, block, region.dtype, length / dtype_size(region.dtype));
    }
    return 0;
}

static int read_witnesses(const struct model *saved, struct iter_witnesses *found, struct error *err)
{
    char *block = xmalloc(BLOCK_BYTES);
    bool failed = false;
    found->iter = found->prev_iter = found->step = stats_empty();
    model_each_param (param, saved) {
        failed = failed || add_values(&found->iter, state_called(param, "iter"), block, err) < 0 ||
                 add_values(&found->prev_iter, state_called(param, "prev_iter"), block, err) < 0 ||
                 add_values(&found->step, state_called(param, "step"), block, err) < 0;
    }
    free(block);
    found->were_read = !failed;
    return failed ? -1 : 0;
}

static double largest(const struct stats *stats)
{
    return stats_finite(stats) && stats->max > 0 ? floor(stats->max) : 0;
}

static bool is_sound(const struct stats *stats)
{
    return stats->count && stats_finite(stats) == stats->count && stats->min >= 0 && stats->max == largest(stats);
}

int iter_find(const struct model *model, struct iter_witnesses *witnesses, struct iter_count *count, struct error *err)
{
    if (!witnesses->were_read && read_witnesses(model->saved, witnesses, err) < 0)
        return -1;
    const struct stats *iter = &witnesses->iter, *prev_iter = &witnesses->prev_iter, *step = &witnesses->step;
    /* `prev_iter` is float32, which rounds larger counts. */
    const double most_exact = 1 << FLT_MANT_DIG;
    double last_update = largest(prev_iter), least = fmin(last_update, most_exact);
    bool is_saved = is_sound(iter) && iter->min == iter->max && iter->max >= least;
    /* If the last update of a row was at the dense optimizer's step, each step has had one forward pass. */
    bool is_step =
        !iter->count && is_sound(prev_iter) && is_sound(step) && last_update == step->max && last_update < most_exact;
    *count = (struct iter_count){.value = is_saved ? iter->max : fmax(largest(iter), fmax(last_update, largest(step)))};
    if (model->step == NONE && !is_saved && !is_step)
        count->doubt = "it counts the forward passes so far, and the files do not determine how many there were. Give "
                       "the number with --step N (`prime --dry-run --inexact` shows an estimate)";
    if (model->step == NONE && is_step)
        count->caveat = "`iter` is the count at the last step. FBGEMM also counts the forward passes of an evaluation, "
                        "so if one came between that step and the save, revert and give the count with --step";
    if (model->step == NONE)
        return 0;
    count->value = (double)model->step;
    if (is_saved && count->value != iter->max)
        count->doubt = "--step differs from the `iter` that is saved for other tables, which is taken without --step";
    else if (count->value < least)
        count->doubt = "--step is less than the saved `prev_iter` of some row, so it cannot be the count";
    return 0;
}

#include "tensor/scale.h"

#include "base/checked.h"
#include "tensor/kernels.h"

/* An inner loop of a fixed length becomes vector code even where the compiler vectorises no other loop. */
static void multiply(float *values, int64_t count, float scale)
{
    int64_t done = 0;
    for (; done + LANES <= count; done += LANES)
        for (int lane = 0; lane < LANES; lane++)
            values[done + lane] *= scale;
    for (; done < count; done++)
        values[done] *= scale;
}

/* `scales` starts with that of the row's first element. */
static void scale_row(float *restrict values, const struct selected_axis *row, int64_t block,
                      const float *restrict scales)
{
    if (block == 1) {
        for (int64_t i = 0; i < row->size; i++)
            values[i] *= scales[i * row->step];
        return;
    }
    for (int64_t done = 0, run; done < row->size; done += run) {
        int64_t index = row->start % block + done * row->step;
        run = min_i64(divide_up(block - index % block, row->step), row->size - done);
        multiply(values + done, run, scales[index / block]);
    }
}

void scale_blocks(float *values, const struct selection *selection, const int64_t *block, const float *scales,
                  const struct box *held)
{
    int last = selection->ndim - 1;
    if (last < 0) {
        *values *= *scales;
        return;
    }
    int64_t strides[MAX_AXES], length = selection->axes[last].size, rows = selection_count(selection) / length;
    contiguous_strides(held->size, held->ndim, strides);
    for (int64_t row = 0; row < rows; row++) {
        int64_t first = 0, rest = row;
        for (int axis = last - 1; axis >= 0; axis--) {
            const struct selected_axis *selected = &selection->axes[axis];
            int64_t index = selected->start + rest % selected->size * selected->step;
            first += (index / block[axis] - held->start[axis]) * strides[axis];
            rest /= selected->size;
        }
        scale_row(values + row * length, &selection->axes[last], block[last], scales + first);
    }
}

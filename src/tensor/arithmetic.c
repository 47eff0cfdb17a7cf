#include "tensor/arithmetic.h"

#include <math.h>

#include "base/checked.h"
#include "tensor/cast.h"
#include "tensor/gather.h"
#include "tensor/kernels.h"

enum {
    TILE = 1024,               /* The sums of a tile stay in the first-level cache. */
    BLOCK = 24 << 10,          /* The terms of a block stay in the second-level cache. */
    TERMS_AT_ONCE = 3,         /* More terms are read one at a time, so that their number costs no memory. */
    PRODUCT_BLOCK = 256 << 10, /* Each block of a product reads its right factor again. */
};

/* No dtype overflows below this. */
#define SURELY_FINITE 240.0F

int64_t arithmetic_block(const struct tensor *tensor)
{
    const struct derivation *how = tensor->derivation;
    bool has_product = how->kind == DERIVED_PRODUCT;
    for (size_t i = 0; i < how->count; i++)
        has_product |= tensor_is_derived_by(how->inputs[i], DERIVED_PRODUCT);
    return has_product ? PRODUCT_BLOCK : BLOCK;
}

/* Sums. The halves of a complex number count as two values. */

static void add_term(double *sums, const char *values, enum dtype dtype, double weight, size_t count, bool is_first)
{
    float floats[TILE];
    if (dtype == DT_FLOAT64) {
        for (size_t i = 0; i < count; i++) {
            double value;
            memcpy(&value, values + i * sizeof value, sizeof value);
            sums[i] = is_first ? weight * value : sums[i] + weight * value;
        }
        return;
    }
    if (dtype != DT_FLOAT32)
        cast(floats, DT_FLOAT32, values, dtype, count);
    best_kernels()->add_weighted(sums, dtype == DT_FLOAT32 ? (const void *)values : floats, weight, count, is_first);
}

static int check_finite(const struct tensor *sum, const char *values, size_t count, struct error *err)
{
    double wide[TILE];
    cast_to_doubles(wide, values, dtype_part(sum->dtype), count);
    for (size_t i = 0; i < count; i++)
        if (!(wide[i] < INFINITY))
            return fail(err, EDOM, "the merge has %s as %s; %s", isnan(wide[i]) ? "NaN" : "Inf", dtype_name(sum->dtype),
                        sum->derivation->sum.if_not_finite);
    return 0;
}

static int round_sums(const struct tensor *sum, const double *sums, size_t count, char *out, struct error *err)
{
    const struct sum_rule *rule = &sum->derivation->sum;
    enum dtype dtype = dtype_part(sum->dtype);
    bool is_small = false;
    if (dtype == DT_FLOAT64) {
        for (size_t i = 0; i < count; i++)
            memcpy(out + i * sizeof *sums, &(double){sums[i] / rule->divisor}, sizeof *sums);
    } else if (dtype == DT_FLOAT32) {
        is_small = best_kernels()->divide(out, sums, rule->divisor, count, false, SURELY_FINITE);
    } else {
        float floats[TILE];
        is_small = best_kernels()->divide(floats, sums, rule->divisor, count, !rule->through_float32, SURELY_FINITE);
        cast(out, dtype, floats, DT_FLOAT32, count);
    }
    return is_small || !rule->if_not_finite ? 0 : check_finite(sum, out, count, err);
}

struct summing {
    struct tensor *sum;
    size_t values; /* in the block */
    char *terms;   /* Each of those that are in memory has `room` bytes. */
    size_t room;
    double *sums; /* of the whole block, or NULL if all terms are in memory at once */
};

/* Adds the terms [first, end), which are in memory, and rounds the sums if they are the last. */
static int add_terms(const struct summing *summing, size_t first, size_t end, char *out, struct error *err)
{
    const struct derivation *how = summing->sum->derivation;
    size_t size = dtype_size(dtype_part(summing->sum->dtype));
    _Alignas(64) double tile[TILE];
    for (size_t at = 0; at < summing->values; at += TILE) {
        size_t count = min_u64(TILE, summing->values - at);
        double *sums = summing->sums ? summing->sums + at : tile;
        for (size_t i = first; i < end; i++) {
            enum dtype dtype = dtype_part(how->inputs[i]->dtype);
            add_term(sums, summing->terms + (i - first) * summing->room + at * dtype_size(dtype), dtype,
                     how->sum.weights[i], count, i == 0);
        }
        if (end == how->count && round_sums(summing->sum, sums, count, out + at * size, err) < 0)
            return -1;
    }
    return 0;
}

static int compute_sum(struct tensor *sum, const struct selection *block, char *out, struct error *err)
{
    const struct derivation *how = sum->derivation;
    size_t count = (size_t)selection_count(block), held = how->count <= TERMS_AT_ONCE ? how->count : 1;
    struct summing summing = {.sum = sum, .values = count * (dtype_is_float(sum->dtype) ? 1 : 2)};
    for (size_t i = 0; i < how->count; i++)
        summing.room = (size_t)max_i64((int64_t)summing.room, (int64_t)(count * dtype_size(how->inputs[i]->dtype)));
    summing.terms = xmalloc(held * summing.room);
    summing.sums = held < how->count ? xmalloc(summing.values * sizeof *summing.sums) : NULL;
    int rc = 0;
    for (size_t first = 0; rc == 0 && first < how->count; first += held) {
        size_t end = first + held;
        for (size_t i = first; rc == 0 && i < end; i++)
            rc = gather_selection(how->inputs[i], block, summing.terms + (i - first) * summing.room, err);
        rc = rc < 0 ? rc : add_terms(&summing, first, end, out, err);
    }
    free(summing.terms);
    free(summing.sums);
    return rc;
}

/* Products. */

struct selection arithmetic_factor_of(const struct derivation *product, int factor, const struct selection *selection)
{
    struct selection part = *selection;
    part.axes[!factor] = (struct selected_axis){.size = product->inputs[0]->shape.dim[1], .step = 1};
    selection_pack(&part);
    return part;
}

/* Computes a part of a packed block, whose factors fit the buffers. */
static int multiply_part(const struct derivation *product, const struct selection *part, float *const *factors,
                         char *out, struct error *err)
{
    for (int factor = 0; factor < 2; factor++) {
        struct selection needed = arithmetic_factor_of(product, factor, part);
        if (gather_selection(product->inputs[factor], &needed, factors[factor], err) < 0)
            return -1;
    }
    best_kernels()->multiply(&(struct matrix_product){.out = out + (size_t)part->offset * sizeof(float),
                                                      .left = factors[0],
                                                      .right = factors[1],
                                                      .rows = (size_t)part->axes[0].size,
                                                      .rank = (size_t)product->inputs[0]->shape.dim[1],
                                                      .columns = (size_t)part->axes[1].size,
                                                      .out_stride = (size_t)part->axes[0].stride,
                                                      .scale = product->scale});
    return 0;
}

static int compute_product(const struct derivation *product, const struct selection *block, char *out,
                           struct error *err)
{
    int64_t rank = product->inputs[0]->shape.dim[1], most = max_i64(PRODUCT_BLOCK / rank, 1);
    int64_t rows = block->axes[0].size, columns = block->axes[1].size;
    float *factors[] = {xmalloc((size_t)(min_i64(rows, most) * rank) * sizeof(float)),
                        xmalloc((size_t)(min_i64(columns, most) * rank) * sizeof(float))};
    int rc = 0;
    for (int64_t row = 0; rc == 0 && row < rows; row += most) {
        for (int64_t column = 0; rc == 0 && column < columns; column += most) {
            struct selection part = *block;
            selection_narrow(&part, 0, row, min_i64(most, rows - row));
            selection_narrow(&part, 1, column, min_i64(most, columns - column));
            rc = multiply_part(product, &part, factors, out, err);
        }
    }
    free(factors[0]);
    free(factors[1]);
    return rc;
}

int arithmetic_compute(struct tensor *tensor, const struct selection *block, char *out, struct error *err)
{
    return tensor->derivation->kind == DERIVED_SUM ? compute_sum(tensor, block, out, err)
                                                   : compute_product(tensor->derivation, block, out, err);
}

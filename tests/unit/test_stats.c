/* Statistics of every dtype against a plain loop in long double. */
#include <float.h>
#include <math.h>

#include "samples.h"
#include "tensor/cast.h"
#include "tensor/stats.h"

/* Other dtypes get random bits; so would wide floats, but that their squares would overflow. */
static void fill(uint8_t *elements, enum dtype dtype, size_t count, bool with_specials)
{
    static const double specials[] = {NAN, INFINITY, -INFINITY};
    enum dtype part = dtype_part(dtype);
    size_t length = count * dtype_size(dtype);
    random_fill(elements, length);
    for (size_t at = 0; cast_is_target(part) && at < length; at += dtype_size(part)) {
        double value = (double)(int64_t)random_bits() * 0x1p-58;
        value = with_specials && one_in(1500) ? RANDOM_OF(specials) : one_in(10) ? 0 * value : value;
        cast(elements + at, part, &value, DT_FLOAT64, 1);
    }
}

static void check_against_reference(const struct stats *got, const uint8_t *elements, enum dtype dtype, size_t count)
{
    int64_t nan = 0, positive_inf = 0, negative_inf = 0, zeros = 0, finite = 0;
    long double min = INFINITY, max = -INFINITY, sum = 0, magnitudes = 0, squares = 0;
    for (size_t i = 0; i < count; i++) {
        double value;
        cast_to_doubles(&value, elements + i * dtype_size(dtype), dtype, 1);
        nan += isnan(value) != 0;
        positive_inf += value == INFINITY;
        negative_inf += value == -INFINITY;
        zeros += value == 0;
        if (!isfinite(value))
            continue;
        finite++;
        min = value < min ? value : min;
        max = value > max ? value : max;
        sum += value;
        magnitudes += fabs(value);
        squares += (long double)value * value;
    }
    CHECK_INT(got->count, count);
    CHECK_INT(got->nan, nan);
    CHECK_INT(got->positive_inf, positive_inf);
    CHECK_INT(got->negative_inf, negative_inf);
    CHECK_INT(got->zeros, zeros);
    CHECK_INT(stats_finite(got), finite);
    CHECK(got->min == min && got->max == max);
    long double bound = (long double)count * DBL_EPSILON; /* of a sum in float64, in any order */
    CHECK(fabsl(got->sum - sum) <= bound * magnitudes);
    CHECK(fabsl(got->squares - squares) <= bound * squares);
}

static struct stats stats_of(const void *elements, enum dtype dtype, size_t count)
{
    struct stats stats = stats_empty();
    stats_add(&stats, elements, dtype, count);
    return stats;
}

static void every_dtype_matches_the_reference(void)
{
    static const size_t counts[] = {0, 1, 7, 8, 9, 15, 16, 17, 1000, 4095, 4096, 4097, 4104, 12345};
    for (enum dtype dtype = DT_NONE + 1; dtype < DT_COUNT; dtype++) {
        for (size_t turn = 0; turn < 2 * COUNT_OF(counts); turn++) {
            size_t count = counts[turn / 2], size = dtype_size(dtype), split = random_below(count + 1);
            check_case("%zu of %s", count, dtype_name(dtype));
            uint8_t *elements = xmalloc(count * size), *shifted = xmalloc(count * size + 1);
            fill(elements, dtype, count, turn % 2);
            struct stats whole = stats_of(elements, dtype, count);
            check_against_reference(&whole, elements, dtype, count);

            struct stats unaligned = stats_of(memcpy(shifted + 1, elements, count * size), dtype, count);
            CHECK_BYTES(&unaligned, &whole, sizeof whole);

            struct stats merged = stats_of(elements, dtype, split);
            struct stats rest = stats_of(elements + split * size, dtype, count - split);
            stats_merge(&merged, &rest);
            check_against_reference(&merged, elements, dtype, count);
            free(elements);
            free(shifted);
        }
    }
}

static void extreme_floats_neither_overflow_nor_vanish(void)
{
    static const float extremes[] = {FLT_MAX, -FLT_MAX, FLT_MIN, FLT_TRUE_MIN, NAN, INFINITY, -INFINITY};
    float values[64];
    for (size_t turn = 0; turn < COUNT_OF(extremes); turn++) {
        check_case("%a", extremes[turn]);
        for (size_t i = 0; i < COUNT_OF(values); i++)
            values[i] = extremes[turn];
        struct stats stats = stats_of(values, DT_FLOAT32, COUNT_OF(values));
        check_against_reference(&stats, (const uint8_t *)values, DT_FLOAT32, COUNT_OF(values));
    }
}

const struct test TESTS[] = {
    TEST(every_dtype_matches_the_reference),
    TEST(extreme_floats_neither_overflow_nor_vanish),
    {NULL},
};

/* The inner loops of casts, statistics, sums and products. Every set gives the same bits as the portable one, except
 * that a sum which is NaN may be another NaN. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Element i is added to lane i % LANES, so that the order of additions is the same on any processor. */
enum { LANES = 8 };

struct lanes {
    double sum[LANES], squares[LANES];
    float min, max;
    uint32_t zeros;
};

typedef void cast_kernel(void *out, const void *in, size_t count);

/* out = (left @ right) * scale, in float32. The factors are in C order, and `out` need not be aligned. */
struct matrix_product {
    char *out;
    const float *left, *right;
    size_t rows, rank, columns;
    size_t out_stride; /* The elements from one row of `out` to the next. */
    float scale;
};

struct kernels {
    cast_kernel *bfloat16_to_float, *float_to_bfloat16, *half_to_float, *float_to_half;
    /* `count` is a multiple of LANES. If any value is not finite, neither is some sum, and the rest is void. */
    void (*add_floats)(struct lanes *lanes, const float *values, size_t count);
    /* The sums of the squares of a - b, and of a / (sqrt(b) + epsilon), for any count. Each term is rounded to a float
     * before it is squared. */
    double (*sum_squared_gaps)(const float *a, const float *b, size_t count);
    double (*sum_squared_updates)(const float *a, const float *b, float epsilon, size_t count);
    /* Adds weight * floats[i] to sums[i], or if `is_first` stores it there. `floats` need not be aligned. */
    void (*add_weighted)(double *sums, const void *floats, double weight, size_t count, bool is_first);
    /* Stores narrow_double(sums[i] / divisor, sticky), and returns whether all are less than `limit`. */
    bool (*divide)(void *floats, const double *sums, double divisor, size_t count, bool sticky, float limit);
    void (*multiply)(const struct matrix_product *product);
};

extern const struct kernels PORTABLE_KERNELS;
/* NULL where the processor lacks AVX2 or F16C. */
const struct kernels *avx2_kernels(void);
/* NULL where the processor lacks AVX-512, or has an early form of it. */
const struct kernels *avx512_kernels(void);
const struct kernels *best_kernels(void);

/* With `sticky`, an inexact result is made odd, so that rounding it again equals rounding the double once. */
float narrow_double(double wide, bool sticky);
/* The portable loop of a product, for the columns from `first` on. */
void multiply_columns(const struct matrix_product *product, size_t first);

/* A binary float narrower than float32. */
struct minifloat {
    int exponent_bits, mantissa_bits, bias;
    enum {
        STYLE_IEEE,     /* infinities and NaNs at the top exponent */
        STYLE_FINITE,   /* the top code alone is NaN; overflow saturates */
        STYLE_ONE_ZERO, /* the code of -0 is NaN; overflow gives NaN */
    } style;
};

float minifloat_decode(const struct minifloat *format, uint32_t code);
uint32_t minifloat_encode(const struct minifloat *format, float number);

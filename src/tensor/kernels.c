#include "tensor/kernels.h"

#include <math.h>

#include "base/checked.h"

#define FLOAT_INFINITY 0x7f800000U
#define FLOAT_QUIET_NAN 0x7fc00000U
enum { FLOAT_MANTISSA = 23, FLOAT_BIAS = 127 };

static const struct minifloat HALF = {5, 10, 15, STYLE_IEEE};

static float float_of(uint32_t bits)
{
    float number;
    memcpy(&number, &bits, sizeof number);
    return number;
}

float minifloat_decode(const struct minifloat *format, uint32_t code)
{
    int width = format->exponent_bits + format->mantissa_bits, spare = FLOAT_MANTISSA - format->mantissa_bits;
    uint32_t top = (1U << width) - 1, magnitude = code & top, sign = code >> width << 31;
    uint32_t exponent = magnitude >> format->mantissa_bits, mantissa = code & ((1U << format->mantissa_bits) - 1);
    if (format->style == STYLE_IEEE && exponent == top >> format->mantissa_bits)
        return float_of(sign | (mantissa ? FLOAT_QUIET_NAN | mantissa << spare : FLOAT_INFINITY));
    if (format->style == STYLE_FINITE ? magnitude == top : format->style == STYLE_ONE_ZERO && code == top + 1)
        return float_of(sign | FLOAT_QUIET_NAN);
    if (exponent == 0 && format->mantissa_bits) {
        float tiny = ldexpf((float)mantissa, 1 - format->bias - format->mantissa_bits);
        return sign ? -tiny : tiny;
    }
    if (exponent == 0) /* a format of pure powers of two has no zero */
        return ldexpf(1, -format->bias);
    return float_of(sign | (exponent + FLOAT_BIAS - (uint32_t)format->bias) << FLOAT_MANTISSA | mantissa << spare);
}

uint32_t minifloat_encode(const struct minifloat *format, float number)
{
    int width = format->exponent_bits + format->mantissa_bits, spare = FLOAT_MANTISSA - format->mantissa_bits;
    uint32_t bits = (uint32_t)load_le(&number, sizeof number), magnitude = bits & INT32_MAX, sign = bits >> 31 << width;
    uint32_t top = (1U << width) - 1, infinity = top >> format->mantissa_bits << format->mantissa_bits;

    /* Round the significand at the place that the target keeps; a carry runs on into the exponent by itself. */
    int exponent = (int)(magnitude >> FLOAT_MANTISSA) - FLOAT_BIAS + format->bias;
    int shift = (int)min_i64(spare + (exponent < 1 ? 1 - exponent : 0), FLOAT_MANTISSA + 2);
    uint32_t significand = (magnitude & ((1U << FLOAT_MANTISSA) - 1)) | 1U << FLOAT_MANTISSA;
    uint32_t code = (significand + (1U << (shift - 1)) - 1 + (significand >> shift & 1)) >> shift;
    code += exponent < 1 ? 0 : (uint32_t)(exponent - 1) << format->mantissa_bits;

    if (format->style == STYLE_ONE_ZERO)
        return code > top ? top + 1 : code ? sign | code : 0;
    if (format->style == STYLE_FINITE)
        return sign | (magnitude > FLOAT_INFINITY ? top : (uint32_t)min_u64(code, top - 1));
    if (magnitude > FLOAT_INFINITY) /* a half keeps the payload, as the processor's instruction does */
        return sign | (width < 8 ? top : (magnitude | FLOAT_QUIET_NAN) >> spare & top);
    return sign | (uint32_t)min_u64(code, infinity);
}

static void bfloat16_to_float(void *out, const void *in, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = (uint32_t)load_le((const char *)in + 2 * i, 2) << 16;
        memcpy((char *)out + 4 * i, &bits, 4);
    }
}

static void float_to_bfloat16(void *out, const void *in, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = (uint32_t)load_le((const char *)in + 4 * i, 4);
        bits = ((bits & INT32_MAX) > FLOAT_INFINITY ? FLOAT_QUIET_NAN : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        memcpy((char *)out + 2 * i, &bits, 2);
    }
}

static void half_to_float(void *out, const void *in, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        float number = minifloat_decode(&HALF, (uint32_t)load_le((const char *)in + 2 * i, 2));
        memcpy((char *)out + 4 * i, &number, 4);
    }
}

static void float_to_half(void *out, const void *in, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint32_t code = minifloat_encode(&HALF, float_of((uint32_t)load_le((const char *)in + 4 * i, 4)));
        memcpy((char *)out + 2 * i, &code, 2);
    }
}

static void add_floats(struct lanes *lanes, const float *values, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        double value = values[i];
        lanes->sum[i % LANES] += value;
        lanes->squares[i % LANES] += value * value;
        lanes->min = values[i] < lanes->min ? values[i] : lanes->min;
        lanes->max = values[i] > lanes->max ? values[i] : lanes->max;
        lanes->zeros += value == 0;
    }
    lanes->min += 0.0F; /* -0.0 becomes 0.0, so that it does not matter which came first */
    lanes->max += 0.0F;
}

float narrow_double(double wide, bool sticky)
{
    float narrow = (float)wide;
    if (!sticky || narrow == wide || isnan(wide))
        return narrow;
    return float_of(((uint32_t)load_le(&narrow, sizeof narrow) - (fabs((double)narrow) > fabs(wide))) | 1);
}

static void add_weighted(double *sums, const void *floats, double weight, size_t count, bool is_first)
{
    for (size_t i = 0; i < count; i++) {
        double term = weight * float_of((uint32_t)load_le((const char *)floats + 4 * i, 4));
        sums[i] = is_first ? term : sums[i] + term;
    }
}

static bool divide(void *floats, const double *sums, double divisor, size_t count, bool sticky, float limit)
{
    bool all_less = true;
    for (size_t i = 0; i < count; i++) {
        float narrow = narrow_double(sums[i] / divisor, sticky);
        all_less &= narrow < limit;
        memcpy((char *)floats + 4 * i, &narrow, 4);
    }
    return all_less;
}

void multiply_columns(const struct matrix_product *product, size_t first)
{
    enum { STRIP = 64 };
    for (size_t column = first; column < product->columns; column += STRIP) {
        size_t width = min_u64(STRIP, product->columns - column);
        for (size_t row = 0; row < product->rows; row++) {
            float sums[STRIP] = {0};
            for (size_t k = 0; k < product->rank; k++)
                for (size_t i = 0; i < width; i++)
                    sums[i] = fmaf(product->left[row * product->rank + k],
                                   product->right[k * product->columns + column + i], sums[i]);
            for (size_t i = 0; i < width; i++)
                sums[i] *= product->scale;
            memcpy(product->out + 4 * (row * product->out_stride + column), sums, 4 * width);
        }
    }
}

static void multiply(const struct matrix_product *product)
{
    multiply_columns(product, 0);
}

/* The lanes are added in the order that is quickest with vectors. The terms past the last full round come after them.
 */
static double sum_squares(const float *a, const float *b, const float *epsilon, size_t count)
{
    double lanes[LANES] = {0}, rest = 0;
    for (size_t i = 0; i < count; i++) {
        float term = epsilon ? a[i] / (sqrtf(b[i]) + *epsilon) : a[i] - b[i];
        *(i < count - count % LANES ? &lanes[i % LANES] : &rest) += (double)term * term;
    }
    return ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) + ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7])) + rest;
}

static double sum_squared_gaps(const float *a, const float *b, size_t count)
{
    return sum_squares(a, b, NULL, count);
}

static double sum_squared_updates(const float *a, const float *b, float epsilon, size_t count)
{
    return sum_squares(a, b, &epsilon, count);
}

const struct kernels PORTABLE_KERNELS = {
    bfloat16_to_float, float_to_bfloat16,   half_to_float, float_to_half, add_floats,
    sum_squared_gaps,  sum_squared_updates, add_weighted,  divide,        multiply,
};

const struct kernels *best_kernels(void)
{
    const struct kernels *fast = avx512_kernels();
    fast = fast ? fast : avx2_kernels();
    return fast ? fast : &PORTABLE_KERNELS;
}

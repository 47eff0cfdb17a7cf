/* Casts against the formats' definitions. The reference decodes by formula and rounds by search. */
#include <float.h>
#include <math.h>

#include "base/memory.h"
#include "check.h"
#include "tensor/cast.h"

enum { CODES = 1 << 16 };

static const struct format {
    enum dtype dtype;
    int mantissa_bits, bias;
    uint32_t sign, top; /* the sign bit, and the code of the largest finite value */
    double largest;
    double overflow; /* what a larger value becomes */
} FORMATS[] = {
    {DT_E4M3FN, 3, 7, 0x80, 0x7e, 448, 448},
    {DT_E5M2, 2, 15, 0x80, 0x7b, 57344, INFINITY},
    {DT_E4M3FNUZ, 3, 8, 0x80, 0x7f, 240, NAN},
    {DT_E5M2FNUZ, 2, 16, 0x80, 0x7f, 57344, NAN},
    {DT_FLOAT16, 10, 15, 0x8000, 0x7bff, 65504, INFINITY},
    {DT_BFLOAT16, 7, 127, 0x8000, 0x7f7f, 0x1.fep127, INFINITY},
    {DT_E8M0FNU, 0, 127, 0, 0xfe, 0x1p127},
    {DT_E5M3FNU, 3, 15, 0, 0xfe, 114688},
};
enum { FLOAT8_TARGETS = 4, TARGETS = 6 };

/* As if the format had no end. */
static double magnitude_of(const struct format *format, uint32_t code)
{
    int exponent = (int)(code >> format->mantissa_bits);
    double fraction = ldexp(code % (1U << format->mantissa_bits), -format->mantissa_bits);
    if (exponent == 0 && format->mantissa_bits)
        return ldexp(fraction, 1 - format->bias);
    return ldexp(1 + fraction, exponent - format->bias);
}

static bool has_one_zero(const struct format *format)
{
    return format->dtype == DT_E4M3FNUZ || format->dtype == DT_E5M2FNUZ;
}

static double value_of(const struct format *format, uint32_t code)
{
    uint32_t magnitude = code & ~format->sign;
    double sign = code & format->sign ? -1 : 1;
    if (magnitude == format->top + 1 && isinf(format->overflow))
        return sign * INFINITY;
    if (magnitude > format->top || (has_one_zero(format) && code == format->sign))
        return NAN;
    return sign * magnitude_of(format, magnitude);
}

/* What an input must become, given the code nearest to its magnitude. */
static double rounded_value(const struct format *format, uint32_t code, double input)
{
    double magnitude = code > format->top ? format->overflow : magnitude_of(format, code);
    return isnan(input) ? NAN : code == 0 && has_one_zero(format) ? 0 : copysign(magnitude, input);
}

static void check_same(const struct format *format, double input, double got, double wanted)
{
    if (isnan(wanted) ? !isnan(got) : got != wanted || !signbit(got) != !signbit(wanted))
        FAIL("%s: %a gives %a, not %a", dtype_name(format->dtype), input, got, wanted);
}

static void every_code_decodes_and_comes_back(void)
{
    static uint8_t codes[2 * CODES], again[2 * CODES];
    static float floats[CODES];
    static double doubles[CODES];
    for (const struct format *format = FORMATS; format < FORMATS + COUNT_OF(FORMATS); format++) {
        size_t size = dtype_size(format->dtype), count = (size_t)1 << 8 * size;
        CHECK(value_of(format, format->top) == format->largest);
        CHECK_INT(cast_is_target(format->dtype), format->sign != 0);
        for (size_t code = 0; code < count; code++)
            memcpy(codes + code * size, &code, size);
        cast(floats, DT_FLOAT32, codes, format->dtype, count);
        cast_to_doubles(doubles, codes, format->dtype, count);
        for (uint32_t code = 0; code < count; code++) {
            check_same(format, code, floats[code], value_of(format, code));
            check_same(format, code, doubles[code], value_of(format, code));
        }
        for (int wide = 0; format->sign && wide < 2; wide++) {
            cast(again, format->dtype, wide ? (void *)doubles : floats, wide ? DT_FLOAT64 : DT_FLOAT32, count);
            for (size_t code = 0; code < count; code++)
                check_same(format, doubles[code], value_of(format, (uint32_t)load_le(again + code * size, size)),
                           doubles[code]);
        }
    }
}

/* Tries every code, and the one past the largest, which stands for overflow. */
static void check_nearest(const struct format *format, const void *inputs, enum dtype from, const double *values)
{
    static uint8_t codes[CODES];
    double candidates[129];
    uint32_t past = format->top + 1;
    for (uint32_t code = 0; code <= past; code++)
        candidates[code] = magnitude_of(format, code);
    cast(codes, format->dtype, inputs, from, CODES);
    for (size_t i = 0; i < CODES; i++) {
        double magnitude = fmin(fabs(values[i]), candidates[past]), least = INFINITY;
        uint32_t best = 0;
        for (uint32_t code = 0; code <= past; code++) {
            double distance = fabs(candidates[code] - magnitude);
            if (distance < least || (distance == least && code % 2 == 0)) {
                least = distance;
                best = code;
            }
        }
        check_same(format, values[i], value_of(format, codes[i]), rounded_value(format, best, values[i]));
    }
}

static void float8_takes_the_nearest_code(void)
{
    static uint16_t halves[CODES];
    static float floats[CODES];
    static double values[CODES];
    for (const struct format *format = FORMATS; format < FORMATS + FLOAT8_TARGETS; format++) {
        for (const struct format *from = FORMATS + FLOAT8_TARGETS; from < FORMATS + TARGETS; from++) {
            for (uint32_t code = 0; code < CODES; code++) {
                halves[code] = (uint16_t)code;
                values[code] = value_of(from, code);
            }
            check_nearest(format, halves, from->dtype, values);
        }
        for (size_t i = 0; i < CODES; i++) {
            float significand = (float)random_between(-(1 << 24), 1 << 24);
            values[i] = floats[i] = ldexpf(significand, (int)random_between(-46, -6));
        }
        check_nearest(format, floats, DT_FLOAT32, values);
    }
}

static void check_rounding(const struct format *format, enum dtype from, double magnitude, uint32_t wanted)
{
    for (int sign = -1; sign <= 1; sign += 2) {
        double wide = sign * magnitude;
        float narrow = (float)wide;
        uint32_t code = 0;
        cast(&code, format->dtype, from == DT_FLOAT64 ? (void *)&wide : &narrow, from, 1);
        check_same(format, wide, value_of(format, code), rounded_value(format, wanted, wide));
    }
}

static void every_tie_goes_to_the_even_code(void)
{
    for (const struct format *format = FORMATS; format < FORMATS + TARGETS; format++) {
        for (uint32_t code = 0; code <= format->top; code++) {
            double middle = (magnitude_of(format, code) + magnitude_of(format, code + 1)) / 2;
            check_rounding(format, DT_FLOAT32, middle, code + code % 2);
            check_rounding(format, DT_FLOAT64, middle, code + code % 2);
            check_rounding(format, DT_FLOAT32, nextafterf((float)middle, 0), code);
            check_rounding(format, DT_FLOAT32, nextafterf((float)middle, INFINITY), code + 1);
        }
        check_rounding(format, DT_FLOAT32, FLT_TRUE_MIN, 0);
        check_rounding(format, DT_FLOAT32, FLT_MAX, format->top + 1);
        check_rounding(format, DT_FLOAT32, INFINITY, format->top + 1);
        check_rounding(format, DT_FLOAT32, NAN, 0);
        check_rounding(format, DT_FLOAT64, DBL_TRUE_MIN, 0);
        check_rounding(format, DT_FLOAT64, DBL_MAX, format->top + 1);
    }
}

/* By way of the nearest float32, these would land on the tie. */
static void doubles_are_rounded_once(void)
{
    for (const struct format *format = FORMATS; format < FORMATS + TARGETS; format++) {
        for (uint32_t code = 0; code <= format->top; code++) {
            double middle = (magnitude_of(format, code) + magnitude_of(format, code + 1)) / 2;
            check_rounding(format, DT_FLOAT64, nextafter(middle, 0), code);
            check_rounding(format, DT_FLOAT64, nextafter(middle, INFINITY), code + 1);
        }
    }
}

static void complex_numbers_are_cast_by_parts(void)
{
    const double wide[] = {3, -4, 0.5, INFINITY, NAN, INFINITY};
    uint16_t halves[6];
    double magnitudes[3];
    cast(halves, DT_COMPLEX32, wide, DT_COMPLEX128, 3);
    CHECK_BYTES(halves, ((uint16_t[]){0x4200, 0xc400, 0x3800, 0x7c00}), 8);
    cast_to_doubles(magnitudes, halves, DT_COMPLEX32, 3);
    CHECK(magnitudes[0] == 5 && isinf(magnitudes[1]) && isnan(magnitudes[2]));
}

static void integers_take_only_what_they_hold(void)
{
    static const struct {
        enum dtype dtype;
        double lowest, highest, below, above;
    } cases[] = {
        {DT_BOOL, 0, 1, -1, 2},
        {DT_INT8, -128, 127, -129, 128},
        {DT_UINT8, 0, 255, -1, 256},
        {DT_INT16, -32768, 32767, -32769, 32768},
        {DT_UINT16, 0, 65535, -1, 65536},
        {DT_INT32, -0x1p31, 0x1p31 - 1, -0x1p31 - 1, 0x1p31},
        {DT_UINT32, 0, 0x1p32 - 1, -1, 0x1p32},
        {DT_INT64, -0x1p63, 0x1p63 - 1024, -0x1p63 - 2048, 0x1p63},
        {DT_UINT64, 0, 0x1p64 - 2048, -1, 0x1p64},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        enum dtype dtype = cases[i].dtype;
        const double refused[] = {cases[i].below, cases[i].above, 0.5, NAN, INFINITY, -INFINITY};
        uint8_t elements[16];
        double back[2];
        check_case("%s", dtype_name(dtype));
        CHECK(cast_from_double(elements, dtype, cases[i].lowest));
        CHECK(cast_from_double(elements + dtype_size(dtype), dtype, cases[i].highest));
        cast_to_doubles(back, elements, dtype, 2);
        CHECK(back[0] == cases[i].lowest && back[1] == cases[i].highest);
        for (size_t k = 0; k < COUNT_OF(refused); k++)
            CHECK(!cast_from_double(elements, dtype, refused[k]));
    }
}

const struct test TESTS[] = {
    TEST(every_code_decodes_and_comes_back),
    TEST(float8_takes_the_nearest_code),
    TEST(every_tie_goes_to_the_even_code),
    TEST(doubles_are_rounded_once),
    TEST(complex_numbers_are_cast_by_parts),
    TEST(integers_take_only_what_they_hold),
    {NULL},
};

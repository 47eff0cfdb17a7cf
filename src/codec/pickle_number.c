/* Numbers in all their pickled forms. Schedulers leave NumPy scalars where a float would be, as in a group's lr. Such
 * a scalar is the call scalar(dtype(code), bytes), and the dtype's state gives the byte order. */
#include <math.h>

#include "base/checked.h"
#include "base/text.h"
#include "codec/pickle_heap.h"

static struct number whole_number(int64_t whole)
{
    double real = (double)whole;
    return (struct number){
        .kind = VALUE_INT, .whole = whole, .real = real, .exact = real < 0x1p63 && (int64_t)real == whole};
}

static struct number real_number(double real)
{
    return (struct number){.kind = VALUE_FLOAT, .real = real, .exact = true};
}

/* The bytes are little-endian, in two's complement. */
static struct number big_number(const uint8_t *bytes, size_t length)
{
    struct number number = {.kind = VALUE_BIGINT, .real = (int8_t)bytes[length - 1], .exact = true};
    for (size_t i = length - 1; i-- > 0 && isfinite(number.real);) {
        double shifted = number.real * 256;
        number.real = shifted + bytes[i];
        number.exact &= number.real - shifted == bytes[i];
    }
    return number;
}

static struct number unsigned_number(uint64_t bits)
{
    if (bits <= INT64_MAX)
        return whole_number((int64_t)bits);
    uint8_t bytes[sizeof bits + 1] = {0};
    memcpy(bytes, &bits, sizeof bits);
    struct number number = big_number(bytes, sizeof bytes);
    number.whole = (int64_t)bits;
    return number;
}

static double real_of_bits(enum dtype dtype, uint64_t bits)
{
    union {
        uint64_t bits;
        double wide;
        float narrow;
    } real = {.bits = bits};
    if (dtype != DT_FLOAT16)
        return dtype == DT_FLOAT64 ? real.wide : real.narrow;
    int exponent = (int)(bits >> 10 & 31), fraction = (int)(bits & 1023);
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                  : exponent     ? ldexp(1024 + fraction, exponent - 25)
                                 : ldexp(fraction, -24);
    return bits >> 15 ? -size : size;
}

static struct number numpy_number(struct value object)
{
    struct number number = {0};
    if (!global_is(value_word(object, OBJECT_CALLABLE), "numpy._core.multiarray.scalar"))
        return number;
    struct value arguments = value_arguments(object), type = value_at(arguments, 0);
    enum dtype dtype = dtype_from_numpy(value_string(value_at(value_arguments(type), 0)));
    size_t length;
    const char *bytes = value_bytes(value_at(arguments, 1), &length);
    if (!dtype || length != dtype_size(dtype) || length > sizeof(uint64_t))
        return number;
    uint64_t bits = load_le(bytes, length);
    if (text_is(value_string(value_at(value_state(type), 1)), ">"))
        bits = __builtin_bswap64(bits) >> (64 - 8 * length);
    if (DTYPES[dtype].class == CLASS_FLOAT)
        number = real_number(real_of_bits(dtype, bits));
    else if (DTYPES[dtype].class == CLASS_SIGNED)
        number = whole_number(load_le_signed(&bits, length));
    else if (DTYPES[dtype].class == CLASS_UNSIGNED)
        number = unsigned_number(bits);
    else if (dtype == DT_BOOL)
        number = (struct number){.kind = VALUE_BOOL, .whole = bits != 0};
    number.numpy = number.kind ? dtype : DT_NONE;
    return number;
}

struct number number_of_value(struct value value)
{
    int64_t whole;
    double real;
    size_t length;
    if (value_int(value, &whole))
        return whole_number(whole);
    if (value_float(value, &real))
        return real_number(real);
    switch (stored_kind(value)) {
    case VALUE_BOOL:
        return (struct number){.kind = VALUE_BOOL, .whole = value_is_true(value)};
    case VALUE_BIGINT: {
        const char *bytes = value_bytes(value, &length);
        return big_number((const uint8_t *)bytes, length);
    }
    case VALUE_OBJECT:
        return numpy_number(value);
    default:
        return (struct number){0};
    }
}

bool value_number(struct value value, double *number)
{
    struct number found = number_of_value(value);
    if (!found.kind || found.kind == VALUE_BOOL)
        return false;
    *number = found.real;
    return true;
}

bool value_whole_number(struct value value, int64_t *number)
{
    struct number found = number_of_value(value);
    if (found.kind == VALUE_INT)
        *number = found.whole;
    return found.kind == VALUE_INT;
}

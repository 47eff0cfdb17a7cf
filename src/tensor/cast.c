#include "tensor/cast.h"

#include <math.h>
#include <pthread.h>

#include "base/checked.h"
#include "tensor/kernels.h"

enum { STEP = 2048 };

static const struct minifloat FLOAT8[DT_COUNT] = {
    [DT_E4M3FN] = {4, 3, 7, STYLE_FINITE},     [DT_E5M2] = {5, 2, 15, STYLE_IEEE},
    [DT_E4M3FNUZ] = {4, 3, 8, STYLE_ONE_ZERO}, [DT_E5M2FNUZ] = {5, 2, 16, STYLE_ONE_ZERO},
    [DT_E8M0FNU] = {8, 0, 127, STYLE_FINITE},  [DT_E5M3FNU] = {5, 3, 15, STYLE_FINITE},
};

static float float8_values[DT_COUNT][256];

static void decode_all_float8(void)
{
    for (int dtype = 0; dtype < DT_COUNT; dtype++)
        for (uint32_t code = 0; FLOAT8[dtype].exponent_bits && code < 256; code++)
            float8_values[dtype][code] = minifloat_decode(&FLOAT8[dtype], code);
}

bool cast_is_target(enum dtype dtype)
{
    return dtype_is_float(dtype) && FLOAT8[dtype].exponent_bits + FLOAT8[dtype].mantissa_bits < 8; /* it has a sign */
}

static void to_floats(char *out, const char *in, enum dtype from, size_t count, bool sticky)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (from == DT_BFLOAT16) {
        best_kernels()->bfloat16_to_float(out, in, count);
    } else if (from == DT_FLOAT16) {
        best_kernels()->half_to_float(out, in, count);
    } else if (from == DT_FLOAT64) {
        for (size_t i = 0; i < count; i++) {
            double wide;
            memcpy(&wide, in + i * sizeof wide, sizeof wide);
            float narrow = narrow_double(wide, sticky);
            memcpy(out + i * sizeof narrow, &narrow, sizeof narrow);
        }
    } else {
        pthread_once(&once, decode_all_float8);
        for (size_t i = 0; i < count; i++)
            memcpy(out + i * sizeof(float), &float8_values[from][(uint8_t)in[i]], sizeof(float));
    }
}

static void from_floats(char *out, enum dtype to, const char *in, size_t count)
{
    if (to == DT_BFLOAT16 || to == DT_FLOAT16) {
        (to == DT_BFLOAT16 ? best_kernels()->float_to_bfloat16 : best_kernels()->float_to_half)(out, in, count);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        float narrow;
        memcpy(&narrow, in + i * sizeof narrow, sizeof narrow);
        double wide = narrow;
        if (to == DT_FLOAT64)
            memcpy(out + i * sizeof wide, &wide, sizeof wide);
        else
            out[i] = (char)minifloat_encode(&FLOAT8[to], narrow);
    }
}

void cast(void *out, enum dtype to, const void *in, enum dtype from, size_t count)
{
    if (to == from) {
        memcpy(out, in, count * dtype_size(to));
    } else if (DTYPES[from].class == CLASS_COMPLEX) {
        cast(out, dtype_part(to), in, dtype_part(from), 2 * count);
    } else if (to == DT_FLOAT32) {
        to_floats(out, in, from, count, false);
    } else if (from == DT_FLOAT32) {
        from_floats(out, to, in, count);
    } else {
        char floats[STEP * sizeof(float)];
        for (size_t done = 0; done < count; done += STEP) {
            size_t now = min_u64(STEP, count - done);
            to_floats(floats, (const char *)in + done * dtype_size(from), from, now, true);
            from_floats((char *)out + done * dtype_size(to), to, floats, now);
        }
    }
}

void cast_to_floats(float *out, const void *in, enum dtype from, size_t count)
{
    size_t size = dtype_size(from);
    if (dtype_is_float(from)) {
        cast(out, DT_FLOAT32, in, from, count);
    } else if (from == DT_INT8) {
        for (size_t i = 0; i < count; i++)
            out[i] = ((const int8_t *)in)[i];
    } else {
        for (size_t i = 0; i < count; i++) {
            const char *element = (const char *)in + i * size;
            out[i] = DTYPES[from].class == CLASS_SIGNED ? (float)load_le_signed(element, size)
                     : from == DT_BOOL                  ? (float)(*element != 0)
                                                        : (float)load_le(element, size);
        }
    }
}

void cast_to_doubles(double *out, const void *in, enum dtype from, size_t count)
{
    enum dtype_class class = DTYPES[from].class;
    size_t size = dtype_size(from);
    if (class == CLASS_FLOAT) {
        cast(out, DT_FLOAT64, in, from, count);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        const char *element = (const char *)in + i * size;
        double parts[2] = {0};
        if (class == CLASS_COMPLEX) {
            cast(parts, DT_FLOAT64, element, dtype_part(from), 2);
            out[i] = isnan(parts[0]) || isnan(parts[1]) ? NAN : hypot(parts[0], parts[1]);
        } else if (class == CLASS_BOOL) {
            out[i] = *element != 0;
        } else {
            out[i] = class == CLASS_SIGNED ? (double)load_le_signed(element, size) : (double)load_le(element, size);
        }
    }
}

bool cast_from_double(void *out, enum dtype to, double number)
{
    enum dtype_class class = DTYPES[to].class;
    memset(out, 0, dtype_size(to));
    if (cast_is_target(dtype_part(to))) {
        cast(out, dtype_part(to), &number, DT_FLOAT64, 1);
        return true;
    }
    double past = class == CLASS_BOOL ? 2 : ldexp(1, 8 * (int)dtype_size(to) - (class == CLASS_SIGNED));
    if (class == CLASS_PACKED || class == CLASS_FLOAT || number != floor(number) || number >= past ||
        number < (class == CLASS_SIGNED ? -past : 0))
        return false;
    uint64_t bits = number < 0 ? (uint64_t)(int64_t)number : (uint64_t)number;
    memcpy(out, &bits, dtype_size(to));
    return true;
}

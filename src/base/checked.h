/* Arithmetic and loads that are safe on numbers read from a file. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "ckptfs needs a little-endian machine"
#endif

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* True if the result fits. */
#define checked_add(a, b, out) (!__builtin_add_overflow(a, b, out))
#define checked_mul(a, b, out) (!__builtin_mul_overflow(a, b, out))

/* Whether [offset, offset + length) lies within [0, size). */
static inline bool range_fits(uint64_t offset, uint64_t length, uint64_t size)
{
    return offset <= size && length <= size - offset;
}

static inline int64_t min_i64(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t max_i64(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline int compare_i64(int64_t a, int64_t b)
{
    return (a > b) - (a < b);
}

/* For a >= 0 and b > 0. */
static inline int64_t divide_up(int64_t a, int64_t b)
{
    return a / b + (a % b != 0);
}

/* A little-endian integer of up to eight bytes, at any alignment. */
static inline uint64_t load_le(const void *bytes, size_t size)
{
    uint64_t value = 0;
    memcpy(&value, bytes, size);
    return value;
}

/* The same, sign-extended; size is at least 1. */
static inline int64_t load_le_signed(const void *bytes, size_t size)
{
    unsigned spare = 64 - 8 * (unsigned)size;
    return (int64_t)(load_le(bytes, size) << spare) >> spare;
}

/* The element types, and what each format calls them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The numbers are never stored: files and databases hold the names. */
enum dtype {
    DT_NONE,
    DT_FLOAT64,
    DT_FLOAT32,
    DT_FLOAT16,
    DT_BFLOAT16,
    DT_E4M3FN,
    DT_E5M2,
    DT_E4M3FNUZ,
    DT_E5M2FNUZ,
    DT_E8M0FNU,
    DT_E5M3FNU,
    DT_INT64,
    DT_INT32,
    DT_INT16,
    DT_INT8,
    DT_UINT64,
    DT_UINT32,
    DT_UINT16,
    DT_UINT8,
    DT_BOOL,
    DT_COMPLEX128,
    DT_COMPLEX64,
    DT_COMPLEX32,
    DT_BCOMPLEX32,
    DT_FLOAT4_PAIR,
    DT_BITS8,
    DT_BITS16,
    DT_BITS1X8,
    DT_BITS2X4,
    DT_BITS4X2,
    DT_COUNT,
};

enum dtype_class { CLASS_PACKED, CLASS_FLOAT, CLASS_SIGNED, CLASS_UNSIGNED, CLASS_BOOL, CLASS_COMPLEX };

struct dtype_info {
    const char *torch;       /* The name that users see. */
    const char *storage;     /* The typed storage class, or NULL where a pickle names the dtype itself. */
    const char *safetensors; /* NULL if it has none */
    const char *numpy;       /* NumPy's code without the byte order, or NULL if it has none. */
    size_t size;
    enum dtype_class class;
    enum dtype widened; /* The dtype that holds it exactly, where NumPy lacks it. */
    enum dtype part;    /* The dtype of each half of a complex number. */
};

extern const struct dtype_info DTYPES[DT_COUNT];

/* Each gives DT_NONE for an unknown name or NULL. */
enum dtype dtype_from_torch(const char *name);
enum dtype dtype_from_storage(const char *name);
enum dtype dtype_from_safetensors(const char *name);
enum dtype dtype_from_numpy(const char *name);

static inline size_t dtype_size(enum dtype dtype)
{
    return DTYPES[dtype].size;
}

static inline const char *dtype_name(enum dtype dtype)
{
    return DTYPES[dtype].torch;
}

static inline bool dtype_is_float(enum dtype dtype)
{
    return DTYPES[dtype].class == CLASS_FLOAT;
}

/* The dtype itself, or that of each half of a complex number. */
static inline enum dtype dtype_part(enum dtype dtype)
{
    return DTYPES[dtype].part ? DTYPES[dtype].part : dtype;
}

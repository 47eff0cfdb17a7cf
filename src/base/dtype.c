#include "base/dtype.h"

#include "base/text.h"

const struct dtype_info DTYPES[DT_COUNT] = {
    [DT_NONE] = {"unknown", NULL, NULL, NULL, 1, CLASS_PACKED},
    [DT_FLOAT64] = {"float64", "DoubleStorage", "F64", "f8", 8, CLASS_FLOAT},
    [DT_FLOAT32] = {"float32", "FloatStorage", "F32", "f4", 4, CLASS_FLOAT},
    [DT_FLOAT16] = {"float16", "HalfStorage", "F16", "f2", 2, CLASS_FLOAT},
    [DT_BFLOAT16] = {"bfloat16", "BFloat16Storage", "BF16", NULL, 2, CLASS_FLOAT, DT_FLOAT32},
    [DT_E4M3FN] = {"float8_e4m3fn", NULL, "F8_E4M3", NULL, 1, CLASS_FLOAT, DT_FLOAT32},
    [DT_E5M2] = {"float8_e5m2", NULL, "F8_E5M2", NULL, 1, CLASS_FLOAT, DT_FLOAT32},
    [DT_E4M3FNUZ] = {"float8_e4m3fnuz", NULL, "F8_E4M3FNUZ", NULL, 1, CLASS_FLOAT, DT_FLOAT32},
    [DT_E5M2FNUZ] = {"float8_e5m2fnuz", NULL, "F8_E5M2FNUZ", NULL, 1, CLASS_FLOAT, DT_FLOAT32},
    [DT_E8M0FNU] = {"float8_e8m0fnu", NULL, "F8_E8M0", NULL, 1, CLASS_FLOAT, DT_FLOAT32},
    [DT_E5M3FNU] = {"float8_e5m3fnu", NULL, NULL, NULL, 1, CLASS_FLOAT, DT_FLOAT32},
    [DT_INT64] = {"int64", "LongStorage", "I64", "i8", 8, CLASS_SIGNED},
    [DT_INT32] = {"int32", "IntStorage", "I32", "i4", 4, CLASS_SIGNED},
    [DT_INT16] = {"int16", "ShortStorage", "I16", "i2", 2, CLASS_SIGNED},
    [DT_INT8] = {"int8", "CharStorage", "I8", "i1", 1, CLASS_SIGNED},
    [DT_UINT64] = {"uint64", NULL, "U64", "u8", 8, CLASS_UNSIGNED},
    [DT_UINT32] = {"uint32", NULL, "U32", "u4", 4, CLASS_UNSIGNED},
    [DT_UINT16] = {"uint16", NULL, "U16", "u2", 2, CLASS_UNSIGNED},
    [DT_UINT8] = {"uint8", "ByteStorage", "U8", "u1", 1, CLASS_UNSIGNED},
    [DT_BOOL] = {"bool", "BoolStorage", "BOOL", "b1", 1, CLASS_BOOL},
    [DT_COMPLEX128] = {"complex128", "ComplexDoubleStorage", NULL, "c16", 16, CLASS_COMPLEX, DT_NONE, DT_FLOAT64},
    [DT_COMPLEX64] = {"complex64", "ComplexFloatStorage", "C64", "c8", 8, CLASS_COMPLEX, DT_NONE, DT_FLOAT32},
    [DT_COMPLEX32] = {"complex32", NULL, NULL, NULL, 4, CLASS_COMPLEX, DT_COMPLEX64, DT_FLOAT16},
    [DT_BCOMPLEX32] = {"bcomplex32", NULL, NULL, NULL, 4, CLASS_COMPLEX, DT_COMPLEX64, DT_BFLOAT16},
    [DT_FLOAT4_PAIR] = {"float4_e2m1fn_x2", NULL, "F4", NULL, 1, CLASS_PACKED},
    [DT_BITS8] = {"bits8", NULL, NULL, NULL, 1, CLASS_PACKED},
    [DT_BITS16] = {"bits16", NULL, NULL, NULL, 2, CLASS_PACKED},
    [DT_BITS1X8] = {"bits1x8", NULL, NULL, NULL, 1, CLASS_PACKED},
    [DT_BITS2X4] = {"bits2x4", NULL, NULL, NULL, 1, CLASS_PACKED},
    [DT_BITS4X2] = {"bits4x2", NULL, NULL, NULL, 1, CLASS_PACKED},
};

static enum dtype find(const char *name, size_t column)
{
    for (int dtype = DT_NONE + 1; dtype < DT_COUNT; dtype++) {
        const char *cell;
        memcpy(&cell, (const char *)&DTYPES[dtype] + column, sizeof cell);
        if (text_is(cell, name))
            return (enum dtype)dtype;
    }
    return DT_NONE;
}

enum dtype dtype_from_torch(const char *name)
{
    return find(name, offsetof(struct dtype_info, torch));
}

enum dtype dtype_from_storage(const char *name)
{
    return find(name, offsetof(struct dtype_info, storage));
}

enum dtype dtype_from_safetensors(const char *name)
{
    return find(name, offsetof(struct dtype_info, safetensors));
}

enum dtype dtype_from_numpy(const char *name)
{
    return find(name, offsetof(struct dtype_info, numpy));
}

#include "format/orbax/zarr.h"

#include <stdio.h>

#include "base/checked.h"
#include "tensor/cast.h"

/* NumPy has no code for these, so both versions spell them out. */
static const enum dtype SPELT_OUT[] = {DT_BFLOAT16, DT_E4M3FN, DT_E5M2, DT_E4M3FNUZ, DT_E5M2FNUZ, DT_E8M0FNU};
static const char *const ODD_DTYPES[] = {"int[24]", "uint[24]", "float[468]_e[0-9]m[0-9]*", NULL};

bool zarr_set_dtype(struct zarr *zarr, const char *name)
{
    if (!name || !*name)
        return false;
    bool is_code = strchr("<>|", *name);
    zarr->dtype = is_code ? dtype_from_numpy(name + 1) : dtype_from_torch(name);
    zarr->is_swapped = *name == '>';
    if (zarr->dtype == DT_NONE && text_matches_any(name, ODD_DTYPES)) {
        zarr->dtype = DT_UINT8;
        snprintf(zarr->odd_dtype, sizeof zarr->odd_dtype, "%s", name);
    }
    return zarr->dtype != DT_NONE;
}

const char *zarr_dtype_name(enum dtype dtype, struct arena *arena)
{
    for (size_t i = 0; i < COUNT_OF(SPELT_OUT); i++)
        if (SPELT_OUT[i] == dtype)
            return dtype_name(dtype);
    return DTYPES[dtype].numpy ? arena_format(arena, "%c%s", dtype_size(dtype) == 1 ? '|' : '<', DTYPES[dtype].numpy)
                               : NULL;
}

static int refuse(const char *name, const char *what, const char *which, struct error *err)
{
    return fail_file(err, EINVAL, name,
                     "has the %s '%.80s', which ckptfs cannot read; save it again with Orbax's defaults", what,
                     which ? which : "?");
}

static bool take_shape(struct value list, struct shape *shape)
{
    shape->ndim = value_ints(list, shape->dim, MAX_AXES);
    return shape->ndim >= 0 && shape_is_sane(shape);
}

static const char *text_or(struct value value, const char *otherwise)
{
    return value_string(value) ? value_string(value) : otherwise;
}

static struct value setting(struct value extension, const char *key)
{
    return value_get(value_get(extension, "configuration"), key);
}

/* An extension is an object with a name, or the name alone. */
static const char *name_of(struct value extension)
{
    return text_or(extension, value_string(value_get(extension, "name")));
}

static int describe_version_2(struct zarr *zarr, struct value json, const char *name, struct error *err)
{
    struct value compressor = value_get(json, "compressor"), filters = value_get(json, "filters");
    const char *codec = value_string(value_get(compressor, "id")), *order = value_string(value_get(json, "order"));
    if (value_length(filters))
        return refuse(name, "filter", value_string(value_get(value_at(filters, 0), "id")), err);
    if (value_is_set(compressor) && !text_is(codec, "zstd"))
        return refuse(name, "codec", codec, err);
    if (!text_is(order, "C") && !text_is(order, "F"))
        return refuse(name, "order", order, err);
    zarr->is_zstd = value_is_set(compressor);
    zarr->is_fortran = text_is(order, "F");
    zarr->separator = *text_or(value_get(json, "dimension_separator"), ".");
    return 0;
}

static int take_codecs(struct zarr *zarr, struct value codecs, const char *name, struct error *err)
{
    for (size_t i = 0; i == 0 || i < value_length(codecs); i++) {
        const char *codec = name_of(value_at(codecs, i));
        if (i > 1 || !text_is(codec, i == 0 ? "bytes" : "zstd"))
            return refuse(name, "codec", codec, err);
    }
    zarr->is_swapped = text_is(value_string(setting(value_at(codecs, 0), "endian")), "big");
    zarr->is_zstd = value_length(codecs) == 2;
    return 0;
}

static int take_index_codecs(struct zarr *zarr, struct value sharding, const char *name, struct error *err)
{
    struct value codecs = setting(sharding, "index_codecs");
    for (size_t i = 0; i == 0 || i < value_length(codecs); i++) {
        struct value codec = value_at(codecs, i);
        if (i > 1 || !text_is(name_of(codec), i == 0 ? "bytes" : "crc32c") ||
            text_is(value_string(setting(codec, "endian")), "big"))
            return refuse(name, "index codec", name_of(codec), err);
    }
    zarr->has_index = true;
    zarr->index_has_crc = value_length(codecs) == 2;
    zarr->index_is_first = text_is(value_string(setting(sharding, "index_location")), "start");
    return 0;
}

static int describe_version_3(struct zarr *zarr, struct value json, const char *name, struct error *err)
{
    struct value codecs = value_get(json, "codecs"), first = value_at(codecs, 0),
                 encoding = value_get(json, "chunk_key_encoding"),
                 transformers = value_get(json, "storage_transformers");
    if (!text_is(name_of(value_get(json, "chunk_grid")), "regular"))
        return refuse(name, "chunk grid", name_of(value_get(json, "chunk_grid")), err);
    if (value_length(transformers))
        return refuse(name, "storage transformer", name_of(value_at(transformers, 0)), err);
    zarr->key_has_c = text_is(name_of(encoding), "default");
    if (!zarr->key_has_c && !text_is(name_of(encoding), "v2"))
        return refuse(name, "key encoding", name_of(encoding), err);
    zarr->separator = *text_or(setting(encoding, "separator"), zarr->key_has_c ? "/" : ".");
    if (!text_is(name_of(first), "sharding_indexed"))
        return take_codecs(zarr, codecs, name, err);
    if (value_length(codecs) > 1)
        return refuse(name, "codec", name_of(value_at(codecs, 1)), err);
    return take_index_codecs(zarr, first, name, err) < 0 ? -1 : take_codecs(zarr, setting(first, "codecs"), name, err);
}

static bool is_zero(struct value value)
{
    double number;
    return value_number(value, &number) ? load_le(&number, sizeof number) == 0
                                        : value_kind(value) == VALUE_BOOL && !value_is_true(value);
}

/* A fill value that is not understood counts as none, so that a chunk which needs it is lost. */
static void take_fill(struct zarr *zarr, struct value fill)
{
    double number;
    bool is_number = value_number(fill, &number);
    if (zarr->dtype == DT_E8M0FNU)
        zarr->has_fill = is_number && number == 0x1p-127;
    else if (is_zero(fill) || (is_zero(value_at(fill, 0)) && is_zero(value_at(fill, 1))))
        zarr->has_fill = true;
    else
        zarr->has_fill = is_number && !*zarr->odd_dtype && cast_from_double(zarr->fill, zarr->dtype, number);
}

static bool grids_fit(const struct zarr *zarr)
{
    bool fit = zarr->chunk.ndim == zarr->shape.ndim && zarr->block.ndim == zarr->shape.ndim;
    for (int axis = 0; fit && axis < zarr->shape.ndim; axis++)
        fit = zarr->chunk.dim[axis] > 0 && zarr->block.dim[axis] > 0 &&
              zarr->chunk.dim[axis] % zarr->block.dim[axis] == 0;
    return fit;
}

int zarr_describe(struct zarr *zarr, struct value json, const char *name, struct error *err)
{
    int64_t version = value_int_or(value_get(json, "zarr_format"), 0);
    const char *dtype = value_string(value_get(json, version == 2 ? "dtype" : "data_type"));
    *zarr = (struct zarr){0};
    if (version != 2 && version != 3)
        return fail_file(err, EIO, name, "describes no array of zarr 2 or 3");
    if (!zarr_set_dtype(zarr, dtype))
        return refuse(name, "dtype", dtype, err);
    if ((version == 2 ? describe_version_2 : describe_version_3)(zarr, json, name, err) < 0)
        return -1;
    struct value chunk =
        version == 2 ? value_get(json, "chunks") : setting(value_get(json, "chunk_grid"), "chunk_shape");
    struct value block = zarr->has_index ? setting(value_at(value_get(json, "codecs"), 0), "chunk_shape") : chunk;
    if (!take_shape(value_get(json, "shape"), &zarr->shape) || !take_shape(chunk, &zarr->chunk) ||
        !take_shape(block, &zarr->block) || !grids_fit(zarr) || (zarr->separator != '.' && zarr->separator != '/'))
        return fail_file(err, EIO, name, "is damaged: its shape and its chunks are malformed or do not fit");
    take_fill(zarr, value_get(json, "fill_value"));
    return 0;
}

void zarr_chunk_key(const struct zarr *zarr, const int64_t *start, struct buffer *key)
{
    buffer_puts(key, zarr->key_has_c ? "c" : zarr->shape.ndim ? "" : "0");
    for (int axis = 0; axis < zarr->shape.ndim; axis++) {
        buffer_fill(key, zarr->separator, zarr->key_has_c || axis > 0);
        buffer_int(key, start[axis] / zarr->chunk.dim[axis]);
    }
}

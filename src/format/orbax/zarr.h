/* How zarr 2 and zarr 3 describe an array. It is cut into chunks on a regular grid, each a value of a store. A chunk
 * may be cut again into sub-chunks, and then has an index of those. Chunks at the edges are stored at full size. */
#pragma once

#include "codec/pickle.h"
#include "tensor/tensor.h"

struct zarr {
    enum dtype dtype;
    char odd_dtype[32]; /* The name of a type that only JAX has. Each element is then a byte, and `dtype` is uint8. */
    struct shape shape, chunk;
    struct shape block; /* What is compressed by itself: a sub-chunk, or else a chunk. */
    bool is_zstd, is_fortran, is_swapped;
    bool has_index, index_is_first, index_has_crc;
    bool has_fill;
    uint8_t fill[MAX_ELEMENT_BYTES];
    bool key_has_c; /* A chunk's key is "c/1/2", and not "1.2". */
    char separator;
};

/* Takes the parsed `.zarray` or `zarr.json`. `name` goes into the error. */
int zarr_describe(struct zarr *zarr, struct value json, const char *name, struct error *err);
/* Appends the key of the chunk that starts at these coordinates. */
void zarr_chunk_key(const struct zarr *zarr, const int64_t *start, struct buffer *key);

/* Takes a name of either version, or of NumPy. Gives false if it is not known. */
bool zarr_set_dtype(struct zarr *zarr, const char *name);
/* The name that zarr 2 has for a dtype, or NULL. */
const char *zarr_dtype_name(enum dtype dtype, struct arena *arena);

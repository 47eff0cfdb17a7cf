/* safetensors: a little-endian length, that much JSON, then the data. Reads no tensor data. */
#pragma once

#include "base/json.h"
#include "codec/array.h"

struct safetensors {
    json_t *header;     /* tensors by name */
    json_t *metadata;   /* strings by name, or NULL */
    struct window data; /* as long as the header says, which may be past the end of the file */
    bool complete;      /* the file holds all of that */
};

/* It needs closing even on failure. */
int safetensors_open(struct safetensors *image, struct window window, struct error *err);
void safetensors_close(struct safetensors *image);
int safetensors_array(const struct safetensors *image, const char *name, struct array *array, struct error *err);

/* All zeros is an empty header. Tensors' bytes must follow in the order that they were added. */
struct safetensors_writer {
    struct buffer entries;
    uint64_t position;
};

bool safetensors_holds(enum dtype dtype, int ndim);
void safetensors_write_tensor(struct safetensors_writer *writer, const char *name, enum dtype dtype,
                              const struct shape *shape);
/* Appends the header, and frees the writer. `metadata` may be NULL. */
void safetensors_write_header(struct safetensors_writer *writer, const json_t *metadata, struct buffer *out);

/* safetensors: a little-endian length, that much JSON, then the data. Reads no tensor data. */
#pragma once

#include "base/json.h"
#include "base/map.h"
#include "base/text.h"
#include "codec/array.h"
#include "codec/pickle.h"

struct safetensors {
    struct pickle *heap; /* It holds the header's values. */
    strings names;       /* of the tensors, in the header's order */
    struct map entries;  /* from a name to its entry's struct value */
    struct arena arena;
    struct value header; /* It is absent unless the header could be read. */
    struct value metadata;
    struct window data; /* as long as the header says, which may be past the end of the file */
    bool complete;      /* the file holds all of that */
};

/* It needs closing even on failure. */
int safetensors_open(struct safetensors *image, struct window window, struct error *err);
void safetensors_close(struct safetensors *image);
int safetensors_array(const struct safetensors *image, const char *name, struct array *array, struct error *err);
bool safetensors_has(const struct safetensors *image, const char *name);
/* Some dtypes have elements of less than a byte, in shapes that torch cannot hold. For a sound tensor of that kind,
 * this returns the name of its dtype, and makes `array` its bytes. For any other it returns NULL. */
const char *safetensors_packed(const struct safetensors *image, const char *name, struct array *array);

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

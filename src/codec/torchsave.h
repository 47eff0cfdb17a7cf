/* What torch.save writes, as a zip or in the legacy format, and bare pickles. Reads no tensor data. */
#pragma once

#include "codec/array.h"
#include "codec/pickle.h"
#include "codec/zip.h"

struct torchsave {
    struct packed packed; /* as it lies in its file */
    struct window window; /* its plain bytes */
    struct pickle *pickle;
    struct value root;
    const char *folder;   /* the zip's inner folder: the stem of the name that it was saved under; else NULL */
    struct error *damage; /* why only part of it is left, or NULL */

    struct zip zip;
    struct map legacy_storages;
    struct arena arena;
    bool big_endian;
};

/* With `salvage`, a file that has lost its end opens if its pickle is whole. It needs closing even on failure. */
int torchsave_open(struct torchsave *save, struct packed bytes, bool salvage, struct error *err);
void torchsave_close(struct torchsave *save);

/* Looks through Parameter and through subclasses that keep their own data. `subclass` gets the state of one. */
struct value torchsave_unwrap(struct value value, struct value *subclass);
/* Whether it is a dense tensor with data, of a known dtype. */
bool torchsave_is_array(struct value value);
/* Fails if the value is no such tensor, or does not fit its storage. */
int torchsave_array(struct torchsave *save, struct value value, struct array *array, struct error *err);
/* The dtype that a global such as torch.float32 names. */
enum dtype torchsave_dtype(struct value global);

/* Pickles a C-order tensor whose bytes are the entry data/<key>. */
void torchsave_write_tensor(struct buffer *out, enum dtype dtype, const struct shape *shape, size_t key);

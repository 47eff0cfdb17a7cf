/* What torch.save writes, as a zip, in the legacy format or as a tar; a tar around one such file; TorchScript
 * archives; and bare pickles. Reads no tensor data. */
#pragma once

#include "codec/array.h"
#include "codec/pickle.h"
#include "codec/zip.h"

struct torchsave {
    struct packed packed; /* as it lies in its file */
    struct window window; /* its plain bytes, or those of the member of a tar that holds it */
    struct pickle *pickle;
    struct value root;
    const char *folder;   /* the zip's inner folder: the stem of the name that it was saved under; else NULL */
    struct error *damage; /* why only part of it is left, or NULL */

    struct zip zip;
    struct packed packed_pickle; /* NumPy arrays lie in the pickle itself. */
    struct window plain_pickle;  /* It is valid only if the pickle is not packed. */
    struct map legacy_storages, tar_tensors;
    struct map scripted; /* See torchscript.c. */
    uint64_t scripted_bytes;
    struct arena arena;
    bool big_endian;
};

/* With `salvage`, a file that has lost its end opens if its pickle is whole. It needs closing even on failure. */
int torchsave_open(struct torchsave *save, struct packed bytes, bool salvage, struct error *err);
void torchsave_close(struct torchsave *save);

/* Looks through Parameter and through the wrappers that hold a tensor's exact values in another tensor. If what
 * is left is of a subclass, `subclass` gets its state. */
struct value torchsave_unwrap(struct value value, struct value *subclass);
/* Whether it is a dense tensor with data, of a known dtype. */
bool torchsave_is_array(struct value value);
/* Also takes a NumPy array. Fails if the value is no such tensor, or does not fit its storage. */
int torchsave_array(struct torchsave *save, struct value value, struct array *array, struct error *err);
/* Returns false unless the value is a NumPy array that can be read in place. */
bool torchsave_ndarray(const struct torchsave *save, struct value value, struct array *array);
/* The dtype that a global such as torch.float32 names. */
enum dtype torchsave_dtype(struct value global);

/* Pickles a C-order tensor whose bytes are the entry data/<key>. */
void torchsave_write_tensor(struct buffer *out, enum dtype dtype, const struct shape *shape, size_t key);

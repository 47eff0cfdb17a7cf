/* Makes a virtual file that torch.load reads: the caller pickles the value, and the tensors follow as regions. */
#pragma once

#include "codec/pickle_write.h"
#include "export/vfile.h"

struct torch_writer {
    struct buffer pickle;
    VEC(struct torch_storage {
        struct region region;
        const char *name;
    }) storages;
    struct error failure; /* a number that could not be read */
};

void torch_writer_begin(struct torch_writer *writer);
/* The region's coordinates and the name must last until the end. */
void torch_writer_tensor(struct torch_writer *writer, const struct region *region, const char *name);
/* A 0-dim region as a Python int or float. */
void torch_writer_number(struct torch_writer *writer, const struct region *region, const char *name);
/* A group's options as pairs of an open dict, but for `params`, which the caller adds. */
void torch_writer_options(struct torch_writer *writer, const json_t *group);
/* Appends the whole zip to the file, and frees the writer. */
void torch_writer_end(struct torch_writer *writer, struct vfile *file);

/* Torch keeps its options' sequences as tuples, and lists of parameters as lists. */
bool option_is_tuple(const char *name);

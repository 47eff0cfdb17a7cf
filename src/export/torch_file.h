/* Makes a virtual file that torch.load reads: the caller pickles the value, and the tensors follow as regions. */
#pragma once

#include "codec/pickle_write.h"
#include "export/vfile.h"
#include "model/model.h"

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
/* A value that has no obstacle for the unpickler, with the model's entries in place of its references. */
void torch_writer_value(struct torch_writer *writer, const struct model *model, struct value value,
                        enum unpickler unpickler);
/* Appends the whole zip to the file, and frees the writer. */
void torch_writer_end(struct torch_writer *writer, struct vfile *file);

/* The entry that a reference stands for. A plain value is found even if a view has dropped it from extra/, since it is
 * part of the state dict that refers to it. NULL for a tensor that is not there. */
const struct entry *referent_of(const struct model *model, const char *root_path);

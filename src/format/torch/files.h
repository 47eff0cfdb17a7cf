/* The formats that are plain torch.save or safetensors files, for those that build on them. */
#pragma once

#include "format/torch/loader.h"

/* Takes a file, and adds a unit for it alone. Returns NULL for a spare copy. */
struct unit *files_add_single(struct scan *scan, const char *name);
/* Reads a unit of one file, or of numbered files that each hold some of the keys. */
int files_read(struct saved *saved, const struct unit *unit, struct error *err);
/* The numbering of the files whose names differ from this one only in that number. */
struct numbering files_numbering(struct arena *arena, const char *name, struct name_number number);

/* An index.json and the files that it names: {"metadata": {...}, "weight_map": {key: file}}. */
#pragma once

#include "format/torch/loader.h"

bool weight_map_is_named(const char *name);
/* Takes the file, and adds the unit of an index. */
void weight_map_add(struct scan *scan, const char *name);
/* Parses the unit's index. If that fails, it notes the loss and returns NULL, and the files that the index would have
 * named are read as units of their own. pickle_free frees the result. */
struct pickle *weight_map_open(struct saved *saved, const struct unit *unit);
/* Reads the files that the index names, and notes each key that is not where the index puts it. */
int weight_map_read(struct loader *loader, const struct pickle *index, struct error *err);

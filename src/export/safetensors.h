/* The tensors of one or more safetensors files. This header is private to src/export. */
#pragma once

#include "export/exporter.h"

struct image {
    VEC(struct image_tensor {
        const char *key;
        const struct entry *entry;
    }) tensors;
    struct map keys;
    json_t *metadata;
};

/* The image lives as long as the export. One of weights keeps the `__metadata__` that they were saved with. */
struct image *image_new(struct export *export, bool of_weights) NEVER_NULL;
/* Carries the entry under this key, or says why it is left out. */
void image_add(struct export *export, struct image *image, const char *key, const struct entry *entry);
/* Adds a file with `count` of the image's tensors, from number `first` on. */
struct export_file *image_add_file(struct export *export, const struct image *image, const char *name, size_t first,
                                   size_t count);

/* OCDBT, TensorStore's key-value store. A manifest names the root of a B-tree. Short values lie in its leaves, which
 * are usually compressed; the others are ranges of data files, and have no checksum. */
#pragma once

#include "format/orbax/blob.h"
#include "format/saved.h"

#define OCDBT_MANIFEST "manifest.ocdbt"

struct ocdbt {
    struct map values;  /* of struct blob, by their keys */
    bool is_incomplete; /* A node is lost, so that an absent key may have been saved. */
    int processes;      /* past the highest whose file a key leads to */
    struct arena arena;
};

/* Reads all the keys of the newest version. Damage goes to saved_note_loss, and only a limit makes this fail. The store
 * needs freeing either way. */
int ocdbt_read(struct ocdbt *store, struct saved *saved, const char *folder, struct error *err);
void ocdbt_free(struct ocdbt *store);

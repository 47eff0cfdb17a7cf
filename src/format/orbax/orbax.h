/* Shared by the files of the Orbax reader.
 *
 * Orbax calls each thing that one save holds an item. Since ckptfs has that word for something else, a folder with a
 * tree of arrays is a pytree here. The checkpoint is one pytree, or has a sub-folder for each thing. The reader first
 * builds the items as they were saved, outside any part, and names.c then sorts them into a part. */
#pragma once

#include "format/orbax/files.h"
#include "format/orbax/ocdbt.h"
#include "format/unit.h"

struct pytree {
    struct saved *saved;
    const char *folder;
    struct item *root;
    struct ocdbt *ocdbt; /* NULL if each key is a file */
    bool may_omit_fill;  /* A chunk that holds only the fill value may have been left out. */
    size_t *absent;      /* counts the chunks that the whole checkpoint lacks */
};

/* find.c */
bool orbax_has_pytree(const struct listing *listing, struct fileset *files);
/* Whether nothing shows that the save is still under way, or was interrupted. */
bool orbax_is_committed(struct fileset *files, const struct unit *unit);

/* orbax.c */
int orbax_read(struct saved *saved, const struct unit *unit, struct error *err);
/* NULL on failure. */
struct pickle *orbax_parse_json(struct file *file, struct error *err);

/* arrays.c: gives the item the tensor of this name, or marks it as lost. Only a limit makes it fail. */
int pytree_read_array(struct pytree *pytree, const char *name, struct item *item, struct error *err);

/* aggregate.c: adds what the msgpack file of older releases holds. If `has_whole_tree`, the arrays that it only names
 * are read too. */
int pytree_read_aggregate(struct pytree *pytree, bool has_whole_tree, struct error *err);

/* names.c: adds the unit's part, with the model and the optimizer declared. */
void orbax_name_leaves(struct saved *saved, const struct unit *unit, struct item *top);

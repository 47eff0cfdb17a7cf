/* The tables of the index, and what its files share. This header is private to src/index.
 *
 * Every part of the index is under a checksum, since SQLite would not notice a flipped digit, and a wrong offset is a
 * wrong byte. What has passed its checksum is trusted. */
#pragma once

#include "index/index.h"
#include "index/records.h"

/* Raise it whenever a reader or the naming would find something else in the same files. */
#define INDEX_VERSION 10

struct index {
    struct piece_loader loader; /* This comes first, so that a tensor leads to its index. */
    struct location location;
    char *path;
    struct place place;
    const struct naming_options *given;
    struct naming_options options; /* Those that were given, completed from the files beside the checkpoint. */
    const char *trouble;

    struct fileset files;
    struct problems problems;
    char *texts;
    struct pickle *values;
    VEC(struct stored_tensor) tensors;
    struct param_details *details;
    struct model_parts parts;
    const struct model *model;

    struct lock lock; /* Guards the database, the unpacking of the keys, and the arena once the index is open. */
    struct database db;
    bool is_held; /* The last digest could not be stored. */
    uint64_t seal;
    struct arena arena;

    struct packed_section packed_keys, packed_key_values;
    atomic_bool has_keys; /* The next two have been unpacked. */
    flat_keys keys;
    struct pickle *key_values;
};

/* tables.c */
void tables_create(struct database *db);
/* Lists the tensors for SQL, which comes last. `ids` has the id of each entry's tensor. It then commits and seals. */
void tables_finish(struct database *db, const struct model_parts *parts, const int64_t *ids);
/* The checksum that was recorded if it holds, which shows that the index is whole and of this version; else 0. It
 * covers all but the pieces, the digests and the memos, and is the same for every index of the same files. */
uint64_t tables_seal(struct database *db);

/* build.c: reads the checkpoint, and fills an empty database. `*durable` is false if a passing I/O error shaped the
 * result. Returns INDEX_UNWRITABLE if the database, not the checkpoint, is at fault. */
enum { INDEX_UNWRITABLE = -2 };
int index_build(struct database *db, const struct location *location, const struct naming_options *options,
                bool *durable, struct error *err);

/* load.c */
/* Returns whether the files are all as the index has them. One that is not gets a fault. */
bool index_load_files(struct index *index);
int index_load_model(struct index *index, struct error *err);
void index_unload_model(struct index *index);
/* The id of a tensor that has an index's loader. */
int64_t index_tensor_id(const struct tensor *tensor);
/* cache.c: what every stored tensor's loader calls. */
int index_load_pieces(struct tensor *tensor, struct error *err);
/* build.c: the checksum of a tensor's row in the table `pieces`. */
uint64_t pieces_checksum(const char *text, int64_t count);

/* The tables of the index, and what its files share. This header is private to src/index.
 *
 * Every part of the index is under a checksum, since SQLite would not notice a flipped digit, and a wrong offset is a
 * wrong byte. What has passed its checksum is trusted. */
#pragma once

#include "base/database.h"
#include "index/index.h"

/* Raise it whenever a reader or the naming would find something else in the same files. */
#define INDEX_VERSION 8

/* A tensor whose pieces are loaded on demand. */
struct stored_tensor {
    struct tensor tensor; /* This comes first, so that a pointer to it leads to the rest. */
    int64_t id, shards;
    uint64_t checksum; /* of the text of its pieces */
};

struct index {
    struct location location;
    char *path;
    struct place place;
    const struct naming_options *given;
    struct naming_options options; /* Those that were given, completed from the files beside the checkpoint. */
    const char *trouble;

    struct fileset files;
    struct problems problems;
    struct pickle *values;
    VEC(struct stored_tensor *) tensors;
    struct model_parts parts;
    const struct model *model;

    struct lock lock; /* Guards the database, and the arena once the index is open. */
    struct database db;
    bool is_held; /* The last digest could not be stored. */
    uint64_t seal;
    struct arena arena;
};

/* Each of these tables has a row for each struct of one type, and a column for each field that is kept. */
enum table_name { TABLE_PROVENANCE, TABLE_OPTIMIZERS, TABLE_KEYS, TABLE_GROUPS, TABLE_PARAMS, TABLE_ENTRIES };

/* tables.c */
void tables_create(struct database *db);
/* `tensor_id` is what a column that holds a tensor gets. */
void tables_write(struct database *db, enum table_name table, const void *record, int64_t tensor_id);
sqlite3_stmt *tables_select(struct database *db, enum table_name table);
/* Fills in the kept fields of a record from a row. The index's files, values and tensors must have been loaded. */
void tables_read(struct index *index, enum table_name table, sqlite3_stmt *row, void *record);
/* The checksum of all but the pieces and the digests. It is never 0. */
uint64_t tables_checksum(struct database *db);
/* That checksum if it is the one that was recorded, which shows that the index is whole and of this version; else 0. */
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
/* cache.c: the `load` of every stored tensor. */
int index_load_pieces(void *context, struct tensor *tensor, struct error *err);

/* The index: what reading a checkpoint found, in SQLite. It is a cache. Every part of it is under a checksum, since
 * SQLite would not notice a flipped digit, and a wrong offset is a wrong byte. */
#pragma once

#include "base/database.h"
#include "catalog/naming.h"
#include "format/format.h"

/* Raise it whenever a reader or the naming would find something else in the same files. */
#define INDEX_VERSION 3

/* Reads the checkpoint, and fills an empty database. `*durable` is false if a passing I/O error shaped the result.
 * Returns INDEX_UNWRITABLE if the database, not the checkpoint, is at fault. */
enum { INDEX_UNWRITABLE = -2 };
int index_build(struct database *db, const struct location *location, const struct naming_options *options,
                bool *durable, struct error *err);

/* The checksum of all but the pieces and digests; 0 unless it is whole and of this version. */
uint64_t index_seal(struct database *db);

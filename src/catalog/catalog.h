/* A checkpoint as it was saved, under its proper names. It is loaded from the index, which is built first if it is
 * absent, stale, corrupt or of another version. A tensor's pieces are loaded when they are first needed.
 * Once open, a catalog is safe from any thread. */
#pragma once

#include "base/database.h"
#include "base/lock.h"
#include "catalog/place.h"
#include "format/format.h"
#include "tensor/digest.h"

struct catalog {
    struct location location;
    char *path;
    struct place place;
    const char *index_trouble; /* why the index is in memory alone, or NULL */

    entries entries; /* weights are in the model's order, where that was saved */
    struct map by_path;
    json_t *facts; /* see naming.h */
    VEC(struct dcp_key) dcp_keys;
    struct problems problems;
    struct fileset files;
    int64_t saved_ns; /* the newest file's time */

    const struct naming_options *options;
    struct lock lock; /* the database, and the arena once the catalog is open */
    struct database db;
    uint64_t seal;
    VEC(struct stored_tensor *) tensors;
    struct arena arena;
};

/* Takes over the location. The options must outlive the catalog. NULL on failure. */
struct catalog *catalog_open(struct location *location, const char *state, const struct naming_options *options,
                             struct error *err);
void catalog_free(struct catalog *catalog);

const struct entry *catalog_find(const struct catalog *catalog, const char *path);
bool catalog_fact(const struct catalog *catalog, const char *name);
/* Whether the files are still those that were indexed. */
bool catalog_is_current(const struct catalog *catalog);

/* The digest of a stored tensor, if it is in the index. */
bool catalog_get_digest(struct catalog *catalog, int64_t stored_id, char digest[DIGEST_SIZE]);
void catalog_put_digest(struct catalog *catalog, int64_t stored_id, const char *digest);
/* The files that a fingerprint should cover. The names are borrowed. */
void catalog_vital_files(const struct catalog *catalog, strings *names);
/* See digest_fingerprint; the index remembers it. */
int catalog_fingerprint(struct catalog *catalog, const strings *names, char digest[DIGEST_SIZE], struct error *err);

/* The index is what reading a checkpoint found, kept in SQLite. It is a cache: opening builds it first if it is absent,
 * stale, corrupt or of another version, and then always loads the model from it. A tensor's pieces are loaded when they
 * are first needed. An open index is safe from any thread. */
#pragma once

#include "format/format.h"
#include "index/place.h"
#include "model/model.h"
#include "tensor/digest.h"

struct index;

/* Takes over the location. The options must outlive the index. NULL on failure. */
struct index *index_open(struct location *location, const char *state, const struct naming_options *options,
                         struct error *err);
/* From now on, the memory that a build has freed stays with the process, which will use it for pieces. That suits a
 * command, and not a daemon or a training job. Call it before there are threads. */
void index_keep_memory(void);
/* Every model that was made from this index must have been dropped. */
void index_free(struct index *index);

/* The checkpoint as it was saved. */
const struct model *index_model(const struct index *index);
const struct location *index_location(const struct index *index);
const struct place *index_place(const struct index *index);
/* Why the index is kept in memory only, or NULL. */
const char *index_trouble(const struct index *index);
/* Whether the files are still those that were indexed. */
bool index_is_current(const struct index *index);

/* The digest of an entry's bytes. The index remembers those of saved tensors. `done` is as for digest_region(). */
int index_digest(struct index *index, const struct entry *entry, char digest[DIGEST_SIZE], _Atomic uint64_t *done,
                 struct error *err);
/* Appends the names of the files that a fingerprint should cover. The names are borrowed. */
void index_fingerprinted_files(const struct index *index, strings *names);
/* See digest_fingerprint(). The index remembers it. */
int index_fingerprint(struct index *index, const strings *names, char digest[DIGEST_SIZE], struct error *err);

/* Something that was worked out from tensors, kept under a key that covers all that it depends on. */
struct memo {
    uint64_t key; /* A memo whose key is 0 is neither recalled nor remembered. */
    void *bytes;
    size_t size;
    bool is_known;
};

/* The index that holds a tensor as it was saved. It is NULL for any other tensor, and for a damaged one. */
struct index *index_of_tensor(const struct tensor *tensor);
/* A key for one of the index's tensors, or with NULL for the checkpoint. It changes whenever any of the files does. */
uint64_t index_key(const struct index *index, const struct tensor *tensor);
/* Fills in the memos that the index has, and marks them as known. */
void index_recall(struct index *index, struct memo *memos, size_t count);
/* Keeps those that are not marked as known, unless the index cannot be written just now. */
void index_remember(struct index *index, struct memo *memos, size_t count);

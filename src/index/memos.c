/* What was worked out from a checkpoint's tensors, which the index remembers so that they need not be read again. */
#include <xxhash.h>

#include "index/tables.h"

struct index *index_of_tensor(const struct tensor *tensor)
{
    return tensor->loader && !tensor->damaged ? (struct index *)tensor->loader : NULL;
}

uint64_t index_key(const struct index *index, const struct tensor *tensor)
{
    int64_t id = tensor ? index_tensor_id(tensor) : 0;
    return XXH3_64bits_withSeed(&id, sizeof id, XXH3_64bits_withSeed(index->path, strlen(index->path), index->seal));
}

static int64_t checksum_of(uint64_t key, const void *bytes, size_t size)
{
    return (int64_t)XXH3_64bits_withSeed(bytes, size, key);
}

static void recall(struct database *db, struct memo *memo)
{
    sqlite3_stmt *rows = database_query(db, "SELECT bytes, checksum FROM memos WHERE id = ?", "i", (int64_t)memo->key);
    const void *bytes = database_next(db, rows) ? sqlite3_column_blob(rows, 0) : NULL;
    memo->is_known = bytes && (size_t)sqlite3_column_bytes(rows, 0) == memo->size &&
                     column_int(rows, 1) == checksum_of(memo->key, bytes, memo->size);
    if (memo->is_known)
        memcpy(memo->bytes, bytes, memo->size);
    sqlite3_reset(rows);
}

static void roll_back(void *db)
{
    database_rollback(db);
}

/* One transaction serves all of them. An index that is read-only, or that a paused SQL query holds, does without. */
static void for_each_memo(struct index *index, struct memo *memos, size_t count,
                          void (*act)(struct database *db, struct memo *memo))
{
    enum { PATIENCE_MS = 200 };
    struct database *db = &index->db;
    lock_take(&index->lock);
    int usual_ms = db->patience_ms;
    db->patience_ms = PATIENCE_MS;
    unwind_push(roll_back, db);
    database_script(db, "BEGIN");
    for (size_t i = 0; i < count; i++)
        if (memos[i].key && !memos[i].is_known)
            act(db, &memos[i]);
    database_script(db, "COMMIT");
    unwind_pop(roll_back, db);
    database_rollback(db);
    db->patience_ms = usual_ms;
    lock_release(&index->lock);
}

void index_recall(struct index *index, struct memo *memos, size_t count)
{
    for_each_memo(index, memos, count, recall);
}

static void remember(struct database *db, struct memo *memo)
{
    database_run(db, "INSERT OR REPLACE INTO memos VALUES(?,?,?)", "ibi", (int64_t)memo->key, memo->bytes, memo->size,
                 checksum_of(memo->key, memo->bytes, memo->size));
}

void index_remember(struct index *index, struct memo *memos, size_t count)
{
    for_each_memo(index, memos, count, remember);
}

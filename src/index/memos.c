/* What was worked out from a checkpoint's tensors, which the index remembers so that they need not be read again. */
#include <xxhash.h>

#include "base/checked.h"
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

typedef VEC(struct memo *) memo_list;

static int compare_keys(const void *a, const void *b)
{
    return compare_i64((int64_t)(*(struct memo *const *)a)->key, (int64_t)(*(struct memo *const *)b)->key);
}

/* Moves to the first row whose id is at least `key`, and returns NULL if there is none. Most rows are usually wanted,
 * and a step to the next one costs far less than a search. */
static sqlite3_stmt *advance(struct database *db, sqlite3_stmt *rows, int64_t key)
{
    enum { MOST_STEPS = 4 };
    for (int steps = 0; rows && column_int(rows, 0) < key && steps < MOST_STEPS; steps++)
        if (!database_next(db, rows))
            return NULL;
    if (rows && column_int(rows, 0) >= key)
        return rows;
    sqlite3_reset(rows);
    rows = database_query(db, "SELECT id, bytes, checksum FROM memos WHERE id >= ? ORDER BY id", "i", key);
    return database_next(db, rows) ? rows : NULL;
}

static void recall(struct database *db, const memo_list *list)
{
    sqlite3_stmt *rows = NULL;
    vec_each (each, list) {
        struct memo *memo = *each;
        if (!(rows = advance(db, rows, (int64_t)memo->key)))
            break;
        const void *bytes = column_int(rows, 0) == (int64_t)memo->key ? sqlite3_column_blob(rows, 1) : NULL;
        memo->is_known = bytes && (size_t)sqlite3_column_bytes(rows, 1) == memo->size &&
                         column_int(rows, 2) == checksum_of(memo->key, bytes, memo->size);
        if (memo->is_known)
            memcpy(memo->bytes, bytes, memo->size);
    }
    sqlite3_reset(rows);
}

static void roll_back(void *db)
{
    database_rollback(db);
}

/* Acts on the unknown memos, in the order of their rows and in one transaction. An index that is read-only, or that a
 * paused SQL query holds, does without. */
static void with_unknown(struct index *index, struct memo *memos, size_t count,
                         void (*act)(struct database *db, const memo_list *list))
{
    enum { PATIENCE_MS = 200 };
    struct database *db = &index->db;
    memo_list unknown = {0};
    for (size_t i = 0; i < count; i++)
        if (memos[i].key && !memos[i].is_known)
            vec_push(&unknown, &memos[i]);
    vec_sort(&unknown, compare_keys);
    lock_take(&index->lock);
    int usual_ms = db->patience_ms;
    db->patience_ms = PATIENCE_MS;
    unwind_push(roll_back, db);
    database_script(db, "BEGIN");
    act(db, &unknown);
    database_script(db, "COMMIT");
    unwind_pop(roll_back, db);
    database_rollback(db);
    db->patience_ms = usual_ms;
    lock_release(&index->lock);
    vec_free(&unknown);
}

void index_recall(struct index *index, struct memo *memos, size_t count)
{
    with_unknown(index, memos, count, recall);
}

static void remember(struct database *db, const memo_list *list)
{
    vec_each (each, list) {
        const struct memo *memo = *each;
        database_run(db, "INSERT OR REPLACE INTO memos VALUES(?,?,?)", "ibi", (int64_t)memo->key, memo->bytes,
                     memo->size, checksum_of(memo->key, memo->bytes, memo->size));
    }
}

void index_remember(struct index *index, struct memo *memos, size_t count)
{
    with_unknown(index, memos, count, remember);
}

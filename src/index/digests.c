/* The digests of tensors and the fingerprints of files, which the index remembers once they have been computed. */
#include <stdio.h>
#include <xxhash.h>

#include "index/tables.h"

static int64_t digest_checksum(int64_t stored_id, const char *digest)
{
    return (int64_t)XXH3_64bits_withSeed(digest, strlen(digest), (uint64_t)stored_id);
}

static bool recall(struct index *index, int64_t stored_id, char digest[DIGEST_SIZE])
{
    struct error ignored;
    lock_take(&index->lock);
    sqlite3_stmt *rows =
        database_query(&index->db, "SELECT xxh128, checksum FROM digests WHERE id = ?", "i", stored_id);
    const char *text = database_next(&index->db, rows) ? column_text(rows, 0) : NULL;
    bool found = text && column_int(rows, 1) == digest_checksum(stored_id, text);
    if (found)
        snprintf(digest, DIGEST_SIZE, "%s", text);
    sqlite3_reset(rows);
    database_check(&index->db, &ignored);
    lock_release(&index->lock);
    return found;
}

/* An index that is read-only, or that a paused SQL query holds, just does not remember. Only the first digest that
 * finds it held waits at all. */
static void remember(struct index *index, int64_t stored_id, const char *digest)
{
    enum { PATIENCE_MS = 200 };
    struct database *db = &index->db;
    struct error ignored;
    lock_take(&index->lock);
    int usual_ms = db->patience_ms;
    db->patience_ms = index->is_held ? 0 : PATIENCE_MS;
    database_run(db, "INSERT OR REPLACE INTO digests VALUES(?,?,?)", "isi", stored_id, digest,
                 digest_checksum(stored_id, digest));
    index->is_held = database_check(db, &ignored) < 0;
    db->patience_ms = usual_ms;
    lock_release(&index->lock);
}

int index_digest(struct index *index, const struct entry *entry, char digest[DIGEST_SIZE], _Atomic uint64_t *done,
                 struct error *err)
{
    struct region whole = region_whole(entry->tensor);
    bool is_indexed = entry->tensor == entry->stored && entry->stored->loader;
    int64_t id = is_indexed ? index_tensor_id(entry->stored) : 0;
    if (id && !entry->stored->damaged && recall(index, id, digest)) {
        if (done)
            *done += region_bytes(&whole);
        return 0;
    }
    if (digest_region(&whole, digest, done, err) < 0)
        return fail_in(err, "%s", entry->path);
    if (id)
        remember(index, id, digest);
    return 0;
}

void index_fingerprinted_files(const struct index *index, strings *names)
{
    vec_each (file, &index->files.files)
        if ((*file)->vital)
            vec_push(names, (*file)->name);
}

int index_fingerprint(struct index *index, const strings *names, char digest[DIGEST_SIZE], struct error *err)
{
    uint64_t of_names = 0;
    bool watched = true; /* the index goes when one of them changes */
    vec_each (name, names) {
        of_names = XXH3_64bits_withSeed(*name, strlen(*name), of_names);
        watched &= map_get(&index->files.files_by_name, *name) != NULL;
    }
    int64_t id = -(int64_t)(of_names >> 1); /* those of tensors are positive */
    if (watched && recall(index, id, digest))
        return 0;
    if (digest_fingerprint(index->files.root, names, digest, err) < 0)
        return -1;
    vec_each (name, names) { /* a live mount must not take the fingerprint of a newer save for that of its own */
        struct file *file = map_get(&index->files.files_by_name, *name);
        if (file && file->stamp.size >= 0 && !file_is_unchanged(file))
            return fail(err, ESTALE, "%s/%s: has changed since it was opened; mount it again", index->files.root,
                        *name);
    }
    remember(index, id, digest);
    return 0;
}

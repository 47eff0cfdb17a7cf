#include "catalog/catalog.h"

#include <fcntl.h>
#include <malloc.h>
#include <stdio.h>
#include <sys/file.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/checked.h"
#include "base/threads.h"
#include "catalog/index.h"
#include "catalog/piece_text.h"
#include "store/disk.h"

struct stored_tensor {
    struct tensor tensor; /* first, so that the loader finds the rest */
    int64_t id, shards;
    uint64_t checksum;
};

static int build_in_memory(struct catalog *catalog, struct database *db, struct error *err)
{
    bool durable;
    if (database_open(db, ":memory:", SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE, err) < 0)
        return -1;
    return index_build(db, &catalog->location, catalog->options, &durable, err) < 0 ? -1 : 0;
}

static bool read_pieces(struct catalog *catalog, struct stored_tensor *stored)
{
    struct error ignored;
    sqlite3_stmt *rows = database_query(&catalog->db, "SELECT list FROM pieces WHERE id = ?", "i", stored->id);
    const char *text = database_next(&catalog->db, rows) ? column_text(rows, 0) : NULL;
    bool sound = text && XXH3_64bits(text, strlen(text)) == stored->checksum;
    if (sound)
        pieces_read(text, &stored->tensor, (size_t)stored->shards, &catalog->files, &catalog->arena);
    sqlite3_reset(rows);
    database_check(&catalog->db, &ignored);
    return sound;
}

static int load_pieces(void *context, struct tensor *tensor, struct error *err)
{
    struct catalog *catalog = context;
    struct stored_tensor *stored = (struct stored_tensor *)tensor;
    lock_take(&catalog->lock);
    bool sound = read_pieces(catalog, stored);
    if (!sound && catalog->place.index && !text_is(catalog->db.path, ":memory:")) { /* it has rotted: do without it */
        struct database fresh;
        unlink(catalog->place.index);
        if (build_in_memory(catalog, &fresh, err) == 0 && index_seal(&fresh) == catalog->seal) {
            struct database rotten = catalog->db;
            catalog->db = fresh;
            fresh = rotten;
            sound = read_pieces(catalog, stored);
        }
        database_close(&fresh);
    }
    lock_release(&catalog->lock);
    return sound ? 0
                 : fail(err, EIO, "%s: the index is corrupt and the checkpoint has changed; open it again",
                        catalog->path);
}

static int stat_one(void *context, size_t index, size_t worker, struct error *err)
{
    (void)worker;
    const struct fileset *files = context;
    const struct file *known = files->files.at[index];
    return known->adopted || file_is_as_stamped(known) ? 0 : fail(err, ESTALE, "%s has changed", known->name);
}

bool catalog_is_current(const struct catalog *catalog)
{
    struct fileset now;
    struct error ignored;
    bool current = true;
    fileset_init(&now, catalog->files.root);
    vec_each (listing, &catalog->files.listings)
        current = current && fileset_list(&now, (*listing)->folder)->digest == (*listing)->digest;
    fileset_free(&now);
    return current &&
           parallel_for(catalog->files.files.count, storage_width(), stat_one, (void *)&catalog->files, &ignored) == 0;
}

/* Returns whether all is as the index has it. A file that is not gets a fault. */
static bool load_files(struct catalog *catalog)
{
    struct database *db = &catalog->db;
    bool current = true;
    for (sqlite3_stmt *rows = database_query(db, "SELECT name, size, mtime_ns, ctime_ns, fault, vital FROM files", "");
         database_next(db, rows);) {
        struct file *file = fileset_add(&catalog->files, "", column_text(rows, 0));
        struct stamp stamp = {column_int(rows, 1), column_int(rows, 2), column_int(rows, 3)};
        if (memcmp(&stamp, &file->stamp, sizeof stamp) != 0) {
            current = false;
            file_condemn(file, "changed while the checkpoint was being opened; wait until the save has finished");
        }
        file->vital = column_int(rows, 5);
        if (column_text(rows, 4))
            file_condemn(file, "%s", column_text(rows, 4));
        catalog->saved_ns = max_i64(catalog->saved_ns, stamp.mtime_ns);
    }
    for (sqlite3_stmt *rows = database_query(db, "SELECT name, digest FROM folders", ""); database_next(db, rows);)
        current &= fileset_list(&catalog->files, column_text(rows, 0))->digest == (uint64_t)column_int(rows, 1);
    return current;
}

static void load_tensors(struct catalog *catalog)
{
    struct database *db = &catalog->db;
    for (sqlite3_stmt *rows = database_query(db, "SELECT id, dtype, shape, shards, damaged, checksum FROM stored", "");
         database_next(db, rows);) {
        struct stored_tensor *stored = arena_new(&catalog->arena, struct stored_tensor);
        *stored = (struct stored_tensor){
            .id = column_int(rows, 0), .shards = column_int(rows, 3), .checksum = (uint64_t)column_int(rows, 5)};
        struct shape shape = shape_parse(column_text(rows, 2));
        tensor_init(&stored->tensor, dtype_from_torch(column_text(rows, 1)), &shape);
        stored->tensor.damaged = column_int(rows, 4);
        stored->tensor.load = load_pieces;
        stored->tensor.load_context = catalog;
        vec_push(&catalog->tensors, stored);
    }
}

static const char *keep_text(struct catalog *catalog, sqlite3_stmt *rows, int column)
{
    return arena_strdup(&catalog->arena, column_text(rows, column));
}

static void load_entries(struct catalog *catalog)
{
    struct database *db = &catalog->db;
    for (sqlite3_stmt *rows = database_query(db, "SELECT * FROM entries", ""); database_next(db, rows);) {
        size_t id = (size_t)column_int(rows, 4);
        struct stored_tensor *stored = id && id <= catalog->tensors.count ? catalog->tensors.at[id - 1] : NULL;
        vec_push(&catalog->entries, (struct entry){.path = keep_text(catalog, rows, 0),
                                                   .role = (enum role)column_int(rows, 1),
                                                   .fqn = keep_text(catalog, rows, 2),
                                                   .state = keep_text(catalog, rows, 3),
                                                   .tensor = stored ? &stored->tensor : NULL,
                                                   .json = keep_text(catalog, rows, 5),
                                                   .named_by = (enum named_by)column_int(rows, 6),
                                                   .saved_key = keep_text(catalog, rows, 7),
                                                   .tied_to = keep_text(catalog, rows, 8),
                                                   .is_master = column_int(rows, 9),
                                                   .is_number = column_int(rows, 10),
                                                   .shards = stored ? stored->shards : 0,
                                                   .stored_id = (int64_t)id});
    }
    vec_each (entry, &catalog->entries)
        map_put(&catalog->by_path, entry->path, entry);
    for (sqlite3_stmt *rows = database_query(db, "SELECT * FROM dcp_keys", ""); database_next(db, rows);) {
        size_t file = (size_t)column_int(rows, 4);
        struct window window = {file < catalog->files.files.count ? catalog->files.files.at[file] : NULL,
                                (uint64_t)column_int(rows, 5), (uint64_t)column_int(rows, 6)};
        vec_push(&catalog->dcp_keys, (struct dcp_key){keep_text(catalog, rows, 0),
                                                      keep_text(catalog, rows, 1),
                                                      keep_text(catalog, rows, 2),
                                                      NULL,
                                                      keep_text(catalog, rows, 3),
                                                      {window, (enum packing)column_int(rows, 7), MAX_UNPACKED_OTHER}});
    }
    for (sqlite3_stmt *rows = database_query(db, "SELECT * FROM problems", ""); database_next(db, rows);)
        problems_add_about(&catalog->problems,
                           (struct problem){.severity = (enum severity)column_int(rows, 0),
                                            .kind = (enum problem_kind)column_int(rows, 1),
                                            .path = column_text(rows, 2),
                                            .file = column_text(rows, 3)},
                           "%s", column_text(rows, 4));
    for (sqlite3_stmt *rows = database_query(db, "SELECT json FROM facts", ""); database_next(db, rows);)
        catalog->facts = json_from_text(column_text(rows, 0));
}

static bool open_existing(struct catalog *catalog)
{
    struct error ignored;
    if (database_open(&catalog->db, catalog->place.index, SQLITE_OPEN_READWRITE, &ignored) == 0)
        database_script(&catalog->db,
                        "PRAGMA trusted_schema = OFF; PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY");
    catalog->seal = index_seal(&catalog->db);
    if (catalog->seal && load_files(catalog))
        return true;
    database_close(&catalog->db);
    fileset_free(&catalog->files);
    fileset_init(&catalog->files, catalog->location.root);
    catalog->saved_ns = 0;
    return false;
}

/* Builds beside the old index and renames, so that readers never see half of one. */
static int build_on_disk(struct catalog *catalog, struct error *err)
{
    struct database db;
    bool durable = false;
    char *fresh = xformat("%s.new", catalog->place.index);
    unlink(fresh);
    int rc = database_open(&db, fresh, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE, err) < 0
                 ? INDEX_UNWRITABLE
                 : index_build(&db, &catalog->location, catalog->options, &durable, err);
    database_close(&db);
    if (rc == 0 && (!durable || rename(fresh, catalog->place.index) < 0)) {
        error_set(err, EIO, "%s", durable ? strerror(errno) : "a file of the checkpoint could not be read");
        rc = INDEX_UNWRITABLE;
    }
    unlink(fresh);
    free(fresh);
    return rc;
}

/* One process builds; any other waits, and then finds the index there. */
static int open_or_build(struct catalog *catalog, struct error *err)
{
    if (!catalog->place.index) {
        error_set(err, ENOENT, "there is no home folder");
        return INDEX_UNWRITABLE;
    }
    if (open_existing(catalog))
        return 0;
    char *folder = path_parent(catalog->place.index), *lock_path = xformat("%s/index.lock", folder);
    int lock = -1, rc = disk_make_folders(folder, 0700, err) < 0 ? INDEX_UNWRITABLE : 0;
    if (rc == 0 && ((lock = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0600)) < 0 || flock(lock, LOCK_EX) < 0)) {
        error_set_errno(err, "%s", lock_path);
        rc = INDEX_UNWRITABLE;
    }
    if (rc == 0 && !open_existing(catalog) && (rc = build_on_disk(catalog, err)) == 0 && !open_existing(catalog)) {
        error_set(err, ESTALE, "the checkpoint is being written to");
        rc = INDEX_UNWRITABLE;
    }
    if (lock >= 0)
        close(lock);
    if (rc == -1 && access(catalog->place.index, F_OK) < 0 && unlink(lock_path) == 0)
        rmdir(folder); /* leave nothing behind for what was no checkpoint */
    free(lock_path);
    free(folder);
    return rc;
}

struct catalog *catalog_open(struct location *location, const char *state, const struct naming_options *options,
                             struct error *err)
{
    struct catalog *catalog = xcalloc(1, sizeof *catalog);
    catalog->location = *location;
    *location = (struct location){0};
    catalog->path = location_path(&catalog->location);
    catalog->options = options;
    place_find(&catalog->place, state, catalog->path, options);
    problems_init(&catalog->problems);
    fileset_init(&catalog->files, catalog->location.root);
    lock_init(&catalog->lock, LOCK_INDEX);

    int rc = open_or_build(catalog, err);
    if (rc == INDEX_UNWRITABLE) {
        catalog->index_trouble = arena_strdup(&catalog->arena, err->text);
        rc = build_in_memory(catalog, &catalog->db, err);
        if (rc == 0)
            load_files(catalog);
    }
    if (rc == 0) {
        load_tensors(catalog);
        load_entries(catalog);
        rc = database_check(&catalog->db, err);
    }
    malloc_trim(0); /* a build's memory would otherwise stay with the daemon */
    if (rc < 0)
        catalog_free(catalog);
    return rc < 0 ? NULL : catalog;
}

void catalog_free(struct catalog *catalog)
{
    if (!catalog)
        return;
    vec_each (stored, &catalog->tensors)
        tensor_release(&(*stored)->tensor);
    vec_free(&catalog->tensors);
    vec_free(&catalog->entries);
    vec_free(&catalog->dcp_keys);
    map_free(&catalog->by_path);
    json_decref(catalog->facts);
    database_close(&catalog->db);
    problems_free(&catalog->problems);
    fileset_free(&catalog->files);
    place_free(&catalog->place);
    location_free(&catalog->location);
    lock_destroy(&catalog->lock);
    arena_free(&catalog->arena);
    free(catalog->path);
    free(catalog);
}

const struct entry *catalog_find(const struct catalog *catalog, const char *path)
{
    return map_get(&catalog->by_path, path);
}

bool catalog_fact(const struct catalog *catalog, const char *name)
{
    return json_is_true(json_object_get(catalog->facts, name));
}

static int64_t digest_checksum(int64_t stored_id, const char *digest)
{
    return (int64_t)XXH3_64bits_withSeed(digest, strlen(digest), (uint64_t)stored_id);
}

bool catalog_get_digest(struct catalog *catalog, int64_t stored_id, char digest[DIGEST_SIZE])
{
    struct error ignored;
    lock_take(&catalog->lock);
    sqlite3_stmt *rows =
        database_query(&catalog->db, "SELECT xxh128, checksum FROM digests WHERE id = ?", "i", stored_id);
    const char *text = database_next(&catalog->db, rows) ? column_text(rows, 0) : NULL;
    bool found = text && column_int(rows, 1) == digest_checksum(stored_id, text);
    if (found)
        snprintf(digest, DIGEST_SIZE, "%s", text);
    sqlite3_reset(rows);
    database_check(&catalog->db, &ignored);
    lock_release(&catalog->lock);
    return found;
}

void catalog_put_digest(struct catalog *catalog, int64_t stored_id, const char *digest)
{
    struct error ignored; /* a read-only index just does not remember */
    lock_take(&catalog->lock);
    database_run(&catalog->db, "INSERT OR REPLACE INTO digests VALUES(?,?,?)", "isi", stored_id, digest,
                 digest_checksum(stored_id, digest));
    database_check(&catalog->db, &ignored);
    lock_release(&catalog->lock);
}

void catalog_vital_files(const struct catalog *catalog, strings *names)
{
    vec_each (file, &catalog->files.files)
        if ((*file)->vital)
            vec_push(names, (*file)->name);
}

int catalog_fingerprint(struct catalog *catalog, const strings *names, char digest[DIGEST_SIZE], struct error *err)
{
    uint64_t of_names = 0;
    bool watched = true; /* the index goes when one of them changes */
    vec_each (name, names) {
        of_names = XXH3_64bits_withSeed(*name, strlen(*name), of_names);
        watched &= map_get(&catalog->files.files_by_name, *name) != NULL;
    }
    int64_t id = -(int64_t)(of_names >> 1); /* those of tensors are positive */
    if (watched && catalog_get_digest(catalog, id, digest))
        return 0;
    if (digest_fingerprint(catalog->files.root, names, digest, err) < 0)
        return -1;
    vec_each (name, names) { /* a live mount must not take the fingerprint of a newer save for that of its own */
        struct file *file = map_get(&catalog->files.files_by_name, *name);
        if (file && file->stamp.size >= 0 && !file_is_unchanged(file))
            return fail(err, ESTALE, "%s/%s: has changed since it was opened; mount it again", catalog->files.root,
                        *name);
    }
    catalog_put_digest(catalog, id, digest);
    return 0;
}

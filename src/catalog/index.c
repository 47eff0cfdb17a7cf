#include "catalog/index.h"

#include <xxhash.h>

#include "base/checked.h"
#include "catalog/piece_text.h"
#include "codec/pickle_json.h"

/* `tensors` and `shards` are the interface; the tables may change. */
static const char SCHEMA[] =
    "PRAGMA page_size = 16384; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; BEGIN;"
    "CREATE TABLE facts(json TEXT);"
    "CREATE TABLE files(id INTEGER PRIMARY KEY, name TEXT, size INT, mtime_ns INT, ctime_ns INT, fault TEXT,"
    "  vital INT);"
    "CREATE TABLE folders(name TEXT, digest INT);"
    "CREATE TABLE stored(id INTEGER PRIMARY KEY, dtype TEXT, shape TEXT, bytes INT, shards INT, damaged INT, checksum "
    "INT);"
    "CREATE TABLE pieces(id INTEGER PRIMARY KEY, list TEXT);"
    "CREATE TABLE entries(path TEXT, role INT, fqn TEXT, state TEXT, stored INT, json TEXT, named_by INT, saved_key "
    "TEXT,"
    "  tied_to TEXT, is_master INT, is_number INT);"
    "CREATE TABLE dcp_keys(folder TEXT, key TEXT, steps TEXT, path TEXT, file INT, offset INT, length INT, packing "
    "INT);"
    "CREATE TABLE problems(severity INT, kind INT, path TEXT, file TEXT, text TEXT);"
    "CREATE TABLE seal(checksum INT);"
    "CREATE TABLE digests(id INTEGER PRIMARY KEY, xxh128 TEXT, checksum INT);"
    "CREATE VIEW tensors AS SELECT path, dtype, shape, bytes, shards,"
    "  CASE WHEN damaged THEN 'damaged' ELSE 'saved' END AS origin,"
    "  CASE named_by WHEN 0 THEN 'saved' WHEN 1 THEN 'user' WHEN 2 THEN 'order' ELSE 'none' END AS named_by,"
    "  saved_key, CASE WHEN role < 2 THEN fqn END AS fqn, state, xxh128"
    "  FROM entries JOIN stored ON stored.id = entries.stored LEFT JOIN digests ON digests.id = stored.id;"
    "CREATE VIEW shards AS SELECT entries.path AS path, json_extract(p.value, '$[1]') AS rank, files.name AS file,"
    "  json_extract(p.value, '$[2]') AS offsets, json_extract(p.value, '$[3]') AS sizes,"
    "  CASE WHEN json_extract(p.value, '$[8]') >= 0 THEN json_extract(p.value, '$[7]') END AS flat_start,"
    "  nullif(json_extract(p.value, '$[8]'), -1) AS flat_count, coalesce(json_extract(p.value, '$[9]'), 0) AS replica"
    "  FROM entries JOIN pieces ON pieces.id = entries.stored JOIN json_each(pieces.list) AS p"
    "  LEFT JOIN files ON files.id = json_extract(p.value, '$[0]');";

static const char *const SEALED[] = {
    "SELECT * FROM facts",   "SELECT * FROM files",    "SELECT * FROM folders",  "SELECT * FROM stored",
    "SELECT * FROM entries", "SELECT * FROM dcp_keys", "SELECT * FROM problems",
};

static uint64_t checksum_tables(struct database *db)
{
    uint64_t sum =
        XXH3_64bits_withSeed(CKPTFS_VERSION, sizeof CKPTFS_VERSION, XXH3_64bits(SCHEMA, sizeof SCHEMA) + INDEX_VERSION);
    for (size_t i = 0; i < COUNT_OF(SEALED); i++) {
        sqlite3_stmt *rows = database_query(db, SEALED[i], "");
        while (database_next(db, rows)) {
            for (int column = 0; column < sqlite3_column_count(rows); column++) {
                int type = sqlite3_column_type(rows, column);
                int64_t number = type == SQLITE_INTEGER ? column_int(rows, column) : 0;
                const void *bytes = type == SQLITE_TEXT ? (const void *)column_text(rows, column) : &number;
                sum = XXH3_64bits_withSeed(
                    bytes, type == SQLITE_TEXT ? (size_t)sqlite3_column_bytes(rows, column) : sizeof number,
                    sum + (uint64_t)type);
            }
        }
    }
    return sum | 1;
}

uint64_t index_seal(struct database *db)
{
    struct error ignored;
    uint64_t sum = checksum_tables(db), recorded = (uint64_t)database_number(db, "SELECT checksum FROM seal");
    return database_check(db, &ignored) == 0 && sum == recorded ? sum : 0;
}

static void write_files(struct database *db, const struct fileset *files, bool *durable)
{
    *durable = !fileset_had_io_error(files);
    vec_each (each, &files->files) {
        const struct file *file = *each;
        database_run(db, "INSERT INTO files VALUES(?,?,?,?,?,?,?)", "isiiisi", (int64_t)file->number, file->name,
                     file->stamp.size, file->stamp.mtime_ns, file->stamp.ctime_ns, (const char *)file->fault,
                     (int64_t)(file->vital || text_has_suffix(file->name, ".metadata")));
    }
    vec_each (listing, &files->listings)
        database_run(db, "INSERT INTO folders VALUES(?,?)", "si", (*listing)->folder, (int64_t)(*listing)->digest);
}

/* Entries that share a tensor share its row. */
static int64_t write_tensor(struct database *db, struct saved *saved, const struct entry *entry, struct map *written,
                            struct buffer *text)
{
    struct tensor *tensor = entry->tensor;
    int64_t *known = map_get_in(written, tensor, ""), id = (int64_t)written->count + 1;
    if (known)
        return *known;
    map_put_in(written, tensor, "", arena_copy(&saved->arena, &id, sizeof id));
    tensor_survey(tensor, entry->path, saved->problems);
    int64_t shards = 0;
    vec_each (piece, &tensor->pieces) {
        shards += piece->copy == 0;
        if (entry->role != ROLE_EXTRA && piece_file(piece))
            piece_file(piece)->vital = true;
    }
    text->length = 0;
    pieces_write(text, tensor);
    database_run(db, "INSERT INTO pieces VALUES(?,?)", "is", id, buffer_text(text));
    database_run(db, "INSERT INTO stored VALUES(?,?,?,?,?,?,?)", "issiiii", id, dtype_name(tensor->dtype),
                 shape_text(&tensor->shape).text, (int64_t)tensor_bytes(tensor), shards, (int64_t)tensor->damaged,
                 (int64_t)XXH3_64bits(text->data, text->length));
    return id;
}

static void write_problem(void *db, const struct problem *problem)
{
    database_run(db, "INSERT INTO problems VALUES(?,?,?,?,?)", "iisss", (int64_t)problem->severity,
                 (int64_t)problem->kind, problem->path, problem->file, problem->text);
}

static void write_all(struct database *db, struct saved *saved, const entries *named, json_t *facts)
{
    struct map written = {0};
    struct buffer text = {0};
    int64_t ranks = max_i64(saved->world_size, 1);
    vec_each (tensor, &saved->tensors)
        vec_each (piece, &(*tensor)->pieces)
            ranks = max_i64(ranks, piece->rank + 1);
    json_object_set_new(facts, "ranks", json_integer(ranks));
    json_write(&text, facts);
    database_run(db, "INSERT INTO facts VALUES(?)", "s", buffer_text(&text));
    vec_each (entry, named)
        database_run(db, "INSERT INTO entries VALUES(?,?,?,?,?,?,?,?,?,?,?)", "sissisissii", entry->path,
                     (int64_t)entry->role, entry->fqn, entry->state,
                     entry->tensor ? write_tensor(db, saved, entry, &written, &text) : (int64_t)0, entry->json,
                     (int64_t)entry->named_by, entry->saved_key, entry->tied_to, (int64_t)entry->is_master,
                     (int64_t)entry->is_number);
    vec_each (key, &saved->dcp_keys) {
        const struct window *window = &key->bytes.window;
        json_t *steps = value_to_json(key->steps);
        text.length = 0;
        json_write(&text, steps);
        json_decref(steps);
        database_run(db, "INSERT INTO dcp_keys VALUES(?,?,?,?,?,?,?,?)", "ssssiiii", key->folder, key->key,
                     key->steps.ref ? buffer_text(&text) : NULL, key->item->path,
                     window->file ? (int64_t)window->file->number : -1, (int64_t)window->offset,
                     (int64_t)window->length, (int64_t)key->bytes.packing);
    }
    problems_each(saved->problems, write_problem, db);
    map_free(&written);
    buffer_free(&text);
}

int index_build(struct database *db, const struct location *location, const struct naming_options *options,
                bool *durable, struct error *err)
{
    struct fileset files;
    struct problems problems;
    struct saved saved;
    entries named = {0};
    json_t *facts = NULL;
    fileset_init(&files, location->root);
    problems_init(&problems);
    saved_init(&saved, &files, &problems);
    *durable = true;
    int rc = format_read(location, &saved, err) < 0 ? -1 : name_items(&saved, options, &named, &facts, err);
    if (rc == 0) {
        database_script(db, SCHEMA);
        write_all(db, &saved, &named, facts);
        write_files(db, &files, durable);
        database_run(db, "INSERT INTO seal VALUES(?)", "i", (int64_t)checksum_tables(db));
        database_script(db, "COMMIT");
        rc = database_check(db, err) < 0 ? INDEX_UNWRITABLE : 0;
    }
    json_decref(facts);
    vec_free(&named);
    saved_free(&saved);
    problems_free(&problems);
    fileset_free(&files);
    return rc;
}

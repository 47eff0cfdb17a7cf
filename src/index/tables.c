#include "index/tables.h"

#include <xxhash.h>

#include "base/checked.h"

static const char SCHEMA[] =
    "CREATE TABLE files(id INTEGER PRIMARY KEY, name TEXT, size INT, mtime_ns INT, ctime_ns INT, fault TEXT,"
    "  fingerprinted INT);"
    "CREATE TABLE folders(name TEXT, digest INT);"
    "CREATE TABLE sections(id INTEGER PRIMARY KEY, count INT, bytes BLOB);"
    "CREATE TABLE pieces(id INTEGER PRIMARY KEY, count INT, list TEXT);"
    "CREATE TABLE problems(severity INT, kind INT, path TEXT, file TEXT, text TEXT);"
    "CREATE TABLE seal(checksum INT, listing_start INT, listing_end INT, listing_checksum INT);"
    "CREATE TABLE digests(id INTEGER PRIMARY KEY, xxh128 TEXT, checksum INT);"
    "CREATE TABLE memos(id INTEGER PRIMARY KEY, bytes BLOB, checksum INT);";

/* The views `tensors` and `shards` are an interface; the tables may change. Only the views read the listing. */
static const char LISTING_SCHEMA[] =
    "CREATE TABLE listing(path, stored INT, dtype TEXT, shape TEXT, bytes INT, shards INT, origin, named_by,"
    "  saved_key, fqn, state);"
    "CREATE VIEW tensors AS SELECT path, dtype, shape, bytes, shards, origin, named_by, saved_key, fqn, state, xxh128"
    "  FROM listing LEFT JOIN digests ON digests.id = listing.stored;"
    "CREATE VIEW shards AS SELECT listing.path AS path, json_extract(p.value, '$[1]') AS rank, files.name AS file,"
    "  json_extract(p.value, '$[2]') AS offsets, json_extract(p.value, '$[3]') AS sizes,"
    "  CASE WHEN json_extract(p.value, '$[8]') >= 0 THEN json_extract(p.value, '$[7]') END AS flat_start,"
    "  nullif(json_extract(p.value, '$[8]'), -1) AS flat_count, coalesce(json_extract(p.value, '$[9]'), 0) AS replica"
    "  FROM listing JOIN pieces ON pieces.id = listing.stored JOIN json_each(pieces.list) AS p"
    "  LEFT JOIN files ON files.id = json_extract(p.value, '$[0]');";

/* The schema is sealed too, so that a flipped bit in the name of a column shows. What a user adds after it is not. */
static const char *const SEALED[] = {
    "SELECT sql FROM sqlite_master WHERE rowid <= (SELECT rowid FROM sqlite_master WHERE name = 'shards')",
    "SELECT * FROM files",
    "SELECT * FROM folders",
    "SELECT * FROM sections",
    "SELECT * FROM problems",
};

void tables_create(struct database *db)
{
    database_script(db, "PRAGMA page_size = 16384; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; BEGIN");
    database_script(db, SCHEMA);
}

static uint64_t checksum_rows(struct database *db, const char *select, uint64_t sum)
{
    for (sqlite3_stmt *rows = database_query(db, select, ""); database_next(db, rows);) {
        for (int column = 0, count = sqlite3_column_count(rows); column < count; column++) {
            sqlite3_value *cell = sqlite3_column_value(rows, column);
            int type = sqlite3_value_type(cell);
            int64_t number = type == SQLITE_INTEGER ? sqlite3_value_int64(cell) : 0;
            const void *bytes = type == SQLITE_TEXT || type == SQLITE_BLOB ? sqlite3_value_blob(cell) : &number;
            sum = XXH3_64bits_withSeed(bytes, bytes == &number ? sizeof number : (size_t)sqlite3_value_bytes(cell),
                                       sum + (uint64_t)type);
        }
    }
    return sum;
}

/* It is never 0. */
static uint64_t checksum_tables(struct database *db)
{
    uint64_t sum = XXH3_64bits_withSeed(SCHEMA, sizeof SCHEMA, records_layout() + INDEX_VERSION);
    sum = XXH3_64bits_withSeed(LISTING_SCHEMA, sizeof LISTING_SCHEMA, sum);
    sum = XXH3_64bits_withSeed(CKPTFS_VERSION, sizeof CKPTFS_VERSION, sum);
    for (size_t i = 0; i < COUNT_OF(SEALED); i++)
        sum = checksum_rows(db, SEALED[i], sum);
    return sum | 1;
}

/* The listing has a row for each tensor, and stepping through those would take longer than all the rest of opening. It
 * is written last and never changes, so it is checked as a range of the file. An index in memory has no file. */
static int64_t checksum_range(struct database *db, int64_t start, int64_t end)
{
    char block[64 << 10];
    sqlite3_file *file = NULL;
    uint64_t sum = (uint64_t)start ^ (uint64_t)end;
    if (db->handle)
        sqlite3_file_control(db->handle, "main", SQLITE_FCNTL_FILE_POINTER, &file);
    for (int64_t at = max_i64(start, 0), length; file && file->pMethods && at < end; at += length) {
        length = min_i64(end - at, sizeof block);
        if (file->pMethods->xRead(file, block, (int)length, at) != SQLITE_OK)
            return 0;
        sum = XXH3_64bits_withSeed(block, (size_t)length, sum);
    }
    return (int64_t)(sum | 1);
}

static int64_t size_so_far(struct database *db)
{
    return database_number(db, "PRAGMA page_count") * database_number(db, "PRAGMA page_size");
}

static void list_entry(struct database *db, const struct entry *entry, int64_t id)
{
    const struct tensor *tensor = entry->tensor;
    database_run(db, "INSERT INTO listing VALUES(?,?,?,?,?,?,?,?,?,?,?)", "sissiisssss", entry->path, id,
                 dtype_name(tensor->dtype), shape_text(&tensor->shape).text, (int64_t)tensor_bytes(tensor),
                 (int64_t)entry->shards, tensor->damaged ? "damaged" : "saved", named_by_name(entry->named_by),
                 entry->saved_key, entry->role == ROLE_EXTRA ? NULL : entry->fqn, entry->state);
}

void tables_finish(struct database *db, const struct model_parts *parts, const int64_t *ids)
{
    int64_t start = size_so_far(db);
    database_script(db, LISTING_SCHEMA);
    vec_each (entry, &parts->entries)
        if (entry->tensor && !entry->is_unlisted)
            list_entry(db, entry, ids[entry - parts->entries.at]);
    int64_t end = size_so_far(db);
    database_script(db, "COMMIT");
    database_run(db, "INSERT INTO seal VALUES(?,?,?,?)", "iiii", (int64_t)checksum_tables(db), start, end,
                 checksum_range(db, start, end));
}

uint64_t tables_seal(struct database *db)
{
    struct error ignored;
    uint64_t sum = checksum_tables(db);
    sqlite3_stmt *row = database_query(db, "SELECT * FROM seal", "");
    bool holds = database_next(db, row) && (uint64_t)column_int(row, 0) == sum &&
                 checksum_range(db, column_int(row, 1), column_int(row, 2)) == column_int(row, 3);
    sqlite3_reset(row);
    return database_check(db, &ignored) == 0 && holds ? sum : 0;
}

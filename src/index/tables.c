#include "index/tables.h"

#include <xxhash.h>

#include "base/checked.h"

/* To keep one more field of the model in the index, add it here as F(column, member). */
// clang-format off
#define PROVENANCE_FIELDS(F) \
    F(format, traits.format) F(world_size, traits.world_size) F(ranks, traits.ranks) \
    F(not_dense_weight, traits.not_dense_weight) F(not_dense_state, traits.not_dense_state) \
    F(lost_weights, traits.lost_weights) F(lost_states, traits.lost_states) F(order_known, traits.order_known) \
    F(shares_step, traits.shares_step) F(counts_in_ints, traits.counts_in_ints) \
    F(assets_in_parent, traits.assets_in_parent) F(named_by, traits.named_by) \
    F(weights_in_order, traits.weights_in_order) F(trained_key, traits.trained_key) \
    F(folder, weights.folder) F(steps, weights.steps) \
    F(module_metadata, module_metadata) F(file_metadata, file_metadata) F(is_pytree, traits.is_pytree)
#define OPTIMIZER_FIELDS(F) \
    F(folder, container.folder) F(steps, container.steps) F(key_style, keys) F(groups_style, groups) F(by_id, by_id)
#define KEY_FIELDS(F) \
    F(folder, folder) F(name, key) F(steps, steps) F(path, path) F(file, bytes.window.file) \
    F(start, bytes.window.offset) F(length, bytes.window.length) F(packing, bytes.packing) F(most, bytes.most) \
    F(rank, rank)
#define GROUP_FIELDS(F) \
    F(options, options) F(tensor_options, tensor_options) F(optimizer, optimizer)
#define PARAM_FIELDS(F) \
    F(cut_axis, cut.axis) F(cut_parts, cut.parts) F(cut_sizes, cut.sizes) F(cut_is_padded, cut.is_padded) \
    F(fqn, fqn) F(former_fqn, former_fqn) F(param_group, group) F(position, position) F(is_listed, is_listed) \
    F(optimizer, optimizer) F(saved_name, saved_name) F(nested_states, nested_states) F(extra_state, extra_state) \
    F(former_optim_fqn, former_optim_fqn)
#define ENTRY_FIELDS(F) \
    F(path, path) F(role, role) F(param, number) F(fqn, fqn) F(state, state) F(stored, tensor) F(value, value) \
    F(named_by, named_by) F(saved_key, saved_key) F(tied_to, tied_to) F(is_master, is_master) \
    F(is_number, is_number) F(topic, topic) F(has_flat_key, has_flat_key) F(former_path, former_path) \
    F(is_unlisted, is_unlisted)
// clang-format on

struct field {
    enum { FIELD_NUMBER, FIELD_TEXT, FIELD_VALUE, FIELD_TENSOR, FIELD_FILE } type;
    size_t offset, size;
};

struct record_table {
    const char *create, *insert, *select;
    const struct field *fields; /* ends with one of size 0 */
};

// clang-format off
#define MEMBER(member) (((RECORD *)NULL)->member)
#define AS_FIELD(column, member) \
    {_Generic(MEMBER(member), const char *: FIELD_TEXT, struct value: FIELD_VALUE, struct tensor *: FIELD_TENSOR, \
              struct file *: FIELD_FILE, default: FIELD_NUMBER), \
     offsetof(RECORD, member), sizeof(__typeof__(MEMBER(member)))},
#define AS_COLUMN(column, member) ", " #column
#define AS_BLANK(column, member) ",?"
#define TABLE_OF(name, FIELDS) \
    {"CREATE TABLE " name "(id INTEGER PRIMARY KEY" FIELDS(AS_COLUMN) ")", \
     "INSERT INTO " name " VALUES(NULL" FIELDS(AS_BLANK) ")", \
     "SELECT id" FIELDS(AS_COLUMN) " FROM " name, \
     (const struct field[]){FIELDS(AS_FIELD) {0}}}

static const struct record_table TABLES[] = {
#define RECORD struct provenance
    [TABLE_PROVENANCE] = TABLE_OF("provenance", PROVENANCE_FIELDS),
#undef RECORD
#define RECORD struct saved_optimizer
    [TABLE_OPTIMIZERS] = TABLE_OF("optimizers", OPTIMIZER_FIELDS),
#undef RECORD
#define RECORD struct flat_key
    [TABLE_KEYS] = TABLE_OF("flat_keys", KEY_FIELDS),
#undef RECORD
#define RECORD struct param_group
    [TABLE_GROUPS] = TABLE_OF("param_groups", GROUP_FIELDS),
#undef RECORD
#define RECORD struct param
    [TABLE_PARAMS] = TABLE_OF("params", PARAM_FIELDS),
#undef RECORD
#define RECORD struct entry
    [TABLE_ENTRIES] = TABLE_OF("entries", ENTRY_FIELDS),
};
// clang-format on

/* The views `tensors` and `shards` are an interface; the tables may change. */
static const char SCHEMA[] =
    "CREATE TABLE files(id INTEGER PRIMARY KEY, name TEXT, size INT, mtime_ns INT, ctime_ns INT, fault TEXT,"
    "  fingerprinted INT);"
    "CREATE TABLE folders(name TEXT, digest INT);"
    "CREATE TABLE heap(bytes BLOB);"
    "CREATE TABLE stored(id INTEGER PRIMARY KEY, dtype TEXT, shape TEXT, bytes INT, shards INT, damaged INT,"
    "  checksum INT);"
    "CREATE TABLE pieces(id INTEGER PRIMARY KEY, list TEXT);"
    "CREATE TABLE problems(severity INT, kind INT, path TEXT, file TEXT, text TEXT);"
    "CREATE TABLE seal(checksum INT);"
    "CREATE TABLE digests(id INTEGER PRIMARY KEY, xxh128 TEXT, checksum INT);"
    "CREATE TABLE memos(id INTEGER PRIMARY KEY, bytes BLOB, checksum INT);"
    "CREATE VIEW tensors AS SELECT path, dtype, shape, bytes, shards,"
    "  CASE WHEN damaged THEN 'damaged' ELSE 'saved' END AS origin,"
    "  CASE named_by WHEN 0 THEN 'saved' WHEN 1 THEN 'user' WHEN 2 THEN 'order' WHEN 4 THEN 'architecture'"
    "  ELSE 'none' END AS named_by,"
    "  saved_key, CASE WHEN role < 2 THEN fqn END AS fqn, state, xxh128"
    "  FROM entries JOIN stored ON stored.id = entries.stored LEFT JOIN digests ON digests.id = stored.id"
    "  WHERE NOT is_unlisted;"
    "CREATE VIEW shards AS SELECT entries.path AS path, json_extract(p.value, '$[1]') AS rank, files.name AS file,"
    "  json_extract(p.value, '$[2]') AS offsets, json_extract(p.value, '$[3]') AS sizes,"
    "  CASE WHEN json_extract(p.value, '$[8]') >= 0 THEN json_extract(p.value, '$[7]') END AS flat_start,"
    "  nullif(json_extract(p.value, '$[8]'), -1) AS flat_count, coalesce(json_extract(p.value, '$[9]'), 0) AS replica"
    "  FROM entries JOIN pieces ON pieces.id = entries.stored JOIN json_each(pieces.list) AS p"
    "  LEFT JOIN files ON files.id = json_extract(p.value, '$[0]') WHERE NOT is_unlisted;";

/* The schema is sealed too, so that a flipped bit in the name of a column shows. What a user adds after it is not. */
static const char *const SEALED[] = {
    "SELECT sql FROM sqlite_master WHERE rowid <= (SELECT rowid FROM sqlite_master WHERE name = 'shards')",
    "SELECT * FROM files",
    "SELECT * FROM folders",
    "SELECT * FROM heap",
    "SELECT * FROM stored",
    "SELECT * FROM problems",
};

void tables_create(struct database *db)
{
    database_script(db, "PRAGMA page_size = 16384; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; BEGIN");
    for (size_t i = 0; i < COUNT_OF(TABLES); i++)
        database_script(db, TABLES[i].create);
    database_script(db, SCHEMA);
}

static void bind_field(sqlite3_stmt *row, int column, const struct field *field, const void *member, int64_t tensor_id)
{
    const struct file *file = field->type == FIELD_FILE ? *(struct file *const *)member : NULL;
    if (field->type == FIELD_TEXT)
        sqlite3_bind_text(row, column, *(const char *const *)member, -1, SQLITE_STATIC);
    else if (field->type == FIELD_VALUE)
        sqlite3_bind_int64(row, column, ((const struct value *)member)->ref);
    else if (field->type == FIELD_TENSOR)
        sqlite3_bind_int64(row, column, tensor_id);
    else if (field->type == FIELD_FILE)
        sqlite3_bind_int64(row, column, file ? (int64_t)file->number : NONE);
    else
        sqlite3_bind_int64(row, column, load_le_signed(member, field->size));
}

void tables_write(struct database *db, enum table_name table, const void *record, int64_t tensor_id)
{
    sqlite3_stmt *row = database_query(db, TABLES[table].insert, "");
    int column = 1;
    for (const struct field *field = TABLES[table].fields; row && field->size; field++)
        bind_field(row, column++, field, (const char *)record + field->offset, tensor_id);
    database_next(db, row);
}

sqlite3_stmt *tables_select(struct database *db, enum table_name table)
{
    return database_query(db, TABLES[table].select, "");
}

static void read_field(struct index *index, sqlite3_stmt *row, int column, const struct field *field, void *member)
{
    if (field->type == FIELD_TEXT) {
        *(const char **)member = arena_strdup(&index->arena, column_text(row, column));
        return;
    }
    int64_t number = column_int(row, column);
    if (field->type == FIELD_VALUE)
        *(struct value *)member = (struct value){index->values, (uint32_t)number};
    else if (field->type == FIELD_TENSOR)
        *(struct tensor **)member = number ? &index->tensors.at[number - 1]->tensor : NULL;
    else if (field->type == FIELD_FILE)
        *(struct file **)member = number == NONE ? NULL : index->files.files.at[number];
    else
        memcpy(member, &number, field->size);
}

void tables_read(struct index *index, enum table_name table, sqlite3_stmt *row, void *record)
{
    int column = 1;
    for (const struct field *field = TABLES[table].fields; field->size; field++)
        read_field(index, row, column++, field, (char *)record + field->offset);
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

uint64_t tables_checksum(struct database *db)
{
    uint64_t sum =
        XXH3_64bits_withSeed(CKPTFS_VERSION, sizeof CKPTFS_VERSION, XXH3_64bits(SCHEMA, sizeof SCHEMA) + INDEX_VERSION);
    for (size_t i = 0; i < COUNT_OF(SEALED); i++)
        sum = checksum_rows(db, SEALED[i], sum);
    for (size_t i = 0; i < COUNT_OF(TABLES); i++)
        sum = checksum_rows(db, TABLES[i].select, sum);
    return sum | 1;
}

uint64_t tables_seal(struct database *db)
{
    struct error ignored;
    uint64_t sum = tables_checksum(db), recorded = (uint64_t)database_number(db, "SELECT checksum FROM seal");
    return database_check(db, &ignored) == 0 && sum == recorded ? sum : 0;
}

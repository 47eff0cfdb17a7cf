/* Loads the model from an index whose seal holds. */
#include "base/checked.h"
#include "codec/pickle_build.h"
#include "index/tables.h"

bool index_load_files(struct index *index)
{
    struct database *db = &index->db;
    bool current = true;
    index->parts.from.saved_ns = 0;
    for (sqlite3_stmt *rows =
             database_query(db, "SELECT name, size, mtime_ns, ctime_ns, fault, fingerprinted FROM files", "");
         database_next(db, rows);) {
        struct file *file = fileset_add(&index->files, "", column_text(rows, 0));
        struct stamp stamp = {
            .size = column_int(rows, 1), .mtime_ns = column_int(rows, 2), .ctime_ns = column_int(rows, 3)};
        if (memcmp(&stamp, &file->stamp, sizeof stamp) != 0) {
            current = false;
            file_condemn(file, "changed while the checkpoint was being opened; wait until the save has finished");
        }
        file->vital = column_int(rows, 5);
        if (column_text(rows, 4))
            file_condemn(file, "%s", column_text(rows, 4));
        index->parts.from.saved_ns = max_i64(index->parts.from.saved_ns, stamp.mtime_ns);
    }
    for (sqlite3_stmt *rows = database_query(db, "SELECT name, digest FROM folders", ""); database_next(db, rows);)
        current &= fileset_list(&index->files, column_text(rows, 0))->digest == (uint64_t)column_int(rows, 1);
    return current;
}

static void load_tensors(struct index *index)
{
    struct database *db = &index->db;
    for (sqlite3_stmt *rows = database_query(db, "SELECT id, dtype, shape, shards, damaged, checksum FROM stored", "");
         database_next(db, rows);) {
        struct stored_tensor *stored = arena_new(&index->arena, struct stored_tensor);
        struct shape shape = shape_parse(column_text(rows, 2));
        tensor_init(&stored->tensor, dtype_from_torch(column_text(rows, 1)), &shape);
        stored->id = column_int(rows, 0);
        stored->shards = column_int(rows, 3);
        stored->checksum = (uint64_t)column_int(rows, 5);
        stored->tensor.damaged = column_int(rows, 4);
        stored->tensor.load = index_load_pieces;
        stored->tensor.load_context = index;
        vec_push(&index->tensors, stored);
    }
}

static void load_problems(struct index *index)
{
    struct database *db = &index->db;
    for (sqlite3_stmt *rows = database_query(db, "SELECT * FROM problems", ""); database_next(db, rows);)
        problems_add_about(&index->problems,
                           (struct problem){.severity = (enum severity)column_int(rows, 0),
                                            .kind = (enum problem_kind)column_int(rows, 1),
                                            .path = column_text(rows, 2),
                                            .file = column_text(rows, 3)},
                           "%s", column_text(rows, 4));
}

#define LOAD_RECORDS(index, table, vec)                                                                 \
    for (sqlite3_stmt *rows = tables_select(&(index)->db, table); database_next(&(index)->db, rows);) { \
        __typeof__(*(vec)->at) record = {0};                                                            \
        tables_read(index, table, rows, &record);                                                       \
        vec_push(vec, record);                                                                          \
    }

int index_load_model(struct index *index, struct error *err)
{
    struct database *db = &index->db;
    struct model_parts *parts = &index->parts;
    for (sqlite3_stmt *rows = database_query(db, "SELECT bytes FROM heap", ""); database_next(db, rows);)
        index->values = pickle_from_heap_bytes(sqlite3_column_blob(rows, 0), (size_t)sqlite3_column_bytes(rows, 0));
    load_tensors(index);
    load_problems(index);
    for (sqlite3_stmt *rows = tables_select(db, TABLE_PROVENANCE); database_next(db, rows);)
        tables_read(index, TABLE_PROVENANCE, rows, &parts->from);
    LOAD_RECORDS(index, TABLE_OPTIMIZERS, &parts->from.optimizers)
    LOAD_RECORDS(index, TABLE_KEYS, &parts->from.keys)
    LOAD_RECORDS(index, TABLE_GROUPS, &parts->groups)
    LOAD_RECORDS(index, TABLE_PARAMS, &parts->params)
    LOAD_RECORDS(index, TABLE_ENTRIES, &parts->entries)
    if (database_check(db, err) < 0)
        return -1;
    vec_each (entry, &parts->entries) {
        entry->stored = entry->tensor;
        entry->shards = entry->tensor ? ((struct stored_tensor *)entry->tensor)->shards : 0;
    }
    parts->from.path = index->path;
    parts->from.files = &index->files;
    parts->from.problems = &index->problems;
    index->model = model_assemble(parts, &index->arena);
    return 0;
}

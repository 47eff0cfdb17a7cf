/* Reads a checkpoint, names what it holds, and writes the parts of its model into the tables. */
#include <xxhash.h>

#include "codec/pickle_build.h"
#include "index/piece_text.h"
#include "index/tables.h"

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

static void write_model(struct database *db, struct saved *saved, const struct model_parts *parts)
{
    struct map written = {0};
    struct buffer text = {0};
    size_t length;
    const void *heap = pickle_heap_bytes(saved->values, &length);
    database_run(db, "INSERT INTO heap VALUES(?)", "b", heap, length);
    tables_write(db, TABLE_PROVENANCE, &parts->from, 0);
    vec_each (optimizer, &parts->from.optimizers)
        tables_write(db, TABLE_OPTIMIZERS, optimizer, 0);
    vec_each (key, &parts->from.keys)
        tables_write(db, TABLE_KEYS, key, 0);
    vec_each (group, &parts->groups)
        tables_write(db, TABLE_GROUPS, group, 0);
    vec_each (param, &parts->params)
        tables_write(db, TABLE_PARAMS, param, 0);
    vec_each (entry, &parts->entries)
        tables_write(db, TABLE_ENTRIES, entry, entry->tensor ? write_tensor(db, saved, entry, &written, &text) : 0);
    map_free(&written);
    buffer_free(&text);
}

int index_build(struct database *db, const struct location *location, const struct naming_options *options,
                bool *durable, struct error *err)
{
    struct fileset files;
    struct problems problems;
    struct saved saved;
    struct model_parts parts = {0};
    location_init_files(location, &files);
    problems_init(&problems);
    saved_init(&saved, &files, &problems);

    int rc = format_read(location, &saved, err) < 0 ? -1 : name_items(&saved, options, &parts, err);
    if (rc == 0) {
        tables_create(db);
        write_model(db, &saved, &parts);
        problems_each(&problems, write_problem, db);
        write_files(db, &files, durable);
        database_run(db, "INSERT INTO seal VALUES(?)", "i", (int64_t)tables_checksum(db));
        database_script(db, "COMMIT");
        rc = database_check(db, err) < 0 ? INDEX_UNWRITABLE : 0;
    }
    model_parts_free(&parts);
    saved_free(&saved);
    problems_free(&problems);
    fileset_free(&files);
    return rc;
}

/* Reads a checkpoint, names what it holds, and writes the parts of its model into the tables. */
#include <malloc.h>
#include <xxhash.h>

#include "index/piece_text.h"
#include "index/tables.h"

static bool keeps_memory;

void index_keep_memory(void)
{
    keeps_memory = true;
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

uint64_t pieces_checksum(const char *text, int64_t count)
{
    return XXH3_64bits_withSeed(text, strlen(text), (uint64_t)count);
}

struct model_writer {
    struct database *db;
    struct saved *saved;
    struct record_writer records;
    struct map ids; /* of the tensors that have been written */
    struct buffer text;
};

/* Entries that share a tensor share its id. */
static int64_t write_tensor(struct model_writer *writer, const struct entry *entry)
{
    struct tensor *tensor = entry->tensor;
    int64_t *known = map_get_in(&writer->ids, tensor, ""), id = (int64_t)writer->ids.count + 1;
    if (known)
        return *known;
    map_put_in(&writer->ids, tensor, "", arena_copy(&writer->saved->arena, &id, sizeof id));
    tensor_survey(tensor, entry->path, writer->saved->problems);
    vec_each (piece, &tensor->pieces)
        if (entry->role != ROLE_EXTRA && piece_file(piece))
            piece_file(piece)->vital = true;
    writer->text.length = 0;
    pieces_write(&writer->text, tensor);
    const char *text = buffer_text(&writer->text);
    int64_t count = (int64_t)tensor->pieces.count;
    database_run(writer->db, "INSERT INTO pieces VALUES(?,?,?)", "iis", id, count, text);
    record_write_tensor(&writer->records, tensor, pieces_checksum(text, count));
    return id;
}

static int32_t count_shards(const struct tensor *tensor)
{
    int32_t shards = 0;
    vec_each (piece, &tensor->pieces)
        shards += piece->copy == 0;
    return shards;
}

static void write_problem(void *db, const struct problem *problem)
{
    database_run(db, "INSERT INTO problems VALUES(?,?,?,?,?)", "iisss", (int64_t)problem->severity,
                 (int64_t)problem->kind, problem->path, problem->file, problem->text);
}

/* Fills in the id of each entry's tensor. */
static void write_model(struct database *db, struct saved *saved, struct model_parts *parts, int64_t *ids)
{
    struct model_writer writer = {.db = db, .saved = saved};
    struct record_writer *records = &writer.records;
    record_writer_init(records);
    vec_each (entry, &parts->entries) {
        *ids = entry->tensor ? write_tensor(&writer, entry) : 0;
        entry->shards = entry->tensor ? count_shards(entry->tensor) : 0;
        record_write(records, SECTION_ENTRIES, entry, *ids++);
    }
    vec_each (param, &parts->params) {
        record_write(records, SECTION_PARAMS, param, 0);
        if (param->details)
            record_write(records, SECTION_DETAILS, param->details, 0);
    }
    vec_each (group, &parts->groups)
        record_write(records, SECTION_GROUPS, group, 0);
    vec_each (key, &parts->keys)
        record_write(records, SECTION_KEYS, key, 0);
    vec_each (optimizer, &parts->from.optimizers)
        record_write(records, SECTION_OPTIMIZERS, optimizer, 0);
    record_write(records, SECTION_PROVENANCE, &parts->from, 0);
    record_writer_store(records, db);
    map_free(&writer.ids);
    buffer_free(&writer.text);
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
        int64_t *ids = arena_alloc(&saved.arena, parts.entries.count, sizeof *ids);
        tables_create(db);
        write_model(db, &saved, &parts, ids);
        problems_each(&problems, write_problem, db);
        write_files(db, &files, durable);
        tables_finish(db, &parts, ids);
        rc = database_check(db, err) < 0 ? INDEX_UNWRITABLE : 0;
    }
    model_parts_free(&parts);
    saved_free(&saved);
    problems_free(&problems);
    fileset_free(&files);
    if (!keeps_memory)
        malloc_trim(0);
    return rc;
}

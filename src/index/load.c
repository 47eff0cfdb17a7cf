/* Loads the model from an index whose seal holds. */
#include <malloc.h>

#include "base/checked.h"
#include "base/threads.h"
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

int64_t index_tensor_id(const struct tensor *tensor)
{
    return (const struct stored_tensor *)tensor - ((const struct index *)tensor->loader)->tensors.at + 1;
}

static struct record_targets targets_of(struct index *index, const struct pickle *values)
{
    return (struct record_targets){
        .texts = index->texts, .values = values, .tensors = index->tensors.at, .files = &index->files};
}

#define UNPACK(vec, section, packed, targets) \
    ((vec)->at = section_records(section, packed, targets), (vec)->count = (vec)->capacity = (packed)->count)

static const flat_keys *load_keys(void *context)
{
    struct index *index = context;
    if (index->has_keys)
        return &index->keys;
    lock_take(&index->lock);
    if (!index->key_values) /* An earlier try may have run out of memory half-way. */
        index->key_values = section_heap(&index->packed_key_values);
    struct record_targets targets = targets_of(index, index->key_values);
    if (!index->has_keys)
        UNPACK(&index->keys, SECTION_KEYS, &index->packed_keys, &targets);
    index->has_keys = true;
    lock_release(&index->lock);
    return &index->keys;
}

enum { MANY_TENSORS = 10000 };

struct unpacking {
    struct index *index;
    const struct packed_section *sections;
    char *tensor_bytes;
};

/* The caller brings the room for the bytes, since another thread's heap would keep the memory. */
static void unpack_tensors(struct index *index, const struct packed_section *sections, char *bytes)
{
    section_unpack(&sections[SECTION_TEXTS], index->texts);
    section_unpack(&sections[SECTION_TENSORS], bytes);
    tensors_read(bytes, index->texts, &index->loader, index->tensors.at, index->tensors.count);
}

static void unpack_records(struct index *index, const struct packed_section *sections)
{
    struct model_parts *parts = &index->parts;
    struct record_targets targets = targets_of(index, index->values);
    struct provenance *from = section_records(SECTION_PROVENANCE, &sections[SECTION_PROVENANCE], &targets);
    from->saved_ns = parts->from.saved_ns;
    parts->from = *from;
    free(from);
    UNPACK(&parts->from.optimizers, SECTION_OPTIMIZERS, &sections[SECTION_OPTIMIZERS], &targets);
    UNPACK(&parts->groups, SECTION_GROUPS, &sections[SECTION_GROUPS], &targets);
    UNPACK(&parts->entries, SECTION_ENTRIES, &sections[SECTION_ENTRIES], &targets);
    vec_each (entry, &parts->entries)
        entry->stored = entry->tensor;
    UNPACK(&parts->params, SECTION_PARAMS, &sections[SECTION_PARAMS], &targets);
    index->details = section_records(SECTION_DETAILS, &sections[SECTION_DETAILS], &targets);
    for (size_t i = 0; i < sections[SECTION_DETAILS].count; i++)
        parts->params.at[index->details[i].number].details = &index->details[i];
}

static int unpack_half(void *context, size_t half, size_t worker, struct error *err)
{
    (void)worker, (void)err;
    const struct unpacking *unpacking = context;
    if (half == 0)
        unpack_records(unpacking->index, unpacking->sections);
    else
        unpack_tensors(unpacking->index, unpacking->sections, unpacking->tensor_bytes);
    return 0;
}

static int unpack_model(struct index *index, const struct packed_section *sections, struct error *err)
{
    size_t count = sections[SECTION_TENSORS].count;
    index->texts = xcalloc_resident(section_length(&sections[SECTION_TEXTS]), 1);
    index->values = section_heap(&sections[SECTION_VALUES]);
    index->tensors.at = xcalloc_resident(count, sizeof *index->tensors.at);
    index->tensors.count = index->tensors.capacity = count;
    index->loader.load = index_load_pieces;
    struct unpacking unpacking = {
        .index = index, .sections = sections, .tensor_bytes = xmalloc(section_length(&sections[SECTION_TENSORS]))};
    int rc = parallel_for(2, count < MANY_TENSORS ? 1 : threads_count(), unpack_half, &unpacking, err);
    free(unpacking.tensor_bytes);
    return rc;
}

int index_load_model(struct index *index, struct error *err)
{
    struct database *db = &index->db;
    struct provenance *from = &index->parts.from;
    struct packed_section sections[SECTION_COUNT] = {0};
    for (sqlite3_stmt *rows = database_query(db, "SELECT count, bytes, id FROM sections", "");
         database_next(db, rows);) {
        const void *bytes = sqlite3_column_blob(rows, 1);
        if (!bytes)
            out_of_memory();
        struct packed_section *section = &sections[(size_t)column_int(rows, 2) % SECTION_COUNT];
        buffer_add(&section->bytes, bytes, (size_t)sqlite3_column_bytes(rows, 1));
        section->count = (size_t)column_int(rows, 0);
    }
    load_problems(index);
    int rc = database_check(db, err);
    database_rollback(db);
    sqlite3_db_release_memory(db->handle);
    if (rc == 0)
        rc = unpack_model(index, sections, err);
    index->packed_keys = sections[SECTION_KEYS];
    index->packed_key_values = sections[SECTION_KEY_VALUES];
    for (int section = 0; section < SECTION_COUNT; section++)
        if (section != SECTION_KEYS && section != SECTION_KEY_VALUES)
            buffer_free(&sections[section].bytes);
    if (rc < 0)
        return -1;
    from->keys = (struct key_source){.count = index->packed_keys.count, .load = load_keys, .context = index};
    from->path = index->path;
    from->files = &index->files;
    from->problems = &index->problems;
    if (index->tensors.count >= MANY_TENSORS)
        malloc_trim(0); /* What was unpacked would otherwise count towards the peak. */
    index->model = model_assemble(&index->parts, &index->arena);
    return 0;
}

void index_unload_model(struct index *index)
{
    model_drop(index->model);
    model_parts_free(&index->parts);
    vec_each (stored, &index->tensors)
        tensor_release(&stored->tensor);
    vec_free(&index->tensors);
    vec_free(&index->keys);
    buffer_free(&index->packed_keys.bytes);
    buffer_free(&index->packed_key_values.bytes);
    pickle_free(index->key_values);
    pickle_free(index->values);
    free(index->details);
    free(index->texts);
}

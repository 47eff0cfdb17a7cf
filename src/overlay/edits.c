/* An overlay is of version 2 exactly while it has the table of edits, so that older releases can read all others.
 * docs/state.md describes the table, and the prefixes that sealed rows have. */
#include "overlay/edits.h"

#include <inttypes.h>
#include <unistd.h>

#include "base/checked.h"
#include "overlay/store.h"
#include "store/disk.h"

static const char TO_VERSION_2[] =
    "CREATE TABLE edits(id INTEGER PRIMARY KEY, command INT NOT NULL, option TEXT NOT NULL, argument TEXT NOT NULL,"
    "  steps TEXT NOT NULL, tensors TEXT NOT NULL, changed_ns INT NOT NULL, groups TEXT, groups_ns INT);"
    "PRAGMA user_version = 2";

static int64_t edits_count(struct database *db)
{
    return database_number(db, "PRAGMA user_version") > 1 ? database_number(db, "SELECT count(*) FROM edits") : 0;
}

int64_t edits_drop_table(struct database *db)
{
    int64_t count = edits_count(db) ? database_number(db, "SELECT count(*) + count(groups) FROM edits") : 0;
    database_script(db, "DROP TABLE IF EXISTS edits; PRAGMA user_version = 1");
    return count;
}

/* Reading. */

static void free_file(void *file)
{
    file_free(file);
}

static bool read_values(struct overlay *overlay, int64_t id, const json_t *tensors, struct surgery *surgery)
{
    struct window window = {0};
    for (sqlite3_stmt *rows = database_query(&overlay->db, "SELECT file FROM patches WHERE path = ? || '='", "i", id);
         database_next(&overlay->db, rows);) {
        if (!column_text(rows, 0) || !path_is_confined(column_text(rows, 0)))
            continue;
        window.file =
            file_new(NULL, arena_format(&surgery->pool->arena, "%s/%s", overlay->data_folder, column_text(rows, 0)));
        arena_defer(&surgery->pool->arena, free_file, window.file);
    }
    for (size_t i = 0; i < json_array_size(tensors); i++, window.offset += window.length) {
        enum dtype dtype;
        struct shape shape;
        if (!window.file || window.offset > INT64_MAX || !surgery_read_type(json_array_get(tensors, i), &dtype, &shape))
            return false;
        window.length = (uint64_t)shape_count(&shape) * dtype_size(dtype);
        surgery_add_window(surgery, dtype, &shape, window);
    }
    return json_is_array(tensors);
}

enum { ID, OPTION, STEPS, TENSORS, CHANGED_NS, GROUPS };

static const struct model *apply_edit(struct overlay *overlay, const struct model *base, sqlite3_stmt *row,
                                      struct error *err)
{
    const struct model *sealed = rows_apply_sealed(overlay, base, column_int(row, ID), column_text(row, GROUPS), err);
    if (!sealed)
        return NULL;
    struct surgery surgery = {.steps = json_from_text(column_text(row, STEPS)), .pool = pool_new()};
    json_t *tensors = json_from_text(column_text(row, TENSORS));
    const struct model *model =
        json_is_array(surgery.steps) && read_values(overlay, column_int(row, ID), tensors, &surgery)
            ? surgery_apply(sealed, &surgery, max_i64(column_int(row, CHANGED_NS), 1), err)
            : NULL;
    if (!model)
        rows_refuse(&overlay->db, column_text(row, OPTION), err);
    json_decref(tensors);
    surgery_free(&surgery);
    model_drop(sealed);
    return model;
}

const struct model *edits_apply_all(struct overlay *overlay, struct error *err)
{
    const struct model *model = model_hold(overlay->base);
    if (!edits_count(&overlay->db))
        return model;
    sqlite3_stmt *rows = database_query(
        &overlay->db, "SELECT id, option || ' ' || argument, steps, tensors, changed_ns, groups FROM edits ORDER BY id",
        "");
    while (model && database_next(&overlay->db, rows)) {
        const struct model *next = apply_edit(overlay, model, rows, err);
        model_drop(model);
        model = next;
    }
    sqlite3_reset(rows);
    return model;
}

/* Storing. */

/* Appends the entries that have rows of their own and belong to the subjects. With `joined`, it also takes those that
 * have brought their parameters into the optimizer, since a group's order rests on them. */
static void find_rows(const struct model *model, const struct map *subjects, bool joined, entry_list *found)
{
    entry_list entries = {0};
    model_entries(model, &entries);
    vec_each (each, &entries) {
        const struct entry *entry = *each;
        const struct param *param = entry->role == ROLE_EXTRA ? NULL : model_param_at(model, entry->number);
        if (entry->change_path && (map_get(subjects, param ? param->fqn : entry->path) ||
                                   (joined && param && !param->is_listed && entry->state && !entry->stored)))
            vec_push(found, entry);
    }
    vec_free(&entries);
}

static void move_rows(struct database *db, const char *from, const char *to)
{
    database_run(db, "UPDATE changes SET path = ? WHERE path = ?", "ss", to, from);
    database_run(db, "UPDATE patches SET path = ? WHERE path = ?", "ss", to, from);
}

static void seal_rows(struct overlay *overlay, int64_t id, const struct surgery *surgeries, size_t count)
{
    struct map subjects = {0};
    entry_list rows = {0};
    for (size_t i = 0; i < count; i++)
        surgery_subjects(surgeries[i].steps, &subjects);
    find_rows(overlay->current, &subjects, true, &rows);
    vec_each (entry, &rows)
        move_rows(&overlay->db, (*entry)->change_path,
                  arena_format(&overlay->arena, "%" PRId64 ":%s", id, (*entry)->change_path));
    database_run(&overlay->db, "UPDATE edits SET groups = (SELECT groups FROM overlay), groups_ns = ? WHERE id = ?",
                 "ii", rows_groups_time(&overlay->db), id);
    database_run(&overlay->db, "UPDATE overlay SET groups = NULL", "");
    vec_free(&rows);
    map_free(&subjects);
}

static void insert_edit(struct overlay *overlay, int64_t id, int64_t command, const struct surgery *surgery,
                        const char *file)
{
    struct buffer steps = {0}, listed = {0};
    json_t *tensors = json_array();
    vec_each (value, &surgery->values)
        json_array_append_new(tensors, surgery_write_type((*value)->dtype, &(*value)->shape));
    json_write(&steps, surgery->steps);
    json_write(&listed, tensors);
    database_run(&overlay->db, "INSERT INTO edits VALUES(?,?,?,?,?,?,?,NULL,NULL)", "iissssi", id, command,
                 surgery->option, surgery->argument, buffer_text(&steps), buffer_text(&listed), overlay->now);
    if (file)
        database_run(&overlay->db, "INSERT INTO patches VALUES(NULL, ? || '=', '[]', '[]', 0, 0, ?)", "is", id, file);
    json_decref(tensors);
    buffer_free(&steps);
    buffer_free(&listed);
}

static int insert_edits(struct overlay *overlay, const struct model *planned_on, const struct surgery *surgeries,
                        const struct data_file *files, size_t count, struct error *err)
{
    if (overlay->current->changed_ns != planned_on->changed_ns)
        return fail(err, EAGAIN, "%s: another process has changed its overlay meanwhile; run the command again",
                    planned_on->from->path);
    if (database_number(&overlay->db, "PRAGMA user_version") < 2)
        database_script(&overlay->db, TO_VERSION_2);
    int64_t first = min_i64(database_number(&overlay->db, "SELECT max(id) FROM edits"), INT32_MAX) + 1;
    for (size_t i = 0; i < count; i++)
        insert_edit(overlay, first + (int64_t)i, first, &surgeries[i], files[i].name);
    seal_rows(overlay, first, surgeries, count);
    overlay->touched_edits = true;
    return 0;
}

static int write_values(struct overlay *overlay, const struct surgery *surgery, struct data_file *file,
                        struct error *err)
{
    uint64_t offset = 0;
    if (data_create(overlay, file, err) < 0)
        return -1;
    vec_each (value, &surgery->values) {
        struct region region = region_whole(*value);
        if (data_write(overlay, file, &region, region_bytes(&region), offset, err) < 0)
            return -1;
        offset += region_bytes(&region);
    }
    return data_sync(overlay, file, err);
}

int edits_store(struct overlay *overlay, const struct model *planned_on, const struct surgery *surgeries, size_t count,
                struct error *err)
{
    struct data_file *files = xcalloc(count, sizeof *files);
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < count; i++)
        rc = surgeries[i].values.count ? write_values(overlay, &surgeries[i], &files[i], err) : 0;
    if (rc == 0 && (rc = overlay_begin(overlay, err)) == 0)
        rc = overlay_end(overlay, insert_edits(overlay, planned_on, surgeries, files, count, err), err);
    for (size_t i = 0; i < count; i++)
        data_close(overlay, &files[i], rc == 0);
    free(files);
    return rc;
}

/* Undoing. */

/* Gives the path of a write that was made after the command and rests on it, or NULL. */
static const char *find_later_write(struct overlay *overlay, int64_t command)
{
    struct database *db = &overlay->db;
    struct map subjects = {0};
    entry_list rows = {0};
    const char *path = database_number(db, "SELECT count(groups) FROM overlay") ? "param_groups.json" : NULL;
    for (sqlite3_stmt *edits = database_query(db, "SELECT steps FROM edits WHERE command = ?", "i", command);
         database_next(db, edits);) {
        json_t *steps = json_from_text(column_text(edits, 0));
        json_keep(&overlay->arena, steps);
        surgery_subjects(steps, &subjects);
    }
    find_rows(overlay->current, &subjects, false, &rows);
    path = rows.count ? rows.at[0]->path : path;
    for (sqlite3_stmt *twice = database_query(
             db, "SELECT path FROM changes WHERE ? || ':' || path IN (SELECT path FROM changes)", "i", command);
         database_next(db, twice);)
        path = arena_strdup(&overlay->arena, column_text(twice, 0));
    vec_free(&rows);
    map_free(&subjects);
    return path;
}

static int undo_last(struct overlay *overlay, struct error *err)
{
    struct database *db = &overlay->db;
    int64_t before = edits_count(db);
    if (!before)
        return fail(err, EAGAIN, "another process has undone the edit meanwhile");
    int64_t command = database_number(db, "SELECT max(command) FROM edits");
    const char *later = find_later_write(overlay, command),
               *prefix = arena_format(&overlay->arena, "%" PRId64 ":", command);
    if (later)
        return fail(err, EBUSY,
                    "%s was primed or written after the last edit, and rests on it; drop that first by giving its path "
                    "to `ckptfs revert`",
                    later);
    database_run(db, "UPDATE changes SET path = substr(path, length(?1) + 1) WHERE path GLOB ?1 || '*'", "s", prefix);
    database_run(db, "UPDATE patches SET path = substr(path, length(?1) + 1) WHERE path GLOB ?1 || '*'", "s", prefix);
    database_run(db, "UPDATE overlay SET groups = (SELECT groups FROM edits WHERE id = ?)", "i", command);
    rows_set_groups_time(
        db, database_number(db, "SELECT groups_ns FROM edits WHERE id = (SELECT max(command) FROM edits)"));
    database_run(db, "DELETE FROM edits WHERE command = ?", "i", command);
    int64_t after = edits_count(db);
    for (int64_t i = 0; i < before - after && command <= INT32_MAX; i++)
        rows_drop(overlay, arena_format(&overlay->arena, "%" PRId64 "=", command + i));
    if (!after)
        edits_drop_table(db);
    overlay->touched_edits = true;
    return (int)(before - after);
}

int edits_undo_last(struct overlay *overlay, struct error *err)
{
    const struct model *model = overlay_model(overlay);
    int rc = model->from->edit_count
                 ? 0
                 : fail(err, ENOENT, "%s: has no edit to undo; `ckptfs status` lists its changes", model->from->path);
    model_drop(model);
    return rc < 0 || overlay_begin(overlay, err) < 0 ? -1 : overlay_end(overlay, undo_last(overlay, err), err);
}

/* Listing. */

static void list_rows(struct database *db, sqlite3_stmt *rows, struct arena *arena, overlay_records *records)
{
    while (database_next(db, rows))
        vec_push(records, (struct overlay_record){.changed_ns = column_int(rows, 0),
                                                  .kind = arena_strdup(arena, column_text(rows, 1)),
                                                  .subject = arena_strdup(arena, column_text(rows, 2))});
}

#define LIST_WRITES                                                                                     \
    "SELECT changed_ns, CASE WHEN path IN (SELECT path FROM patches) THEN 'written' ELSE 'primed' END," \
    "  ltrim(path, '0123456789:'), rowid FROM changes "                                                 \
    "UNION ALL SELECT ?, 'written', 'param_groups.json', 0 FROM overlay WHERE groups IS NOT NULL "
#define LIST_EDITS                                                                                       \
    "UNION ALL SELECT groups_ns, 'written', 'param_groups.json', 0 FROM edits WHERE groups IS NOT NULL " \
    "UNION ALL SELECT changed_ns, 'edit', ltrim(option, '-') || ' ' || argument, id FROM edits "

int overlay_list(const struct place *place, struct arena *arena, overlay_records *records, struct error *err)
{
    const char *path = place->overlay ? arena_format(arena, "%s/overlay.sqlite", place->overlay) : NULL;
    if (!path || (access(path, F_OK) < 0 && (errno == ENOENT || errno == ENOTDIR)))
        return 0;
    struct database db;
    int rc = database_open(&db, path, SQLITE_OPEN_READWRITE, err);
    database_script(&db, "PRAGMA trusted_schema = OFF; BEGIN");
    if (rc == 0 && (rc = overlay_check_version(&db, err)) > 0) {
        const char *query = edits_count(&db) ? LIST_WRITES LIST_EDITS "ORDER BY 1, 4" : LIST_WRITES "ORDER BY 1, 4";
        list_rows(&db, database_query(&db, query, "i", rows_groups_time(&db)), arena, records);
        rc = database_check(&db, err);
    }
    database_close(&db);
    return rc;
}

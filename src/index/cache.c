/* Finds the index of a checkpoint, builds it where it does not hold, and does without it where it cannot be kept. */
#include <stdio.h>
#include <unistd.h>

#include "base/checked.h"
#include "base/threads.h"
#include "index/folder.h"
#include "index/piece_text.h"
#include "index/tables.h"

static const char IN_MEMORY[] = ":memory:";

/* An index that someone keeps locked for longer than this is built again. */
enum { PATIENCE_MS = 5000 };

static int build_in_memory(struct index *index, struct database *db, struct error *err)
{
    bool durable;
    if (database_open(db, IN_MEMORY, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE, err) < 0)
        return -1;
    return index_build(db, &index->location, &index->options, &durable, err) < 0 ? -1 : 0;
}

static bool read_pieces(struct index *index, struct stored_tensor *stored)
{
    struct error ignored;
    sqlite3_stmt *rows = database_query(&index->db, "SELECT list, count FROM pieces WHERE id = ?", "i",
                                        index_tensor_id(&stored->tensor));
    const char *text = database_next(&index->db, rows) ? column_text(rows, 0) : NULL;
    bool sound = text && pieces_checksum(text, column_int(rows, 1)) == stored->checksum;
    if (sound) {
        vec_free(&stored->tensor.pieces); /* An earlier try may have run out of memory half-way. */
        pieces_read(text, &stored->tensor, (size_t)column_int(rows, 1), &index->files, &index->arena);
    }
    sqlite3_reset(rows);
    database_check(&index->db, &ignored);
    return sound;
}

/* Drops an index that has rotted, and goes on with one in memory if that is the same in all else. */
static bool replace_rotten(struct index *index, struct error *err)
{
    struct database fresh;
    if (!index->place.index || text_is(index->db.path, IN_MEMORY))
        return false;
    unlink(index->place.index);
    if (build_in_memory(index, &fresh, err) < 0 || tables_seal(&fresh) != index->seal) {
        database_close(&fresh);
        return false;
    }
    database_close(&index->db);
    database_move(&index->db, &fresh);
    return true;
}

int index_load_pieces(struct tensor *tensor, struct error *err)
{
    struct index *index = (struct index *)tensor->loader;
    struct stored_tensor *stored = (struct stored_tensor *)tensor;
    lock_take(&index->lock);
    bool sound = read_pieces(index, stored) || (replace_rotten(index, err) && read_pieces(index, stored));
    lock_release(&index->lock);
    return sound
               ? 0
               : fail(err, EIO, "%s: the index is corrupt and the checkpoint has changed; open it again", index->path);
}

static int stat_one(void *context, size_t index, size_t worker, struct error *err)
{
    (void)worker;
    const struct fileset *files = context;
    const struct file *known = files->files.at[index];
    return known->adopted || file_is_as_stamped(known) ? 0 : fail(err, ESTALE, "%s has changed", known->name);
}

static bool has_same_naming_inputs(const struct index *index)
{
    struct naming_options now = *index->given;
    struct arena arena = {0};
    struct error ignored;
    bool same = naming_options_complete(&now, &index->location, &arena, &ignored) == 0 &&
                naming_inputs_digest(&now) == naming_inputs_digest(&index->options);
    arena_free(&arena);
    return same;
}

bool index_is_current(const struct index *index)
{
    struct fileset now;
    struct error ignored;
    bool current = has_same_naming_inputs(index);
    location_init_files(&index->location, &now);
    vec_each (listing, &index->files.listings)
        current = current && fileset_list(&now, (*listing)->folder)->digest == (*listing)->digest;
    fileset_free(&now);
    return current &&
           parallel_for(index->files.files.count, storage_width(), stat_one, (void *)&index->files, &ignored) == 0;
}

static bool open_existing(struct index *index)
{
    struct error ignored;
    if (database_open(&index->db, index->place.index, SQLITE_OPEN_READWRITE, &ignored) == 0) {
        index->db.patience_ms = PATIENCE_MS;
        /* One transaction lasts until the model has been read, since each takes a dozen system calls. */
        database_script(&index->db,
                        "PRAGMA trusted_schema = OFF; PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY; BEGIN");
    }
    index->seal = tables_seal(&index->db);
    if (index->seal && index_load_files(index))
        return true;
    database_close(&index->db);
    fileset_free(&index->files);
    location_init_files(&index->location, &index->files);
    return false;
}

/* Builds beside the old index and renames, so that readers never see half of one. */
static int build_on_disk(struct index *index, struct error *err)
{
    struct database db;
    bool durable = false;
    char *fresh = xformat("%s.new", index->place.index);
    unlink(fresh);
    int rc = database_open(&db, fresh, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE, err) < 0
                 ? INDEX_UNWRITABLE
                 : index_build(&db, &index->location, &index->options, &durable, err);
    database_close(&db);
    if (rc == 0 && (!durable || rename(fresh, index->place.index) < 0)) {
        error_set(err, EIO, "%s", durable ? strerror(errno) : "a file of the checkpoint could not be read");
        rc = INDEX_UNWRITABLE;
    }
    unlink(fresh);
    free(fresh);
    return rc;
}

/* The caller holds the folder's lock. Another process may have built the index while this one waited for that. */
static int build_unless_built(struct index *index, struct error *err)
{
    if (open_existing(index))
        return 0;
    int rc = build_on_disk(index, err);
    if (rc < 0 || open_existing(index))
        return rc;
    error_set(err, ESTALE, "the checkpoint is being written to");
    return INDEX_UNWRITABLE;
}

/* A step that is made of several files has no path of its own, so one of those stands for it. */
static const char *path_on_disk(const struct index *index)
{
    return access(index->path, F_OK) < 0 && index->files.files.count ? index->files.files.at[0]->path : index->path;
}

static int open_or_build(struct index *index, struct error *err)
{
    if (!index->place.index) {
        error_set(err, ENOENT, "there is no home folder");
        return INDEX_UNWRITABLE;
    }
    if (open_existing(index))
        return 0;
    struct index_folder folder;
    if (index_folder_lock(&folder, index->place.index, err) < 0)
        return INDEX_UNWRITABLE;
    int rc = build_unless_built(index, err);
    database_rollback(&index->db); /* Tidying the folder can take seconds, for which no writer should wait. */
    if (rc == 0)
        index_folder_label(&folder, path_on_disk(index));
    else if (rc == -1 && access(index->place.index, F_OK) < 0)
        index_folder_remove_empty(&folder); /* Nothing is left behind for what was no checkpoint. */
    index_folder_unlock(&folder);
    if (rc == 0)
        index_folders_prune(index->place.index);
    return rc;
}

static void end_queries(void *db)
{
    database_end_queries(db);
}

static void close_database(void *db)
{
    database_close(db);
}

struct index *index_open(struct location *location, const char *state, const struct naming_options *options,
                         struct error *err)
{
    struct index *index = xcalloc(1, sizeof *index);
    index->location = *location;
    *location = (struct location){0};
    index->path = location_path(&index->location);
    index->given = options;
    index->options = *options;
    int rc = naming_options_complete(&index->options, &index->location, &index->arena, err);
    place_find(&index->place, state, index->path, &index->options);
    problems_init(&index->problems);
    location_init_files(&index->location, &index->files);
    lock_init(&index->lock, LOCK_INDEX);
    lock_set_repair(&index->lock, end_queries, &index->db);

    unwind_push(close_database, &index->db);
    if (rc == 0)
        rc = open_or_build(index, err);
    if (rc == INDEX_UNWRITABLE) {
        index->trouble = arena_strdup(&index->arena, err->text);
        rc = build_in_memory(index, &index->db, err);
        if (rc == 0)
            index_load_files(index);
    }
    if (rc == 0)
        rc = index_load_model(index, err);
    unwind_pop(close_database, &index->db);
    if (rc < 0)
        index_free(index);
    return rc < 0 ? NULL : index;
}

void index_free(struct index *index)
{
    if (!index)
        return;
    index_unload_model(index);
    database_close(&index->db);
    problems_free(&index->problems);
    fileset_free(&index->files);
    place_free(&index->place);
    location_free(&index->location);
    lock_destroy(&index->lock);
    arena_free(&index->arena);
    free(index->path);
    free(index);
}

const struct model *index_model(const struct index *index)
{
    return index->model;
}

const struct location *index_location(const struct index *index)
{
    return &index->location;
}

const struct place *index_place(const struct index *index)
{
    return &index->place;
}

const char *index_trouble(const struct index *index)
{
    return index->trouble;
}

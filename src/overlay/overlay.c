/* The overlay's database: what it was made for, its transactions, and the model that it gives. */
#include <assert.h>
#include <inttypes.h>
#include <unistd.h>

#include "base/checked.h"
#include "overlay/store.h"
#include "store/disk.h"

/* docs/state.md describes it. A rollback journal, not WAL, since homes are often on NFS. */
static const char SCHEMA[] =
    "CREATE TABLE overlay(checkpoint TEXT NOT NULL, fingerprint TEXT NOT NULL, naming TEXT NOT NULL, changed_ns INT "
    "NOT NULL, groups TEXT);"
    "CREATE TABLE changes(path TEXT PRIMARY KEY, fqn TEXT NOT NULL, state TEXT, dtype TEXT NOT NULL, shape TEXT NOT "
    "NULL,"
    "  base TEXT NOT NULL, constant BLOB, is_number INT NOT NULL, changed_ns INT NOT NULL);"
    "CREATE TABLE patches(id INTEGER PRIMARY KEY, path TEXT NOT NULL, offsets TEXT NOT NULL, sizes TEXT NOT NULL,"
    "  flat_start INT NOT NULL, flat_count INT NOT NULL, file TEXT NOT NULL);"
    "CREATE TABLE files(name TEXT NOT NULL);"
    "CREATE INDEX patches_by_path ON patches(path);"
    "PRAGMA user_version = 1";

static const char COUNT_CONTENTS[] = "SELECT (SELECT count(*) FROM changes) + (SELECT count(groups) FROM overlay)";
static const char HAS_CONTENTS[] =
    "SELECT EXISTS (SELECT 1 FROM changes) OR EXISTS (SELECT 1 FROM overlay WHERE groups IS NOT NULL)"
    "  OR (SELECT user_version FROM pragma_user_version) > 1";
static const char REMEDY[] = "--no-overlay reads the checkpoint as saved, and `ckptfs revert` drops the overlay";

int overlay_check_version(struct database *db, struct error *err)
{
    int64_t version = database_number(db, "PRAGMA user_version");
    if (database_check(db, err) < 0)
        return fail_in(err, "the overlay cannot be read (%s)", REMEDY);
    if (version > OVERLAY_VERSION)
        return fail(err, EPROTO,
                    "%s: is of overlay format %" PRId64 ", from a newer ckptfs; upgrade, or use --no-overlay", db->path,
                    version);
    return version > 0;
}

/* The overlay lists the files that it covers, so that neither a stray file nor a reader that has learnt to read more
 * can change the fingerprint. */
static int fingerprint_listed(struct overlay *overlay, char digest[DIGEST_SIZE], struct error *err)
{
    struct arena arena = {0};
    strings names = {0};
    for (sqlite3_stmt *rows = database_query(&overlay->db, "SELECT name FROM files ORDER BY rowid", "");
         database_next(&overlay->db, rows);)
        if (column_text(rows, 0))
            vec_push(&names, arena_strdup(&arena, column_text(rows, 0)));
    int rc = database_check(&overlay->db, err) < 0 ? -1 : index_fingerprint(overlay->index, &names, digest, err);
    vec_free(&names);
    arena_free(&arena);
    return rc;
}

static int record_identity(struct overlay *overlay, struct error *err)
{

    char digest[DIGEST_SIZE];
    strings names = {0};
    index_fingerprinted_files(overlay->index, &names);
    database_run(&overlay->db, "DELETE FROM files", "");
    vec_each (name, &names)
        database_run(&overlay->db, "INSERT INTO files VALUES(?)", "s", *name);
    vec_free(&names);
    if (fingerprint_listed(overlay, digest, err) < 0)
        return -1;
    database_run(&overlay->db, "UPDATE overlay SET checkpoint = ?, fingerprint = ?, naming = ?", "sss",
                 overlay->base->from->path, digest, index_place(overlay->index)->naming);
    return 0;
}

/* An overlay with nothing in it fits any checkpoint. */
static int check_identity(struct overlay *overlay, struct error *err)
{
    struct database *db = &overlay->db;
    char digest[DIGEST_SIZE];
    if (!database_number(db, HAS_CONTENTS))
        return database_check(db, err);
    if (fingerprint_listed(overlay, digest, err) < 0)
        return -1;
    int rc = 0;
    const char *naming = index_place(overlay->index)->naming;
    for (sqlite3_stmt *rows = database_query(db, "SELECT fingerprint, naming FROM overlay", "");
         database_next(db, rows);) {
        const char *then = column_text(rows, 1);
        if (!text_is(column_text(rows, 0), digest))
            rc = fail(err, ESTALE, "%s: is not the save that the overlay in %s was made for; %s",
                      overlay->base->from->path, overlay->folder, REMEDY);
        else if (!text_is(then, naming))
            rc = fail(err, ESTALE,
                      "%s: its overlay was made with other naming options (%s); give the same again, and count a "
                      "ckptfs.names as --names. Or: %s",
                      overlay->base->from->path, then && *then ? then + 1 : "none", REMEDY);
    }
    return database_check(db, err) < 0 ? -1 : rc;
}

static void publish(struct overlay *overlay, const struct model *model)
{
    model_drop(overlay->current);
    overlay->current = model;
    overlay->stale = false;
    overlay->changed_ns = model->changed_ns;
}

/* The caller is in a transaction, if there is a database. */
static int reload(struct overlay *overlay, struct error *err)
{
    overlay->stale = true;
    int filled = overlay->db.handle ? overlay_check_version(&overlay->db, err) : 0;
    if (filled < 0 || (filled && check_identity(overlay, err) < 0))
        return -1;
    const struct model *model = filled ? rows_apply_all(overlay, err) : model_hold(overlay->base);
    if (!model)
        return -1;
    publish(overlay, model);
    return 0;
}

/* Keeps the connection on whichever file is at the path now. 1 if that has changed. */
static int connect_db(struct overlay *overlay, bool create, struct error *err)
{
    struct stat status = {0};
    bool exists = overlay->db_path && stat(overlay->db_path, &status) == 0;
    if (!exists && overlay->db_path && errno != ENOENT && errno != ENOTDIR &&
        !(errno == EACCES && access(overlay->folder, F_OK) < 0))
        return fail_errno(err, "%s", overlay->db_path);
    if (exists ? overlay->db.handle && status.st_ino == overlay->inode : !overlay->db.handle && !create)
        return 0;
    database_close(&overlay->db);
    if (!exists && !create)
        return 1;
    if (database_open(&overlay->db, overlay->db_path, SQLITE_OPEN_READWRITE | (create ? SQLITE_OPEN_CREATE : 0), err) <
        0) {
        database_close(&overlay->db);
        return -1;
    }
    struct error later; /* a damaged file fails again, with a better message, when it is read */
    database_script(&overlay->db,
                    "PRAGMA trusted_schema = OFF; PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = FULL");
    database_check(&overlay->db, &later);
    overlay->inode = stat(overlay->db_path, &status) == 0 ? status.st_ino : 0;
    return 1;
}

static int refresh(struct overlay *overlay, struct error *err)
{
    struct database *db = &overlay->db;
    int moved = connect_db(overlay, false, err);
    if (moved < 0 || !db->handle)
        return moved < 0 ? -1 : moved || overlay->stale || !overlay->current ? reload(overlay, err) : 0;
    int64_t version = database_number(db, "PRAGMA data_version");
    if (!moved && !db->failure && version == overlay->data_version)
        return 0;
    overlay->data_version = version;
    database_script(db, "BEGIN");
    int rc = reload(overlay, err);
    database_rollback(db);
    return rc;
}

static const struct model *with_missing_states(const struct model *saved, const struct overlay_options *options)
{
    struct error cannot_fail;
    struct editor *editor = editor_begin(saved, NULL);
    editor_apply(editor, &(struct edit){.kind = EDIT_OPTIMIZER, .optimizer = options->chosen, .step = options->step},
                 &cannot_fail);
    return editor_end(editor, 0);
}

static void forget_transaction(struct overlay *overlay)
{
    overlay->touched.count = overlay->dropped.count = 0;
    overlay->touched_groups = overlay->touched_edits = false;
    arena_free(&overlay->arena);
}

/* Closing rolls back without needing memory. The next user connects again, and reads what was committed. */
static void repair(void *context)
{
    struct overlay *overlay = context;
    database_close(&overlay->db);
    forget_transaction(overlay);
    overlay->stale = true;
}

struct overlay *overlay_open(struct index *index, const struct overlay_options *options, struct error *err)
{
    struct overlay *overlay = xcalloc(1, sizeof *overlay);
    overlay->index = index;
    overlay->options = options;
    overlay->readers_fd = -1;
    overlay->folder = options->ignored ? NULL : index_place(index)->overlay;
    if (overlay->folder) {
        overlay->db_path = xformat("%s/overlay.sqlite", overlay->folder);
        overlay->data_folder = xformat("%s/data", overlay->folder);
    }
    lock_init(&overlay->lock, LOCK_OVERLAY);
    lock_set_repair(&overlay->lock, repair, overlay);
    overlay->base = with_missing_states(index_model(index), options);
    if (options->keeps_values)
        overlay_keep_values(overlay);
    if (refresh(overlay, err) == 0)
        return overlay;
    overlay_free(overlay);
    return NULL;
}

void overlay_free(struct overlay *overlay)
{
    if (!overlay)
        return;
    if (overlay->options->keeps_values)
        overlay_release_values(overlay);
    model_drop(overlay->current);
    model_drop(overlay->base);
    database_close(&overlay->db);
    lock_destroy(&overlay->lock);
    vec_free(&overlay->touched);
    vec_free(&overlay->dropped);
    free(overlay->db_path);
    free(overlay->data_folder);
    free(overlay);
}

/* Returns how many changes there were. The time moves on, so that live mounts see a new version. */
static int empty_tables(struct database *db)
{
    database_script(db, "BEGIN EXCLUSIVE");
    int count = (int)(database_number(db, COUNT_CONTENTS) + edits_drop_table(db));
    database_script(db, "DELETE FROM changes; DELETE FROM patches");
    database_run(db, "UPDATE overlay SET groups = NULL, changed_ns = max(changed_ns + 1, ?)", "i", wall_clock_ns());
    database_script(db, "COMMIT");
    return count;
}

/* The rows go first and the files afterwards, under a lock that keeps writers from committing. A write that overlaps
 * this is therefore either dropped whole or kept whole. */
int overlay_discard(const struct place *place, struct error *err)
{
    if (!place->overlay || access(place->overlay, F_OK) < 0)
        return 0;
    struct database db;
    char *path = xformat("%s/overlay.sqlite", place->overlay), *journal = xformat("%s-journal", path);
    int filled = database_open(&db, path, SQLITE_OPEN_READWRITE, err) < 0 ? -1 : overlay_check_version(&db, err);
    int rc = filled < 0 && err->code == EPROTO ? -1 : filled > 0 ? empty_tables(&db) : 0;
    database_script(&db, "BEGIN EXCLUSIVE");
    bool is_sound = filled > 0 && !db.failure;
    bool is_swept = rc >= 0 && data_sweep(place->overlay, is_sound ? &db : NULL);
    if (rc >= 0 && (!is_sound || (is_swept && !database_number(&db, HAS_CONTENTS)))) {
        unlink(journal);
        if (unlink(path) < 0 && errno != ENOENT)
            rc = fail_errno(err, "cannot remove %s", path);
        data_remove_folders(place->overlay);
    }
    database_close(&db);
    free(journal);
    free(path);
    return rc;
}

const struct model *overlay_model(struct overlay *overlay)
{
    struct error err;
    lock_take(&overlay->lock);
    if (refresh(overlay, &err) < 0)
        problems_add(overlay->base->from->problems, PROBLEM_NOTE, "%s", err.text);
    const struct model *model = model_hold(overlay->current);
    lock_release(&overlay->lock);
    return model;
}

const struct model *overlay_base(const struct overlay *overlay)
{
    return overlay->base;
}

int64_t overlay_changed_ns(const struct overlay *overlay)
{
    return overlay->changed_ns;
}

const char *overlay_folder(const struct overlay *overlay)
{
    return overlay->folder;
}

void overlay_keep_values(struct overlay *overlay)
{
    lock_take(&overlay->lock);
    if (overlay->readers_fd < 0 && overlay->folder)
        overlay->readers_fd = data_lock_for_reading(overlay->folder);
    overlay->keepers++;
    lock_release(&overlay->lock);
}

static int sweep_after_readers(void *context, struct error *err)
{
    struct overlay *overlay = context;
    if (refresh(overlay, err) < 0 || !overlay->db.handle)
        return -1;
    database_script(&overlay->db, "BEGIN");
    data_sweep(overlay->folder, &overlay->db);
    database_rollback(&overlay->db);
    return 0;
}

void overlay_release_values(struct overlay *overlay)
{
    struct error ignored; /* What is left now goes with the next sweep. */
    lock_take(&overlay->lock);
    assert(overlay->keepers > 0);
    if (--overlay->keepers == 0) {
        if (data_unlock(overlay->folder, overlay->readers_fd) &&
            memory_guard(sweep_after_readers, overlay, &ignored) == OUT_OF_MEMORY)
            repair(overlay);
        overlay->readers_fd = -1;
    }
    lock_release(&overlay->lock);
}

/* Starts a transaction on the file that is at the overlay's path once the lock is won, since a revert may remove the
 * file meanwhile. Returns 1 if that is another file than before. */
static int lock_database(struct overlay *overlay, struct error *err)
{
    struct stat status;
    for (int moved = 0;; database_close(&overlay->db)) {
        int connected = data_prepare(overlay, err) < 0 ? -1 : connect_db(overlay, true, err);
        if (connected < 0)
            return -1;
        moved |= connected;
        database_script(&overlay->db, "BEGIN IMMEDIATE");
        if (stat(overlay->db_path, &status) == 0 ? status.st_ino == overlay->inode : errno != ENOENT)
            return moved;
    }
}

static int begin_locked(struct overlay *overlay, struct error *err)
{
    struct database *db = &overlay->db;
    int moved = lock_database(overlay, err);
    if (moved < 0)
        return -1;
    int64_t version = database_number(db, "PRAGMA data_version");
    int filled = database_check(db, err) < 0 ? -1 : overlay_check_version(db, err);
    if (filled < 0 || ((moved || overlay->stale || version != overlay->data_version) && reload(overlay, err) < 0))
        return -1;
    overlay->data_version = version;
    if (!filled) {
        database_script(db, SCHEMA);
        database_run(db, "INSERT INTO overlay VALUES('', '', '', 0, NULL)", "");
    }
    /* Times tell versions apart, so they must rise whatever the clocks of the machines do. */
    overlay->now = max_i64(wall_clock_ns(), overlay->current->changed_ns + 1);
    database_run(db, "UPDATE overlay SET changed_ns = ?", "i", overlay->now);
    if (!database_number(db, HAS_CONTENTS) && record_identity(overlay, err) < 0)
        return -1;
    if (!overlay->swept) /* A process that was killed before its commit has left its file behind. */
        data_sweep(overlay->folder, db);
    overlay->swept = true;
    return database_check(db, err);
}

int overlay_begin(struct overlay *overlay, struct error *err)
{
    lock_take(&overlay->lock);
    return begin_locked(overlay, err) < 0 ? overlay_end(overlay, -1, err) : 0;
}

/* What cannot be read back must not be committed, so the new model is made first. */
static int commit(struct overlay *overlay, struct error *err)
{
    const struct model *next = database_check(&overlay->db, err) < 0 ? NULL
                               : overlay->touched_edits              ? rows_apply_all(overlay, err)
                                                                     : rows_apply_touched(overlay, err);
    if (!next)
        return -1;
    database_script(&overlay->db, "COMMIT");
    if (database_check(&overlay->db, err) < 0) {
        model_drop(next);
        return -1;
    }
    publish(overlay, next);
    data_remove(overlay->folder, &overlay->dropped);
    return 0;
}

int overlay_end(struct overlay *overlay, int rc, struct error *err)
{
    if (rc < 0 || commit(overlay, err) < 0) {
        database_rollback(&overlay->db);
        rc = -1;
    }
    forget_transaction(overlay);
    lock_release(&overlay->lock);
    return rc;
}

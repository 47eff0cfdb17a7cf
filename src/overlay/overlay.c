#include "overlay/overlay.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/checked.h"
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
static const char REMEDY[] = "--no-overlay reads the checkpoint as saved, and `ckptfs revert` drops the overlay";

/* 1 if it has tables, 0 if it is still blank. */
static int check_version(struct database *db, struct error *err)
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
    int rc = database_check(&overlay->db, err) < 0 ? -1 : catalog_fingerprint(overlay->catalog, &names, digest, err);
    vec_free(&names);
    arena_free(&arena);
    return rc;
}

static int record_identity(struct overlay *overlay, struct error *err)
{
    const struct catalog *catalog = overlay->catalog;
    char digest[DIGEST_SIZE];
    strings names = {0};
    catalog_vital_files(catalog, &names);
    database_run(&overlay->db, "DELETE FROM files", "");
    vec_each (name, &names)
        database_run(&overlay->db, "INSERT INTO files VALUES(?)", "s", *name);
    vec_free(&names);
    if (fingerprint_listed(overlay, digest, err) < 0)
        return -1;
    database_run(&overlay->db, "UPDATE overlay SET checkpoint = ?, fingerprint = ?, naming = ?", "sss", catalog->path,
                 digest, catalog->place.naming);
    return 0;
}

/* An overlay with nothing in it fits any checkpoint. */
static int check_identity(struct overlay *overlay, struct error *err)
{
    struct database *db = &overlay->db;
    char digest[DIGEST_SIZE];
    if (database_number(db, COUNT_CONTENTS) == 0)
        return database_check(db, err);
    if (fingerprint_listed(overlay, digest, err) < 0)
        return -1;
    int rc = 0;
    const char *naming = overlay->catalog->place.naming;
    for (sqlite3_stmt *rows = database_query(db, "SELECT fingerprint, naming FROM overlay", "");
         database_next(db, rows);) {
        const char *then = column_text(rows, 1);
        if (!text_is(column_text(rows, 0), digest))
            rc = fail(err, ESTALE, "%s: is not the save that the overlay in %s was made for; %s",
                      overlay->catalog->path, overlay->catalog->place.overlay, REMEDY);
        else if (!text_is(then, naming))
            rc = fail(err, ESTALE,
                      "%s: its overlay was made with other naming options (%s); give the same again. Or: %s",
                      overlay->catalog->path, then && *then ? then + 1 : "none", REMEDY);
    }
    return database_check(db, err) < 0 ? -1 : rc;
}

static void publish(struct overlay *overlay, struct snapshot *snapshot)
{
    snapshot_drop(overlay->current);
    overlay->current = snapshot;
    overlay->stale = false;
    overlay->changed_ns = snapshot->changed_ns;
}

/* Within a transaction. */
static int reload(struct overlay *overlay, struct error *err)
{
    overlay->stale = true;
    int filled = overlay->db.handle ? check_version(&overlay->db, err) : 0;
    if (filled < 0 || (filled && check_identity(overlay, err) < 0))
        return -1;
    struct snapshot *snapshot = snapshot_make(overlay->catalog, overlay->options->chosen, filled ? &overlay->db : NULL,
                                              overlay->data_folder, err);
    if (snapshot)
        publish(overlay, snapshot);
    return snapshot ? 0 : -1;
}

/* Keeps the connection on whichever file is at the path now. 1 if that has changed. */
static int connect_db(struct overlay *overlay, bool create, struct error *err)
{
    struct stat status = {0};
    bool exists = overlay->db_path && stat(overlay->db_path, &status) == 0;
    if (!exists && overlay->db_path && errno != ENOENT && errno != ENOTDIR &&
        !(errno == EACCES && access(overlay->catalog->place.overlay, F_OK) < 0))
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
        return moved < 0 ? -1 : moved || !overlay->current ? reload(overlay, err) : 0;
    int64_t version = database_number(db, "PRAGMA data_version");
    if (!moved && !db->failure && version == overlay->data_version)
        return 0;
    overlay->data_version = version;
    database_script(db, "BEGIN");
    int rc = reload(overlay, err);
    sqlite3_exec(db->handle, "ROLLBACK", NULL, NULL, NULL);
    return rc;
}

struct overlay *overlay_open(struct catalog *catalog, const struct overlay_options *options, struct error *err)
{
    struct overlay *overlay = xcalloc(1, sizeof *overlay);
    overlay->catalog = catalog;
    overlay->options = options;
    if (!options->ignored && catalog->place.overlay) {
        overlay->db_path = xformat("%s/overlay.sqlite", catalog->place.overlay);
        overlay->data_folder = xformat("%s/data", catalog->place.overlay);
    }
    lock_init(&overlay->lock, LOCK_OVERLAY);
    if (refresh(overlay, err) == 0)
        return overlay;
    overlay_free(overlay);
    return NULL;
}

void overlay_free(struct overlay *overlay)
{
    if (!overlay)
        return;
    snapshot_drop(overlay->current);
    database_close(&overlay->db);
    lock_destroy(&overlay->lock);
    vec_free(&overlay->dropped);
    free(overlay->db_path);
    free(overlay->data_folder);
    free(overlay);
}

int overlay_discard(const struct place *place, struct error *err)
{
    if (!place->overlay || access(place->overlay, F_OK) < 0)
        return 0;
    struct database db;
    char *path = xformat("%s/overlay.sqlite", place->overlay);
    int filled = database_open(&db, path, SQLITE_OPEN_READWRITE, err) < 0 ? -1 : check_version(&db, err);
    database_script(&db, "BEGIN EXCLUSIVE"); /* waits for a commit in progress */
    int rc = filled < 0 && err->code == EPROTO ? -1 : filled > 0 ? (int)database_number(&db, COUNT_CONTENTS) : 0;
    if (rc >= 0 && unlink(path) < 0 && errno != ENOENT)
        rc = fail_errno(err, "cannot remove %s", path);
    if (rc >= 0)
        disk_remove_tree(place->overlay);
    database_close(&db);
    free(path);
    return rc;
}

struct snapshot *overlay_snapshot(struct overlay *overlay)
{
    struct error err;
    lock_take(&overlay->lock);
    if (refresh(overlay, &err) < 0)
        problems_add(&overlay->catalog->problems, PROBLEM_NOTE, "%s", err.text);
    struct snapshot *snapshot = snapshot_hold(overlay->current);
    lock_release(&overlay->lock);
    return snapshot;
}

int overlay_prepare(struct overlay *overlay, struct error *err)
{
    if (overlay->options->ignored)
        return fail(err, EROFS, "nothing can be written with --no-overlay");
    if (!overlay->db_path)
        return fail(err, EROFS, "there is no home folder to keep the overlay in; name a folder with --state");
    if (access(overlay->data_folder, F_OK) == 0)
        return 0;
    if (disk_make_folders(overlay->data_folder, 0700, err) < 0)
        return fail_in(err, "the overlay needs a folder that can be written (--state)");
    char *folder = xstrdup(overlay->data_folder);
    for (int level = 0; level < 4 && strrchr(folder, '/') != folder;
         level++) { /* so that a crash keeps the way to it */
        struct error ignored;
        *strrchr(folder, '/') = '\0';
        disk_sync(folder, &ignored);
    }
    free(folder);
    return 0;
}

int overlay_create_data(struct overlay *overlay, char **name, struct error *err)
{
    for (;;) {
        char *path = xformat("%s/XXXXXX.bin", overlay->data_folder);
        struct stat status;
        int fd = mkostemps(path, (int)strlen(".bin"), O_CLOEXEC);
        if (fd < 0)
            error_set_errno(err, "cannot write in %s", overlay->data_folder);
        bool swept_away = fd >= 0 && flock(fd, LOCK_EX) == 0 && fstat(fd, &status) == 0 && status.st_nlink == 0;
        *name = fd < 0 || swept_away ? NULL : xstrdup(text_last(path, '/'));
        free(path);
        if (!swept_away)
            return fd;
        close(fd);
    }
}

void overlay_remove_data(const struct overlay *overlay, const char *name)
{
    char *path = xformat("%s/%s", overlay->data_folder, name);
    if (path_is_confined(name))
        unlink(path);
    free(path);
}

/* A process that was killed between writing a value and committing it leaves the file behind. */
static void sweep(struct overlay *overlay)
{
    struct map used = {0};
    struct arena arena = {0};
    for (sqlite3_stmt *rows = database_query(&overlay->db, "SELECT file FROM patches", "");
         database_next(&overlay->db, rows);)
        map_put(&used, arena_strdup(&arena, column_text(rows, 0)), overlay);
    DIR *folder = overlay->db.failure ? NULL : opendir(overlay->data_folder);
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        bool stray = text_has_suffix(entry->d_name, ".bin") && !map_get(&used, entry->d_name);
        int fd = stray ? openat(dirfd(folder), entry->d_name, O_RDWR | O_CLOEXEC) : -1;
        if (fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) == 0)
            unlinkat(dirfd(folder), entry->d_name, 0);
        if (fd >= 0)
            close(fd);
    }
    if (folder)
        closedir(folder);
    map_free(&used);
    arena_free(&arena);
    overlay->swept = true;
}

static int begin_locked(struct overlay *overlay, int64_t *now, struct error *err)
{
    struct database *db = &overlay->db;
    int moved = overlay_prepare(overlay, err) < 0 ? -1 : connect_db(overlay, true, err);
    if (moved < 0)
        return -1;
    database_script(db, "BEGIN IMMEDIATE");
    int64_t version = database_number(db, "PRAGMA data_version");
    int filled = database_check(db, err) < 0 ? -1 : check_version(db, err);
    if (filled < 0 || ((moved || overlay->stale || version != overlay->data_version) && reload(overlay, err) < 0))
        return -1;
    overlay->data_version = version;
    if (!filled) {
        database_script(db, SCHEMA);
        database_run(db, "INSERT INTO overlay VALUES('', '', '', 0, NULL)", "");
    }
    /* Times tell versions apart, so they must rise whatever the clocks of the machines do. */
    *now = max_i64(wall_clock_ns(), overlay->current->changed_ns + 1);
    database_run(db, "UPDATE overlay SET changed_ns = ?", "i", *now);
    if (database_number(db, COUNT_CONTENTS) == 0 && record_identity(overlay, err) < 0)
        return -1;
    if (!overlay->swept)
        sweep(overlay);
    return database_check(db, err);
}

int overlay_begin(struct overlay *overlay, int64_t *now, struct error *err)
{
    lock_take(&overlay->lock);
    return begin_locked(overlay, now, err) < 0 ? overlay_end(overlay, -1, err) : 0;
}

int overlay_end(struct overlay *overlay, int rc, struct error *err)
{
    struct database *db = &overlay->db;
    struct error ignored;
    struct snapshot *next = NULL;
    if (rc >= 0 && database_check(db, err) == 0) /* what cannot be read back must not be committed */
        next = snapshot_make(overlay->catalog, overlay->options->chosen, db, overlay->data_folder, err);
    if (next)
        database_script(db, "COMMIT");
    if (next && database_check(db, err) == 0) {
        publish(overlay, next);
    } else {
        rc = -1;
        snapshot_drop(next);
        database_check(db, &ignored);
        if (db->handle)
            sqlite3_exec(db->handle, "ROLLBACK", NULL, NULL, NULL);
    }
    vec_each (name, &overlay->dropped) {
        if (rc >= 0)
            overlay_remove_data(overlay, *name);
        free((char *)*name);
    }
    overlay->dropped.count = 0;
    lock_release(&overlay->lock);
    return rc;
}

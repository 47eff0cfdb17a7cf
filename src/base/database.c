#include "base/database.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

enum { USUAL_PATIENCE_MS = 60000, RETRY_MS = 2 };

/* SQLite reports a file system without locks (ENOLCK) as a lock that is busy, and waiting for that would never end. It
 * calls this straight after the failed fcntl, so errno tells the two apart. */
static int wait_for_lock(void *context, int earlier_tries)
{
    struct database *db = context;
    db->lacks_locks = errno == ENOLCK;
    if (db->lacks_locks || earlier_tries >= db->patience_ms / RETRY_MS)
        return 0;
    usleep(RETRY_MS * 1000);
    return 1;
}

/* SQLite has returned by now, so a jump does not pass through it. */
static bool note(struct database *db, int rc)
{
    if ((rc & 0xff) == SQLITE_NOMEM || rc == SQLITE_IOERR_NOMEM)
        out_of_memory();
    if (rc != SQLITE_OK && rc != SQLITE_ROW && rc != SQLITE_DONE && !db->failure) {
        db->failure = rc;
        snprintf(db->message, sizeof db->message, "%s",
                 db->lacks_locks ? "its file system has no working locks; --state DIR names another place"
                                 : sqlite3_errmsg(db->handle));
    }
    return !db->failure;
}

int database_open(struct database *db, const char *path, int flags, struct error *err)
{
    *db = (struct database){.path = xstrdup(path), .patience_ms = USUAL_PATIENCE_MS};
    /* The file is made with mknod, since closing a descriptor of our own would drop the locks that this process holds
     * on the file. */
    if (flags & SQLITE_OPEN_CREATE && *path == '/')
        (void)mknod(path, S_IFREG | 0600, 0);
    if (note(db, sqlite3_open_v2(path, &db->handle, flags | SQLITE_OPEN_NOMUTEX, NULL)))
        sqlite3_busy_handler(db->handle, wait_for_lock, db);
    return database_check(db, err);
}

void database_close(struct database *db)
{
    for (sqlite3_stmt *statement; db->handle && (statement = sqlite3_next_stmt(db->handle, NULL));)
        sqlite3_finalize(statement);
    map_free(&db->statements);
    sqlite3_close(db->handle);
    free(db->path);
    *db = (struct database){0};
}

void database_move(struct database *to, struct database *from)
{
    *to = *from;
    *from = (struct database){0};
    sqlite3_busy_handler(to->handle, wait_for_lock, to);
}

int database_check(struct database *db, struct error *err)
{
    int failure = db->failure & 0xff;
    db->failure = 0;
    if (!failure)
        return 0;
    int code = failure == SQLITE_FULL ? ENOSPC : failure == SQLITE_READONLY ? EROFS : EIO;
    return fail(err, code, "%s: %s", db->path, db->message);
}

void database_end_queries(struct database *db)
{
    db->failure = 0;
    for (sqlite3_stmt *statement = NULL; db->handle && (statement = sqlite3_next_stmt(db->handle, statement));)
        sqlite3_reset(statement);
}

void database_rollback(struct database *db)
{
    database_end_queries(db);
    if (db->handle && !sqlite3_get_autocommit(db->handle))
        database_script(db, "ROLLBACK");
    db->failure = 0;
}

void database_script(struct database *db, const char *sql)
{
    if (!db->failure)
        note(db, sqlite3_exec(db->handle, sql, NULL, NULL, NULL));
}

static sqlite3_stmt *prepare(struct database *db, const char *sql, const char *types, va_list values)
{
    sqlite3_stmt *statement = db->failure ? NULL : map_get(&db->statements, sql);
    if (!statement) {
        if (db->failure || !note(db, sqlite3_prepare_v2(db->handle, sql, -1, &statement, NULL)))
            return NULL;
        map_put(&db->statements, sql, statement);
    }
    for (int i = 0; types[i]; i++) {
        if (types[i] == 'i') {
            note(db, sqlite3_bind_int64(statement, i + 1, va_arg(values, int64_t)));
        } else if (types[i] == 's') {
            note(db, sqlite3_bind_text(statement, i + 1, va_arg(values, const char *), -1, SQLITE_STATIC));
        } else {
            const void *bytes = va_arg(values, const void *);
            note(db, sqlite3_bind_blob64(statement, i + 1, bytes, va_arg(values, size_t), SQLITE_STATIC));
        }
    }
    return statement;
}

sqlite3_stmt *database_query(struct database *db, const char *sql, const char *types, ...)
{
    va_list values;
    va_start(values, types);
    sqlite3_stmt *rows = prepare(db, sql, types, values);
    va_end(values);
    return rows;
}

bool database_next(struct database *db, sqlite3_stmt *rows)
{
    int rc = db->failure ? SQLITE_DONE : sqlite3_step(rows);
    if (rc == SQLITE_ROW)
        return true;
    note(db, rc);
    sqlite3_reset(rows);
    return false;
}

void database_run(struct database *db, const char *sql, const char *types, ...)
{
    va_list values;
    va_start(values, types);
    sqlite3_stmt *statement = prepare(db, sql, types, values);
    va_end(values);
    while (database_next(db, statement))
        continue;
}

int64_t database_number(struct database *db, const char *sql)
{
    sqlite3_stmt *rows = database_query(db, sql, "");
    int64_t number = database_next(db, rows) ? column_int(rows, 0) : 0;
    sqlite3_reset(rows);
    return number;
}

const char *column_text(sqlite3_stmt *rows, int column)
{
    const char *text = (const char *)sqlite3_column_text(rows, column);
    if (!text && sqlite3_errcode(sqlite3_db_handle(rows)) == SQLITE_NOMEM)
        out_of_memory();
    return text;
}

/* A thin layer over SQLite. Values are always bound, never pasted into SQL. The first failure sticks, and later
 * calls do nothing, so a caller runs a series of statements and checks once. Not for several threads at once. */
#pragma once

#include <sqlite3.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/map.h"
#include "base/memory.h"

struct database {
    sqlite3 *handle;
    char *path;
    struct map statements; /* The key is the SQL, which must be a literal. */
    int patience_ms;       /* How long to wait for another process's lock. The caller may change it. */
    bool lacks_locks;
    int failure; /* An SQLite result code. */
    char message[256];
};

/* `flags` are SQLite's. A file is created private to its owner. The database needs closing even on failure,
 * and only database_move may move the struct. */
int database_open(struct database *db, const char *path, int flags, struct error *err);
void database_close(struct database *db);
void database_move(struct database *to, struct database *from);
/* Reports the failure that has stuck, if any, and clears it. */
int database_check(struct database *db, struct error *err);
/* Ends every query, and forgets any failure. It needs no memory, so it suits a lock's repair. */
void database_end_queries(struct database *db);
/* The same, and it rolls back the open transaction, if there is one. */
void database_rollback(struct database *db);

/* Several statements without values. */
void database_script(struct database *db, const char *sql);
/* `types` has a letter for each value: i int64_t, s string or NULL, b a pointer followed by a size_t. */
void database_run(struct database *db, const char *sql, const char *types, ...);
/* Step through the result with database_next() until it is false, or end early with sqlite3_reset(). */
sqlite3_stmt *database_query(struct database *db, const char *sql, const char *types, ...);
bool database_next(struct database *db, sqlite3_stmt *rows);
/* The first column of the first row, or 0. */
int64_t database_number(struct database *db, const char *sql);

/* NULL only for an SQL NULL. */
const char *column_text(sqlite3_stmt *rows, int column);

static inline int64_t column_int(sqlite3_stmt *rows, int column)
{
    return sqlite3_column_int64(rows, column);
}

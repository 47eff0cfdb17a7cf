/* What the files of the overlay share. This header is private to src/overlay. */
#pragma once

#include "base/database.h"
#include "model/edit.h"
#include "overlay/overlay.h"

struct overlay {
    struct index *index;
    const struct overlay_options *options;
    const char *folder;          /* NULL if it is ignored, or there is no home */
    char *db_path, *data_folder; /* likewise */
    const struct model *base;    /* the saved model, with its missing states */
    _Atomic int64_t changed_ns;  /* of `current` */

    struct lock lock; /* Guards the rest. */
    struct database db;
    ino_t inode;
    int64_t data_version;
    const struct model *current;
    bool stale; /* the database has moved on to something that could not be loaded */
    bool swept;
    size_t keepers; /* the calls of overlay_keep_values() that are in force */
    int readers_fd; /* holds the readers' lock for them, or is -1 */

    /* What the open transaction has done. The strings are in the arena. */
    int64_t now;
    strings touched; /* the paths whose rows it has changed */
    bool touched_groups;
    strings dropped; /* the data files that go once it has committed */
    struct arena arena;
};

/* overlay.c: a transaction. Between the two calls the caller alone uses `db`, and `current` is up to date. overlay_end
 * commits durably if `rc` is not negative, and rolls back otherwise. If overlay_begin fails, there is nothing to end.
 */
int overlay_begin(struct overlay *overlay, struct error *err);
int overlay_end(struct overlay *overlay, int rc, struct error *err);

/* rows.c: these turn rows into edits, and give the edited model or NULL. The first applies all rows to `base`; the
 * second applies those that the transaction has touched to `current`. */
const struct model *rows_apply_all(struct overlay *overlay, struct error *err);
const struct model *rows_apply_touched(struct overlay *overlay, struct error *err);
/* These change rows within a transaction. rows_add_change keeps a row that is there already. */
void rows_add_change(struct overlay *overlay, const char *path, const struct change *change);
void rows_add_patch(struct overlay *overlay, const char *path, const struct region *part, const char *file);
void rows_drop(struct overlay *overlay, const char *path);
void rows_set_groups(struct overlay *overlay, const json_t *groups);

/* data.c */
struct data_file {
    int fd;
    char *name;
};

/* Makes the overlay's folders. */
int data_prepare(struct overlay *overlay, struct error *err);
/* Makes a data file, which no sweep takes until it is closed. */
int data_create(struct overlay *overlay, struct data_file *file, struct error *err);
/* Takes a file that was never made, too. */
void data_close(struct overlay *overlay, struct data_file *file, bool is_committed);
/* Removes files that no row names any more, or leaves them to the last reader. */
void data_remove(const char *folder, const strings *names);
/* Removes every file that no row names and no process is writing. The caller is in a transaction of `db`, which may be
 * NULL if it cannot be read. Returns false if readers have put that off. */
bool data_sweep(const char *folder, struct database *db);
/* Takes the readers' lock, and returns its descriptor or -1. */
int data_lock_for_reading(const char *folder);
/* Gives the lock up. Returns whether some removal has waited for the readers. */
bool data_unlock(const char *folder, int fd);
/* Removes the folders, unless a writer has put something in them meanwhile. */
void data_remove_folders(const char *folder);

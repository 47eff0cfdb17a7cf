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
    bool touched_groups, touched_edits;
    strings dropped; /* the data files that go once it has committed */
    struct arena arena;
};

/* overlay.c: a transaction. Between the two calls the caller alone uses `db`, and `current` is up to date. overlay_end
 * commits durably if `rc` is not negative, and rolls back otherwise. If overlay_begin fails, there is nothing to end.
 */
int overlay_begin(struct overlay *overlay, struct error *err);
int overlay_end(struct overlay *overlay, int rc, struct error *err);
/* 1 if the database has tables, 0 if it is still blank. */
int overlay_check_version(struct database *db, struct error *err);

/* edits.c */
/* Makes the overlay one of version 1 again. Returns how many edits, and groups sealed beneath them, that drops. */
int64_t edits_drop_table(struct database *db);
/* The model that the last edit gives, or the base if there is none; NULL on failure. */
const struct model *edits_apply_all(struct overlay *overlay, struct error *err);

/* rows.c: these turn rows into edits, and give the edited model or NULL. The first applies all that the overlay holds
 * to `base`; the second applies the rows that the transaction has touched to `current`. */
const struct model *rows_apply_all(struct overlay *overlay, struct error *err);
const struct model *rows_apply_touched(struct overlay *overlay, struct error *err);
/* Applies the rows that are sealed beneath one of the table `edits`, and these groups, which may be NULL. */
const struct model *rows_apply_sealed(struct overlay *overlay, const struct model *model, int64_t edit,
                                      const char *groups, struct error *err);
/* Always fails, saying that the record of this path does not fit. */
int rows_refuse(const struct database *db, const char *path, struct error *err);
/* When the groups were written, or 0 if a release that did not record that has written them. */
int64_t rows_groups_time(struct database *db);
void rows_set_groups_time(struct database *db, int64_t changed_ns);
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
/* Streams the first bytes of a region to a place in the file. */
int data_write(struct overlay *overlay, const struct data_file *file, const struct region *value, uint64_t bytes,
               uint64_t offset, struct error *err);
/* Makes the file durable, as it must be before a row names it. */
int data_sync(struct overlay *overlay, const struct data_file *file, struct error *err);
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

/* The files and folders of one checkpoint that have been looked at. It confines names to the checkpoint, and it is
 * the record by which an index knows that it is still current. Not for several threads at once. */
#pragma once

#include "base/map.h"
#include "base/text.h"
#include "store/window.h"

struct listing {
    const char *folder;     /* It is relative to the root, and "" for the root itself. */
    strings files, folders; /* They are in natural order. A dangling link counts as a file. */
    int failure;            /* An errno value if the folder is there but could not be listed in full, else 0. */
    uint64_t digest;        /* Of the names and the failure. */
};

struct fileset {
    const char *root;
    bool includes_parent; /* Names may start with one "../", and are then confined to the folder above the root. */
    VEC(struct file *) files;
    VEC(struct listing *) listings;
    struct map files_by_name, listings_by_name, confined_folders;
    struct arena arena;
};

void fileset_init(struct fileset *set, const char *root);
void fileset_free(struct fileset *set);

/* The same file for the same name. One that is absent, or whose name leads outside the root, even through
 * a linked folder, has a fault. A file that is itself a link is followed. `folder` is relative to the root. */
struct file *fileset_add(struct fileset *set, const char *folder, const char *name) NEVER_NULL;
/* Empty if there is no such folder. One that cannot be listed has a failure, and must not be taken as empty. The
 * litter of desktops, and temporary files, are left out. */
const struct listing *fileset_list(struct fileset *set, const char *folder) NEVER_NULL;
/* "folder/name", or the name alone in the root. */
const char *fileset_join(struct fileset *set, const char *folder, const char *name) NEVER_NULL;

/* Whether the system has refused to list a folder or to read a file. That may pass, so what was learnt from the set
 * should not be cached. */
bool fileset_had_io_error(const struct fileset *set);

/* Fails, naming the folder, if it could not be listed. */
int listing_check(const struct listing *listing, struct error *err);
/* The first file that has this name in any letter case, or NULL. */
const char *listing_find(const struct listing *listing, const char *name);
/* Whether a relative path stays below the folder that it starts from. */
bool path_is_confined(const char *path);
/* Whether it is named as copiers, editors and trainers name what they have not finished. */
bool name_is_temporary(const char *name);

/* What a format must provide, and the means by which it finds its files. A unit is a set of files that one format
 * reads together, such as a DCP folder, or an index and its shards. A checkpoint is one or more units. */
#pragma once

#include "codec/pickle.h"
#include "format/filename.h"

struct unit_file {
    const char *name; /* It is relative to the unit's folder. */
    int number;       /* The file's rank, or its place among numbered files. */
};

/* How the names of numbered files are formed. `before` is NULL in a unit of other files. */
struct numbering {
    const char *before, *after; /* The text on either side of the number. */
    int digits;                 /* The width to which the number is padded with zeros. */
    int64_t expected;           /* How many files the names promise, or 0. */
};

/* Its strings belong to the fileset in which it was found. */
struct unit {
    const struct format *format;
    const char *folder; /* It is relative to the root. */
    const char *label;  /* Its path without number and suffix, which names its folder under extra/. */
    const char *step;   /* The name under which a run lists it. The units of one step are one checkpoint. */
    enum part_role role;
    int priority;   /* Of several models, that with the lowest is shown. See filename_priority. */
    bool is_folder; /* The folder as a whole is in this format, and `files` is empty. */
    bool is_index;  /* It names files that other units have too. It is read first, and they are then passed over. */
    bool is_outer;  /* It lies in the folder above the root. The checkpoint is whole without it. */
    bool owns_sub_folders; /* It is a folder, and none of those within it is another checkpoint. */
    struct numbering numbering;
    VEC(struct unit_file) files;
};

typedef VEC(struct unit) units;

/* One folder while the formats look through it. Each sees only the files that no earlier one has taken. */
struct scan {
    struct fileset *files;
    const struct listing *listing;
    const struct format *format; /* The format whose turn it is. */
    units *found;                /* A new unit may move the earlier ones. */
    size_t first;                /* The units before this one are of other folders. */

    struct map taken, by_numbering, by_lower_case;
};

struct format {
    /* Adds the format's units in one folder. It is called for every folder of a run, so it should go by names. */
    void (*find)(struct scan *scan);
    /* Whether the save of the unit has finished. A run leaves out a step until that holds of all its units. It is NULL
     * if nothing shows that. */
    bool (*is_complete)(struct fileset *files, const struct unit *unit);
    /* Adds the unit's parts to `saved`, and sets saved->format. It fails only if the whole checkpoint must be refused;
     * lesser damage goes to saved_note_loss. */
    int (*read)(struct saved *saved, const struct unit *unit, struct error *err);

    /* All the rest is optional. */

    /* Its entry in the message that lists what was looked for. */
    const char *looked_for;
    /* Nothing in an unfinished save can be read, so a run leaves it out however old it is. */
    bool needs_completion;
    /* Adds the unit of a file that the user has named, if the format reads such a file by itself. The scan then has
     * no names but that one. It may fail, to say what the user should name instead. */
    int (*find_named)(struct scan *scan, const char *name, struct error *err);
    /* Patterns, ended by NULL, of the files that stand for their folder when the user names one. */
    const char *const *folder_files;
    /* Reads a pointer file in the root, and sets `*folder` to the sub-folder that it names, or leaves it NULL. The
     * checkpoint is then that sub-folder. */
    int (*follow_pointer)(struct fileset *files, const char **folder, struct error *err);
    /* The same for a folder that stays a run: the pointer only chooses the step where one checkpoint is needed. It is
     * called for any path, so it must not list the root without cause. */
    int (*latest_step)(struct fileset *files, const char **step, struct error *err);
    /* Is called once all units have been read. A framework that saves in a general format finds its marks here, and
     * adds what only it can tell. It fails only past a limit. */
    int (*recognise)(struct saved *saved, struct error *err);
    /* Whether the root is in this format, and a trainer has put its own files for it in the folder above. It is called
     * for every step of a run, so it must not list that folder without cause. */
    bool (*shares_parent)(const char *root);
    /* Places a pickled tensor whose attributes, `state`, say in the format's own terms how it was cut. It returns false
     * if they are not the format's. It leaves box->ndim negative if they do not determine a box. */
    bool (*place_tensor)(struct saved *saved, struct value state, const struct shape *local, struct shape *whole,
                         struct box *box);
};

/* Appends the units of one folder. */
void units_find(struct fileset *files, const char *folder, units *found);
/* Appends the unit of a file in the root that the user has named. */
int units_find_named(struct fileset *files, const char *name, units *found, struct error *err);
/* Appends the units of a sub-folder that holds one part of a checkpoint. The sub-folder's name says which part. */
void units_find_part(struct fileset *files, const char *folder, units *found);
size_t units_count_role(const units *list, enum part_role role);
/* Whether one of them has a name that loaders look for, such as model.safetensors. */
bool units_have_usual_model(const units *list);
void units_free(units *list);

/* `name` points at the name of each file that has not been taken. */
#define scan_each(name, scan)                \
    vec_each (name, &(scan)->listing->files) \
        if (!map_get(&(scan)->taken, *name))

/* Keeps a file from the formats that follow. */
void scan_take(struct scan *scan, const char *name);
/* The folder's file that has this name in any letter case, or NULL. It takes constant time. */
const char *scan_find(struct scan *scan, const char *name);
/* Adds a unit for the folder as a whole. It takes no file. */
struct unit *scan_add_folder(struct scan *scan);
/* Takes a file, and adds a unit for it alone. `stem` becomes the label. Returns NULL for a spare copy. */
struct unit *scan_add_file(struct scan *scan, const char *name, const char *stem);
/* Takes a file, and adds it to the unit that has the same numbering, which is made if need be. Returns NULL for a spare
 * copy. */
struct unit *scan_add_numbered(struct scan *scan, struct unit_file file, const char *stem, struct numbering numbering);
/* Opens a file to look into it, without making it part of the checkpoint. The caller frees it. */
struct file *scan_open(struct scan *scan, const char *name) NEVER_NULL;

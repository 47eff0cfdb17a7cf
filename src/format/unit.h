/* Sorts the names in a folder into units: the sets of files that are read together, each by one reader. */
#pragma once

#include "format/saved.h"

enum unit_kind {
    UNIT_DEEPSPEED,  /* a tag folder */
    UNIT_DCP,        /* a folder with .metadata or .distcp files */
    UNIT_INDEX,      /* an index.json and the files that it names */
    UNIT_FILES,      /* one file, or the numbered files of an index that is gone */
    UNIT_UNINDEXED,  /* ColossalAI's numbered files, whose count only their index gives */
    UNIT_RANKS,      /* a file for each rank */
    UNIT_DCP_SHARDS, /* a safetensors file for each rank, with the offsets of its shards */
    UNIT_JSON,       /* a trainer's small settings file */
};

struct unit_file {
    const char *name;
    int number; /* its rank, or its place among numbered files */
};

struct unit {
    enum unit_kind kind;
    enum part_role role;
    const char *folder;
    const char *label;   /* its name without rank and suffix */
    const char *pattern; /* of a numbered file's name, with / for the number */
    int digits;          /* that the number is padded to */
    int64_t expected;    /* how many files the names promise, or 0 */
    int priority;        /* among usual names for a model, lowest first; UNUSUAL otherwise */
    VEC(struct unit_file) files;
};

enum { UNUSUAL = 1000 };

typedef VEC(struct unit) units;

/* Appends the units of one folder. Reads no file, but for a glance at those of doubtful suffix. */
void units_find(struct fileset *files, const char *folder, units *found);
/* Appends the unit of a file that the user named. */
void units_of_file(struct fileset *files, const char *name, units *found);
void units_free(units *list);

enum part_role role_of_name(const char *name);
int priority_of_name(const char *name);
/* The name that a numbered file of the unit would have. */
const char *unit_file_name(struct fileset *files, const struct unit *unit, int number);

/* Each reader fails only if the whole checkpoint must be refused; lesser damage goes to saved->problems. */
int read_deepspeed(struct saved *saved, const struct unit *unit, struct error *err);
int read_dcp(struct saved *saved, const struct unit *unit, struct error *err);
int read_index(struct saved *saved, const struct unit *unit, struct error *err);
int read_unindexed(struct saved *saved, const struct unit *unit, struct error *err);
int read_files(struct saved *saved, const struct unit *unit, struct error *err);
int read_json(struct saved *saved, const struct unit *unit, struct error *err);

bool deepspeed_is_tag(struct fileset *files, const char *folder);
/* Whether every file that a DeepSpeed save should have is there. */
bool deepspeed_is_complete(struct fileset *files, const char *folder);
/* Whether a torch.save or safetensors file ends as a finished one does. */
bool file_is_whole(struct file *file);

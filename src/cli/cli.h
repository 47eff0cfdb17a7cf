/* Shared by the commands. */
#pragma once

#include "base/lock.h"
#include "fuse/mount.h"
#include "surgery/plan.h"
#include "tree/describe.h"
#include "tree/glob_set.h"

enum { EXIT_FOUND = 1, EXIT_TROUBLE = 2 };

/* Which options a command takes, beside those of reading, which all do. */
enum {
    TAKES_JSON = 1,
    TAKES_MOUNT = 2,
    TAKES_LS = 4,
    TAKES_EXPORT = 8,
    TAKES_PRIME = 16,
    TAKES_STATS = 32,
    TAKES_DIFF = 64,
    TAKES_VIEW = 128,
    TAKES_CAT = 256,
    TAKES_CHECK = 512,
    TAKES_CONVERT = 1024,
    TAKES_MERGE = 1 << 16,
    TAKES_TIMELINE = 2048,
    TAKES_EDIT = 4096,
    TAKES_REVERT = 8192,
};

/* The options of `merge`. */
struct merge_request {
    const char *weights, *lora, *lora_config, *path;
    int64_t last;
    double ema;
};

struct invocation {
    const struct command *command;
    strings operands;
    struct settings settings;
    struct mount_options mount;
    struct merge_request merge;
    const char *out;
    const char *as, *sort, *by, *html, *part, *dtype;
    bool json, foreground, missing, tree, resumable, link, all, all_steps, dry_run, last, help;
    int64_t top;
    double rtol, atol;
    json_t *group_options;
    edit_requests edits;
    struct glob_set globs; /* the operands that are globs */
    struct arena arena;
};

struct command {
    const char *name, *operands;
    size_t least, most;
    unsigned takes;
    /* Returns 0 or EXIT_FOUND; or fails. */
    int (*run)(struct invocation *call, struct error *err);
    const char *summary, *details, *example;
};

extern const struct command COMMAND_MOUNT, COMMAND_UNMOUNT, COMMAND_INFO, COMMAND_LS, COMMAND_CAT, COMMAND_EXPORT,
    COMMAND_CONVERT, COMMAND_MERGE, COMMAND_PRIME, COMMAND_EDIT, COMMAND_STATUS, COMMAND_REVERT, COMMAND_STATS,
    COMMAND_CHECK, COMMAND_TIMELINE, COMMAND_DIFF, COMMAND_SUM;

/* options.c */
int options_parse(struct invocation *call, int count, char **words, struct error *err);
void options_describe(unsigned takes, struct buffer *out);
void invocation_free(struct invocation *call);

/* open.c */
/* Refuses a path that is a mount, and completes the settings. open_tree() does this itself. */
int prepare_to_open(struct invocation *call, const char *path, struct error *err);
/* Also opens --like. NULL on failure. */
struct tree *open_tree(struct invocation *call, const char *path, struct error *err);
/* The same for the first operand, in which `inner` is to be found. If it is a run that has no such thing but has
 * recorded its last step, the tree is that step's. */
struct tree *open_tree_for(struct invocation *call, const char *inner, struct error *err);

/* Resolves a path that the user typed, within the view of --as if there is one. */
int open_path(struct invocation *call, struct tree *tree, const char *path, struct node *node, struct error *err);

/* Finds where the first operand's overlay is kept, without opening the checkpoint, which may even have been deleted.
 * The place must be freed, whatever the result. */
int find_place(struct invocation *call, struct place *place, struct error *err);

/* One checkpoint, not a run of them, seen through --as. */
struct opened {
    struct tree *tree;
    struct node root;
    const struct model *model;
};

int open_checkpoint(struct invocation *call, const char *path, struct opened *opened, struct error *err);
void close_checkpoint(struct opened *opened);
/* Takes as the call's globs the operands from `first` on. */
const struct glob_set *select_operands(struct invocation *call, size_t first);
/* Opens the first operand, and fails if one of the others, as a glob, matches nothing in it. */
int open_selected(struct invocation *call, struct opened *opened, struct error *err);
/* EXIT_TROUBLE, after saying why, if everything is selected and damage has taken some of it; else 0. */
int selection_status(struct invocation *call, const struct model *model);

/* complete.c: prints a line for each way to finish a word that --help calls SPEC, PATH or GLOB. */
int complete_word(struct invocation *call, const char *kind, const char *word, struct error *err);

/* export.c: writes a node to disk as --part and --link ask. Returns 1 once OUT is there, and 0 if it waits for other
 * parts. */
int copy_out(struct invocation *call, struct node *node, const char *path, const char *out, struct error *err);

/* convert.c: checks and writes the conversion of a root that the call's options ask for, and tells of it. `source` is
 * what messages call the root. */
int convert_root(struct invocation *call, const struct node *root, const char *source, const char *out,
                 struct error *err);

/* output.c */
void say(const char *format, ...) PRINTF_LIKE(1);  /* a line on standard error, safe for a terminal */
int print(struct buffer *text, struct error *err); /* and frees it */
int print_table(const struct invocation *call, struct table *table, struct error *err); /* likewise */
/* Prints the rows of a long table so far, unless they are to be aligned. print_table() must follow. */
int print_rows_so_far(const struct invocation *call, struct table *table, struct error *err);
/* Whether a person reads the output: it goes to a terminal, and is not JSON. */
bool prints_for_eyes(const struct invocation *call);
/* A line after a table. It is printed for a person, and otherwise said, so that the output stays one table. */
int conclude(const struct invocation *call, struct error *err, const char *format, ...) PRINTF_LIKE(3);
/* The place among the columns of the one that --sort names; 0 without --sort. */
int find_sort_column(const struct invocation *call, const struct column *columns, size_t width, struct error *err);
/* Says why an index is kept in memory only, unless that is NULL. */
void say_index_trouble(const char *trouble);
/* Says the lines of the checkpoint's problems.txt from line `first` on. */
void say_problems(const struct node *node, size_t first);
/* Says what a view has to tell, such as that a term matches nothing. */
void say_view_notes(const struct node *node);
/* Says so if some of the model's values come from the overlay. */
void say_overlay(const struct model *model);

/* Shows progress on a terminal between the two. */
struct meter {
    struct progress progress;
    const char *label;
    int64_t started_ns;
    pthread_t thread;
    struct lock lock;
    pthread_cond_t stop;
    bool shown, stopping;
};
void meter_start(struct meter *meter, const char *label);
void meter_stop(struct meter *meter);

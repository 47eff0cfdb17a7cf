/* Shared by the commands. */
#pragma once

#include "base/lock.h"
#include "fuse/mount.h"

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
};

struct invocation {
    const struct command *command;
    strings operands;
    struct settings settings;
    struct mount_options mount;
    const char *like, *sort, *part;
    bool json, foreground, missing, link, all, dry_run, help;
    int64_t top;
    double rtol, atol;
    json_t *group_options;
    struct catalog *like_catalog;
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
    COMMAND_PRIME, COMMAND_REVERT, COMMAND_STATS, COMMAND_CHECK, COMMAND_DIFF, COMMAND_SUM;

/* options.c */
int options_parse(struct invocation *call, int count, char **words, struct error *err);
void options_describe(unsigned takes, struct buffer *out);
void invocation_free(struct invocation *call);

/* open.c */
/* Also opens --like. NULL on failure. */
struct tree *open_tree(struct invocation *call, const char *path, struct error *err);

/* Resolves a path that the user typed. */
int open_path(struct tree *tree, const char *path, struct node *node, struct error *err);

/* One checkpoint, not a run of them. */
struct opened {
    struct tree *tree;
    struct scene *scene;
};
int open_checkpoint(struct invocation *call, const char *path, struct opened *opened, struct error *err);
void close_checkpoint(struct opened *opened);

/* The operands from `first` on, as globs: a file's suffix or a folder's slash at the end of one does no harm. */
struct selection {
    strings globs;
};
void selection_make(struct invocation *call, size_t first, struct selection *selection);
bool selection_has(const struct selection *selection, const char *path);
/* EXIT_TROUBLE, after saying why, if everything is selected and damage has taken some of it; else 0. */
int selection_status(struct invocation *call, const struct selection *selection, const struct snapshot *snapshot);
/* Fails, suggesting the nearest path, if some glob matches nothing in any of the snapshots. */
int selection_check(struct invocation *call, size_t first, const struct snapshot *a, const struct snapshot *b,
                    struct error *err);
/* The selected tensors that are there, in natural order. */
typedef VEC(const struct entry *) entry_list;
void select_tensors(const struct selection *selection, const struct snapshot *snapshot, entry_list *list);

/* output.c */
void say(const char *format, ...) PRINTF_LIKE(1);  /* a line on standard error, safe for a terminal */
int print(struct buffer *text, struct error *err); /* and frees it */
int print_table(const struct invocation *call, struct table *table, struct error *err); /* likewise */
/* Says what problems.txt would, from its line `first` on. */
void say_problems(struct scene *scene, size_t first);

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

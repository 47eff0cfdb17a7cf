/* How to read a checkpoint: the options that every command, and libckptfs, take. They outlive all that is opened with
 * them. */
#pragma once

#include "export/export.h"
#include "export/form.h"
#include "index/index.h"
#include "overlay/overlay.h"

struct named_view {
    const char *name, *text;
};

struct settings {
    const char *state; /* a resolved folder, or NULL */
    struct naming_options naming;
    struct overlay_options overlay;
    struct export_options exports;
    VEC(struct named_view) views;
    enum form form; /* that tensors are listed in */
    bool read_only;

    const char *like, *names_from; /* as typed; settings_complete() opens them */
    struct index *like_index;
    struct arena arena;
};

/* A row of the one table from which the command line, `mount -o` and libckptfs take the reading options. */
struct reading_option {
    const char *name, *value; /* `value` is what the help calls the value, or NULL if the option takes none. */
    const char *help;
    /* Without a parser, an option sets its field: a bool, or if it takes a value, a string. */
    int (*parse)(struct settings *settings, const char *value, struct error *err);
    size_t field;
};

extern const struct reading_option READING_OPTIONS[];
extern const size_t READING_OPTION_COUNT;

/* The value is copied. It must be NULL exactly if the option takes none. */
int settings_apply(struct settings *settings, const struct reading_option *option, const char *value,
                   struct error *err);
/* Opens the checkpoints that the options name. Call it after the last option and before tree_open(); it may be
 * repeated. */
int settings_complete(struct settings *settings, struct error *err);
void settings_free(struct settings *settings);

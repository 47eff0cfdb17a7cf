/* What a conversion has to tell its user. Every function takes NULL, and then does nothing, so that a file can be made
 * again by the code that planned it. */
#pragma once

#include "model/entry.h"

/* One way in which the source and the template are not of the same model and optimizer. */
struct difference {
    const char *what; /* "name", "shape", "dtype", "tie", "group", "optimizer" or "scheduler" */
    const char *name, *in_source, *in_template;
};

/* All zeros is an empty report. No line is kept twice. */
struct report {
    VEC(struct difference) differences;
    const char *refusal; /* the first reason why nothing can be written, or NULL */
    strings inexact;     /* why the run would load and then go on differently */
    strings notes;
    strings from_template;      /* what only the new job has */
    strings worked_out;         /* the counts that assume more than the source's step */
    struct map taken;           /* the source's entries that are carried, by their `root_path` */
    struct map written;         /* the paths of the fitted entries, and "group N", for which a file has had a place */
    size_t changes;             /* rises with each value that is not the template's own */
    size_t kept;                /* rises with each that is */
    bool has_scheduler;         /* the template has a place for one */
    const char *scheduler_site; /* the last at which the source's scheduler was put from under another key */

    struct map said;
    struct arena arena;
};

void report_free(struct report *report);
void report_difference(struct report *report, struct difference difference);
void report_refusal(struct report *report, const char *format, ...) PRINTF_LIKE(2);
void report_inexact(struct report *report, const char *format, ...) PRINTF_LIKE(2);
void report_note(struct report *report, const char *format, ...) PRINTF_LIKE(2);
void report_from_template(struct report *report, const char *name);
void report_worked_out(struct report *report, const char *name);
/* The entry may be NULL. */
void report_taken(struct report *report, const struct entry *entry);
void report_written(struct report *report, const char *path);
/* Appends "a, b, c and 4 more". */
void list_some(struct buffer *out, const strings *names);

/* Decides, for each value of a template that is no weight, state or group, whose value the new checkpoint gets.
 *
 * What describes the job stays the template's. What describes the run so far is the source's value under the same key,
 * or its scheduler, or is worked out from its step. Whatever is left stays the template's, and is listed. */
#pragma once

#include "convert/fit.h"

/* Where a value of the template stands, and where the source has its own. */
struct site {
    const char *name;     /* the keys that lead to it, joined by dots, after the name of its file */
    const char *key;      /* the last of them */
    const char *new_from; /* the name of the outermost site around it that the source lacks, or NULL */
    struct cursor source, source_of_rank;
    enum {
        SITE_RUN,
        SITE_JOB,
        SITE_SCHEDULER,
        SITE_DROPPED, /* it is a record of the template's own run, and may be left out */
    } kind;
    bool is_wrapped; /* it lies within a tensor subclass */
    bool is_file;    /* it is the whole of a file */
};

struct carrier {
    const struct fit *fit;
    struct report *report; /* may be NULL */
    struct pickle *heap;
    struct arena *arena;
    bool may_reshape; /* a tensor of another shape can take the place of one, as it can in a pickle */
    bool is_plain;    /* the file loads with weights_only=True, so it may take no object from the source */
};

/* The top of a file, or of a state dict if the label is "". `own` is what the template has there. `rank` may be NONE.
 */
struct site site_of_file(struct carrier *carrier, const char *label, int64_t rank, struct cursor own);
struct site site_below(struct carrier *carrier, const struct site *parent, const char *key, struct cursor own);

/* Gives what takes the place of a plain value. */
struct value carry_value(struct carrier *carrier, const struct site *site, struct value own);
/* The same for a tensor. The result has its dtype, and its shape unless the carrier may reshape. */
struct tensor *carry_tensor(struct carrier *carrier, const struct site *site, struct tensor *own) NEVER_NULL;
/* Whether the source's value can go into the file. If so, it counts as carried. */
bool carry_accepts(struct carrier *carrier, struct cursor source);

/* Whether a file or a key of this name describes the job, and not the run so far. */
bool describes_job(const char *name);
/* Counts as carried those of the source's extras whose loss is none: its own settings, and its counts of steps. */
void carry_forgive(const struct fit *fit, struct report *report);

/* A few figures of each tensor at each step of a run, and what among them is out of character. */
#pragma once

#include "audit/scan.h"
#include "tree/glob_set.h"
#include "tree/history.h"

/* One tensor at one step. A figure that does not apply is NaN, and all are where the step lacks the tensor. */
struct sample {
    float rms, largest; /* Of the finite elements; `largest` is a magnitude. */
    float odd;          /* How many elements are NaN or Inf, apart from those that a mask or an observer has. */
    float distance;     /* For a weight or a master, the RMS of its change since the step before. */
    float row_distance; /* The same for the row that changed most. */
    float update;       /* For exp_avg, the RMS of Adam's update before the rate. */
};

/* One tensor through all steps. What describes it is as at the last step that has it. */
struct track {
    const char *path, *fqn, *state;
    enum role role;
    enum dtype dtype;
    int ndim;
    int64_t count, group;
    bool is_tie;      /* It shares its storage with an earlier track. */
    bool is_trained;  /* An optimizer has it. */
    bool is_left_out; /* The optimizer's parameters have names, and it is not among them. */
    struct sample *at;
};

struct timeline_step {
    const struct history_step *source;
    const double *rates; /* For each group; NaN if it has none. */
    size_t group_count;
};

struct skipped_step {
    const char *name, *cause;
    bool is_damaged;
};

struct loss {
    double place; /* Among the steps that were read: 1.5 is half-way from the second to the third. */
    double value;
};

/* `--json` shows these by the names in MEASURE_NAMES. */
enum measure { MEASURE_MOVEMENT, MEASURE_ROW, MEASURE_STILL, MEASURE_RMS, MEASURE_UPDATE, MEASURE_NONFINITE };
extern const char *const MEASURE_NAMES[];

struct anomaly {
    const struct track *track;
    size_t step;
    enum measure measure;
    double score; /* It is 0 for what is only worth knowing. */
    double value, expected;
    int64_t row, rank; /* Each is NONE unless one holds most of the change. */
    bool never_moves;  /* It holds for the whole run, so its step is not when something happened. */
    const char *detail;
};

struct timeline {
    const struct history *history;
    const struct settings *settings;
    const char *spec;

    VEC(struct timeline_step) steps; /* Those that could be read. */
    VEC(struct skipped_step) skipped;
    VEC(struct track *) tracks; /* In the natural order of their paths. */
    VEC(struct loss) losses;
    const char *index_trouble;     /* Why some step's index is kept in memory only, or NULL. */
    VEC(struct anomaly) anomalies; /* The worst is first. */
    struct arena arena;
};

/* read.c. The caller sets the first three fields, and zeros the rest. At most two steps are open at a time. */
void timeline_read(struct timeline *timeline, const struct glob_set *globs, struct progress *progress);
void timeline_free(struct timeline *timeline);
/* What to measure of an entry: its movement since `before`, Adam's update, or else just itself. */
struct scan timeline_job(const struct model *model, const struct entry *entry, const struct model *before);
/* Whether its movement is measured, as that of a weight or a master is. */
bool track_moves(const struct track *track);
/* A figure of a track at a step, as the reports show it. Movement is relative to the tensor's RMS before it. */
double track_figure(const struct track *track, size_t step, enum measure measure);

/* judge.c: finds the anomalies, and reads nothing. */
void timeline_judge(struct timeline *timeline);
/* locate.c: finds the row and the rank of the first `count` anomalies, for which it reads their tensors once more. */
void timeline_locate(struct timeline *timeline, size_t count, struct progress *progress);

/* Shared by the files that write a save folder for Megatron-LM. Whatever the new job saves, it loads the format
 * torch_dist with whole tensors, under any tensor and pipeline parallelism. So a template only describes that job. */
#pragma once

#include "convert/schedule.h"
#include "export/resume.h"

/* One of the job's weights, and where its values come from. */
struct megatron_weight {
    const char *key;
    const struct param *source;
    const struct param *pattern; /* the same weight in `pattern`, or NULL */
    bool is_trained;
};

struct megatron_writer {
    struct export *export;
    struct report *report;
    struct pickle *heap;
    const struct model *source, *template; /* the template may be NULL */
    const struct model *pattern;           /* the template, else a source that is Megatron's, else NULL */
    VEC(struct megatron_weight) weights;
    bool has_optimizer, is_distributed, has_masters;

    struct value given;  /* the job's arguments as far as they are known: the template's, or the user's */
    struct value args;   /* those that are written */
    struct value common; /* the rest of common.pt */
    struct buffer flags; /* what the job needs besides `given` */
};

/* megatron_args.c */
/* Sets `given` and `args`. */
void megatron_begin_args(struct megatron_writer *writer);
/* Writes an argument, and asks for it unless the job has it so. */
void megatron_need(struct megatron_writer *writer, const char *name, struct value value);
/* Writes an argument that only records something. */
void megatron_record(struct megatron_writer *writer, const char *name, struct value value);
/* Adds the arguments that describe the model, and reports those in which the job differs. */
void megatron_describe_model(struct megatron_writer *writer);

/* megatron_run.c: adds the groups, the scheduler and the counts to `common`, and their arguments to `args`. */
void megatron_describe_run(struct megatron_writer *writer);

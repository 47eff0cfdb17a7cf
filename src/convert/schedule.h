/* The course of a run's learning rate, and its batch size, as far as a checkpoint records them. A LambdaLR's state has
 * only its position, but Megatron saves its whole schedule, and the Trainer's arguments imply one. */
#pragma once

#include "convert/cursor.h"

/* It is counted in steps, and in Megatron's terms. */
struct schedule {
    const char *style;    /* NULL if the files do not record the schedule */
    bool is_foreign;      /* Megatron has no such style, and the other fields are then not set */
    double warm_up, end;  /* the steps at which the rate is highest, and lowest */
    double first, lowest; /* the rates at which the warm-up starts and the decay ends */
};

bool saved_by_megatron(const struct model *model);
/* The dict of Megatron's `args`, or an absent value. */
struct value megatron_args(const struct model *model);
/* Its `opt_param_scheduler`, which counts in samples. */
struct cursor megatron_scheduler(const struct model *model);

/* The samples of one step on all ranks, or 0 if nothing records that. */
int64_t batch_of(const struct model *model);
/* The norm to which the gradient is clipped, 0 if it is not, and NaN if nothing records that. */
double clip_of(const struct model *model);
/* The rate that a group's schedule multiplies, or 0 if the group does not say. */
double peak_of(struct value options);
struct schedule schedule_of(const struct model *model);
/* The schedule that these arguments give Megatron, if they count in iterations. */
struct schedule schedule_of_args(struct value args);
/* The rate of the step that follows so many. NaN if it is not known. */
double schedule_rate(const struct schedule *schedule, double peak, double step);
/* As "linear, with a warm-up of 5 steps, to 0 at step 8". */
const char *schedule_text(const struct schedule *schedule, struct arena *arena) NEVER_NULL;

/* A dict's number under this key. */
double number_or(struct value dict, const char *key, double otherwise);
/* Whether two rates differ by no more than their trainers' arithmetic explains. */
bool rates_agree(double a, double b);

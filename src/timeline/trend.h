/* What all tensors of a run have in common from step to step, such as the schedule of the rate. A tensor is judged by
 * what is left of its figures without that. All figures here are natural logarithms, and NaN where there is none. */
#pragma once

#include "timeline/timeline.h"

typedef VEC(double) doubles;

/* Sorts the numbers. NaN if there are none. */
double median_of(doubles *numbers);
/* Their standard deviation, as their distances from the median show it. The list is left with those distances. */
double scatter_of(doubles *changes, double median);

/* One figure of several tracks. */
struct series {
    const struct track *track;
    size_t cohort;  /* Tensors of one cohort are trained alike, so an accident can strike all of them. */
    double *figure; /* For each step. */
    bool *is_sure;  /* The figure is well above rounding. */
};

typedef VEC(struct series) series_list;

struct trend {
    size_t steps, cohorts;
    double *level;   /* For each step, the sum of the common changes so far. */
    double *shift;   /* For each step and cohort, its median change beyond the common one. */
    double *scatter; /* For each step and cohort, how far its members' changes differ, as a standard deviation. */
    size_t *voters;  /* For each step, how many series have a sure figure at it and at the step before. */
};

/* A common rise of more than `most_rise` above all earlier steps is no part of the trend, unless a warm-up or a longer
 * time between the saves explains it. */
void trend_find(struct trend *trend, const struct timeline *timeline, const series_list *all, double most_rise,
                struct arena *arena);

#include "timeline/trend.h"

#include <math.h>

/* The median absolute deviation of a normal distribution is its standard deviation divided by this. */
#define MAD_TO_SIGMA 1.4826
/* Cohorts whose changes differ by more than this have parted ways. */
#define PARTED log(2)

enum { FEWEST_IN_COHORT = 2 };

static int compare_doubles(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

double median_of(doubles *numbers)
{
    if (!numbers->count)
        return NAN;
    vec_sort(numbers, compare_doubles);
    return (numbers->at[(numbers->count - 1) / 2] + numbers->at[numbers->count / 2]) / 2;
}

double scatter_of(doubles *changes, double median)
{
    vec_each (change, changes)
        *change = fabs(*change - median);
    return changes->count > FEWEST_IN_COHORT ? MAD_TO_SIGMA * median_of(changes) : 0;
}

/* A schedule goes on as it did or levels off, and a decay to zero steepens. It drops more often than it leaps. Of two
 * such changes, the smaller is the likelier. */
static double surprise(double change, double last)
{
    return fmax(0, fmax(2.5 * fmin(last, 0) - change, 2 * (change - fmax(last, 0)))) + fabs(change) / 10;
}

/* The median of two changes is their mean, which would give each half of the other's accident. */
static double typical_change(doubles *changes, double last)
{
    double median = median_of(changes);
    if (changes->count != 2 || fabs(changes->at[0] - median) <= PARTED)
        return median;
    return changes->at[surprise(changes->at[1], last) < surprise(changes->at[0], last)];
}

/* It is 0 where the rate is unknown or zero. */
static double rate_change(const struct timeline *timeline, int64_t group, size_t step)
{
    const struct timeline_step *now = &timeline->steps.at[step];
    if (step == 0 || (size_t)group >= now->group_count || (size_t)group >= now[-1].group_count)
        return 0;
    double change = log(now->rates[group] / now[-1].rates[group]);
    return isfinite(change) ? change : 0;
}

/* A rate that was changed just before a save shows in the weights only at the next one. */
static double rate_surprise(const struct timeline *timeline, int64_t group, size_t step)
{
    double sum = 0;
    for (size_t at = step > 1 ? step - 1 : step; at <= step; at++)
        sum += surprise(rate_change(timeline, group, at), rate_change(timeline, group, at - 1));
    return sum;
}

static double count_at(const struct timeline *timeline, size_t step)
{
    double count = timeline->steps.at[step].source->count;
    return isnan(count) ? (double)step + 1 : count;
}

/* How much of a common change is a rise that nothing explains. In a warm-up, the rate grows with the step count. */
static double unexplained_rise(const struct trend *trend, const struct timeline *timeline, size_t step, double change)
{
    double highest = -INFINITY, longer = 0, warmer = 0;
    for (size_t earlier = 0; earlier < step; earlier++)
        highest = trend->voters[earlier + 1] ? fmax(highest, trend->level[earlier]) : highest;
    if (step >= 2) {
        double first = count_at(timeline, step - 2), second = count_at(timeline, step - 1),
               third = count_at(timeline, step);
        longer = fmax(0, log((third - second) / (second - first)));
        warmer = fmax(0, log((third + second) / (second + first)));
    }
    return fmin(trend->level[step - 1] + change - highest, change - warmer) - longer;
}

/* It is the median of all changes, unless a cohort has gone another way and its way is the likelier: the group with a
 * wrong rate may well be the larger one. */
static double common_change(struct trend *trend, const struct timeline *timeline, const series_list *all, size_t step,
                            double last)
{
    doubles changes = {0}, *of_cohort = xcalloc(trend->cohorts, sizeof *of_cohort);
    int64_t *groups = xcalloc(trend->cohorts, sizeof *groups);
    double *shift = trend->shift + step * trend->cohorts;
    vec_each (series, all) {
        if (!series->is_sure[step] || !series->is_sure[step - 1])
            continue;
        groups[series->cohort] = series->track->group;
        vec_push(&changes, series->figure[step] - series->figure[step - 1]);
        vec_push(&of_cohort[series->cohort], changes.at[changes.count - 1]);
    }
    trend->voters[step] = changes.count;
    double overall = changes.count ? typical_change(&changes, last) : 0, common = overall, least = INFINITY;
    for (size_t cohort = 0; cohort < trend->cohorts; cohort++) {
        doubles *own = &of_cohort[cohort];
        shift[cohort] = own->count >= FEWEST_IN_COHORT ? typical_change(own, last) : overall;
        trend->scatter[step * trend->cohorts + cohort] = scatter_of(own, shift[cohort]);
        double doubt = surprise(shift[cohort], last) + rate_surprise(timeline, groups[cohort], step);
        if (own->count >= FEWEST_IN_COHORT && doubt < least) {
            least = doubt;
            common = fabs(shift[cohort] - overall) > PARTED ? shift[cohort] : overall;
        }
        vec_free(own);
    }
    for (size_t cohort = 0; cohort < trend->cohorts; cohort++)
        shift[cohort] -= common;
    vec_free(&changes);
    free(of_cohort);
    free(groups);
    return common;
}

void trend_find(struct trend *trend, const struct timeline *timeline, const series_list *all, double most_rise,
                struct arena *arena)
{
    *trend = (struct trend){.steps = timeline->steps.count};
    vec_each (series, all)
        trend->cohorts = series->cohort < trend->cohorts ? trend->cohorts : series->cohort + 1;
    trend->level = arena_alloc(arena, trend->steps, sizeof *trend->level);
    trend->voters = arena_alloc(arena, trend->steps, sizeof *trend->voters);
    trend->shift = arena_alloc(arena, trend->steps * trend->cohorts, sizeof *trend->shift);
    trend->scatter = arena_alloc(arena, trend->steps * trend->cohorts, sizeof *trend->scatter);
    double last = 0;
    for (size_t step = 1; step < trend->steps; step++) {
        last = common_change(trend, timeline, all, step, last);
        if (trend->voters[step] && unexplained_rise(trend, timeline, step, last) > most_rise)
            last = 0;
        trend->level[step] = trend->level[step - 1] + last;
    }
}

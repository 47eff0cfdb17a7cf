/* Finds what is out of character.
 *
 * A figure is compared, as a logarithm and without the run's trend, with the range that the tensor's own history gives
 * it. Its score is the distance from that range in standard deviations, which are those of the tensor's own steps and
 * of its cohort at that step together, and never less than a floor. */
#include <float.h>
#include <math.h>

#include "base/checked.h"
#include "format/claims.h"
#include "timeline/trend.h"

/* Scores. */
#define LEAST_SCORE 5.0
#define STILL_SCORE 25.0
#define NONFINITE_SCORE 1000.0

/* The floors of the standard deviation. Gradients, and so the states, are far less steady than weights. */
#define MOVEMENT_NOISE 0.15
#define ROW_NOISE 0.22
#define STATE_NOISE 0.55
#define BUFFER_NOISE 0.6
#define KIN_NOISE 0.45

/* A step after an accident differs in many ways that are only its consequences. */
#define AFTERMATH 0.5

enum { MOST_NONFINITE_ROWS = 3, FEWEST_KIN = 3, FEWEST_TO_SLOW_DOWN = 8, LOOK_AHEAD = 4 };

struct judge {
    struct timeline *timeline;
    size_t steps;
    struct arena *arena; /* The timeline's. */
    struct arena scratch;
    struct map cohorts;
    doubles numbers;
};

static struct anomaly anomaly_of(const struct track *track, size_t step, enum measure measure, double score)
{
    return (struct anomaly){.track = track,
                            .step = step,
                            .measure = measure,
                            .score = score,
                            .value = track_figure(track, step, measure),
                            .expected = NAN,
                            .row = NONE,
                            .rank = NONE};
}

static const char *rate_change(struct judge *judge, const struct track *track, size_t step)
{
    const struct timeline_step *now = &judge->timeline->steps.at[step], *before = now - 1;
    size_t group = (size_t)track->group;
    if (group >= min_u64(now->group_count, before->group_count))
        return "";
    double change = now->rates[group] / before->rates[group];
    bool is_odd = change > 2;
    for (size_t other = 0; other < min_u64(now->group_count, before->group_count); other++)
        is_odd |= fabs(log(now->rates[other] / before->rates[other] / change)) > log(2);
    return is_odd ? arena_format(judge->arena, "; lr of group %zu went from %.3g to %.3g", group, before->rates[group],
                                 now->rates[group])
                  : "";
}

/* `excess` is the logarithm of how many times the expected figure it is. */
static void add_deviation(struct judge *judge, const struct track *track, size_t step, enum measure measure,
                          double excess, double noise, const char *than)
{
    static const char *const subjects[] = {[MEASURE_MOVEMENT] = "moved",
                                           [MEASURE_ROW] = "a row moved",
                                           [MEASURE_RMS] = "its RMS is",
                                           [MEASURE_UPDATE] = "Adam's update is"};
    struct anomaly anomaly = anomaly_of(track, step, measure, fmin(fabs(excess) / noise, NONFINITE_SCORE - 1));
    if (!(fabs(excess) / noise >= LEAST_SCORE))
        return;
    anomaly.expected = anomaly.value / exp(excess);
    if (excess < 0)
        anomaly.score = fmin(anomaly.score, STILL_SCORE);
    if (anomaly.value == 0) {
        anomaly.measure = MEASURE_STILL;
        anomaly.expected = NAN;
        anomaly.detail = "stopped moving";
    } else {
        double times = exp(fabs(excess));
        int digits = times >= 999.5 && times < 1e6 ? (int)log10(times + 0.5) + 1 : 3; /* This avoids an exponent. */
        anomaly.detail = arena_format(judge->arena, "%s %.*g times %s than %s%s", subjects[measure], digits, times,
                                      excess > 0 ? "more" : "less", than,
                                      measure == MEASURE_MOVEMENT ? rate_change(judge, track, step) : "");
    }
    vec_push(&judge->timeline->anomalies, anomaly);
}

static struct series new_series(struct judge *judge, const struct track *track, const char *cohort_name)
{
    size_t *cohort = map_get(&judge->cohorts, cohort_name);
    if (!cohort) {
        cohort = arena_copy(&judge->scratch, &judge->cohorts.count, sizeof *cohort);
        map_put(&judge->cohorts, cohort_name, cohort);
    }
    return (struct series){.track = track,
                           .cohort = *cohort,
                           .figure = arena_alloc(&judge->scratch, judge->steps, sizeof(double)),
                           .is_sure = arena_alloc(&judge->scratch, judge->steps, sizeof(bool))};
}

static void end_series(struct judge *judge, series_list *all)
{
    vec_free(all);
    map_free(&judge->cohorts);
    arena_free(&judge->scratch);
}

static double residual(const struct series *series, const struct trend *trend, size_t step)
{
    return series->figure[step] - trend->level[step];
}

/* The standard deviation of a series' own changes, leaving out those that an accident at this step would make. One
 * bad save makes three: the way there, the way back, and the return to the usual pace. */
static double own_noise(struct judge *judge, const struct series *series, const struct trend *trend, size_t step)
{
    enum { WINDOW = 16 };
    judge->numbers.count = 0;
    for (size_t at = step > WINDOW ? step - WINDOW : 1; at < min_u64(judge->steps, step + WINDOW); at++)
        if ((at < step || at > step + 2) && series->is_sure[at] && series->is_sure[at - 1])
            vec_push(&judge->numbers, fabs(residual(series, trend, at) - residual(series, trend, at - 1)));
    return judge->numbers.count > 1 ? median_of(&judge->numbers) : 0;
}

/* A tensor of few elements is noisier, since there is less to average over. */
static void judge_excess(struct judge *judge, const struct series *series, const struct trend *trend, size_t step,
                         enum measure measure, double excess, double floor)
{
    if (!(fabs(excess) >= LEAST_SCORE * floor))
        return;
    double peers = trend->scatter[step * trend->cohorts + series->cohort], own = own_noise(judge, series, trend, step);
    double noise = sqrt(floor * floor + 0.8 / (double)series->track->count + (own * own + peers * peers) / 2);
    add_deviation(judge, series->track, step, measure, excess, noise, "expected");
}

/* Weights. */

/* The RMS of the change that rounding alone can make or hide. */
static double rounding_of(const struct track *track, size_t step)
{
    int digits = track->dtype == DT_BFLOAT16     ? 8
                 : track->dtype == DT_FLOAT16    ? 11
                 : dtype_size(track->dtype) == 1 ? 4
                                                 : FLT_MANT_DIG;
    return ldexp((double)fminf(track->at[step].rms, track->at[step - 1].rms), -digits - 1) + FLT_MIN;
}

/* An update that is too small for such a dtype is lost altogether. */
static bool is_coarse(const struct track *track)
{
    return dtype_size(track->dtype) < sizeof(float);
}

/* Statistics such as BatchNorm's do not follow the rate. */
static bool is_buffer(const struct track *track)
{
    return name_is_rank_local(track->fqn);
}

static void list_movements(struct judge *judge, enum measure measure, series_list *all)
{
    vec_each (each, &judge->timeline->tracks) {
        const struct track *track = *each;
        if (!track_moves(track) || track->is_tie)
            continue;
        struct series series = new_series(
            judge, track, arena_format(&judge->scratch, "%lld %d", (long long)track->group, track->ndim > 1));
        series.figure[0] = NAN;
        for (size_t step = 1; step < judge->steps; step++) {
            double distance = measure == MEASURE_ROW ? track->at[step].row_distance : track->at[step].distance;
            double rounding =
                rounding_of(track, step) * (measure == MEASURE_ROW ? 4 : 1); /* The worst case is a unit. */
            series.figure[step] = log(hypot(distance, rounding));
            series.is_sure[step] = distance > 2 * rounding && !is_buffer(track) && !track->is_left_out;
        }
        vec_push(all, series);
    }
}

struct range {
    double low, high;
};

static void widen(struct range *range, double figure)
{
    range->low = fmin(range->low, figure);
    range->high = fmax(range->high, figure);
}

static size_t moves_of(const struct judge *judge, const struct track *track)
{
    size_t count = 0;
    for (size_t step = 1; step < judge->steps; step++)
        count += track->at[step].distance > 0;
    return count;
}

/* The first movement has no past, so it is compared with those that follow, unless it is they that have gone wrong. */
static double usual_after(struct judge *judge, const struct series *series, const struct trend *trend, size_t step)
{
    judge->numbers.count = 0;
    for (size_t at = step + 1; at < min_u64(judge->steps, step + 1 + LOOK_AHEAD); at++)
        if (series->is_sure[at] && fabs(trend->shift[at * trend->cohorts + series->cohort]) < log(2))
            vec_push(&judge->numbers, residual(series, trend, at));
        else
            break;
    return judge->numbers.count > 1 ? median_of(&judge->numbers) : NAN;
}

/* The range holds the last two steps, and the step before the last anomaly, so that neither a lasting change nor the
 * return from one is reported again. What does not follow the trend may also stay as it was. */
static struct range range_at(const struct series *series, const struct trend *trend, size_t step, size_t first,
                             double calm)
{
    struct range range = {.low = calm, .high = calm};
    for (size_t at = step - 1; at >= first && at + 2 >= step; at--) {
        widen(&range, residual(series, trend, at));
        if (!series->is_sure[at] || !series->is_sure[step])
            widen(&range, series->figure[at] - trend->level[step]);
    }
    return range;
}

static void judge_movement(struct judge *judge, const struct series *series, const struct trend *trend,
                           enum measure measure)
{
    const struct track *track = series->track;
    double floor = is_buffer(track) || track->is_left_out ? BUFFER_NOISE
                   : measure == MEASURE_ROW               ? ROW_NOISE
                                                          : MOVEMENT_NOISE;
    double calm = NAN;
    size_t first = 1;
    while (first < judge->steps && !(track->at[first].distance > 0))
        first++;
    /* Layers are thawed on purpose, but one that changes once among steps of stillness has been overwritten. */
    if (first > 2 && moves_of(judge, track) == 1 && track->at[first - 1].rms > 0 &&
        (first + 1 < judge->steps || track_figure(track, first, MEASURE_ROW) > 1))
        first = 1;
    for (size_t step = first; step < judge->steps; step++) {
        size_t known = judge->timeline->anomalies.count;
        double now = residual(series, trend, step),
               usual = step > first ? residual(series, trend, step - 1) : usual_after(judge, series, trend, step);
        struct range range = range_at(series, trend, step, first, step > first ? calm : usual);
        bool can_fall = measure == MEASURE_MOVEMENT && step > first && trend->voters[step] &&
                        (track->count >= FEWEST_TO_SLOW_DOWN || track->at[step].distance == 0);
        bool is_unsteady = step == first || (is_coarse(track) && track->ndim < 2); /* Norms move in fits. */
        if (now > range.high)
            judge_excess(judge, series, trend, step, measure, now - range.high, is_unsteady ? 2 * floor : floor);
        else if (now < range.low && can_fall)
            judge_excess(judge, series, trend, step, measure, now - range.low, is_coarse(track) ? 2 * floor : floor);
        if (judge->timeline->anomalies.count > known && isnan(calm))
            calm = usual;
    }
}

static void judge_movements(struct judge *judge, enum measure measure)
{
    series_list all = {0};
    struct trend trend;
    list_movements(judge, measure, &all);
    trend_find(&trend, judge->timeline, &all, log(3), &judge->scratch);
    vec_each (series, &all)
        judge_movement(judge, series, &trend, measure);
    end_series(judge, &all);
}

/* Kin are the tensors that have the same name and size in other layers. */
typedef VEC(const struct track *) kin_list;

static void free_kin(void *kin)
{
    vec_free((kin_list *)kin);
}

static kin_list *kin_of(struct judge *judge, struct map *families, const struct track *track)
{
    char *name = arena_format(&judge->scratch, "%s", track->path), *to = name;
    for (const char *from = track->path, *dot; *from;) {
        dot = from + strspn(from, "0123456789");
        from = dot > from && *dot == '.' && strchr("./", from[-1]) ? dot : from;
        *to++ = *from++;
    }
    *to = '\0';
    name = arena_format(&judge->scratch, "%lld %s", (long long)track->count, name);
    kin_list *kin = map_get(families, name);
    if (!kin) {
        kin = arena_new(&judge->scratch, kin_list);
        arena_defer(&judge->scratch, free_kin, kin);
        map_put(families, name, kin);
    }
    return kin;
}

static bool is_constant_by_name(const struct track *track)
{
    static const char *const names[] = {"*inv_freq", "*freqs_cis", "*mask", "*.masked_bias", "*.attn.bias", NULL};
    return text_matches_any(track->fqn, names);
}

static bool never_moves(const struct judge *judge, const struct track *track, size_t *first)
{
    for (*first = 1; *first < judge->steps && isnan(track->at[*first].distance);)
        ++*first;
    return *first < judge->steps && moves_of(judge, track) == 0 && track->count > 0;
}

/* A weight that never moves is a fault if an optimizer has it, or if its kin move. */
static void judge_stillness(struct judge *judge, const struct track *track, size_t step, bool kin_move)
{
    struct anomaly anomaly = anomaly_of(track, step, MEASURE_STILL, 0);
    bool is_rounded = is_coarse(track) && !track->is_left_out && track->ndim < 2;
    if (is_rounded)
        anomaly.detail =
            arena_format(judge->arena, "never moves; its updates may be too small for %s", dtype_name(track->dtype));
    else if (track->is_trained)
        anomaly.detail = "never moves, though the optimizer has it";
    else
        anomaly.detail = kin_move ? "never moves, though it does in other layers"
                                  : "never moves, as if frozen on purpose or a buffer";
    anomaly.never_moves = true;
    anomaly.score = !is_rounded && (track->is_trained || kin_move) ? 2 * LEAST_SCORE : 0;
    vec_push(&judge->timeline->anomalies, anomaly);
}

/* What was wrong from the first step on shows only beside other tensors. */
static void judge_among_kin(struct judge *judge)
{
    struct map families = {0};
    VEC(kin_list *) lists = {0};
    vec_each (track, &judge->timeline->tracks) {
        if (!track_moves(*track) || (*track)->is_tie || is_constant_by_name(*track))
            continue;
        kin_list *kin = kin_of(judge, &families, *track);
        if (!kin->count)
            vec_push(&lists, kin);
        vec_push(kin, *track);
    }
    vec_each (kin, &lists) {
        bool any_moves = false;
        judge->numbers.count = 0;
        vec_each (track, *kin) {
            any_moves |= moves_of(judge, *track) > 0;
            if ((*track)->at[1].distance > 2 * rounding_of(*track, 1) && !is_buffer(*track))
                vec_push(&judge->numbers, log((double)(*track)->at[1].distance));
        }
        double usual = judge->numbers.count >= FEWEST_KIN ? median_of(&judge->numbers) : NAN;
        double noise = hypot(KIN_NOISE, scatter_of(&judge->numbers, usual));
        vec_each (track, *kin) {
            size_t first;
            if (never_moves(judge, *track, &first))
                judge_stillness(judge, *track, first, any_moves);
            else if ((*track)->at[1].distance > 2 * rounding_of(*track, 1) && (*track)->count >= FEWEST_TO_SLOW_DOWN &&
                     !is_buffer(*track))
                add_deviation(judge, *track, 1, MEASURE_MOVEMENT, log((double)(*track)->at[1].distance) - usual, noise,
                              "in other layers");
        }
    }
    vec_free(&lists);
    map_free(&families);
    arena_free(&judge->scratch);
}

/* If all weights stop together, none of them has peers to differ from. The schedule may have stopped them. */
static void judge_halts(struct judge *judge)
{
    for (size_t step = 2; step < judge->steps; step++) {
        const struct timeline_step *now = &judge->timeline->steps.at[step];
        const struct track *stopped = NULL;
        bool any_moves = false, has_rate = !now[-1].group_count;
        for (size_t group = 0; group < now[-1].group_count; group++)
            has_rate |= now[-1].rates[group] != 0;
        vec_each (each, &judge->timeline->tracks) {
            const struct track *track = *each;
            any_moves |= track->at[step].distance > 0 && !is_buffer(track);
            if (!stopped && track->at[step].distance == 0 &&
                track->at[step - 1].distance > 64 * rounding_of(track, step))
                stopped = track;
        }
        if (!stopped || any_moves || !has_rate || !(now->source->count > now[-1].source->count))
            continue;
        struct anomaly anomaly = anomaly_of(stopped, step, MEASURE_STILL, STILL_SCORE);
        anomaly.detail = "stopped moving, as did all the others";
        vec_push(&judge->timeline->anomalies, anomaly);
    }
}

/* States. */

/* States swing with the gradients and fade while there are none, so only a rise above all earlier steps counts. */
static void judge_states(struct judge *judge, const char *state, enum measure measure)
{
    static const char *const of_squares[] = {"*_sq*", "*square*", "*var*", "sum", "*momentum2", "nu", NULL};
    double power = measure == MEASURE_RMS && text_matches_any(state, of_squares) ? 2 : 1;
    series_list all = {0};
    struct trend trend;
    vec_each (each, &judge->timeline->tracks) {
        const struct track *track = *each;
        if (!text_is(track->state, state) || !dtype_is_float(track->dtype) || track->count < FEWEST_TO_SLOW_DOWN)
            continue;
        struct series series = new_series(judge, track, "");
        for (size_t step = 0; step < judge->steps; step++) {
            series.is_sure[step] = track_figure(track, step, measure) > 0;
            series.figure[step] = series.is_sure[step] ? log(track_figure(track, step, measure)) : NAN;
        }
        vec_push(&all, series);
    }
    trend_find(&trend, judge->timeline, &all, power * LEAST_SCORE * STATE_NOISE, &judge->scratch);
    vec_each (series, &all) {
        double highest = NAN, highest_residual = NAN;
        for (size_t step = 0; step < judge->steps; step++) {
            double excess = fmin(series->figure[step] - highest, residual(series, &trend, step) - highest_residual);
            if (excess > 0)
                judge_excess(judge, series, &trend, step, measure, excess, power * STATE_NOISE * (step > 1 ? 1 : 2));
            highest = fmax(highest, series->figure[step]);
            highest_residual = fmax(highest_residual, residual(series, &trend, step));
        }
    }
    end_series(judge, &all);
}

static void judge_all_states(struct judge *judge)
{
    struct map seen = {0};
    vec_each (track, &judge->timeline->tracks) {
        const char *state = (*track)->state;
        if (state && state_is_known(state) && !track_moves(*track) && !map_get(&seen, state)) {
            map_put(&seen, state, judge);
            judge_states(judge, state, MEASURE_RMS);
        }
    }
    judge_states(judge, "exp_avg", MEASURE_UPDATE);
    judge_states(judge, "mu", MEASURE_UPDATE);
    map_free(&seen);
}

static bool is_nonfinite(const struct track *track, size_t step)
{
    return track->role != ROLE_EXTRA && !track->is_tie && track->at[step].odd > 0;
}

/* NaN spreads to every tensor within a step or two, so only a few rows of the first such step are worth reading. */
static void judge_nonfinite(struct judge *judge)
{
    size_t count = 0, shown = 0;
    for (size_t step = 0; !count && step < judge->steps; step++) {
        vec_each (track, &judge->timeline->tracks)
            count += is_nonfinite(*track, step);
        vec_each (track, &judge->timeline->tracks) {
            if (!is_nonfinite(*track, step) || shown++ >= MOST_NONFINITE_ROWS)
                continue;
            struct anomaly anomaly = anomaly_of(*track, step, MEASURE_NONFINITE, NONFINITE_SCORE);
            anomaly.expected = 0;
            anomaly.detail = count == 1
                                 ? "has the first NaN or Inf"
                                 : arena_format(judge->arena, "is among the first %zu tensors with NaN or Inf", count);
            vec_push(&judge->timeline->anomalies, anomaly);
        }
    }
}

/* Ranking. */

static int compare_anomalies(const void *left, const void *right)
{
    const struct anomaly *a = left, *b = right;
    int order = (a->score < b->score) - (a->score > b->score);
    order = order ? order : compare_i64((int64_t)a->step, (int64_t)b->step);
    order = order ? order : compare_i64(a->track->role, b->track->role);
    order = order ? order : b->track->is_trained - a->track->is_trained;
    order = order ? order : text_compare_natural(a->track->path, b->track->path);
    return order ? order : compare_i64(a->measure, b->measure);
}

static bool is_of_state(const struct anomaly *anomaly)
{
    return anomaly->measure == MEASURE_RMS || anomaly->measure == MEASURE_UPDATE;
}

/* A cause should come before its effects. Those are what follows a clear anomaly, and the states at its own step. */
static void discount_aftermath(struct timeline *timeline)
{
    size_t onset = SIZE_MAX, weights_onset = SIZE_MAX;
    vec_each (anomaly, &timeline->anomalies) {
        if (anomaly->score == 0 || (anomaly->measure == MEASURE_STILL && anomaly->step == 1))
            continue;
        onset = anomaly->score >= 1.5 * LEAST_SCORE ? min_u64(onset, anomaly->step) : onset;
        weights_onset = is_of_state(anomaly) ? weights_onset : min_u64(weights_onset, anomaly->step);
    }
    vec_each (anomaly, &timeline->anomalies)
        if (anomaly->measure != MEASURE_NONFINITE &&
            (anomaly->step > onset || (is_of_state(anomaly) && anomaly->step == weights_onset)))
            anomaly->score *= AFTERMATH;
}

/* One accident shows in several measures, and in a parameter's master and states too. The clearest stands for all. */
static void keep_clearest(struct judge *judge)
{
    struct timeline *timeline = judge->timeline;
    struct map seen = {0};
    size_t kept = 0;
    vec_sort(&timeline->anomalies, compare_anomalies);
    vec_each (anomaly, &timeline->anomalies) {
        const struct timeline_step *step = &timeline->steps.at[anomaly->step];
        if (!map_get_in(&seen, step, anomaly->track->fqn))
            timeline->anomalies.at[kept++] = *anomaly;
        map_put_in(&seen, step, anomaly->track->fqn, judge);
    }
    timeline->anomalies.count = kept;
    map_free(&seen);
}

void timeline_judge(struct timeline *timeline)
{
    struct judge judge = {.timeline = timeline, .steps = timeline->steps.count, .arena = &timeline->arena};
    judge_nonfinite(&judge);
    if (judge.steps > 1) {
        judge_movements(&judge, MEASURE_MOVEMENT);
        judge_movements(&judge, MEASURE_ROW);
        judge_among_kin(&judge);
        judge_halts(&judge);
        judge_all_states(&judge);
    }
    discount_aftermath(timeline);
    keep_clearest(&judge);
    vec_free(&judge.numbers);
}

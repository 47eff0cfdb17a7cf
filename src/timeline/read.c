/* Goes through the steps of a run, and measures each beside the one before it. */
#include <float.h>
#include <math.h>

#include "audit/check.h"
#include "base/checked.h"
#include "model/groups.h"
#include "timeline/timeline.h"

const char *const MEASURE_NAMES[] = {
    [MEASURE_MOVEMENT] = "movement", [MEASURE_ROW] = "row_movement", [MEASURE_STILL] = "still",
    [MEASURE_RMS] = "rms",           [MEASURE_UPDATE] = "update",    [MEASURE_NONFINITE] = "nonfinite",
};

static const struct sample ABSENT = {
    .rms = NAN, .largest = NAN, .odd = NAN, .distance = NAN, .row_distance = NAN, .update = NAN};

struct logged_loss {
    double count, value;
};

struct reader {
    struct timeline *timeline;
    const struct glob_set *globs;
    struct progress *progress;
    struct map tracks; /* The keys are paths. */
    VEC(struct logged_loss) log;
};

bool track_moves(const struct track *track)
{
    return dtype_is_float(track->dtype) && (track->role == ROLE_MODEL || text_is(track->state, MASTER));
}

double track_figure(const struct track *track, size_t step, enum measure measure)
{
    const struct sample *now = &track->at[step];
    if (measure == MEASURE_RMS || measure == MEASURE_UPDATE || measure == MEASURE_NONFINITE)
        return measure == MEASURE_RMS ? now->rms : measure == MEASURE_UPDATE ? now->update : now->odd;
    double distance = measure == MEASURE_ROW ? now->row_distance : now->distance;
    if (!(distance > 0))
        return distance;
    return distance / (now[-1].rms > 0 ? now[-1].rms : now->rms); /* A bias starts at zero. */
}

static bool can_pair(const struct entry *entry, const struct entry *other)
{
    return other && entry_is_present(other) && shape_equal(&entry->tensor->shape, &other->tensor->shape) &&
           dtype_is_float(entry->tensor->dtype) && dtype_is_float(other->tensor->dtype);
}

static const struct param *param_of(const struct model *model, const struct entry *entry)
{
    return entry->role == ROLE_EXTRA ? NULL : model_param_at(model, entry->number);
}

static double number_or(struct value value, double otherwise)
{
    double number;
    return value_number(value, &number) ? number : otherwise;
}

/* The second moment that goes with an exp_avg or with optax's mu, or NULL. */
static const struct entry *second_moment_of(const struct model *model, const struct entry *entry)
{
    const struct entry *second = text_is(entry->state, "exp_avg") ? param_state(param_of(model, entry), "exp_avg_sq")
                                 : text_is(entry->state, "mu")    ? param_state(param_of(model, entry), "nu")
                                                                  : NULL;
    return can_pair(entry, second) ? second : NULL;
}

struct scan timeline_job(const struct model *model, const struct entry *entry, const struct model *before)
{
    struct scan job = {.region = region_whole(entry->tensor)};
    const struct entry *earlier = before ? model_find(before, entry->path) : NULL,
                       *second = second_moment_of(model, entry);
    if (can_pair(entry, earlier)) {
        job.pairing = PAIRING_MOVEMENT;
        job.other = region_whole(earlier->tensor);
    } else if (second) {
        job.pairing = PAIRING_UPDATE;
        job.other = region_whole(second->tensor);
        job.epsilon = (float)fmin(
            fmax(number_or(value_get(group_options(model, param_of(model, entry)->group), "eps"), 1e-8), FLT_MIN), 1);
    }
    return job;
}

/* The tensors of one step, and the job that measures each. */
struct plan {
    const struct model *model;
    entry_list entries;
    scan_list jobs;
    size_t *job_of;       /* For each entry. */
    size_t *steps_job_of; /* For an exp_avg, the job that reads its parameter's step count; else SIZE_MAX. */
    const struct entry *loss;
    size_t loss_job;
};

/* Jobs are found by their tensors, so that a tie, a master or a second moment is not read twice. */
static size_t plan_job(struct plan *plan, struct map *planned, struct scan job)
{
    struct scan *known = map_get_in(planned, job.region.tensor, "");
    if (known)
        return (size_t)(known - plan->jobs.at);
    known = &plan->jobs.at[plan->jobs.count++];
    *known = job;
    map_put_in(planned, job.region.tensor, "", known);
    if (job.pairing == PAIRING_UPDATE)
        map_put_in(planned, job.other.tensor, "", known);
    return plan->jobs.count - 1;
}

static size_t plan_number(struct plan *plan, struct map *planned, const struct entry *entry)
{
    if (!entry || !entry_is_present(entry) || shape_count(&entry->tensor->shape) != 1)
        return SIZE_MAX;
    return plan_job(plan, planned, (struct scan){.region = region_whole(entry->tensor)});
}

static const struct entry *find_loss(const struct model *model)
{
    static const char *const names[] = {"loss", "train_loss", "training_loss", "last_loss", "avg_loss", NULL};
    for (size_t i = 0; i < model->extras.count; i++) {
        const struct entry *extra = model_extra_at(model, (int64_t)i);
        if (extra && text_matches_any(text_last(extra->path, '/'), names))
            return extra;
    }
    return NULL;
}

static void make_plan(struct plan *plan, const struct glob_set *globs, const struct model *before)
{
    const struct model *model = plan->model;
    struct map planned = {0};
    select_tensors(globs, model, &plan->entries);
    plan->jobs.at = xcalloc(2 * plan->entries.count + 1, sizeof *plan->jobs.at); /* They must not move. */
    plan->job_of = xcalloc(plan->entries.count, sizeof *plan->job_of);
    plan->steps_job_of = xcalloc(plan->entries.count, sizeof *plan->steps_job_of);
    for (size_t i = 0; i < plan->entries.count; i++) {
        const struct entry *entry = plan->entries.at[i];
        bool moves = entry->role == ROLE_MODEL || text_is(entry->state, MASTER);
        plan->job_of[i] = plan_job(plan, &planned, timeline_job(model, entry, moves ? before : NULL));
        plan->steps_job_of[i] = plan_number(
            plan, &planned, second_moment_of(model, entry) ? param_state(param_of(model, entry), "step") : NULL);
    }
    plan->loss = find_loss(model);
    plan->loss_job = plan_number(plan, &planned, plan->loss);
    map_free(&planned);
}

static void plan_free(struct plan *plan)
{
    vec_free(&plan->entries);
    scans_free(&plan->jobs);
    free(plan->job_of);
    free(plan->steps_job_of);
}

static double planned_number(const struct plan *plan, size_t job)
{
    const struct stats *stats = job == SIZE_MAX ? NULL : &plan->jobs.at[job].own.stats;
    return stats && stats_finite(stats) && !plan->jobs.at[job].failure ? stats->sum : NAN;
}

/* Adam divides each moment by 1 - beta^step. It is 1 if the checkpoint does not give both. */
static double bias_correction(const struct plan *plan, size_t at)
{
    struct value options = group_options(plan->model, param_of(plan->model, plan->entries.at[at])->group);
    struct value betas = value_get(options, "betas");
    double steps = planned_number(plan, plan->steps_job_of[at]);
    steps = isnan(steps) ? number_or(value_get(options, "step"), NAN) : steps;
    double factor =
        sqrt(1 - pow(number_or(value_at(betas, 1), NAN), steps)) / (1 - pow(number_or(value_at(betas, 0), NAN), steps));
    return isfinite(factor) && factor > 0 ? factor : 1;
}

static float narrow(double number)
{
    return isnan(number) ? NAN : (float)fmin(number, FLT_MAX);
}

static struct sample make_sample(const struct plan *plan, size_t at)
{
    const struct entry *entry = plan->entries.at[at];
    const struct scan *job = &plan->jobs.at[plan->job_of[at]];
    bool is_own = job->region.tensor == entry->tensor;
    const struct stats *stats = is_own ? &job->own.stats : &job->of_other.stats;
    double finite = (double)stats_finite(stats), count = (double)stats->count;
    struct sample sample = ABSENT;
    sample.odd = (float)(stats->nan + (infinity_is_expected(entry, true) ? 0 : stats->positive_inf) +
                         (infinity_is_expected(entry, false) ? 0 : stats->negative_inf));
    if (finite == 0)
        return sample;
    sample.rms = narrow(sqrt(stats->squares / finite));
    sample.largest = narrow(fmax(fabs(stats->min), fabs(stats->max)));
    if (job->pairing == PAIRING_MOVEMENT && finite == count && !isnan(job->spread.total)) {
        sample.distance = narrow(sqrt(job->spread.total / count));
        sample.row_distance = narrow(sqrt(job->spread.peak / (double)region_row_length(&job->region)));
    } else if (job->pairing == PAIRING_UPDATE && is_own && entry->role == ROLE_STATE && finite == count) {
        sample.update = narrow(sqrt(job->spread.total / count) * bias_correction(plan, at));
    }
    return sample;
}

static struct track *track_for(struct reader *reader, const struct entry *entry)
{
    struct timeline *timeline = reader->timeline;
    struct arena *arena = &timeline->arena;
    struct track *track = map_get(&reader->tracks, entry->path);
    if (track)
        return track;
    track = arena_new(arena, struct track);
    *track = (struct track){.path = arena_strdup(arena, entry->path),
                            .fqn = arena_strdup(arena, entry->fqn),
                            .state = arena_strdup(arena, entry->state),
                            .role = entry->role,
                            .group = NONE,
                            .at = arena_alloc(arena, timeline->history->steps.count, sizeof *track->at)};
    for (size_t step = 0; step < timeline->history->steps.count; step++)
        track->at[step] = ABSENT;
    map_put(&reader->tracks, track->path, track);
    vec_push(&timeline->tracks, track);
    return track;
}

static bool optimizer_has_names(const struct model *model)
{
    bool has = false;
    model_each_param (param, model) {
        if (param_is_optimized(param) && !param->weight)
            return false;
        has |= param_is_optimized(param);
    }
    return has;
}

static void record_tracks(struct reader *reader, const struct plan *plan)
{
    bool has_names = optimizer_has_names(plan->model);
    for (size_t i = 0; i < plan->entries.count; i++) {
        const struct entry *entry = plan->entries.at[i];
        const struct param *param = param_of(plan->model, entry);
        struct track *track = track_for(reader, entry);
        track->dtype = entry->tensor->dtype;
        track->ndim = entry->tensor->shape.ndim;
        track->count = shape_count(&entry->tensor->shape);
        track->group = param && param->group != NONE ? param->group : track->group;
        track->is_tie = entry->role == ROLE_MODEL && entry->tied_to != NONE;
        track->is_trained |= param && param_is_optimized(param);
        track->is_left_out = !track->is_trained && (track->is_left_out || has_names);
        track->at[reader->timeline->steps.count] = make_sample(plan, i);
    }
}

/* The Trainer saves its whole log with each step, so the last one is kept. Other trainers save at most one loss. */
static void record_loss(struct reader *reader, const struct plan *plan)
{
    const struct entry *state = model_find(plan->model, "extra/trainer_state");
    struct value log = value_get(state ? state->value : (struct value){0}, "log_history");
    reader->log.count = value_length(log) ? 0 : reader->log.count;
    for (size_t i = 0; i < value_length(log); i++) {
        struct logged_loss logged;
        if (value_number(value_get(value_at(log, i), "step"), &logged.count) &&
            value_number(value_get(value_at(log, i), "loss"), &logged.value))
            vec_push(&reader->log, logged);
    }
    struct loss loss = {.place = (double)reader->timeline->steps.count, .value = planned_number(plan, plan->loss_job)};
    if (plan->loss && (plan->loss_job != SIZE_MAX || value_number(plan->loss->value, &loss.value)))
        vec_push(&reader->timeline->losses, loss);
}

static void record_step(struct timeline *timeline, const struct history_step *source, const struct model *model)
{
    double *rates = arena_alloc(&timeline->arena, model->groups.count, sizeof *rates);
    for (size_t group = 0; group < model->groups.count; group++)
        rates[group] = number_or(value_get(group_options(model, (int64_t)group), "lr"), NAN);
    vec_push(&timeline->steps,
             (struct timeline_step){.source = source, .rates = rates, .group_count = model->groups.count});
}

/* Damage that spares all that is selected, as in a side file, does not cost the step. */
static int read_step(struct reader *reader, const struct history_step *source, const struct model *model,
                     const struct model *before, struct error *err)
{
    const struct timeline *timeline = reader->timeline;
    const struct provenance *from = model->from;
    struct plan plan = {.model = model};
    int rc = 0;
    if ((from->traits.lost_weights || from->traits.lost_states) && problems_have_damage(from->problems))
        return fail(err, EIO, "%s", problems_first(from->problems, &reader->timeline->arena));
    if (history_check_weights(timeline->history, source, model, timeline->settings, timeline->spec, err) < 0)
        return -1;
    make_plan(&plan, reader->globs, before);
    for (size_t i = 0; rc == 0 && i < plan.entries.count; i++)
        if (plan.entries.at[i]->tensor->damaged && tensor_check(plan.entries.at[i]->tensor, err) < 0)
            rc = fail_in(err, "%s", plan.entries.at[i]->path);
    if (rc == 0)
        scan_tensors(plan.jobs.at, plan.jobs.count, reader->progress);
    for (size_t i = 0; rc == 0 && i < plan.entries.count; i++)
        if (plan.jobs.at[plan.job_of[i]].failure)
            rc = fail(err, EIO, "%s: %s", plan.entries.at[i]->path, plan.jobs.at[plan.job_of[i]].failure);
    if (rc == 0) {
        record_tracks(reader, &plan);
        record_loss(reader, &plan);
        record_step(reader->timeline, source, model);
    }
    plan_free(&plan);
    return rc;
}

/* Steps need not be evenly spaced, so each logged loss is placed between the two that surround it. */
static void place_log(struct reader *reader)
{
    struct timeline *timeline = reader->timeline;
    size_t next = 1;
    if (!reader->log.count || timeline->steps.count < 2)
        return;
    timeline->losses.count = 0;
    vec_each (logged, &reader->log) {
        while (next + 1 < timeline->steps.count && !(logged->count <= timeline->steps.at[next].source->count))
            next++;
        double from = timeline->steps.at[next - 1].source->count, to = timeline->steps.at[next].source->count;
        double place = (double)next - (to - logged->count) / (to - from);
        if (place > -1 && place <= (double)(timeline->steps.count - 1))
            vec_push(&timeline->losses, (struct loss){.place = place, .value = logged->value});
    }
}

static void skip(struct timeline *timeline, const char *name, const char *cause, bool is_damaged)
{
    vec_push(
        &timeline->skipped,
        (struct skipped_step){.name = name, .cause = arena_strdup(&timeline->arena, cause), .is_damaged = is_damaged});
}

static int compare_tracks(const void *a, const void *b)
{
    return text_compare_natural((*(const struct track *const *)a)->path, (*(const struct track *const *)b)->path);
}

void timeline_read(struct timeline *timeline, const struct glob_set *globs, struct progress *progress)
{
    struct reader reader = {.timeline = timeline, .globs = globs, .progress = progress};
    struct node before = {0};
    const struct history_step *last = NULL;
    struct opened_step two[2];
    for (size_t i = 0, count = timeline->history->steps.count; i < count; i++) {
        const struct history_step *source = &timeline->history->steps.at[i];
        struct opened_step *now = &two[i % 2];
        if (i % 2 == 0) {
            two[0].step = source;
            two[1].step = i + 1 < count ? source + 1 : NULL;
            history_open_two(two, timeline->settings, timeline->spec);
        }
        if (last && source->count == last->count) {
            skip(timeline, source->name, arena_format(&timeline->arena, "it is at the same step as %s", last->name),
                 false);
            history_close(&now->root);
            continue;
        }
        if (now->rc < 0 ||
            read_step(&reader, source, node_model(&now->root), last ? node_model(&before) : NULL, &now->err) < 0) {
            skip(timeline, source->name, now->err.text, true);
            history_close(&now->root);
            continue;
        }
        if (!timeline->index_trouble)
            timeline->index_trouble =
                arena_strdup(&timeline->arena, index_trouble(now->root.subtree->checkpoint->index));
        history_close(&before);
        before = now->root;
        last = source;
    }
    history_close(&before);
    vec_each (name, &timeline->history->unfinished)
        skip(timeline, *name, "its save has not finished", false);
    place_log(&reader);
    vec_sort(&timeline->tracks, compare_tracks);
    vec_free(&reader.log);
    map_free(&reader.tracks);
}

void timeline_free(struct timeline *timeline)
{
    vec_free(&timeline->steps);
    vec_free(&timeline->skipped);
    vec_free(&timeline->tracks);
    vec_free(&timeline->losses);
    vec_free(&timeline->anomalies);
    arena_free(&timeline->arena);
}

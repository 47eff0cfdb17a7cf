#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "base/checked.h"
#include "cli/runs.h"
#include "timeline/page.h"

enum { MOST_ON_TERMINAL = 20 };

static const struct column FINDINGS[] = {
    {"path"},
    {"step"},
    {"measure"},
    {"score", COLUMN_NUMBER},
    {"row", COLUMN_NUMBER},
    {"rank", COLUMN_NUMBER},
    {"value", COLUMN_NUMBER},
    {"expected", COLUMN_NUMBER},
    {"detail"},
};
/* A terminal gets a sparkline in place of the two figures. */
static const struct column FINDINGS_ON_TERMINAL[] = {
    {"path"},    {"step"},   {"measure"}, {"score", COLUMN_NUMBER}, {"row", COLUMN_NUMBER}, {"rank", COLUMN_NUMBER},
    {"history"}, {"detail"},
};
static const struct column SAMPLES[] = {
    {"path"},
    {"step"},
    {"rms", COLUMN_NUMBER},
    {"max_abs", COLUMN_NUMBER},
    {"nonfinite", COLUMN_NUMBER},
    {"movement", COLUMN_NUMBER},
    {"row_movement", COLUMN_NUMBER},
    {"update", COLUMN_NUMBER},
    {"score", COLUMN_NUMBER},
};

static void add_figure(struct table *table, double figure, int digits)
{
    char text[32] = "";
    if (!isnan(figure))
        snprintf(text, sizeof text, "%.*g", digits, figure);
    table_text(table, text, "");
}

/* A long run has several steps to a character, which shows the one that is furthest from the first of them. */
static void add_sparkline(struct table *table, const struct timeline *timeline, const struct anomaly *anomaly)
{
    enum { WIDEST = 24, LEVELS = 8 };
    static const char *const bars[LEVELS] = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
    const struct track *track = anomaly->track;
    enum measure kind = anomaly->measure == MEASURE_NONFINITE ? MEASURE_RMS : anomaly->measure;
    size_t steps = timeline->steps.count, width = min_u64(steps, WIDEST);
    double shown[WIDEST], highest = 0;
    bool is_odd[WIDEST] = {0};
    struct buffer line = {0};
    for (size_t at = 0; at < width; at++) {
        size_t first = at * steps / width, end = (at + 1) * steps / width;
        shown[at] = NAN;
        for (size_t step = first; step < end; step++) {
            shown[at] = fmax(shown[at], track_figure(track, step, kind));
            is_odd[at] |= track->at[step].odd > 0;
        }
        shown[at] =
            anomaly->step >= first && anomaly->step < end ? track_figure(track, anomaly->step, kind) : shown[at];
        highest = fmax(highest, shown[at]);
    }
    for (size_t at = 0; at < width; at++)
        buffer_puts(&line, is_odd[at]         ? "!"
                           : isnan(shown[at]) ? " "
                                              : bars[highest > 0 ? lround(shown[at] / highest * (LEVELS - 1)) : 0]);
    table_text(table, buffer_text(&line), "");
    buffer_free(&line);
}

static int print_findings(struct invocation *call, const struct timeline *timeline, size_t count, struct error *err)
{
    bool is_for_eyes = prints_for_eyes(call);
    struct table table = {.columns = is_for_eyes ? FINDINGS_ON_TERMINAL : FINDINGS,
                          .width = is_for_eyes ? COUNT_OF(FINDINGS_ON_TERMINAL) : COUNT_OF(FINDINGS)};
    if (is_for_eyes && !count)
        return 0;
    for (const struct anomaly *anomaly = timeline->anomalies.at; count--; anomaly++) {
        table_text(&table, anomaly->track->path, "");
        table_text(&table, timeline->steps.at[anomaly->step].source->name, "");
        table_text(&table, MEASURE_NAMES[anomaly->measure], "");
        table_text(&table, arena_format(&table.arena, "%.1f", anomaly->score), "");
        table_index(&table, anomaly->row);
        table_index(&table, anomaly->rank);
        if (is_for_eyes) {
            add_sparkline(&table, timeline, anomaly);
        } else {
            add_figure(&table, anomaly->value, 7);
            add_figure(&table, anomaly->expected, 4);
        }
        table_text(&table, anomaly->detail, "");
    }
    return print_table(call, &table, err);
}

static void add_sample(struct table *table, const struct track *track, size_t step, const char *name,
                       const struct anomaly *anomaly)
{
    table_text(table, track->path, "");
    table_text(table, name, "");
    add_figure(table, track->at[step].rms, 7);
    add_figure(table, track->at[step].largest, 7);
    table_int(table, (int64_t)track->at[step].odd);
    add_figure(table, track_figure(track, step, MEASURE_MOVEMENT), 7);
    add_figure(table, track_figure(track, step, MEASURE_ROW), 7);
    add_figure(table, track->at[step].update, 7);
    table_text(table, arena_format(&table->arena, "%.1f", anomaly ? anomaly->score : 0), "");
}

static int print_samples(struct invocation *call, const struct timeline *timeline, struct error *err)
{
    struct table table = {.columns = SAMPLES, .width = COUNT_OF(SAMPLES)};
    struct map anomalies = {0};
    int64_t left = call->top ? call->top : INT64_MAX;
    int rc = 0;
    vec_each (anomaly, &timeline->anomalies)
        map_put_in(&anomalies, anomaly->track, timeline->steps.at[anomaly->step].source->name, anomaly);
    vec_each (track, &timeline->tracks) {
        for (size_t step = 0; rc == 0 && step < timeline->steps.count; step++) {
            const char *name = timeline->steps.at[step].source->name;
            if (!isnan((*track)->at[step].odd) && left-- > 0)
                add_sample(&table, *track, step, name, map_get_in(&anomalies, *track, name));
        }
        rc = rc < 0 ? rc : print_rows_so_far(call, &table, err);
    }
    map_free(&anomalies);
    if (rc < 0)
        table_free(&table);
    return rc < 0 ? rc : print_table(call, &table, err);
}

/* A weight that never moves may be frozen on purpose, and must not hide the step at which something else happened. */
static bool comes_before(const struct anomaly *a, const struct anomaly *b)
{
    return a->never_moves == b->never_moves ? a->step < b->step : b->never_moves;
}

/* The first finding that counts, or NULL. */
static const struct anomaly *find_onset(const struct timeline *timeline)
{
    const struct anomaly *onset = NULL;
    vec_each (anomaly, &timeline->anomalies)
        if (anomaly->score > 0 && (!onset || comes_before(anomaly, onset)))
            onset = anomaly;
    return onset;
}

static bool has_damage(const struct timeline *timeline)
{
    vec_each (skipped, &timeline->skipped)
        if (skipped->is_damaged)
            return true;
    return false;
}

static const char *verdict_of(struct timeline *timeline)
{
    enum { FEWEST_WITH_HISTORY = 3 };
    const struct anomaly *onset = find_onset(timeline);
    const struct timeline_step *steps = timeline->steps.at;
    struct arena *arena = &timeline->arena;
    size_t count = timeline->steps.count;
    if (onset && onset->never_moves)
        return arena_format(arena, "nothing stands out but weights that never move, such as %s", onset->track->path);
    if (onset && onset->step == 0)
        return arena_format(arena, "the run had gone wrong by its first step, %s, in %s", steps->source->name,
                            onset->track->path);
    if (onset)
        return arena_format(arena, "the run first goes out of character between %s and %s, in %s",
                            steps[onset->step - 1].source->name, steps[onset->step].source->name, onset->track->path);
    if (count < FEWEST_WITH_HISTORY)
        return arena_format(arena,
                            "nothing stands out, but a tensor has no history to be judged by until there are %d steps",
                            FEWEST_WITH_HISTORY);
    return arena_format(arena, "%s healthy: nothing is out of character in %zu steps, from %s to %s",
                        has_damage(timeline) ? "what could be read looks" : "the run looks", count, steps->source->name,
                        steps[count - 1].source->name);
}

static int report(struct invocation *call, struct timeline *timeline, struct error *err)
{
    struct meter meter;
    struct buffer page = {0};
    timeline_judge(timeline);
    size_t found = timeline->anomalies.count;
    size_t shown = min_u64(found, call->top ? (size_t)call->top : prints_for_eyes(call) ? MOST_ON_TERMINAL : found);
    meter_start(&meter, "locating");
    timeline_locate(timeline, call->html ? found : call->all ? 0 : shown, &meter.progress);
    meter_stop(&meter);
    if (call->html)
        page_of_timeline(timeline, verdict_of(timeline), &page);
    if ((call->html && write_page(call, &page, err) < 0) ||
        (call->all ? print_samples(call, timeline, err) : print_findings(call, timeline, shown, err)) < 0)
        return -1;
    if (!call->all && !call->top && shown < found &&
        conclude(call, err, "and %zu more; --top N shows more", found - shown) < 0)
        return -1;
    if (conclude(call, err, "%s", verdict_of(timeline)) < 0)
        return -1;
    return find_onset(timeline) || has_damage(timeline) ? EXIT_FOUND : 0;
}

static int run(struct invocation *call, struct error *err)
{
    struct history history;
    struct timeline timeline = {.history = &history, .settings = &call->settings, .spec = call->as};
    struct meter meter;
    call->settings.overlay.ignored = true; /* It tells what was saved. */
    int rc = open_history(call, &history, err);
    for (size_t i = 0; rc == 0 && call->html && i < history.steps.count; i++)
        rc = check_page_place(call, history.steps.at[i].path, err);
    if (rc == 0) {
        meter_start(&meter, "reading");
        timeline_read(&timeline, &call->globs, &meter.progress);
        meter_stop(&meter);
        say_index_trouble(timeline.index_trouble);
        vec_each (skipped, &timeline.skipped)
            say("%s is skipped: %s", skipped->name, skipped->cause);
        rc = timeline.steps.count ? report(call, &timeline, err)
                                  : fail(err, EIO, "%s: none of its steps could be read", call->operands.at[0]);
    }
    timeline_free(&timeline);
    history_free(&history);
    return rc;
}

const struct command COMMAND_TIMELINE = {
    .name = "timeline",
    .operands = "RUN [GLOB...]",
    .least = 1,
    .most = SIZE_MAX,
    .takes = TAKES_JSON | TAKES_TIMELINE | TAKES_VIEW,
    .run = run,
    .summary = "when did the run go wrong, and in which tensor?",
    .details =
        "Ranks what changed out of character between neighbouring steps, against each tensor's own history and its\n"
        "peers, and names the row or rank that holds most of it. It also finds the first NaN or Inf, and weights that\n"
        "never move. Exits 1 if it finds something, or if a step is damaged.",
    .example = "ckptfs timeline run --top 5 --html run.html",
};

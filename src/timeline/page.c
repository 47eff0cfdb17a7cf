#include "timeline/page.h"

#include <math.h>

#include "audit/breakdown.h"
#include "base/checked.h"
#include "base/embedded.h"
#include "base/json.h"

extern const struct embedded PAGE_FILES[];

/* A figure for each measure, parameter and column. It is NaN where there is none, and infinite for a tensor that has
 * NaN or Inf. */
struct grid {
    strings measures, parameters, columns;
    double (*figure)(const struct grid *grid, size_t measure, size_t parameter, size_t column);
    const void **cells; /* What `figure` goes by: `width` of them for each parameter. */
    size_t width;
    json_t *about;      /* All else that the page shows. */
    struct map numbers; /* Of the names in the lists. */
    struct arena arena;
};

static size_t number_in(struct grid *grid, strings *list, const char *name)
{
    size_t *number = map_get_in(&grid->numbers, list, name);
    if (!number) {
        number = arena_copy(&grid->arena, &list->count, sizeof *number);
        map_put_in(&grid->numbers, list, name, number);
        vec_push(list, name);
    }
    return *number;
}

static json_t *json_texts(const strings *texts)
{
    json_t *array = json_array();
    vec_each (text, texts)
        json_array_append_new(array, json_text(*text));
    return array;
}

/* Four digits are more than a colour or a curve shows. No figure is negative, so -1 can stand for NaN or Inf. */
static void write_figures(const struct grid *grid, struct buffer *out)
{
    for (size_t measure = 0; measure < grid->measures.count; measure++) {
        buffer_puts(out, measure ? ",\n[" : "[");
        for (size_t cell = 0; cell < grid->parameters.count * grid->columns.count; cell++) {
            double figure = grid->figure(grid, measure, cell / grid->columns.count, cell % grid->columns.count);
            buffer_fill(out, ',', cell > 0);
            if (isfinite(figure))
                buffer_printf(out, "%.4g", figure);
            else
                buffer_puts(out, isnan(figure) ? "null" : "-1");
        }
        buffer_char(out, ']');
    }
}

/* JSON has '<' only within strings, and without any, no name can end the element that holds the data. */
static void write_data(struct grid *grid, struct buffer *out)
{
    struct buffer text = {0};
    strings layers = {0};
    vec_each (fqn, &grid->parameters)
        vec_push(&layers, fqn_layer(&grid->arena, *fqn));
    json_object_set_new(grid->about, "measures", json_texts(&grid->measures));
    json_object_set_new(grid->about, "parameters", json_texts(&grid->parameters));
    json_object_set_new(grid->about, "layers", json_texts(&layers));
    json_object_set_new(grid->about, "columns", json_texts(&grid->columns));
    json_write(&text, grid->about);
    buffer_puts(out, "{\"about\":");
    for (const char *at = buffer_text(&text); *at; at++) {
        if (*at == '<')
            buffer_puts(out, "\\u003c");
        else
            buffer_char(out, *at);
    }
    buffer_puts(out, ",\n\"figures\":[");
    write_figures(grid, out);
    buffer_puts(out, "]}");
    buffer_free(&text);
    vec_free(&layers);
}

static const char *file_text(const char *name, size_t length)
{
    for (const struct embedded *file = PAGE_FILES; file->name; file++)
        if (strncmp(file->name, name, length) == 0 && !file->name[length])
            return file->text;
    return NULL;
}

/* In page.html, {{NAME}} stands for another of the files, or else for the data. It frees the grid. */
static void write_page(struct grid *grid, struct buffer *out)
{
    const char *rest = file_text("page.html", strlen("page.html"));
    for (const char *mark; rest && (mark = strstr(rest, "{{"));) {
        size_t length = strcspn(mark + 2, "}");
        const char *text = file_text(mark + 2, length);
        buffer_add(out, rest, (size_t)(mark - rest));
        if (text)
            buffer_puts(out, text);
        else
            write_data(grid, out);
        rest = mark + length + strlen("{{}}");
    }
    buffer_puts(out, rest ? rest : "");
    vec_free(&grid->measures);
    vec_free(&grid->parameters);
    vec_free(&grid->columns);
    json_decref(grid->about);
    map_free(&grid->numbers);
    arena_free(&grid->arena);
}

static void start_grid(struct grid *grid, const char *title, const char *axis)
{
    *grid = (struct grid){.about = json_pack("{s:o,s:s,s:[],s:[],s:[]}", "title", json_text(title), "axis", axis,
                                             "findings", "losses", "notes")};
}

static void add_finding(struct grid *grid, const char *fqn, size_t column, const char *path, const char *measure,
                        json_t *more)
{
    json_object_set_new(more, "parameter", json_integer((json_int_t)number_in(grid, &grid->parameters, fqn)));
    json_object_set_new(more, "column", json_integer((json_int_t)column));
    json_object_set_new(more, "path", json_text(path));
    json_object_set_new(more, "shownBy", json_text(measure));
    json_array_append_new(json_object_get(grid->about, "findings"), more);
}

/* A run. A parameter's cells are its tracks. */

enum { RUN_MOVEMENT, RUN_ROW, RUN_RMS, RUN_LARGEST, RUN_UPDATE, RUN_MEASURES };
enum { OF_WEIGHT, OF_MASTER, OF_FIRST_MOMENT, OF_STATES, MOST_STATES = 3 };

static const char *const RUN_MEASURE_NAMES[RUN_MEASURES] = {
    [RUN_MOVEMENT] = "relative movement", [RUN_ROW] = "largest movement of a row", [RUN_RMS] = "weight RMS",
    [RUN_LARGEST] = "largest value",      [RUN_UPDATE] = "Adam's update size",
};

static double run_figure(const struct grid *grid, size_t measure, size_t parameter, size_t step)
{
    static const enum measure figures[] = {[RUN_MOVEMENT] = MEASURE_MOVEMENT,
                                           [RUN_ROW] = MEASURE_ROW,
                                           [RUN_RMS] = MEASURE_RMS,
                                           [RUN_UPDATE] = MEASURE_UPDATE};
    const void *const *tracks = grid->cells + parameter * grid->width;
    const struct track *weight = tracks[OF_WEIGHT];
    const struct track *track = measure >= RUN_MEASURES ? tracks[OF_STATES + measure - RUN_MEASURES]
                                : measure == RUN_UPDATE ? tracks[OF_FIRST_MOMENT]
                                : tracks[OF_MASTER]     ? tracks[OF_MASTER]
                                                        : weight;
    if (!track)
        return NAN;
    if (track->at[step].odd > 0 || (measure < RUN_UPDATE && weight && weight->at[step].odd > 0))
        return INFINITY;
    if (measure == RUN_LARGEST)
        return track->at[step].largest;
    return track_figure(track, step, measure < RUN_MEASURES ? figures[measure] : MEASURE_RMS);
}

static const char *state_measure_name(struct grid *grid, const struct track *track)
{
    return arena_format(&grid->arena, "%s RMS", track->state);
}

static void place_track(struct grid *grid, const struct track *track)
{
    const void **tracks = grid->cells + number_in(grid, &grid->parameters, track->fqn) * grid->width;
    if (track->role == ROLE_MODEL || text_is(track->state, MASTER)) {
        tracks[track->role == ROLE_MODEL ? OF_WEIGHT : OF_MASTER] = track;
        return;
    }
    const char *name = state_measure_name(grid, track);
    if (text_is(track->state, "exp_avg") || (text_is(track->state, "mu") && track->count > 1))
        tracks[OF_FIRST_MOMENT] = track;
    if (track->count > 1 &&
        (grid->measures.count < RUN_MEASURES + MOST_STATES || map_get_in(&grid->numbers, &grid->measures, name)))
        tracks[OF_STATES + number_in(grid, &grid->measures, name) - RUN_MEASURES] = track;
}

static void add_anomaly(struct grid *grid, const struct anomaly *anomaly)
{
    const struct track *track = anomaly->track;
    const char *measure = anomaly->measure == MEASURE_UPDATE ? RUN_MEASURE_NAMES[RUN_UPDATE]
                          : anomaly->measure == MEASURE_ROW  ? RUN_MEASURE_NAMES[RUN_ROW]
                          : track_moves(track)               ? RUN_MEASURE_NAMES[RUN_MOVEMENT]
                                                             : state_measure_name(grid, track);
    add_finding(grid, track->fqn, anomaly->step, track->path, measure,
                json_pack("{s:f,s:I,s:I,s:o}", "score", anomaly->score, "row", (json_int_t)anomaly->row, "rank",
                          (json_int_t)anomaly->rank, "detail", json_text(anomaly->detail)));
}

void page_of_timeline(const struct timeline *timeline, const char *verdict, struct buffer *out)
{
    struct grid grid;
    start_grid(&grid, timeline->history->folder, "step");
    grid.figure = run_figure;
    grid.width = OF_STATES + MOST_STATES;
    grid.cells = arena_alloc(&grid.arena, timeline->tracks.count * grid.width, sizeof *grid.cells);
    json_object_set_new(grid.about, "verdict", json_text(verdict));
    for (size_t i = 0; i < RUN_MEASURES; i++)
        number_in(&grid, &grid.measures, RUN_MEASURE_NAMES[i]);
    vec_each (step, &timeline->steps)
        vec_push(&grid.columns, step->source->name);
    vec_each (track, &timeline->tracks)
        if ((*track)->role != ROLE_EXTRA && dtype_is_float(dtype_part((*track)->dtype)))
            place_track(&grid, *track);
    vec_each (anomaly, &timeline->anomalies)
        add_anomaly(&grid, anomaly);
    vec_each (loss, &timeline->losses)
        json_array_append_new(
            json_object_get(grid.about, "losses"),
            json_pack("[f,o]", loss->place, isfinite(loss->value) ? json_real(loss->value) : json_null()));
    vec_each (skipped, &timeline->skipped)
        json_array_append_new(json_object_get(grid.about, "notes"),
                              json_text(arena_format(&grid.arena, "%s is skipped: %s", skipped->name, skipped->cause)));
    write_page(&grid, out);
}

/* A checkpoint. A parameter's cells are the statistics of its weight and its states. */

enum { STATE_RMS, STATE_LARGEST, STATE_ZEROS, STATE_MEASURES };

static const char *const STATE_MEASURE_NAMES[STATE_MEASURES] = {
    [STATE_RMS] = "RMS", [STATE_LARGEST] = "largest value", [STATE_ZEROS] = "share of zeros"};

static double state_figure(const struct grid *grid, size_t measure, size_t parameter, size_t column)
{
    const struct scan *job = grid->cells[parameter * grid->width + column];
    const struct stats *stats = job ? &job->own.stats : NULL;
    if (!stats || !stats->count)
        return NAN;
    if (stats_finite(stats) < stats->count)
        return INFINITY;
    return measure == STATE_RMS       ? sqrt(stats->squares / (double)stats->count)
           : measure == STATE_LARGEST ? fmax(fabs(stats->min), fabs(stats->max))
                                      : (double)stats->zeros / (double)stats->count;
}

static void place_tensor(struct grid *grid, const struct entry *entry, const struct scan *job)
{
    size_t column = number_in(grid, &grid->columns, entry->state ? entry->state : "weight");
    int64_t odd = job->own.stats.count - stats_finite(&job->own.stats);
    if (job->failure) {
        json_array_append_new(json_object_get(grid->about, "notes"),
                              json_text(arena_format(&grid->arena, "%s: %s", entry->path, job->failure)));
        return;
    }
    grid->cells[number_in(grid, &grid->parameters, entry->fqn) * grid->width + column] = job;
    if (odd)
        add_finding(grid, entry->fqn, column, entry->path, STATE_MEASURE_NAMES[STATE_RMS],
                    json_pack("{s:I,s:s}", "row", (json_int_t)(job->own.first_odd / region_row_length(&job->region)),
                              "detail", arena_format(&grid->arena, "has %lld NaN or Inf", (long long)odd)));
}

void page_of_checkpoint(const struct model *model, const entry_list *tensors, struct progress *progress,
                        struct buffer *out)
{
    enum { MOST_COLUMNS = 64 };
    struct grid grid;
    entry_list shown = {0};
    scan_list jobs = {0};
    start_grid(&grid, model->from->path, "state");
    for (size_t i = 0; i < STATE_MEASURES; i++)
        vec_push(&grid.measures, STATE_MEASURE_NAMES[i]);
    vec_each (each, tensors) {
        const struct entry *entry = *each;
        const char *column = entry->state ? entry->state : "weight";
        if (entry->role == ROLE_EXTRA || entry->form == FORM_SCALAR ||
            (grid.columns.count == MOST_COLUMNS && !map_get_in(&grid.numbers, &grid.columns, column)))
            continue;
        number_in(&grid, &grid.columns, column);
        vec_push(&shown, entry);
        vec_push(&jobs, (struct scan){.region = region_whole(entry->tensor)});
    }
    scan_tensors(jobs.at, jobs.count, progress);
    grid.figure = state_figure;
    grid.width = grid.columns.count;
    grid.cells = arena_alloc(&grid.arena, shown.count * grid.width, sizeof *grid.cells);
    for (size_t i = 0; i < jobs.count; i++)
        place_tensor(&grid, shown.at[i], &jobs.at[i]);
    size_t odd = json_array_size(json_object_get(grid.about, "findings"));
    json_object_set_new(
        grid.about, "verdict",
        json_text(odd ? arena_format(&grid.arena, "%zu of %zu tensors have NaN or Inf", odd, shown.count)
                      : "no weight or state that was read has NaN or Inf"));
    write_page(&grid, out);
    scans_free(&jobs);
    vec_free(&shown);
}

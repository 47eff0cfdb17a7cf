#include <math.h>

#include "audit/breakdown.h"
#include "audit/stats_table.h"
#include "base/checked.h"
#include "cli/runs.h"
#include "timeline/page.h"

/* These come beside the usual columns: `step` first for a run, and after `path` the one that --by names. */
enum { STEP = STATS_WIDTH, RANK, ROW, LAYER, WIDTH };

static struct column column_at(int column)
{
    static const struct column more[] = {{"step"}, {"rank", COLUMN_NUMBER}, {"row", COLUMN_NUMBER}, {"layer"}};
    return column < STATS_WIDTH ? STATS_COLUMNS[column] : more[column - STATS_WIDTH];
}

struct row {
    const struct history_step *step; /* NULL for one checkpoint. */
    struct portion portion;
};

struct report {
    struct invocation *call;
    enum breakdown by;
    int shown[WIDTH], sort;
    struct column columns[WIDTH];
    size_t width;

    const struct history_step *step;
    VEC(struct row) rows;
    strings failures;
    struct map texts; /* Each text of the rows is kept once. */
    struct arena arena;
};

static double figure(const struct portion *portion, int column)
{
    return column < STATS_WIDTH ? stats_figure(&portion->stats, column) : (double)portion->number;
}

static const char *text_in(const struct row *row, int column)
{
    const struct portion *portion = &row->portion;
    const char *const texts[WIDTH] = {[STEP] = row->step ? row->step->name : NULL,
                                      [STATS_PATH] = portion->path,
                                      [LAYER] = portion->layer,
                                      [STATS_DTYPE] = portion->dtype,
                                      [STATS_SHAPE] = portion->shape};
    return texts[column] ? texts[column] : "";
}

/* A tensor with nothing finite in it is what the user is looking for; an empty one is not. */
static int urgency(const struct stats *stats)
{
    return stats_finite(stats) ? 0 : stats->count ? 1 : -1;
}

static int compare_in(const struct row *a, const struct row *b, int column)
{
    if (column == STEP)
        return (a->step > b->step) - (a->step < b->step);
    if (column_at(column).type == COLUMN_TEXT)
        return (column == STATS_DTYPE ? strcmp : text_compare_natural)(text_in(a, column), text_in(b, column));
    double ours = figure(&a->portion, column), theirs = figure(&b->portion, column);
    if (isnan(ours) || isnan(theirs))
        return urgency(&b->portion.stats) - urgency(&a->portion.stats);
    return ((ours < theirs) - (ours > theirs)) * (column == STATS_MIN || column >= STATS_WIDTH ? -1 : 1);
}

static int compare_rows(const void *a, const void *b, void *column)
{
    const int keys[] = {*(int *)column, STEP, STATS_PATH, ROW};
    int order = 0;
    for (size_t i = 0; !order && i < COUNT_OF(keys); i++)
        order = compare_in(a, b, keys[i]);
    return order;
}

static void sort_and_cut(struct report *report)
{
    if (report->rows.count)
        qsort_r(report->rows.at, report->rows.count, sizeof *report->rows.at, compare_rows, &report->sort);
    if (report->call->top)
        report->rows.count = min_u64(report->rows.count, (uint64_t)report->call->top);
}

static const char *keep(struct report *report, const char *text)
{
    const char *kept = text ? map_get(&report->texts, text) : NULL;
    if (text && !kept) {
        kept = arena_strdup(&report->arena, text);
        map_put(&report->texts, kept, kept);
    }
    return kept;
}

static void add_failure(struct report *report, const char *path, const char *cause)
{
    vec_push(&report->failures,
             arena_format(&report->arena, "%s%s%s%s", report->step ? report->step->name : "", report->step ? ": " : "",
                          path ? arena_format(&report->arena, "%s: ", path) : "", cause));
}

/* With --top, the rows that cannot be among the first are dropped as they come. */
static void add_portion(void *context, const struct portion *portion)
{
    enum { SLACK = 4096 };
    struct report *report = context;
    struct row row = {.step = report->step, .portion = *portion};
    if (portion->failure) {
        add_failure(report, portion->path, portion->failure);
        return;
    }
    row.portion.path = keep(report, portion->path);
    row.portion.shape = keep(report, portion->shape);
    row.portion.layer = keep(report, portion->layer);
    vec_push(&report->rows, row);
    if (report->call->top && report->rows.count / 2 > (uint64_t)report->call->top + SLACK)
        sort_and_cut(report);
}

static int print_rows(struct report *report, struct error *err)
{
    struct table table = {.columns = report->columns, .width = report->width};
    sort_and_cut(report);
    vec_each (failure, &report->failures)
        say("%s", *failure);
    vec_each (row, &report->rows) {
        for (const int *column = report->shown; column < report->shown + report->width; column++) {
            if (column_at(*column).type != COLUMN_NUMBER)
                table_text(&table, text_in(row, *column), "");
            else if (*column < STATS_MIN || *column >= STATS_WIDTH)
                table_index(&table, (int64_t)figure(&row->portion, *column));
            else
                table_real(&table, figure(&row->portion, *column));
        }
        if (print_rows_so_far(report->call, &table, err) < 0) {
            table_free(&table);
            return -1;
        }
    }
    return print_table(report->call, &table, err) < 0 ? -1 : report->failures.count ? EXIT_TROUBLE : 0;
}

static void show_column(struct report *report, int column)
{
    report->columns[report->width] = column_at(column);
    report->shown[report->width++] = column;
}

static int choose_columns(struct report *report, bool of_steps, struct error *err)
{
    const char *by = report->call->by;
    if (of_steps)
        show_column(report, STEP);
    show_column(report, STATS_PATH);
    for (int column = RANK; column <= LAYER; column++) {
        if (text_is(by, column_at(column).name)) {
            report->by = column == RANK ? BY_RANK : column == ROW ? BY_ROW : BY_LAYER;
            show_column(report, column);
        }
    }
    if (by && report->by == BY_TENSOR)
        return fail(err, EINVAL, "--by %s: must be rank, row or layer", by);
    for (int column = STATS_DTYPE; column < STATS_WIDTH; column++)
        show_column(report, column);
    int place = find_sort_column(report->call, report->columns, report->width, err);
    report->sort = place < 0 ? STATS_PATH : report->shown[place];
    return place < 0 ? -1 : 0;
}

static int add_view(struct report *report, const struct node *root, struct progress *progress, struct error *err)
{
    entry_list tensors = {0};
    struct buffer page = {0};
    select_tensors(&report->call->globs, node_model(root), &tensors);
    int rc = break_down(root->subtree->view, &tensors, report->by, progress, add_portion, report, err);
    if (rc == 0 && report->call->html) {
        page_of_checkpoint(node_model(root), &tensors, progress, &page);
        rc = write_page(report->call, &page, err);
    }
    vec_free(&tensors);
    return rc;
}

static int report_checkpoint(struct report *report, struct error *err)
{
    struct invocation *call = report->call;
    struct opened opened;
    struct meter meter;
    if (open_selected(call, &opened, err) < 0)
        return -1;
    int rc = call->html ? check_page_place(call, opened.model->from->path, err) : 0;
    meter_start(&meter, "reading");
    rc = rc < 0 ? rc : add_view(report, &opened.root, &meter.progress, err);
    meter_stop(&meter);
    rc = rc < 0 ? rc : print_rows(report, err);
    rc = rc ? rc : selection_status(call, opened.model);
    close_checkpoint(&opened);
    return rc;
}

static int report_run(struct report *report, struct error *err)
{
    struct invocation *call = report->call;
    struct history history;
    struct meter meter;
    int status = 0;
    if (call->html)
        return fail(err, EINVAL, "stats --html draws one checkpoint; `ckptfs timeline --html` draws a run");
    int rc = open_history(call, &history, err);
    vec_each (name, &history.unfinished)
        say("%s is skipped: its save has not finished", *name);
    meter_start(&meter, "reading");
    for (size_t i = 0; rc == 0 && i < history.steps.count; i++) {
        struct node root;
        report->step = &history.steps.at[i];
        if (history_open(report->step, &call->settings, call->as, &root, err) < 0) {
            add_failure(report, NULL, err->text);
            continue;
        }
        rc = add_view(report, &root, &meter.progress, err);
        status |= selection_status(call, node_model(&root));
        history_close(&root);
    }
    meter_stop(&meter);
    rc = rc < 0 ? rc : print_rows(report, err);
    history_free(&history);
    return rc ? rc : status;
}

static int run(struct invocation *call, struct error *err)
{
    struct report report = {.call = call};
    bool of_steps = wants_steps(call);
    int rc = choose_columns(&report, of_steps, err) < 0 ? -1
             : of_steps                                 ? report_run(&report, err)
                                                        : report_checkpoint(&report, err);
    vec_free(&report.rows);
    vec_free(&report.failures);
    map_free(&report.texts);
    arena_free(&report.arena);
    return rc;
}

const struct command COMMAND_STATS = {
    "stats",
    "CKPT [GLOB...]",
    1,
    SIZE_MAX,
    TAKES_JSON | TAKES_STATS | TAKES_VIEW,
    run,
    "NaN, Inf and zero counts, min, max, mean and RMS of each tensor",
    "Reads the tensors and prints a row for each. min, max, mean and rms are of the finite elements, in float64;\n"
    "a complex element counts as its magnitude. For a run, it does so at every step.",
    "ckptfs stats run/step-1000 'model/*' --by rank --sort max --top 5",
};

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "base/checked.h"
#include "cli/cli.h"
#include "store/disk.h"

void say(const char *format, ...)
{
    char text[2048];
    struct buffer line = {0};
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    text_escape(&line, text, "");
    fprintf(stderr, "ckptfs: %s\n", buffer_text(&line));
    buffer_free(&line);
}

int print(struct buffer *text, struct error *err)
{
    int rc = disk_write(STDOUT_FILENO, text->data, text->length, -1, "to standard output", err);
    buffer_free(text);
    return rc;
}

int print_table(const struct invocation *call, struct table *table, struct error *err)
{
    struct buffer text = {0};
    table_write(table, call->json ? TABLE_JSON : isatty(STDOUT_FILENO) ? TABLE_ALIGNED : TABLE_TSV, &text);
    table_free(table);
    return print(&text, err);
}

bool prints_for_eyes(const struct invocation *call)
{
    return !call->json && isatty(STDOUT_FILENO);
}

int print_rows_so_far(const struct invocation *call, struct table *table, struct error *err)
{
    enum { MOST_HELD = 1 << 14 };
    struct buffer text = {0};
    if (table->cells.count < MOST_HELD || prints_for_eyes(call))
        return 0;
    table_drain(table, call->json ? TABLE_JSON : TABLE_TSV, &text);
    return print(&text, err);
}

int conclude(const struct invocation *call, struct error *err, const char *format, ...)
{
    char text[2048];
    struct buffer line = {0};
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    if (!prints_for_eyes(call)) {
        say("%s", text);
        return 0;
    }
    text_escape(&line, text, "");
    buffer_char(&line, '\n');
    return print(&line, err);
}

int find_sort_column(const struct invocation *call, const struct column *columns, size_t width, struct error *err)
{
    for (size_t column = 0; column < width; column++)
        if (!call->sort || strcasecmp(call->sort, columns[column].name) == 0)
            return (int)column;
    error_set(err, EINVAL, "--sort %s: the columns are", call->sort);
    for (size_t column = 0; column < width; column++)
        error_append(err, "%s %s", column + 1 == width ? " and" : column ? "," : "", columns[column].name);
    return -1;
}

void say_index_trouble(const char *trouble)
{
    if (trouble)
        say("the index is kept in memory only (%s); --state DIR names another place for it", trouble);
}

/* Frees the text. */
static void say_lines(struct buffer *text, size_t first)
{
    enum { MOST_SAID = 10 };
    strings lines = {0};
    text_lines(buffer_text(text), &lines);
    for (size_t i = first; i < min_u64(lines.count, first + MOST_SAID); i++)
        say("%s", lines.at[i]);
    if (lines.count > first + MOST_SAID)
        say("and %zu more; `ckptfs cat CKPT problems.txt` has them all", lines.count - first - MOST_SAID);
    vec_free(&lines);
    buffer_free(text);
}

void say_problems(const struct node *node, size_t first)
{
    struct buffer text = {0};
    problems_write(node_model(node)->from->problems, &text);
    say_lines(&text, first);
}

void say_view_notes(const struct node *node)
{
    struct buffer text = {0};
    view_write_notes(node->subtree->view, &text);
    say_lines(&text, 0);
}

void say_overlay(const struct model *model)
{
    size_t edits = model->from->edit_count, count = model_overlay_changes(model) - edits;
    if (edits)
        say("%s: has %zu edit%s in the overlay, which `ckptfs status` lists; --no-overlay reads the checkpoint as "
            "saved",
            model->from->path, edits, edits == 1 ? "" : "s");
    if (written_rate_warning(model))
        say("%s", written_rate_warning(model));
    if (count)
        say("%s: %zu value%s from the overlay, where %s primed or written; --no-overlay reads the checkpoint as saved",
            model->from->path, count, count == 1 ? " comes" : "s come", count == 1 ? "it was" : "they were");
}

static int draw(void *context, struct error *err)
{
    (void)err;
    const struct meter *meter = context;
    double seconds = (double)(monotonic_ns() - meter->started_ns) / 1e9;
    uint64_t done = meter->progress.done, total = meter->progress.total;
    struct buffer line = {0};
    buffer_printf(&line, "\r%s: ", meter->label);
    if (total) {
        buffer_printf(&line, "%3.0f%%  ", 100.0 * (double)done / (double)total);
        text_size(&line, done);
        buffer_puts(&line, " of ");
        text_size(&line, total);
        buffer_puts(&line, ", ");
        text_size(&line, (uint64_t)((double)done / seconds));
        buffer_puts(&line, "/s, ");
    }
    fprintf(stderr, "%s%.0f s\033[K", buffer_text(&line), seconds);
    buffer_free(&line);
    return 0;
}

static void *show(void *argument)
{
    enum { FIRST_MS = 500, EVERY_MS = 200 };
    struct meter *meter = argument;
    struct error ignored;
    bool drawn = false;
    lock_take(&meter->lock);
    while (!meter->stopping) {
        int64_t then = wall_clock_ns() + (drawn ? EVERY_MS : FIRST_MS) * 1000000LL;
        if (!lock_wait_until(&meter->lock, &meter->stop, then)) {
            memory_guard(draw, meter, &ignored);
            drawn = true;
        }
    }
    lock_release(&meter->lock);
    if (drawn)
        fputs("\r\033[K", stderr);
    return NULL;
}

static void stop(void *context)
{
    struct meter *meter = context;
    if (!meter->shown)
        return;
    lock_take(&meter->lock);
    meter->stopping = true;
    pthread_cond_signal(&meter->stop);
    lock_release(&meter->lock);
    pthread_join(meter->thread, NULL);
}

void meter_start(struct meter *meter, const char *label)
{
    *meter = (struct meter){.label = label,
                            .started_ns = monotonic_ns(),
                            .lock = LOCK_INITIALIZER(LOCK_METER),
                            .stop = PTHREAD_COND_INITIALIZER};
    meter->shown = isatty(STDERR_FILENO) && pthread_create(&meter->thread, NULL, show, meter) == 0;
    unwind_push(stop, meter);
}

void meter_stop(struct meter *meter)
{
    unwind_pop(stop, meter);
    stop(meter);
}

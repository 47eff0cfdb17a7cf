#include "convert/report.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/checked.h"

void report_free(struct report *report)
{
    vec_free(&report->differences);
    vec_free(&report->inexact);
    vec_free(&report->notes);
    vec_free(&report->from_template);
    vec_free(&report->worked_out);
    map_free(&report->taken);
    map_free(&report->written);
    map_free(&report->said);
    arena_free(&report->arena);
}

/* Returns a lasting copy of the line, or NULL if it has been said. */
static const char *new_line(struct report *report, const char *line)
{
    if (!report || map_get(&report->said, line))
        return NULL;
    line = arena_strdup(&report->arena, line);
    map_put(&report->said, line, report);
    return line;
}

#define NEW_LINE(line, report, format)               \
    do {                                             \
        char text[1024];                             \
        va_list args;                                \
        va_start(args, format);                      \
        vsnprintf(text, sizeof(text), format, args); \
        va_end(args);                                \
        (line) = new_line(report, text);             \
    } while (0)

void report_difference(struct report *report, struct difference difference)
{
    if (!report || !new_line(report, arena_format(&report->arena, "%s\t%s", difference.what, difference.name)))
        return;
    difference.name = arena_strdup(&report->arena, difference.name);
    difference.in_source = arena_strdup(&report->arena, difference.in_source);
    difference.in_template = arena_strdup(&report->arena, difference.in_template);
    vec_push(&report->differences, difference);
}

void report_refusal(struct report *report, const char *format, ...)
{
    const char *line;
    NEW_LINE(line, report && !report->refusal ? report : NULL, format);
    if (line)
        report->refusal = line;
}

void report_inexact(struct report *report, const char *format, ...)
{
    enum { MOST_KEPT = 8 };
    const char *line;
    NEW_LINE(line, report && report->inexact.count < MOST_KEPT ? report : NULL, format);
    if (line)
        vec_push(&report->inexact, line);
}

void report_note(struct report *report, const char *format, ...)
{
    const char *line;
    NEW_LINE(line, report, format);
    if (line)
        vec_push(&report->notes, line);
}

void report_from_template(struct report *report, const char *name)
{
    const char *line = new_line(report, name);
    if (line)
        vec_push(&report->from_template, line);
    if (report)
        report->kept++;
}

void report_worked_out(struct report *report, const char *name)
{
    const char *line = new_line(report, name);
    if (line)
        vec_push(&report->worked_out, line);
}

void report_taken(struct report *report, const struct entry *entry)
{
    if (report && entry)
        map_put(&report->taken, entry->root_path, entry);
    if (report)
        report->changes++;
}

void report_written(struct report *report, const char *path)
{
    if (report && !map_get(&report->written, path))
        map_put(&report->written, arena_strdup(&report->arena, path), report);
    if (report)
        report->changes++;
}

void list_some(struct buffer *out, const strings *names)
{
    enum { MOST_NAMED = 12 };
    for (size_t i = 0; i < min_u64(names->count, MOST_NAMED); i++)
        buffer_printf(out, "%s%s", i ? ", " : "", names->at[i]);
    if (names->count > MOST_NAMED)
        buffer_printf(out, " and %zu more", names->count - MOST_NAMED);
}

#include "base/problems.h"

#include <stdarg.h>
#include <stdio.h>

enum { MOST_PROBLEMS = 10000 };

/* One allocation holds a record and its strings. The record's text is the end of the line. */
struct problem_line {
    struct problem problem;
    char line[];
};

void problems_init(struct problems *problems)
{
    *problems = (struct problems){0};
    lock_init(&problems->lock, LOCK_PROBLEMS);
}

void problems_free(struct problems *problems)
{
    vec_each (listed, &problems->list)
        free(*listed);
    vec_free(&problems->list);
    map_free(&problems->by_line);
    lock_destroy(&problems->lock);
}

/* Drops a tenth of the list, from the notes if there are enough, and never its first lines of damage. */
static void make_room(struct problems *problems)
{
    size_t kept = 0, spare = MOST_PROBLEMS / 10;
    for (size_t i = 0; i < MOST_PROBLEMS; i++) {
        struct problem_line *listed = problems->list.at[i];
        if (spare && (listed->problem.severity == PROBLEM_NOTE || MOST_PROBLEMS - i <= spare)) {
            map_remove(&problems->by_line, listed->line);
            free(listed);
            spare--;
            problems->dropped++;
        } else {
            problems->list.at[kept++] = listed;
        }
    }
    problems->list.count = kept;
}

/* Appends a string with its terminator, and returns where it starts. */
static size_t add_string(struct buffer *out, const char *text)
{
    size_t start = out->length;
    buffer_add(out, text ? text : "", text ? strlen(text) + 1 : 1);
    return start;
}

static void add_subject(struct buffer *out, const char *subject)
{
    if (!subject)
        return;
    text_escape(out, subject, "");
    buffer_puts(out, ": ");
}

static struct problem_line *make_line(struct problem problem)
{
    struct buffer bytes = {0};
    add_subject(&bytes, problem.path);
    add_subject(&bytes, problem.file);
    size_t text = bytes.length;
    text_escape(&bytes, problem.text, "");
    add_string(&bytes, "");
    size_t path = add_string(&bytes, problem.path), file = add_string(&bytes, problem.file);

    struct problem_line *made = xmalloc(sizeof *made + bytes.length);
    memcpy(made->line, bytes.data, bytes.length);
    buffer_free(&bytes);
    made->problem = problem;
    made->problem.path = problem.path ? made->line + path : NULL;
    made->problem.file = problem.file ? made->line + file : NULL;
    made->problem.text = made->line + text;
    return made;
}

static void add(struct problems *problems, struct problem problem, const char *format, va_list args)
{
    char text[2048];
    vsnprintf(text, sizeof text, format, args);
    problem.text = text;
    struct problem_line *made = make_line(problem);

    lock_take(&problems->lock);
    if (map_get(&problems->by_line, made->line)) {
        free(made);
    } else {
        if (problems->list.count == MOST_PROBLEMS)
            make_room(problems);
        vec_push(&problems->list, made);
        map_put(&problems->by_line, made->line, made);
    }
    lock_release(&problems->lock);
}

void problems_add_about(struct problems *problems, struct problem about, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    add(problems, about, format, args);
    va_end(args);
}

void problems_add(struct problems *problems, enum severity severity, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    add(problems, (struct problem){.severity = severity}, format, args);
    va_end(args);
}

void problems_add_error(struct problems *problems, enum severity severity, const struct error *err)
{
    char file[sizeof err->text];
    snprintf(file, sizeof file, "%.*s", (int)err->file_length, err->text);
    problems_add_about(problems, (struct problem){.severity = severity, .file = *file ? file : NULL}, "%s",
                       error_cause(err));
}

void problems_each(struct problems *problems, void (*visit)(void *context, const struct problem *), void *context)
{
    struct arena arena = {0};
    lock_take(&problems->lock);
    size_t count = problems->list.count;
    struct problem *copies = arena_alloc(&arena, count, sizeof *copies);
    for (size_t i = 0; i < count; i++) {
        copies[i] = problems->list.at[i]->problem;
        copies[i].path = arena_strdup(&arena, copies[i].path);
        copies[i].file = arena_strdup(&arena, copies[i].file);
        copies[i].text = arena_strdup(&arena, copies[i].text);
    }
    lock_release(&problems->lock);
    for (size_t i = 0; i < count; i++)
        visit(context, &copies[i]);
    arena_free(&arena);
}

void problems_write(struct problems *problems, struct buffer *out)
{
    lock_take(&problems->lock);
    vec_each (listed, &problems->list)
        buffer_printf(out, "%s\n", (*listed)->line);
    if (problems->dropped)
        buffer_printf(out, "(and %zu more)\n", problems->dropped);
    lock_release(&problems->lock);
}

size_t problems_count(struct problems *problems)
{
    lock_take(&problems->lock);
    size_t count = problems->list.count + problems->dropped;
    lock_release(&problems->lock);
    return count;
}

const char *problems_first(struct problems *problems, struct arena *arena)
{
    const struct problem_line *first = NULL;
    lock_take(&problems->lock);
    vec_each (listed, &problems->list)
        first = !first || (*listed)->problem.severity > first->problem.severity ? *listed : first;
    const char *line = arena_strdup(arena, first ? first->line : "");
    lock_release(&problems->lock);
    return line;
}

bool problems_have_damage(struct problems *problems)
{
    bool found = false;
    lock_take(&problems->lock);
    vec_each (listed, &problems->list)
        found |= (*listed)->problem.severity == PROBLEM_DAMAGE;
    lock_release(&problems->lock);
    return found;
}

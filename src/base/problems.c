#include "base/problems.h"

#include <stdarg.h>
#include <stdio.h>

enum { MOST_PROBLEMS = 10000 };

void problems_init(struct problems *problems)
{
    *problems = (struct problems){0};
    lock_init(&problems->lock, LOCK_PROBLEMS);
}

void problems_free(struct problems *problems)
{
    vec_each (problem, &problems->list)
        free(problem->text);
    vec_free(&problems->list);
    map_free(&problems->seen);
    lock_destroy(&problems->lock);
}

/* Drops a tenth of the list, from the notes if there are enough, and never its first lines of damage. */
static void make_room(struct problems *problems)
{
    size_t kept = 0, spare = MOST_PROBLEMS / 10;
    for (size_t i = 0; i < MOST_PROBLEMS; i++) {
        struct problem problem = problems->list.at[i];
        if (spare && (problem.severity == PROBLEM_NOTE || MOST_PROBLEMS - i <= spare)) {
            map_remove(&problems->seen, problem.text);
            free(problem.text);
            spare--;
            problems->dropped++;
        } else {
            problems->list.at[kept++] = problem;
        }
    }
    problems->list.count = kept;
}

void problems_add(struct problems *problems, enum severity severity, const char *format, ...)
{
    char text[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    struct buffer line = {0};
    text_escape(&line, text, "");

    lock_take(&problems->lock);
    if (map_get(&problems->seen, buffer_text(&line))) {
        buffer_free(&line);
    } else {
        if (problems->list.count == MOST_PROBLEMS)
            make_room(problems);
        vec_push(&problems->list, (struct problem){severity, line.data});
        map_put(&problems->seen, line.data, line.data);
    }
    lock_release(&problems->lock);
}

void problems_write(struct problems *problems, struct buffer *out)
{
    lock_take(&problems->lock);
    vec_each (problem, &problems->list)
        buffer_printf(out, "%s\n", problem->text);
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
    const struct problem *first = NULL;
    lock_take(&problems->lock);
    vec_each (problem, &problems->list)
        first = !first || problem->severity > first->severity ? problem : first;
    const char *text = arena_strdup(arena, first ? first->text : "");
    lock_release(&problems->lock);
    return text;
}

bool problems_have_damage(struct problems *problems)
{
    bool found = false;
    lock_take(&problems->lock);
    vec_each (problem, &problems->list)
        found |= problem->severity == PROBLEM_DAMAGE;
    lock_release(&problems->lock);
    return found;
}

#include "format/deepspeed/patterns.h"

#include <ctype.h>

enum { MOST_LOOSE = 256, LONGEST_LOOSE = 256, MOST_REPEATS = 8 };

static const char SPECIAL[] = ".^$*+?()[]{}|";

/* The one name that "^...$" matches, if all between is literal. */
static const char *literal_of(struct arena *arena, const char *pattern)
{
    char *literal = arena_strdup(arena, pattern), *next = literal;
    if (*pattern++ != '^')
        return NULL;
    for (; *pattern && !strchr(SPECIAL, *pattern); pattern++) {
        if (*pattern == '\\' && (!*++pattern || isalnum((unsigned char)*pattern)))
            return NULL;
        *next++ = *pattern;
    }
    *next = '\0';
    return text_is(pattern, "$") ? literal : NULL;
}

/* To POSIX. Counted repeats and back-references are refused: they can make matching take for ever. */
static bool translate(const char *pattern, struct buffer *out)
{
    int repeats = 0;
    bool in_class = false;
    buffer_puts(out, "^(");
    for (; *pattern; pattern++) {
        if (*pattern == '{' || text_after(pattern, "(?") || (*pattern == '\\' && in_class) ||
            (repeats += *pattern == '+') > MOST_REPEATS)
            return false;
        in_class = *pattern == '[' || (in_class && *pattern != ']');
        if (*pattern != '\\')
            buffer_char(out, *pattern);
        else if (*++pattern == 'd' || *pattern == 'w')
            buffer_puts(out, *pattern == 'd' ? "[0-9]" : "[A-Za-z0-9_]");
        else if (*pattern && !isalnum((unsigned char)*pattern))
            buffer_printf(out, strchr(SPECIAL, *pattern) || *pattern == '\\' ? "\\%c" : "%c", *pattern);
        else
            return false;
    }
    buffer_char(out, ')');
    return true;
}

void patterns_add(struct patterns *patterns, const char *pattern, const void *meaning)
{
    const char *literal = pattern ? literal_of(&patterns->arena, pattern) : NULL;
    if (literal) {
        if (!map_get(&patterns->exact, literal))
            map_put(&patterns->exact, literal, meaning);
        return;
    }
    struct buffer posix = {0};
    struct loose_pattern *loose = arena_new(&patterns->arena, struct loose_pattern);
    loose->meaning = meaning;
    if (pattern && patterns->loose.count < MOST_LOOSE && strlen(pattern) <= LONGEST_LOOSE &&
        translate(pattern, &posix) && regcomp(&loose->regex, buffer_text(&posix), REG_EXTENDED | REG_NOSUB) == 0)
        vec_push(&patterns->loose, loose);
    else
        patterns->unreadable = true;
    buffer_free(&posix);
}

const void *patterns_match(const struct patterns *patterns, const char *name)
{
    const void *meaning = map_get(&patterns->exact, name);
    vec_each (loose, &patterns->loose)
        if (!meaning && regexec(&(*loose)->regex, name, 0, NULL, 0) == 0)
            meaning = (*loose)->meaning;
    return meaning;
}

void patterns_free(struct patterns *patterns)
{
    vec_each (loose, &patterns->loose)
        regfree(&(*loose)->regex);
    vec_free(&patterns->loose);
    map_free(&patterns->exact);
    arena_free(&patterns->arena);
}

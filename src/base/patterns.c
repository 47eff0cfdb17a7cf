#include "base/patterns.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <pcre2.h>

#include "base/text.h"

/* Real patterns take some hundred steps. The limits keep a pattern that backtracks without end from stalling a read. */
enum { MOST_REGEXES = 256, LONGEST_REGEX = 1024, MOST_STEPS = 20000, MOST_HEAP_KIB = 1024 };

static const char SPECIAL[] = ".^$*+?()[]{}|";

struct regex {
    pcre2_code *code;
    pcre2_match_data *match;
    pcre2_match_context *limits;
    const void *meaning;
};

/* Returns the one name that "^...$" matches if all between is literal, and otherwise NULL. */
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

/* Both Python and PCRE2 accept a repeat without a minimum and a POSIX class, but they mean different things. */
static bool means_the_same(const char *pattern)
{
    return !strstr(pattern, "{,") && !strstr(pattern, "[:");
}

static bool add_regex(struct patterns *patterns, const char *pattern, const void *meaning)
{
    if (patterns->regexes.count == MOST_REGEXES || strlen(pattern) > LONGEST_REGEX || !means_the_same(pattern))
        return false;
    int error;
    PCRE2_SIZE error_offset;
    struct regex *regex = arena_new(&patterns->arena, struct regex);
    *regex = (struct regex){
        .code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED,
                              PCRE2_ANCHORED | PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C, &error, &error_offset,
                              NULL),
        .match = pcre2_match_data_create(1, NULL),
        .limits = pcre2_match_context_create(NULL),
        .meaning = meaning,
    };
    vec_push(&patterns->regexes, regex);
    if (!regex->code || !regex->match || !regex->limits)
        return false;
    pcre2_set_match_limit(regex->limits, MOST_STEPS);
    pcre2_set_heap_limit(regex->limits, MOST_HEAP_KIB);
    return true;
}

void patterns_add(struct patterns *patterns, const char *pattern, const void *meaning)
{
    const char *literal = pattern ? literal_of(&patterns->arena, pattern) : NULL;
    if (!literal)
        patterns->unreadable |= !pattern || !add_regex(patterns, pattern, meaning);
    else if (!map_get(&patterns->literals, literal))
        map_put(&patterns->literals, literal, meaning);
}

const void *patterns_match(struct patterns *patterns, const char *name)
{
    const void *meaning = map_get(&patterns->literals, name);
    for (size_t i = 0; !meaning && !patterns->unreadable && i < patterns->regexes.count; i++) {
        const struct regex *regex = patterns->regexes.at[i];
        int rc = pcre2_match(regex->code, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, 0, regex->match, regex->limits);
        if (rc >= 0)
            meaning = regex->meaning;
        else if (rc != PCRE2_ERROR_NOMATCH)
            patterns->unreadable = true;
    }
    return meaning;
}

void patterns_free(struct patterns *patterns)
{
    vec_each (regex, &patterns->regexes) {
        pcre2_code_free((*regex)->code);
        pcre2_match_data_free((*regex)->match);
        pcre2_match_context_free((*regex)->limits);
    }
    vec_free(&patterns->regexes);
    map_free(&patterns->literals);
    arena_free(&patterns->arena);
}

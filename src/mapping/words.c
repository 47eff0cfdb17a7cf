#include "mapping/words.h"

#define MARKS "=,[]()+"
#define BLANKS " \t"
#define LINE_ENDS "\r\n"

static void read_line(struct words *words, struct arena *arena)
{
    const char *at = words->rest;
    while (at += strspn(at, BLANKS), *at && !strchr(LINE_ENDS "#", *at)) {
        size_t length = strchr(MARKS, *at) ? 1 : strcspn(at, MARKS BLANKS LINE_ENDS "#");
        vec_push(&words->all, arena_strndup(arena, at, length));
        at += length;
    }
    at += strcspn(at, LINE_ENDS);
    words->rest = at + (text_after(at, "\r\n") ? 2 : *at != '\0');
    words->lines_read++;
}

bool words_advance(struct words *words, struct arena *arena)
{
    strings *all = &words->all;
    all->count = words->next = 0;
    while (*words->rest && (!all->count || strchr("=,", *all->at[all->count - 1]))) {
        words->line = all->count ? words->line : words->lines_read + 1;
        read_line(words, arena);
    }
    return all->count > 0;
}

const char *words_peek(const struct words *words)
{
    return words->next < words->all.count ? words->all.at[words->next] : NULL;
}

bool words_take(struct words *words, const char *word)
{
    bool is_next = text_is(words_peek(words), word);
    words->next += is_next;
    return is_next;
}

const char *words_take_name(struct words *words)
{
    const char *word = words_peek(words);
    return word && !strchr(MARKS, *word) ? words->all.at[words->next++] : NULL;
}

int words_fail(const struct words *words, const char *what, struct error *err)
{
    return words_peek(words) ? fail(err, EINVAL, "expected %s, but found '%s'", what, words_peek(words))
                             : fail(err, EINVAL, "expected %s, but the line ends", what);
}

static bool is_length(const char *term)
{
    static const char LETTERS[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789";
    int64_t number;
    return *term >= '0' && *term <= '9' ? text_to_count(term, &number) && number > 0 : !term[strspn(term, LETTERS)];
}

static int take_factor(struct words *words, struct factor *factor, struct error *err)
{
    do {
        if (!words_peek(words) || !is_length(words_peek(words)))
            return words_fail(words, "a length, which is a name or a number from 1 up", err);
        if (factor->count == MOST_PARTS)
            return fail(err, EINVAL, "a tensor can be cut into at most %d parts", MOST_PARTS);
        factor->terms[factor->count++] = words_take_name(words);
    } while (words_take(words, "+"));
    return 0;
}

int words_take_pattern(struct words *words, struct arena *arena, struct pattern *pattern, struct error *err)
{
    struct factor factors[MAX_AXES] = {0};
    size_t count = 0, others = 0;
    if (!words_take(words, "["))
        return 0;
    for (int axis = 0; !count || !words_take(words, "]"); axis++) {
        bool is_group = words_take(words, "(");
        do {
            if (count == MAX_AXES)
                return fail(err, EINVAL, "a pattern can have at most %d lengths", MAX_AXES);
            if (!words_peek(words))
                return words_fail(words, is_group ? "')'" : "']'", err);
            struct factor *factor = &factors[count++];
            factor->axis = axis;
            if (!is_group && others == 0 && words_take(words, OTHER_AXES))
                factor->terms[factor->count++] = OTHER_AXES, others++;
            else if (take_factor(words, factor, err) < 0)
                return -1;
        } while (is_group && !words_take(words, ")"));
    }
    *pattern = (struct pattern){.factors = arena_copy(arena, factors, count * sizeof *factors), .count = count};
    return 0;
}

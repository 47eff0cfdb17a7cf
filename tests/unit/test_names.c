/* Names as components of paths. */
#include "check.h"
#include "model/entry.h"

enum { LONGEST_STEM = 200 };

static char *encode(const char *name)
{
    struct buffer path = {0};
    path_add_name(&path, name);
    return buffer_text(&path);
}

/* NULL for a name that was cut. */
static char *decode(const char *component)
{
    struct buffer name = {0};
    if (strchr(component, '~'))
        return NULL;
    for (const char *at = component; *at; at += *at == '%' ? 3 : 1)
        buffer_char(&name, *at == '%' ? (char)strtol((char[]){at[1], at[2], 0}, NULL, 16) : *at);
    return buffer_text(&name);
}

static void special_characters_are_encoded(void)
{
    static const char *const cases[][2] = {
        {"layers.0.weight", "layers.0.weight"},
        {"a/b%c@d~e", "a%2Fb%25c%40d%7Ee"},
        {".", "%2E"},
        {"..", "%2E."},
        {"#1#", "%231#"},
        {"a\tb\n", "a%09b%0A"},
        {"caf\xc3\xa9 \xff", "caf\xc3\xa9 %FF"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char *component = encode(cases[i][0]), *name = decode(cases[i][1]);
        CHECK_TEXT(component, cases[i][1]);
        CHECK_TEXT(name, cases[i][0]);
        free(component);
        free(name);
    }
}

static void check_component(const char *component)
{
    size_t length = strlen(component);
    CHECK(length > 0 && length <= LONGEST_STEM && !strchr(".#", *component) && !strpbrk(component, "/@\n\x7f"));
    for (size_t at = 0, step; at < length; at += step) {
        step = text_utf8_length(component + at, length - at);
        CHECK(step > 0);
        CHECK(component[at] != '%' || strspn(component + at + 1, "0123456789ABCDEF") >= 2);
    }
}

static void random_names_come_back_or_are_cut_cleanly(void)
{
    static const char *const letters[] = {"a",
                                          "2",
                                          "F",
                                          ".",
                                          "#",
                                          "/",
                                          "%",
                                          "@",
                                          "~",
                                          "\n",
                                          "\x7f",
                                          "\xff",
                                          "\xc3\xa9",
                                          "\xe2\x82\xac",
                                          "\xf0\x9f\x98\x80",
                                          "\xc2\x85"};
    int cut = 0, whole = 0;
    for (int number = 0; number < 5000; number++) {
        struct buffer name = {0};
        for (int64_t left = random_between(1, 120); left > 0; left--)
            buffer_puts(&name, RANDOM_OF(letters));
        char *component = encode(buffer_text(&name)), *back = decode(component);
        check_case("%s", component);
        check_component(component);
        bool was_cut = strchr(component, '~');
        CHECK_TEXT(back, was_cut ? NULL : name.data);
        ++*(was_cut ? &cut : &whole);
        buffer_char(&name, 'x');
        char *longer = encode(buffer_text(&name));
        CHECK(strcmp(longer, component) != 0);
        free(longer);
        free(back);
        free(component);
        buffer_free(&name);
    }
    CHECK(cut > 500 && whole > 500);
}

static void only_a_stem_past_the_limit_is_cut(void)
{
    struct arena arena = {0};
    char name[LONGEST_STEM + 2] = {0};
    memset(name, 'x', LONGEST_STEM);
    CHECK_TEXT(text_after(path_of_weight(&arena, name), "model/"), name);
    name[LONGEST_STEM] = 'x';
    CHECK(strchr(path_of_weight(&arena, name), '~'));
    arena_free(&arena);
}

static void paths_keep_ids_apart_from_names(void)
{
    struct arena arena = {0};
    CHECK_TEXT(path_of_state(&arena, "a/b", "table.momentum1"), "optim/a%2Fb/table.momentum1");
    CHECK_TEXT(path_of_state(&arena, "#12", "step"), "optim/#12/step");
    CHECK_TEXT(path_of_state(&arena, "#x", NULL), "optim/%23x");
    CHECK_TEXT(path_of_weight(&arena, "#12"), "model/%2312");
    CHECK(strcmp(path_of_weight(&arena, ""), "model/") != 0);
    arena_free(&arena);
}

const struct test TESTS[] = {
    TEST(special_characters_are_encoded),

    TEST(random_names_come_back_or_are_cut_cleanly),
    TEST(only_a_stem_past_the_limit_is_cut),
    TEST(paths_keep_ids_apart_from_names),
    {NULL},
};

/* The regular expressions of universal_checkpoint_info must match as Python's re.match does, or not be trusted. */
#include "base/patterns.h"
#include "check.h"

static void patterns_match_as_in_python(void)
{
    static const struct {
        const char *pattern, *name;
        bool matches;
    } cases[] = {
        {"^a\\.b$", "a.b", true},
        {"^a\\.b$", "axb", false},
        {"^a\\.b$", "a.b.c", false},
        {"\\d+\\.mlp", "12.mlp.weight", true},
        {"mlp", "12.mlp.weight", false},
        {"x|mlp", "12.mlp.weight", false},
        {"(?:up|gate)_proj", "gate_proj.weight", true},
        {"layers\\.\\d{1,2}\\.", "layers.12.weight", true},
        {"layers\\.\\d{1,2}\\.", "layers.123.weight", false},
        {"[\\w.]+bias$", "caf\xc3\xa9.bias", true},
        {".*\\.(?!norm)\\w+\\.weight", "0.norm.weight", false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct patterns patterns = {0};
        check_case("%s on %s", cases[i].pattern, cases[i].name);
        patterns_add(&patterns, cases[i].pattern, cases);
        CHECK_INT(patterns_match(&patterns, cases[i].name) == cases, cases[i].matches);
        CHECK(!patterns.unreadable);
        patterns_free(&patterns);
    }
}

static void doubtful_and_endless_patterns_are_unreadable(void)
{
    static const char *const cases[] = {NULL,          "(a",       "a{,2}",
                                        "[[:alpha:]]", "(a|aa)+$", "(*LIMIT_MATCH=999999999)(a|aa)+$"};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct patterns patterns = {0};
        check_case("%zu", i);
        patterns_add(&patterns, cases[i], cases);
        CHECK(!patterns_match(&patterns, "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa!"));
        CHECK(patterns.unreadable);
        patterns_free(&patterns);
    }
}

const struct test TESTS[] = {
    TEST(patterns_match_as_in_python),
    TEST(doubtful_and_endless_patterns_are_unreadable),
    {NULL},
};

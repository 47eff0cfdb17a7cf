/* Ordering, escaping and decoding text. */
#include <inttypes.h>

#include "base/nearest.h"
#include "base/text.h"
#include "check.h"

static int order(const char *a, const char *b)
{
    return compare_i64(text_compare_natural(a, b), 0);
}

static void numbers_sort_by_value(void)
{
    static const char *const sorted[] = {
        "",
        "2",
        "10",
        "a",
        "a/z",
        "a.0",
        "a.2",
        "a.2.w",
        "a.9",
        "a.10",
        "a.99999999999999999999",
        "a.100000000000000000000",
        "a.b",
        "b",
        "\xc3\xa9",
    };
    strings list = {0};
    for (size_t i = 0; i < COUNT_OF(sorted); i++)
        vec_push(&list, sorted[i]);
    random_shuffle(list.at, list.count, sizeof *list.at);
    strings_sort(&list);
    for (size_t i = 0; i < COUNT_OF(sorted); i++)
        CHECK_TEXT(list.at[i], sorted[i]);
    vec_free(&list);
}

static void natural_order_is_total(void)
{
    char words[300][8] = {0};
    strings list = {0};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        for (size_t k = random_below(6); k-- > 0;)
            words[i][k] = "0019./a\xe9"[random_below(8)];
        vec_push(&list, words[i]);
    }
    strings_sort(&list);
    for (size_t i = 0; i < list.count; i++) {
        for (size_t j = i; j < list.count; j++) {
            int expected = strcmp(list.at[i], list.at[j]) ? -1 : 0;
            if (order(list.at[i], list.at[j]) != expected || order(list.at[j], list.at[i]) != -expected)
                FAIL("'%s' and '%s' are out of order", list.at[i], list.at[j]);
        }
    }
    vec_free(&list);
}

static void a_plain_run_ends_at_any_odd_byte_in_any_place(void)
{
    char text[] = " !#0Aaz{|}~ !#0Aaz{|}~";
    size_t length = strlen(text);
    for (size_t place = 0; place < length; place++) {
        char kept = text[place];
        for (int byte = 0; byte < 0x100; byte++) {
            text[place] = (char)byte;
            bool is_plain = byte >= 0x20 && byte < 0x7f && byte != '"' && byte != '/';
            CHECK_INT(text_plain_length(text, length, "\"/"), is_plain ? length : place);
        }
        text[place] = kept;
        CHECK_INT(text_plain_length(text, place, ""), place);
    }
}

static void escaping_keeps_only_printable_utf8(void)
{
    static const char *const cases[][3] = {
        {"plain 100%", "", "plain 100%"},
        {"a/b%c", "/%", "a%2Fb%25c"},
        {"\t\n\x1b[m\x7f", "", "%09%0A%1B[m%7F"},
        {"\xc3\xa9\xe2\x82\xac\xf4\x8f\xbf\xbf", "", "\xc3\xa9\xe2\x82\xac\xf4\x8f\xbf\xbf"},
        {"\xc2\x9b\xc2\xa0", "", "%C2%9B\xc2\xa0"},      /* a C1 control, and the first character past them */
        {"\xc0\xaf\xe0\x9f\xbf", "", "%C0%AF%E0%9F%BF"}, /* overlong */
        {"\xed\xa0\x80", "", "%ED%A0%80"},               /* a surrogate */
        {"\xf4\x90\x80\x80", "", "%F4%90%80%80"},        /* past the last code point */
        {"\xffx\xe2\x82", "", "%FFx%E2%82"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct buffer out = {0};
        text_escape(&out, cases[i][0], cases[i][1]);
        CHECK_TEXT(buffer_text(&out), cases[i][2]);
        buffer_free(&out);
    }
}

static void marks_and_utf16_become_plain_utf8(void)
{
    static const char MIXED[] = "a\xc3\xa9\xe2\x82\xac\xf0\x9f\x98\x80"; /* one to four bytes */
    static const struct {
        const char *bytes;
        size_t length;
        const char *plain;
    } cases[] = {
        {BYTES(""), ""},
        {BYTES("plain"), "plain"},
        {BYTES("\xef\xbb"), "\xef\xbb"},
        {BYTES("\xef\xbb\xbf"), ""},
        {BYTES("\xef\xbb\xbf{}"), "{}"},
        {BYTES("\xff\xfe"), ""},
        {BYTES("\xff\xfe\x61\0\xe9\0\xac\x20\x3d\xd8\0\xde"), MIXED},
        {BYTES("\xfe\xff\0\x61\0\xe9\x20\xac\xd8\x3d\xde\0"), MIXED},
        {BYTES("\xff\xfex\0y"), "x"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct buffer text = {0};
        check_case("%zu", i);
        buffer_add(&text, cases[i].bytes, cases[i].length);
        text_decode(&text);
        CHECK_TEXT(buffer_text(&text), cases[i].plain);
        CHECK_INT(text.length, strlen(cases[i].plain));
        buffer_free(&text);
    }
}

static void lines_are_trimmed(void)
{
    char text[] = "  a b \r\n\r\n\t\nc";
    strings lines = {0};
    text_lines(text, &lines);
    CHECK(lines.count == 2);
    CHECK_TEXT(lines.at[0], "a b");
    CHECK_TEXT(lines.at[1], "c");
    vec_free(&lines);
}

static void patterns_match_whole_names(void)
{
    int64_t numbers[2];
    CHECK(text_scan("Rank_007_of_12.PT", "rank_#_of_#.pt", numbers) && numbers[0] == 7 && numbers[1] == 12);
    CHECK(!text_scan("rank_7.pt.bak", "rank_#.pt", numbers));
    CHECK(!text_scan("rank_7", "rank_#.pt", numbers));
    CHECK(!text_scan("rank_.pt", "rank_#.pt", numbers));
    CHECK(text_to_count("999999999999999999", numbers) && numbers[0] == 999999999999999999);
    CHECK(!text_to_count("9999999999999999999", numbers));
    CHECK(!text_to_count("-1", numbers) && !text_to_count("", numbers) && !text_to_count(NULL, numbers));
}

static void the_nearest_word_is_suggested(void)
{
    static const char *const words[] = {"mount", "unmount", "export", "stats", "state"};
    static const char *const cases[][2] = {
        {"mount", "mount"},    {"muont", "mount"},  {"mont", "mount"}, {"unmout", "unmount"},
        {"exports", "export"}, {"statee", "state"}, {"zebra", NULL},   {"", NULL},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct nearest nearest = {cases[i][0]};
        for (size_t k = 0; k < COUNT_OF(words); k++)
            nearest_consider(&nearest, words[k]);
        CHECK_TEXT(nearest.best, cases[i][1]);
    }
}

static void check_decimal(int64_t number)
{
    struct buffer got = {0}, wanted = {0};
    buffer_int(&got, number);
    buffer_printf(&wanted, "%" PRId64, number);
    CHECK_TEXT(buffer_text(&got), buffer_text(&wanted));
    buffer_free(&got);
    buffer_free(&wanted);
}

static void integers_of_every_length_are_written_as_by_printf(void)
{
    check_decimal(INT64_MIN);
    check_decimal(INT64_MAX);
    for (uint64_t power = 1; power <= INT64_MAX; power *= 10) {
        check_decimal((int64_t)power - 1);
        check_decimal((int64_t)power);
        check_decimal(-(int64_t)power);
    }
}

const struct test TESTS[] = {
    TEST(numbers_sort_by_value),
    TEST(natural_order_is_total),
    TEST(a_plain_run_ends_at_any_odd_byte_in_any_place),
    TEST(escaping_keeps_only_printable_utf8),
    TEST(marks_and_utf16_become_plain_utf8),
    TEST(lines_are_trimmed),
    TEST(patterns_match_whole_names),
    TEST(the_nearest_word_is_suggested),
    TEST(integers_of_every_length_are_written_as_by_printf),
    {NULL},
};

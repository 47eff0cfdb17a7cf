/* Our JSON writer against Jansson's parser, and the JSON that only Python writes. */
#include <math.h>

#include "samples.h"

static void random_values_come_back(void)
{
    for (int number = 0; number < 3000; number++) {
        json_t *value = random_json(4);
        struct buffer text = {0};
        (number % 2 ? json_write : json_write_pretty)(&text, value);
        check_case("%s", buffer_text(&text));
        json_t *back = json_loadb(text.data, text.length, JSON_DECODE_ANY, NULL);
        CHECK(json_equal(back, value));
        CHECK(!strpbrk(text.data, "\x01\t\x7f\x85")); /* safe for a terminal */
        json_decref(back);
        json_decref(value);
        buffer_free(&text);
    }
}

static void check_rewritten(const char *input, void (*write)(struct buffer *, const json_t *), const char *expected)
{
    struct buffer text = {0};
    json_t *value = json_parse(input, strlen(input), "sample.json", &last_error);
    CHECK(value);
    write(&text, value);
    CHECK_TEXT(buffer_text(&text), expected);
    json_decref(value);
    buffer_free(&text);
}

static void numbers_stay_short_and_keep_their_type(void)
{
    static const char text[] = "[0.1,0.999,1e-08,0.30000000000000004,1.0,-0.0,1,1e+21,-9223372036854775808]";
    check_rewritten(text, json_write, text);
}

static void pretty_text_keeps_the_order_of_keys(void)
{
    check_rewritten("{\"z\":[1,2],\"a\":[\"w\"],\"m\":{}}", json_write_pretty,
                    "{\n  \"z\": [1, 2],\n  \"a\": [\n    \"w\"\n  ],\n  \"m\": {}\n}\n");
}

static void nan_and_infinity_are_read_outside_strings_only(void)
{
    static const double specials[] = {NAN, INFINITY, -INFINITY};
    check_rewritten("[NaN, -Infinity, Infinity, \"a \\\" NaN \\\\\", NaN]", json_write,
                    "[\"NaN\",\"-Infinity\",\"Infinity\",\"a \\\" NaN \\\\\",\"NaN\"]");
    for (size_t i = 0; i < COUNT_OF(specials); i++) {
        json_t *value = json_number(specials[i]);
        double back;
        CHECK(json_to_number(value, &back) && (isnan(specials[i]) ? isnan(back) : back == specials[i]));
        json_decref(value);
    }
}

static void bad_text_is_refused_by_name(void)
{
    static const char *const texts[] = {"", "{", "[1,]", "{\"a\":1,\"a\":2}", "[1] 2", "[nan]", "\"\xff\""};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        check_case("%s", texts[i]);
        CHECK(!json_parse(texts[i], strlen(texts[i]), "sample.json", &last_error));
        CHECK(strstr(last_error.text, "sample.json"));
    }
}

static void invalid_utf8_still_gives_json(void)
{
    struct buffer text = {0};
    json_t *value = json_text("a\xff");
    json_write_string(&text, "a\xff");
    CHECK_TEXT(buffer_text(&text), "\"a%FF\"");
    CHECK_TEXT(json_string_value(value), "a%FF");
    json_decref(value);
    buffer_free(&text);
}

const struct test TESTS[] = {
    TEST(random_values_come_back),
    TEST(numbers_stay_short_and_keep_their_type),
    TEST(pretty_text_keeps_the_order_of_keys),
    TEST(nan_and_infinity_are_read_outside_strings_only),
    TEST(bad_text_is_refused_by_name),
    TEST(invalid_utf8_still_gives_json),
    {NULL},
};

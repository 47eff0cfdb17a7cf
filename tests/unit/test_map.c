/* The hash table against a plain array. */
#include <stdio.h>

#include "base/map.h"
#include "check.h"

enum { KEYS = 700 };

static void random_changes_match_an_array(void)
{
    static char keys[KEYS][16], values[KEYS];
    /* Few keys keep a small table nearly full, so that removals meet runs that wrap around its end. */
    for (int number = 0; number < 300; number++) {
        size_t used = number % 30 ? 12 : KEYS, count = 0;
        const char *expected[KEYS] = {0};
        struct map map = {0};
        check_case("%d", number);
        for (size_t i = 0; i < used; i++)
            snprintf(keys[i], sizeof keys[i], "%d.%zu", number, i);
        for (size_t turn = 0; turn < 20 * used; turn++) {
            size_t at = random_below(used);
            char copy[sizeof keys[0]]; /* keys are equal by their text */
            count -= expected[at] != NULL;
            expected[at] = one_in(3) ? NULL : &RANDOM_OF(values);
            count += expected[at] != NULL;
            if (expected[at])
                map_put(&map, keys[at], expected[at]);
            else
                map_remove(&map, memcpy(copy, keys[at], sizeof copy));
            CHECK_INT(map.count, count);
            for (size_t i = 0; (used < KEYS || turn % 100 == 0) && i < used; i++)
                CHECK(map_get(&map, memcpy(copy, keys[i], sizeof copy)) == expected[i]);
        }
        map_free(&map);
    }
}

static void scopes_keep_equal_keys_apart(void)
{
    static const char scopes[100];
    struct map map = {0};
    CHECK(!map_get(&map, ""));
    map_remove(&map, "");
    map_put(&map, "key", "unscoped");
    for (size_t i = 0; i < COUNT_OF(scopes); i++)
        map_put_in(&map, &scopes[i], "key", &scopes[i]);
    CHECK_TEXT(map_get(&map, "key"), "unscoped");
    map_remove(&map, "key");
    CHECK(!map_get(&map, "key"));
    for (size_t i = 0; i < COUNT_OF(scopes); i++)
        CHECK(map_get_in(&map, &scopes[i], "key") == &scopes[i]);
    map_free(&map);
}

const struct test TESTS[] = {
    TEST(random_changes_match_an_array),
    TEST(scopes_keep_equal_keys_apart),
    {NULL},
};

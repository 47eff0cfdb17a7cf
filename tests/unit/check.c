#include "check.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

struct error last_error;

static const char *running;
static char current_case[512];
static uint64_t seed, state;

void check_case(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    vsnprintf(current_case, sizeof current_case, format, args);
    va_end(args);
}

void check_fail(const char *file, int line, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    fprintf(stderr, "%s:%d: ", file, line);
    vfprintf(stderr, format, args);
    va_end(args);
    fprintf(stderr, "\n  test: %s\n  seed: %" PRIu64 "\n  case: %s\n  last error: %s\n", running, seed, current_case,
            last_error.text);
    _Exit(1); /* a leak report would bury the message */
}

void check_int(const char *file, int line, const char *what, int64_t got, int64_t wanted)
{
    if (got != wanted)
        check_fail(file, line, "%s is %" PRId64 ", not %" PRId64, what, got, wanted);
}

void check_text(const char *file, int line, const char *what, const char *got, const char *wanted)
{
    if (got && wanted ? strcmp(got, wanted) != 0 : got != wanted)
        check_fail(file, line, "%s is\n    %s\n  not\n    %s", what, got ? got : "NULL", wanted ? wanted : "NULL");
}

void check_bytes(const char *file, int line, const char *what, const void *got, const void *wanted, size_t length)
{
    const uint8_t *a = got, *b = wanted;
    if (length == 0 || memcmp(a, b, length) == 0)
        return;
    size_t at = 0;
    while (a[at] == b[at])
        at++;
    check_fail(file, line, "byte %zu of %zu in %s is 0x%02x, not 0x%02x", at, length, what, a[at], b[at]);
}

/* SplitMix64. */
uint64_t random_bits(void)
{
    uint64_t bits = state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

size_t random_below(size_t count)
{
    CHECK(count > 0);
    return random_bits() % count;
}

int64_t random_between(int64_t low, int64_t high)
{
    return low + (int64_t)random_below((size_t)(high - low + 1));
}

bool one_in(size_t count)
{
    return random_below(count) == 0;
}

void random_fill(void *bytes, size_t length)
{
    for (size_t at = 0; at < length; at += 8) {
        uint64_t bits = random_bits();
        memcpy((char *)bytes + at, &bits, min_u64(8, length - at));
    }
}

void random_shuffle(void *elements, size_t count, size_t size)
{
    for (; count > 1; count--) {
        char *a = (char *)elements + (count - 1) * size, *b = (char *)elements + random_below(count) * size;
        for (size_t i = 0; i < size; i++) {
            char byte = a[i];
            a[i] = b[i];
            b[i] = byte;
        }
    }
}

int main(int argc, char **argv)
{
    const char *chosen_seed = getenv("CKPTFS_TEST_SEED");
    int ran = 0;
    seed = chosen_seed ? strtoull(chosen_seed, NULL, 10) : 1;
    for (const struct test *test = TESTS; test->name; test++) {
        bool chosen = argc == 1;
        for (int i = 1; i < argc; i++)
            chosen |= strcmp(argv[i], test->name) == 0;
        if (!chosen)
            continue;
        running = test->name;
        state = seed;
        current_case[0] = last_error.text[0] = '\0';
        test->run();
        printf("ok %s\n", test->name);
        fflush(stdout);
        ran++;
    }
    if (ran == 0)
        fputs("no test has that name\n", stderr);
    return ran ? 0 : 2;
}

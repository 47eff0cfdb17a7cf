/* Checks and seeded random numbers. A test program defines TESTS; the first failure ends it.
 * Arguments pick tests by name, and CKPTFS_TEST_SEED=N gives other random cases. */
#pragma once

#include "base/checked.h"
#include "base/error.h"

struct test {
    const char *name;
    void (*run)(void);
};

/* Ends with a NULL name. */
extern const struct test TESTS[];
#define TEST(function)      \
    {                       \
#function, function \
    }

/* For calls on the main thread. Failures show it. */
extern struct error last_error;

/* Names the case at hand, for a failure to show. */
void check_case(const char *format, ...) PRINTF_LIKE(1);
_Noreturn void check_fail(const char *file, int line, const char *format, ...) PRINTF_LIKE(3);
void check_int(const char *file, int line, const char *what, int64_t got, int64_t wanted);
void check_text(const char *file, int line, const char *what, const char *got, const char *wanted);
void check_bytes(const char *file, int line, const char *what, const void *got, const void *wanted, size_t length);

#define FAIL(...) check_fail(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("not true: %s", #condition))
#define CHECK_OK(call) ((call) >= 0 ? (void)0 : FAIL("%s: %s", #call, last_error.text))
#define CHECK_INT(got, wanted) check_int(__FILE__, __LINE__, #got, (int64_t)(got), (int64_t)(wanted))
#define CHECK_TEXT(got, wanted) check_text(__FILE__, __LINE__, #got, got, wanted)
#define CHECK_BYTES(got, wanted, length) check_bytes(__FILE__, __LINE__, #got, got, wanted, length)

/* Each test starts from the same seed, so it fails alone as it did among the others. */
uint64_t random_bits(void);
/* Both ends are included. */
int64_t random_between(int64_t low, int64_t high);
size_t random_below(size_t count);
bool one_in(size_t count);
void random_fill(void *bytes, size_t length);
void random_shuffle(void *elements, size_t count, size_t size);

#define RANDOM_OF(array) ((array)[random_below(COUNT_OF(array))])
/* A literal that may hold NULs, as a pointer and a length. */
#define BYTES(literal) literal, sizeof(literal) - 1

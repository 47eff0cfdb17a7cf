/* The one error convention: a function that can fail returns a negative number and fills a struct error.
 * The text is written where the facts are known (file, cause, next step); callers only pass it up. */
#pragma once

#include <errno.h>

#define PRINTF_LIKE(at) __attribute__((format(printf, at, (at) + 1)))

/* The code of a refusal at one of the limits. It stops the reading of a checkpoint, where damage costs only a file. */
#define PAST_LIMIT E2BIG

struct error {
    int code; /* an errno value */
    char text[1024];
};

void error_set(struct error *err, int code, const char *format, ...) PRINTF_LIKE(3);
void error_set_errno(struct error *err, const char *format, ...) PRINTF_LIKE(2);
void error_prefix(struct error *err, const char *format, ...) PRINTF_LIKE(2);

/* Each evaluates to -1. fail_errno appends the text of errno; fail_in puts a place before an earlier error. */
#define fail(...) (error_set(__VA_ARGS__), -1)
#define fail_errno(...) (error_set_errno(__VA_ARGS__), -1)
#define fail_in(...) (error_prefix(__VA_ARGS__), -1)

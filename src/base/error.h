/* The one error convention: a function that can fail returns a negative number and fills a struct error.
 * The text is written where the facts are known (file, cause, next step); callers only pass it up. */
#pragma once

#include <errno.h>
#include <stddef.h>

#define PRINTF_LIKE(at) __attribute__((format(printf, at, (at) + 1)))

/* The code of a refusal at one of the limits. It stops the reading of a checkpoint, where damage costs only a file. */
#define PAST_LIMIT E2BIG

struct error {
    int code;           /* An errno value. */
    size_t file_length; /* Unless this is 0, the text starts with that many bytes of a file's name, and ": ". */
    char text[1024];    /* The whole message. */
};

void error_set(struct error *err, int code, const char *format, ...) PRINTF_LIKE(3);
/* For an error about one file of a checkpoint. The text becomes "name: cause". */
void error_set_file(struct error *err, int code, const char *name, const char *format, ...) PRINTF_LIKE(4);
void error_set_errno(struct error *err, const char *format, ...) PRINTF_LIKE(2);
void error_prefix(struct error *err, const char *format, ...) PRINTF_LIKE(2);
/* Adds to the end of the text, and keeps the code and the file. */
void error_append(struct error *err, const char *format, ...) PRINTF_LIKE(2);
/* The text without the name of the file that the error is about. */
const char *error_cause(const struct error *err);

/* Each evaluates to -1. fail_errno appends the text of errno; fail_in puts a place before an earlier error. */
#define fail(...) (error_set(__VA_ARGS__), -1)
#define fail_file(...) (error_set_file(__VA_ARGS__), -1)
#define fail_errno(...) (error_set_errno(__VA_ARGS__), -1)
#define fail_in(...) (error_prefix(__VA_ARGS__), -1)

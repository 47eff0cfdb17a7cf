#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void append_cause(struct error *err, const char *cause)
{
    size_t used = strlen(err->text);
    snprintf(err->text + used, sizeof err->text - used, ": %.*s", (int)sizeof err->text - 3, cause);
}

void error_set(struct error *err, int code, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    vsnprintf(err->text, sizeof err->text, format, args);
    va_end(args);
    err->code = code;
}

void error_set_errno(struct error *err, const char *format, ...)
{
    int code = errno ? errno : EIO;
    va_list args;
    va_start(args, format);
    vsnprintf(err->text, sizeof err->text, format, args);
    va_end(args);
    append_cause(err, strerror(code));
    err->code = code;
}

void error_prefix(struct error *err, const char *format, ...)
{
    struct error cause = *err;
    va_list args;
    va_start(args, format);
    vsnprintf(err->text, sizeof err->text / 2, format, args); /* a long place must not push the cause out */
    va_end(args);
    append_cause(err, cause.text);
}

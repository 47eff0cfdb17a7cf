#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static const char SEPARATOR[] = ": ";

static void write_at(struct error *err, size_t start, const char *format, va_list args)
{
    vsnprintf(err->text + start, sizeof err->text - start, format, args);
}

void error_set(struct error *err, int code, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    write_at(err, 0, format, args);
    va_end(args);
    err->code = code;
    err->file_length = 0;
}

void error_set_file(struct error *err, int code, const char *name, const char *format, ...)
{
    int length = (int)strnlen(name, sizeof err->text / 2); /* A long name must not push the cause out. */
    error_set(err, code, "%.*s%s", length, name, SEPARATOR);
    err->file_length = (size_t)length;
    va_list args;
    va_start(args, format);
    write_at(err, strlen(err->text), format, args);
    va_end(args);
}

void error_set_errno(struct error *err, const char *format, ...)
{
    err->code = errno ? errno : EIO;
    err->file_length = 0;
    va_list args;
    va_start(args, format);
    write_at(err, 0, format, args);
    va_end(args);
    error_append(err, "%s%s", SEPARATOR, strerror(err->code));
}

void error_prefix(struct error *err, const char *format, ...)
{
    struct error cause = *err;
    va_list args;
    va_start(args, format);
    vsnprintf(err->text, sizeof err->text / 2, format, args); /* A long place must not push the cause out. */
    va_end(args);
    err->file_length = 0;
    error_append(err, "%s%s", SEPARATOR, cause.text);
}

void error_append(struct error *err, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    write_at(err, strlen(err->text), format, args);
    va_end(args);
}

const char *error_cause(const struct error *err)
{
    return err->file_length ? err->text + err->file_length + strlen(SEPARATOR) : err->text;
}

/* JSON in and out. Jansson holds the values; the writer is ours so that numbers keep their shortest form. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "base/arena.h"
#include "base/buffer.h"

/* Parses text as Python writes it: NaN and Infinity become the strings that json_number() makes.
 * NULL on failure; `name` goes into the error. */
json_t *json_parse(const char *text, size_t length, const char *name, struct error *err);
/* For text that ckptfs wrote itself. NULL for NULL or for what is not JSON. */
json_t *json_from_text(const char *text);
/* Hands a value, which may be NULL, to the arena, and returns it. */
json_t *json_keep(struct arena *arena, json_t *value);

/* A real, or for what JSON lacks the string "NaN", "Infinity" or "-Infinity". */
json_t *json_number(double number);
/* The reverse; also takes integers. */
bool json_to_number(const json_t *value, double *number);
/* A string from any bytes (invalid UTF-8 is percent-encoded), or null for NULL. */
json_t *json_text(const char *text);
json_t *json_ints(const int64_t *numbers, int count);
/* The count of an array of at most `most` non-negative integers, or -1. */
int json_to_counts(const json_t *array, int64_t *numbers, int most);
/* Whether a key that starts with `$` stands in for a Python object somewhere in it. */
bool json_has_object(const json_t *value);
/* A member that is a string, or NULL. */
const char *json_get_text(const json_t *object, const char *key);

void json_write_string(struct buffer *out, const char *text);
void json_write(struct buffer *out, const json_t *value);
/* Indented, with a final newline. */
void json_write_pretty(struct buffer *out, const json_t *value);

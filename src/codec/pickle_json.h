/* Shows values as JSON or as Python would, and makes values of JSON. JSON is how a value is shown, never how it is
 * carried. What JSON lacks becomes an object whose first key starts with '$'. */
#pragma once

#include "base/json.h"
#include "base/limits.h"
#include "codec/pickle.h"

/* Never returns NULL; a reference is {"$tensor": path}. The cost depends on the value and not on its heap, and is
 * bounded: what is too deep or too long is {"$left_out": true}. It is safe from any thread. */
json_t *value_to_json(struct value value);
/* Appends a value as Python's json.dump does with an indent of 2, with no bound on its size. It is for values that came
 * from JSON; what JSON lacks becomes null. */
void value_write_json(struct buffer *out, struct value value);
/* Appends a dict's key as Python's str() would give a string or a number, and any other as JSON. */
void value_key_text(struct buffer *out, struct value key);
/* Appends a few hundred bytes at most, much as Python's repr() would, for messages about values whose JSON is the
 * same. */
void value_repr(struct buffer *out, struct value value);

/* Arrays become tuples if `tuples`, else lists. Text stays text: "Infinity" is not a float. */
struct value value_from_json(struct pickle *heap, const json_t *json, bool tuples);
/* Reads JSON as Python does: a bare NaN or Infinity is a float, an integer may have any size, and of two equal keys
 * the last counts. The heap grows by a few times the text at most. Returns an absent value on failure; `name` goes into
 * the error. */
struct value value_parse_json(struct pickle *heap, const char *text, size_t length, const char *name,
                              struct error *err);
/* The same into a new heap, whose root is the value. Returns NULL on failure. */
struct pickle *pickle_from_json(const char *text, size_t length, const char *name, struct error *err);

/* The rest lets a walk charge for a value what showing it would cost. */

/* Objects form dense graphs (parents, modules, hooks), so each is spelt out only once, and only near the top. */
enum { DEEPEST_SHOWN_OBJECT = MAX_NESTING / 2 };
bool object_is_shown_once(struct value object);
/* The cost of the value itself, without its parts. */
uint64_t value_show_cost(struct value value);

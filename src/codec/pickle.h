/* Python pickles, protocols 0 to 5, parsed as data. Nothing is imported and nothing is called: a call in the pickle
 * becomes an OBJECT that records the callable and its arguments. The few calls that only spell a plain value
 * (OrderedDict, defaultdict, set, torch.Size, bytes) have the kind of that value, and keep their class beside it. */
#pragma once

#include "store/window.h"

enum value_kind {
    VALUE_ABSENT,
    VALUE_NONE,
    VALUE_BOOL,
    VALUE_INT,
    VALUE_BIGINT,
    VALUE_FLOAT,
    VALUE_STRING,
    VALUE_BYTES,
    VALUE_TUPLE,
    VALUE_LIST,
    VALUE_DICT,
    VALUE_GLOBAL,
    VALUE_OBJECT,
    VALUE_PERSISTENT,
    VALUE_STAND_IN, /* a reference or an opaque value; see pickle_build.h */
    VALUE_SIZE,     /* how a torch.Size is stored; value_kind gives VALUE_TUPLE for it */
};

/* Valid while its pickle lives. Values may share parts and form cycles. Every accessor takes any value and gives
 * an absent one, NULL, 0 or false if it does not apply, so that look-ups can be chained and tested once. */
struct value {
    const struct pickle *pickle;
    uint32_t ref;
};

/* Parses the pickle at the start of the window. NULL on failure. */
struct pickle *pickle_parse(struct window window, struct error *err);
/* The same, for a pickle in memory. `name` goes into the error. */
struct pickle *pickle_parse_bytes(const void *bytes, size_t length, const char *name, struct error *err);
void pickle_free(struct pickle *pickle);
struct value pickle_root(const struct pickle *pickle);
/* The bytes that it took up. */
uint64_t pickle_length(const struct pickle *pickle);
/* Whether it names anything of NumPy's. */
bool pickle_has_numpy(const struct pickle *pickle);
/* Every persistent id in it, reachable or not. */
size_t pickle_persistent_count(const struct pickle *pickle);
struct value pickle_persistent_id(const struct pickle *pickle, size_t index);
/* For tables with a slot for each value: value_slot() is below pickle_slots(). Small integers share slot 0. */
size_t pickle_slots(const struct pickle *pickle);
size_t value_slot(struct value value);

enum value_kind value_kind(struct value value);
bool value_is_set(struct value value); /* neither absent nor None */
bool value_is_true(struct value value);
bool value_int(struct value value, int64_t *number);
/* Also looks through a one-argument call, as an enum is pickled. */
int64_t value_int_or(struct value value, int64_t otherwise);
bool value_float(struct value value, double *number);
/* Takes an int, a float or a NumPy scalar of either kind; never a bool or text. */
bool value_number(struct value value, double *number);
/* Takes an int or a NumPy integer, if it fits. */
bool value_whole_number(struct value value, int64_t *number);
/* NULL also for a string with a NUL inside. */
const char *value_string(struct value value);
/* Of a STRING, BYTES or BIGINT. */
const char *value_bytes(struct value value, size_t *length);
/* Where the data of a NumPy array lies, counted from the start of its pickle. */
struct text_span {
    uint64_t offset, length;
    uint64_t plain_length; /* It is less than `length` if each byte is spelt as a character of UTF-8. */
};
/* Takes the data of an array in a parsed pickle. Returns false if it is not there to be read in place, as in protocol
 * 0. Data of more than LARGEST_KEPT_ARRAY bytes is opaque, and has only its span. */
bool value_span(struct value data, struct text_span *span);
enum { LARGEST_KEPT_ARRAY = 1 << 20 };
/* "module.name". */
const char *value_global(struct value value);
/* The path that a reference stands for. */
const char *value_reference(struct value value);

/* Items of a tuple or list, or pairs of a dict. An object counts as the list or dict that it derives from. */
size_t value_length(struct value value);
bool value_is_dict(struct value value);
bool value_is_sequence(struct value value);
/* An item, or a pair's value. */
struct value value_at(struct value value, size_t index);
struct value value_key(struct value value, size_t index);
/* Linear in the size of the dict. */
struct value value_get(struct value dict, const char *key);
struct value value_get_int(struct value dict, int64_t key);
/* The count of a sequence of at most `most` ints or NumPy integers, or -1. */
int value_ints(struct value value, int64_t *numbers, int most);

/* The "module.name" of an object's callable; and whether its last part is `name`. */
const char *value_class(struct value object);
bool value_is_a(struct value object, const char *name);
/* An object's arguments, or a persistent id. */
struct value value_arguments(struct value object);
struct value value_state(struct value object);
/* A field of a state, which is a dict or a pair of dicts (for slots). */
struct value state_field(struct value state, const char *name);

/* Finds the same fields in each of many states of one pickle. Objects of a class share their keys, so it remembers
 * where the last state had each field. Set `names`, with NULL after the last, and leave the rest zero. */
enum { MOST_FOUND_FIELDS = 6 };

struct field_finder {
    const char *names[MOST_FOUND_FIELDS + 1];
    size_t words;
    uint32_t keys[MOST_FOUND_FIELDS];
    uint8_t places[MOST_FOUND_FIELDS]; /* The word that holds each field's value, or 0 if it is absent. */
};

/* Stores what state_field gives for each name. */
void state_fields(struct value state, struct field_finder *finder, struct value *fields);
/* An attribute of an object, or of a dict or list subclass, such as an OrderedDict's _metadata. */
struct value value_field(struct value object, const char *name);

/* Whether two values, of any heaps, have the same class and contents. Dicts and sets may be in any order. Numbers are
 * equal if their values are exactly so, whether int, float or NumPy scalar, and NaN equals NaN. A tuple is not a list,
 * a bool is not an int, and the key 1 is not the key "1". Graphs too deep or too tangled to compare count as unequal.
 */
bool value_equal(struct value a, struct value b);

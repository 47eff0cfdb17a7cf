/* How values lie in memory. This header is private to the files named pickle_*.c.
 *
 * DCP's metadata can hold tens of millions of objects, so values live in one array of 32-bit words and a ref is one
 * word: an odd one is a small integer, an even one is twice the place of a header. A header holds the kind in its low
 * four bits and a count above them. The index stores these words, so a change here must raise its version.
 *
 *   INT, FLOAT              header, eight bytes
 *   STRING, BYTES, BIGINT   header (bytes), the bytes, a NUL
 *   GLOBAL                  header (bytes), the module's length and a fold, "module.name", a NUL
 *   STAND_IN                header (bytes), an enum stand_in, the text, a NUL
 *   TUPLE                   header (items), the items
 *   LIST, DICT              header (words in use), capacity, place of the words; a dict alternates keys and values
 *   OBJECT                  header (flags), callable, arguments, state, items, and for some flags one more ref
 *   PERSISTENT              header, the id
 *   SIZE                    header, the tuple that torch.Size was called with
 */
#pragma once

#include "base/buffer.h"
#include "base/dtype.h"
#include "codec/pickle.h"

struct located_text {
    uint32_t ref;
    struct text_span span;
};

struct pickle {
    uint32_t *words;
    size_t used, capacity;
    VEC(uint32_t *) outgrown; /* Earlier arrays are kept while a heap is built, so that borrowed text stays valid. */
    VEC(uint32_t) persistent_ids;
    VEC(struct located_text) spans; /* They are in the order of their refs. */
    bool has_numpy;
    uint32_t root;
    uint64_t length;
};

enum { REF_ABSENT = 0, REF_NONE = 2, REF_FALSE = 4, REF_TRUE = 6, REF_EMPTY_TUPLE = 8, FIXED_WORDS = 5 };
enum { KIND_BITS = 4, MOST_COUNT = (1 << 28) - 1, SMALL_INT_LIMIT = 1 << 30 };
enum { LIST_CAPACITY = 1, LIST_PLACE, LIST_WORDS };
enum { OBJECT_CALLABLE = 1, OBJECT_ARGUMENTS, OBJECT_STATE, OBJECT_ITEMS, OBJECT_WORDS, OBJECT_MORE = OBJECT_WORDS };
enum { GLOBAL_NOTE = 1, GLOBAL_TEXT, FOLD_BITS = 8 };

/* Python's recursion limit is 1,000 frames, so it cannot have pickled a graph much deeper than this. */
enum { DEEPEST_GRAPH = 1000 };
/* Python refuses to read an integer of more decimal digits. */
enum { MOST_DIGITS = 4300 };

/* An object with none of the first three flags is made by calling its callable. */
enum {
    OBJECT_NEW = 1,               /* It is made by its class's __new__. */
    OBJECT_KEYWORDS = 2,          /* Likewise, and OBJECT_MORE is a dict of keywords. */
    OBJECT_RECONSTRUCTED = 4,     /* It is made by copyreg._reconstructor, whose arguments OBJECT_MORE holds. */
    OBJECT_ITEMS_ARGUMENT = 8,    /* Its items are the call's one argument, as for a set or a Counter. */
    OBJECT_PLAIN = 16,            /* It has the kind of its items, and is shown as they are. */
    OBJECT_ATTRIBUTE_HOLDER = 32, /* value_new_like adds items to the dict that is its last argument. */
};

enum stand_in {
    STAND_IN_REFERENCE, /* The text is a path. */
    STAND_IN_OPAQUE,    /* The text says why there is no value. */
    STAND_IN_OBJECT,    /* The text is the class of an object that was opened into items. */
    STAND_IN_CYCLE,     /* It stands for a container around the value, which was opened into items. */
};

/* The headers of the REF_ constants, with which every heap starts. */
static const uint32_t FIXED_HEADERS[FIXED_WORDS] = {VALUE_ABSENT, VALUE_NONE, VALUE_BOOL, VALUE_BOOL, VALUE_TUPLE};

static inline uint32_t *heap_at(const struct pickle *pickle, uint32_t ref)
{
    return pickle->words + (ref >> 1);
}

static inline enum value_kind heap_kind(const struct pickle *pickle, uint32_t ref)
{
    return ref & 1 ? VALUE_INT : (enum value_kind)(*heap_at(pickle, ref) & ((1 << KIND_BITS) - 1));
}

static inline uint32_t heap_count(const struct pickle *pickle, uint32_t ref)
{
    return *heap_at(pickle, ref) >> KIND_BITS;
}

/* Unlike value_kind, this gives VALUE_OBJECT for an OrderedDict or a set, and VALUE_SIZE for a torch.Size. */
static inline enum value_kind stored_kind(struct value value)
{
    return value.ref == REF_ABSENT ? VALUE_ABSENT : heap_kind(value.pickle, value.ref);
}

static inline bool kind_has_parts(enum value_kind kind)
{
    return kind == VALUE_TUPLE || kind == VALUE_LIST || kind == VALUE_DICT || kind == VALUE_OBJECT;
}

/* The value that the ref in one of a value's words names. */
static inline struct value value_word(struct value value, size_t word)
{
    return (struct value){value.pickle, heap_at(value.pickle, value.ref)[word]};
}

static inline uint32_t object_flags(struct value value)
{
    return stored_kind(value) == VALUE_OBJECT ? heap_count(value.pickle, value.ref) : 0;
}

static inline size_t object_words(uint32_t flags)
{
    return OBJECT_WORDS + (flags & (OBJECT_KEYWORDS | OBJECT_RECONSTRUCTED) ? 1U : 0U);
}

static inline size_t global_module_length(struct value global)
{
    return heap_at(global.pickle, global.ref)[GLOBAL_NOTE] >> FOLD_BITS;
}

static inline enum stand_in stand_in_kind(struct value stand_in)
{
    return (enum stand_in)heap_at(stand_in.pickle, stand_in.ref)[GLOBAL_NOTE];
}

static inline const char *stand_in_text(struct value stand_in)
{
    return (const char *)(heap_at(stand_in.pickle, stand_in.ref) + GLOBAL_TEXT);
}

/* Appends zeroed words under a header to a heap from pickle_new. */
uint32_t heap_allocate(struct pickle *heap, enum value_kind kind, size_t count, size_t words);
struct value heap_new_stand_in(struct pickle *heap, enum stand_in kind, const char *text);
/* Appends an integer's fewest bytes in two's complement, given its decimal digits, which may follow a minus sign. */
void decimal_to_bytes(struct buffer *out, const char *digits, size_t length);
/* Makes an integer of any size from decimal digits, which may follow a minus sign. */
struct value heap_new_decimal(struct pickle *heap, const char *digits, size_t length);

/* A Python int or float, or a NumPy scalar, taken apart. */
struct number {
    enum value_kind kind; /* VALUE_INT, VALUE_BIGINT, VALUE_FLOAT or VALUE_BOOL; VALUE_ABSENT for anything else */
    int64_t whole;        /* for an INT or a BOOL; for a BIGINT from NumPy, the bits of its uint64 */
    double real;
    bool exact; /* `real` is exactly the number */
    enum dtype numpy;
};
struct number number_of_value(struct value value);

/* Spells "__builtin__.set" as "builtins.set", and so on for the modules that were renamed. Returns the rest of the
 * name, and sets `*prefix` to what goes before it. */
const char *global_canonical(const char *name, const char **prefix);
/* Whether the value is the global of that name, which is given in its present spelling. */
bool global_is(struct value value, const char *name);
/* Appends a character in UTF-8. A surrogate takes three bytes, as in Python's pickles. */
void append_code_point(struct buffer *out, uint32_t point);

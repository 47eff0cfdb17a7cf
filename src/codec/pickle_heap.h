/* How a parsed pickle lies in memory; private to the parser and the accessors.
 *
 * DCP's metadata can hold tens of millions of objects, so values live in one array of 32-bit words and a reference
 * is one word: an odd one is a small integer, an even one is twice the place of a header. A header holds the kind in
 * its low four bits and a count above them.
 *
 *   INT, FLOAT              header, eight bytes
 *   STRING, BYTES, BIGINT   header (bytes), the bytes, a NUL
 *   GLOBAL                  header (bytes), a fold, "module.name", a NUL
 *   TUPLE                   header (items), the items
 *   LIST, DICT              header (words in use), capacity, place of the words; a dict alternates keys and values
 *   OBJECT                  header, callable, arguments, state, a LIST or DICT of what was added to it
 *   PERSISTENT              header, the id
 */
#pragma once

#include "codec/pickle.h"

struct pickle {
    uint32_t *words;
    size_t used, capacity;
    VEC(uint32_t) persistent_ids;
    uint32_t root;
    uint64_t length;
};

enum { REF_ABSENT = 0, REF_NONE = 2, REF_FALSE = 4, REF_TRUE = 6, REF_EMPTY_TUPLE = 8 };
enum { KIND_BITS = 4, MOST_COUNT = (1 << 28) - 1 };
enum { LIST_CAPACITY = 1, LIST_PLACE, LIST_WORDS };
enum { OBJECT_CALLABLE = 1, OBJECT_ARGUMENTS, OBJECT_STATE, OBJECT_ITEMS, OBJECT_WORDS };
enum { GLOBAL_FOLD = 1, GLOBAL_TEXT };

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

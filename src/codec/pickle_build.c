#include "codec/pickle_build.h"

#include <assert.h>

#include "base/buffer.h"
#include "base/checked.h"
#include "codec/pickle_copy.h"
#include "codec/pickle_heap.h"

struct pickle *pickle_new(void)
{
    return pickle_from_heap_bytes(FIXED_HEADERS, sizeof FIXED_HEADERS);
}

const void *pickle_heap_bytes(const struct pickle *heap, size_t *length)
{
    *length = heap->used * sizeof *heap->words;
    return heap->words;
}

struct pickle *pickle_from_heap_bytes(const void *bytes, size_t length)
{
    assert(length >= sizeof FIXED_HEADERS && length % sizeof(uint32_t) == 0);
    struct pickle *heap = xcalloc(1, sizeof *heap);
    heap->words = memcpy(xmalloc(length), bytes, length);
    heap->used = heap->capacity = length / sizeof *heap->words;
    return heap;
}

uint32_t heap_allocate(struct pickle *heap, enum value_kind kind, size_t count, size_t words)
{
    assert(count <= MOST_COUNT);
    if (heap->used + words > INT32_MAX)
        out_of_memory();
    if (words > heap->capacity - heap->used) {
        vec_push(&heap->outgrown, heap->words);
        heap->capacity = 2 * heap->capacity + words + 256;
        heap->words =
            memcpy(xmalloc(heap->capacity * sizeof *heap->words), heap->words, heap->used * sizeof *heap->words);
    }
    size_t place = heap->used;
    heap->used += words;
    memset(heap->words + place, 0, words * sizeof *heap->words);
    heap->words[place] = (uint32_t)(count << KIND_BITS | kind);
    return (uint32_t)(place << 1);
}

struct value value_new_none(struct pickle *heap)
{
    return (struct value){heap, REF_NONE};
}

struct value value_new_bool(struct pickle *heap, bool truth)
{
    return (struct value){heap, truth ? REF_TRUE : REF_FALSE};
}

static struct value new_eight_bytes(struct pickle *heap, enum value_kind kind, const void *bytes)
{
    uint32_t ref = heap_allocate(heap, kind, 0, 3);
    memcpy(heap_at(heap, ref) + 1, bytes, 8);
    return (struct value){heap, ref};
}

struct value value_new_int(struct pickle *heap, int64_t number)
{
    if (number >= -SMALL_INT_LIMIT && number < SMALL_INT_LIMIT)
        return (struct value){heap, (uint32_t)number << 1 | 1};
    return new_eight_bytes(heap, VALUE_INT, &number);
}

struct value value_new_float(struct pickle *heap, double number)
{
    return new_eight_bytes(heap, VALUE_FLOAT, &number);
}

static struct value new_text(struct pickle *heap, enum value_kind kind, size_t head, const void *bytes, size_t length)
{
    uint32_t ref = heap_allocate(heap, kind, length, head + length / 4 + 1);
    if (length)
        memcpy(heap_at(heap, ref) + head, bytes, length);
    return (struct value){heap, ref};
}

struct value value_new_bytes(struct pickle *heap, enum value_kind kind, const void *bytes, size_t length)
{
    assert(kind == VALUE_STRING || kind == VALUE_BYTES);
    return new_text(heap, kind, 1, bytes, length);
}

struct value value_new_string(struct pickle *heap, const char *text)
{
    return value_new_bytes(heap, VALUE_STRING, text, strlen(text));
}

void decimal_to_bytes(struct buffer *out, const char *digits, size_t length)
{
    bool negative = length && *digits == '-';
    size_t size = length / 2 + sizeof(int64_t);
    uint8_t *bytes = xcalloc(size, 1);
    for (size_t i = negative; i < length; i++) {
        int carry = negative ? '0' - digits[i] : digits[i] - '0';
        for (size_t k = 0; k < size; k++) {
            carry += 10 * bytes[k];
            bytes[k] = (uint8_t)carry;
            carry >>= 8;
        }
    }
    while (size > 1 && bytes[size - 1] == (bytes[size - 2] & 0x80 ? 0xff : 0))
        size--;
    buffer_add(out, bytes, size);
    free(bytes);
}

struct value heap_new_decimal(struct pickle *heap, const char *digits, size_t length)
{
    struct buffer bytes = {0};
    decimal_to_bytes(&bytes, digits, length);
    struct value value = bytes.length > sizeof(int64_t) ? new_text(heap, VALUE_BIGINT, 1, bytes.data, bytes.length)
                                                        : value_new_int(heap, load_le_signed(bytes.data, bytes.length));
    buffer_free(&bytes);
    return value;
}

struct value heap_new_stand_in(struct pickle *heap, enum stand_in kind, const char *text)
{
    struct value value = new_text(heap, VALUE_STAND_IN, GLOBAL_TEXT, text, strlen(text));
    heap_at(heap, value.ref)[GLOBAL_NOTE] = kind;
    return value;
}

struct value value_new_reference(struct pickle *heap, const char *path)
{
    return heap_new_stand_in(heap, STAND_IN_REFERENCE, path);
}

struct value value_new_opaque(struct pickle *heap, const char *why)
{
    return heap_new_stand_in(heap, STAND_IN_OPAQUE, why);
}

/* Items that come from one other heap keep what they share. */
static void store_items(struct pickle *heap, size_t place, const struct value *items, size_t count)
{
    struct copier copier = {.heap = heap};
    for (size_t i = 0; i < count; i++) {
        uint32_t ref = copier_copy(&copier, items[i]).ref;
        heap->words[place + i] = ref;
    }
    copier_free(&copier);
}

struct value value_new_tuple(struct pickle *heap, const struct value *items, size_t count)
{
    uint32_t ref = count ? heap_allocate(heap, VALUE_TUPLE, count, 1 + count) : REF_EMPTY_TUPLE;
    store_items(heap, (ref >> 1) + 1, items, count);
    return (struct value){heap, ref};
}

void value_append(struct pickle *heap, struct value container, const struct value *items, size_t count)
{
    enum value_kind kind = stored_kind(container);
    assert(container.pickle == heap && (kind == VALUE_LIST || (kind == VALUE_DICT && count % 2 == 0)));
    size_t had = heap_count(heap, container.ref), needed = had + count;
    assert(needed <= MOST_COUNT);
    if (needed > heap_at(heap, container.ref)[LIST_CAPACITY]) {
        uint32_t room = heap_allocate(heap, VALUE_ABSENT, 0, needed + had), *list = heap_at(heap, container.ref);
        memcpy(heap_at(heap, room), heap->words + list[LIST_PLACE], had * sizeof room);
        list[LIST_CAPACITY] = (uint32_t)(needed + had);
        list[LIST_PLACE] = room >> 1;
    }
    *heap_at(heap, container.ref) = (uint32_t)(needed << KIND_BITS | kind);
    store_items(heap, heap_at(heap, container.ref)[LIST_PLACE] + had, items, count);
}

static struct value new_growing(struct pickle *heap, enum value_kind kind, const struct value *items, size_t count)
{
    struct value value = {heap, heap_allocate(heap, kind, 0, LIST_WORDS)};
    value_append(heap, value, items, count);
    return value;
}

struct value value_new_list(struct pickle *heap, const struct value *items, size_t count)
{
    return new_growing(heap, VALUE_LIST, items, count);
}

struct value value_new_dict(struct pickle *heap, const struct value *items, size_t count)
{
    return new_growing(heap, VALUE_DICT, items, count);
}

struct value value_new_like(struct pickle *heap, struct value like, const struct value *items, size_t count)
{
    struct copier copier = {.heap = heap};
    struct value made = copier_like(&copier, like, items, count);
    copier_free(&copier);
    return made;
}

struct value value_copy(struct pickle *heap, struct value value)
{
    struct copier copier = {.heap = heap};
    struct value copy = copier_copy(&copier, value);
    copier_free(&copier);
    return copy;
}

void append_code_point(struct buffer *out, uint32_t point)
{
    static const uint8_t leads[] = {0, 0xc0, 0xe0, 0xf0};
    int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    buffer_char(out, (char)(leads[more] | point >> 6 * more));
    while (more-- > 0)
        buffer_char(out, (char)(0x80 | (point >> 6 * more & 0x3f)));
}

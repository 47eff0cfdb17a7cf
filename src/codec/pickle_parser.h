/* The state of the pickle machine: how it takes bytes from its file, and makes values in its heap. This header is
 * private to pickle_parse.c, and is inline because every opcode goes through it. */
#pragma once

#include <inttypes.h>

#include "base/checked.h"
#include "base/limits.h"
#include "base/text.h"
#include "codec/pickle_heap.h"
#include "codec/pickle_opcodes.h"

enum { BLOCK_BYTES = 128 << 10, FIRST_BLOCK_BYTES = 4096, LONGEST_OPERAND = 9 };

/* The classes that later protocols make with an opcode of their own. */
enum builtin { BUILTIN_SET, BUILTIN_FROZENSET, BUILTIN_BYTEARRAY, BUILTIN_COUNT };

struct parser {
    struct pickle heap;
    VEC(uint32_t) stack, marks, memo;
    uint32_t builtins[BUILTIN_COUNT];
    const char *name;
    struct window window; /* It has no file if the pickle is in memory. */
    uint64_t fetched;     /* bytes of the window that have been through the block */
    uint8_t *block, *at, *end;
    struct buffer line;
    bool failed;
    struct error *err;
};

static inline uint64_t position(const struct parser *p)
{
    return p->fetched - (uint64_t)(p->end - p->at);
}

__attribute__((cold, unused)) static uint32_t stop(struct parser *p, int code, const char *why, const char *advice)
{
    if (!p->failed)
        error_set_file(p->err, code, p->name, "the pickle %s (at byte %" PRIu64 ")%s", why,
                       p->window.offset + position(p), advice);
    p->failed = true;
    return REF_ABSENT;
}

static inline uint32_t refuse(struct parser *p, const char *why)
{
    return stop(p, EINVAL, why, "");
}

static inline uint32_t refuse_damage(struct parser *p, const char *why)
{
    return stop(p, EINVAL, why, "; restore the file from a copy");
}

/* Unlike damage, this ends the whole reading: the file may be sound, and must not be indexed as lost. */
static inline uint32_t pass_limit(struct parser *p, const char *why)
{
    return stop(p, PAST_LIMIT, why, "");
}

static inline void refill(struct parser *p)
{
    if (p->fetched == p->window.length)
        return;
    size_t kept = (size_t)(p->end - p->at);
    /* Start small: in the legacy format a short pickle is followed by tensor data. */
    size_t wanted = min_u64(min_u64(BLOCK_BYTES - kept, p->fetched + FIRST_BLOCK_BYTES), p->window.length - p->fetched);
    memmove(p->block, p->at, kept);
    p->at = p->block;
    p->end = p->block + kept;
    if (p->failed)
        return;
    p->failed = window_read(p->window, p->fetched, p->end, wanted, p->err) < 0;
    p->end += p->failed ? 0 : wanted;
    p->fetched += p->failed ? 0 : wanted;
}

/* The loop has made sure that any operand that the input still holds is in the block. */
static inline uint64_t take(struct parser *p, size_t size)
{
    if ((size_t)(p->end - p->at) < size)
        return refuse_damage(p, "is cut short");
    p->at += size;
    return load_le(p->at - size, size);
}

static inline void take_bytes(struct parser *p, void *out, size_t length)
{
    for (size_t done = 0; done < length && !p->failed;) {
        if (p->at == p->end)
            refill(p);
        size_t count = min_u64(length - done, (size_t)(p->end - p->at));
        if (count == 0)
            refuse_damage(p, "is cut short");
        memcpy((char *)out + done, p->at, count);
        p->at += count;
        done += count;
    }
}

/* Appends to p->line. Only text has long lines; for any other operand, one is a sign of damage. */
static inline char *take_line(struct parser *p, bool is_text)
{
    uint8_t *end = p->failed ? NULL : memchr(p->at, '\n', (size_t)(p->end - p->at));
    if (end) { /* Nearly every line lies within the block. */
        buffer_add(&p->line, p->at, (size_t)(end - p->at));
        p->at = end + 1;
        return buffer_text(&p->line);
    }
    for (char byte = 0; take_bytes(p, &byte, 1), !p->failed && byte != '\n';) {
        buffer_char(&p->line, byte);
        if (p->line.length > MiB && (!is_text || byte == '\0'))
            refuse_damage(p, "has a line that does not end");
        if (p->line.length > MOST_COUNT)
            pass_limit(p, "has a value past the limit of 256 Mi elements");
    }
    return buffer_text(&p->line);
}

__attribute__((cold, unused)) static bool grow_heap(struct parser *p, size_t words)
{
    const size_t most = MAX_PICKLE_MEMORY / sizeof(uint32_t);
    size_t capacity = min_u64(p->heap.used + words + p->heap.capacity / 2 + 192, most);
    bool allowed = words <= most - p->heap.used;
    uint32_t *grown = allowed ? try_realloc(p->heap.words, capacity, sizeof *grown) : NULL;
    if (!grown) {
        pass_limit(p, allowed ? "holds more objects than this process has memory for; raise `ulimit -v`"
                              : "holds more objects than the limit of 4 GiB allows");
        return false;
    }
    p->heap.capacity = capacity;
    p->heap.words = grown;
    return true;
}

/* The words after the header are the caller's to fill. Pointers into the heap do not survive this call. */
static inline uint32_t allocate(struct parser *p, enum value_kind kind, size_t count, size_t words)
{
    if (count > MOST_COUNT)
        return pass_limit(p, "has a value past the limit of 256 Mi elements");
    if (words > p->heap.capacity - p->heap.used && !grow_heap(p, words))
        return REF_ABSENT;
    size_t place = p->heap.used;
    p->heap.used += words;
    p->heap.words[place] = (uint32_t)(count << KIND_BITS | kind);
    return (uint32_t)(place << 1);
}

/* Each caller gives a constant size, so the inlined copy has no loop. */
__attribute__((always_inline)) static inline uint32_t make(struct parser *p, enum value_kind kind, size_t count,
                                                           const uint32_t *words, size_t size)
{
    uint32_t ref = allocate(p, kind, count, 1 + size);
    for (size_t i = 0; ref && i < size; i++)
        heap_at(&p->heap, ref)[1 + i] = words[i];
    return ref;
}

static inline uint32_t make_eight_bytes(struct parser *p, enum value_kind kind, uint64_t bits)
{
    return make(p, kind, 0, (uint32_t[]){(uint32_t)bits, (uint32_t)(bits >> 32)}, 2);
}

static inline uint32_t make_int(struct parser *p, int64_t number)
{
    bool small = number >= -SMALL_INT_LIMIT && number < SMALL_INT_LIMIT;
    return small ? (uint32_t)number << 1 | 1 : make_eight_bytes(p, VALUE_INT, (uint64_t)number);
}

static inline uint32_t make_list(struct parser *p, enum value_kind kind)
{
    return make(p, kind, 0, (uint32_t[]){0, 0}, LIST_WORDS - 1);
}

static inline uint32_t make_object(struct parser *p, uint32_t flags, uint32_t callable, uint32_t arguments)
{
    return make(p, VALUE_OBJECT, flags, (uint32_t[]){callable, arguments, REF_ABSENT, REF_ABSENT}, OBJECT_WORDS - 1);
}

/* Makes an object that has its items from the start, or an OBJECT_MORE. */
static inline uint32_t make_filled(struct parser *p, uint32_t flags, uint32_t callable, uint32_t arguments,
                                   uint32_t items, uint32_t more)
{
    return make(p, VALUE_OBJECT, flags, (uint32_t[]){callable, arguments, REF_ABSENT, items, more},
                object_words(flags) - 1);
}

static inline struct value value_of(const struct parser *p, uint32_t ref)
{
    return (struct value){&p->heap, ref};
}

/* Takes the bytes from `text`, or from the input if that is NULL. */
static inline uint32_t make_text(struct parser *p, enum value_kind kind, const char *text, uint64_t length)
{
    if (!text && length > p->window.length - position(p))
        return refuse_damage(p, "is cut short");
    size_t head = kind == VALUE_GLOBAL || kind == VALUE_STAND_IN ? GLOBAL_TEXT : 1;
    uint32_t ref = allocate(p, kind, length, head + length / 4 + 1);
    if (!ref)
        return ref;
    heap_at(&p->heap, ref)[head + length / 4] = 0; /* A copy takes whole words. */
    char *bytes = (char *)(heap_at(&p->heap, ref) + head);
    if (text)
        memcpy(bytes, text, length);
    else
        take_bytes(p, bytes, length);
    return ref;
}

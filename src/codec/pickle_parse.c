/* The pickle machine. The first fault sticks, and from then on every helper gives a harmless zero, so that the
 * opcodes read straight through and the loop tests once. */
#include <inttypes.h>

#include "base/checked.h"
#include "base/limits.h"
#include "base/text.h"
#include "codec/pickle_heap.h"
#include "codec/pickle_opcodes.h"

enum { BLOCK_BYTES = 128 << 10, FIRST_BLOCK_BYTES = 4096, LONGEST_OPERAND = 9 };

/* The calls that are more to the parser than a record of their arguments. */
enum fold { FOLD_NOT, FOLD_SIZE, FOLD_DICT, FOLD_SET, FOLD_ITEMS, FOLD_BYTES, FOLD_ATTRIBUTE, FOLD_INSTANCE };

static const struct {
    const char *name;
    enum fold fold;
} FOLDS[] = {
    {"torch.Size", FOLD_SIZE},
    {"collections.OrderedDict", FOLD_DICT},
    {"collections.defaultdict", FOLD_DICT},
    {"builtins.set", FOLD_SET},
    {"builtins.frozenset", FOLD_ITEMS},
    {"builtins.bytearray", FOLD_ITEMS},
    {"collections.Counter", FOLD_ITEMS},
    {"_codecs.encode", FOLD_BYTES},
    {"builtins.getattr", FOLD_ATTRIBUTE},
    {"copyreg._reconstructor", FOLD_INSTANCE},
};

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

static uint64_t position(const struct parser *p)
{
    return p->fetched - (uint64_t)(p->end - p->at);
}

__attribute__((cold)) static uint32_t stop(struct parser *p, int code, const char *why, const char *advice)
{
    if (!p->failed)
        error_set_file(p->err, code, p->name, "the pickle %s (at byte %" PRIu64 ")%s", why,
                       p->window.offset + position(p), advice);
    p->failed = true;
    return REF_ABSENT;
}

static uint32_t refuse(struct parser *p, const char *why)
{
    return stop(p, EINVAL, why, "");
}

static uint32_t refuse_damage(struct parser *p, const char *why)
{
    return stop(p, EINVAL, why, "; restore the file from a copy");
}

/* Unlike damage, this ends the whole reading: the file may be sound, and must not be indexed as lost. */
static uint32_t pass_limit(struct parser *p, const char *why)
{
    return stop(p, PAST_LIMIT, why, "");
}

static void refill(struct parser *p)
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

static void take_bytes(struct parser *p, void *out, size_t length)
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

/* Appends to p->line. */
static char *take_line(struct parser *p)
{
    for (char byte = 0; take_bytes(p, &byte, 1), !p->failed && byte != '\n';) {
        buffer_char(&p->line, byte);
        if (p->line.length > MiB)
            refuse(p, "has a line that does not end");
    }
    return buffer_text(&p->line);
}

__attribute__((cold)) static bool grow_heap(struct parser *p, size_t words)
{
    const size_t most = MAX_PICKLE_MEMORY / sizeof(uint32_t);
    size_t capacity = min_u64(p->heap.used + words + p->heap.capacity / 2 + 256, most);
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

static uint32_t make(struct parser *p, enum value_kind kind, size_t count, const uint32_t *words, size_t size)
{
    uint32_t ref = allocate(p, kind, count, 1 + size);
    for (size_t i = 0; ref && i < size; i++)
        heap_at(&p->heap, ref)[1 + i] = words[i];
    return ref;
}

static uint32_t make_eight_bytes(struct parser *p, enum value_kind kind, uint64_t bits)
{
    return make(p, kind, 0, (uint32_t[]){(uint32_t)bits, (uint32_t)(bits >> 32)}, 2);
}

static inline uint32_t make_int(struct parser *p, int64_t number)
{
    bool small = number >= -SMALL_INT_LIMIT && number < SMALL_INT_LIMIT;
    return small ? (uint32_t)number << 1 | 1 : make_eight_bytes(p, VALUE_INT, (uint64_t)number);
}

static uint32_t make_list(struct parser *p, enum value_kind kind)
{
    return make(p, kind, 0, (uint32_t[]){0, 0}, LIST_WORDS - 1);
}

static uint32_t make_object(struct parser *p, uint32_t flags, uint32_t callable, uint32_t arguments)
{
    return make(p, VALUE_OBJECT, flags, (uint32_t[]){callable, arguments, REF_ABSENT, REF_ABSENT}, OBJECT_WORDS - 1);
}

/* Makes an object that has its items from the start, or an OBJECT_MORE. */
static uint32_t make_filled(struct parser *p, uint32_t flags, uint32_t callable, uint32_t arguments, uint32_t items,
                            uint32_t more)
{
    return make(p, VALUE_OBJECT, flags, (uint32_t[]){callable, arguments, REF_ABSENT, items, more},
                object_words(flags) - 1);
}

static struct value value_of(const struct parser *p, uint32_t ref)
{
    return (struct value){&p->heap, ref};
}

/* Takes the bytes from `text`, or from the input if that is NULL. */
static uint32_t make_text(struct parser *p, enum value_kind kind, const char *text, uint64_t length)
{
    if (!text && length > p->window.length - position(p))
        return refuse_damage(p, "is cut short");
    size_t head = kind == VALUE_GLOBAL ? GLOBAL_TEXT : 1;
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

static uint32_t make_long(struct parser *p, uint64_t length)
{
    uint8_t bytes[8] = {0};
    if (length > sizeof bytes)
        return make_text(p, VALUE_BIGINT, NULL, length);
    take_bytes(p, bytes, length);
    return make_int(p, length ? load_le_signed(bytes, length) : 0);
}

/* Takes the name from p->line. */
static uint32_t make_global(struct parser *p, size_t module_length)
{
    if (p->line.length > MAX_KEY_BYTES)
        return pass_limit(p, "names a class whose name is past the limit of 4096 bytes");
    uint32_t ref = make_text(p, VALUE_GLOBAL, buffer_text(&p->line), p->line.length);
    if (!ref)
        return ref;
    const char *prefix, *rest = global_canonical(buffer_text(&p->line), &prefix);
    enum fold fold = FOLD_NOT;
    for (size_t i = 0; i < COUNT_OF(FOLDS); i++)
        fold = text_is(text_after(FOLDS[i].name, prefix), rest) ? FOLDS[i].fold : fold;
    heap_at(&p->heap, ref)[GLOBAL_NOTE] = (uint32_t)module_length << FOLD_BITS | fold;
    return ref;
}

/* `module_length` is 0 if `outer` is the module itself. */
static uint32_t make_dotted(struct parser *p, const char *outer, const char *inner, size_t module_length)
{
    if (!outer || !inner)
        return refuse(p, "names a class with something that is not text");
    p->line.length = 0;
    buffer_printf(&p->line, "%s.%s", outer, inner);
    return make_global(p, module_length ? module_length : strlen(outer));
}

static uint32_t take_global(struct parser *p)
{
    p->line.length = 0;
    take_line(p);
    size_t module_length = p->line.length;
    buffer_char(&p->line, '.');
    take_line(p);
    return make_global(p, module_length);
}

static uint32_t make_builtin(struct parser *p, enum builtin builtin, uint32_t items)
{
    static const char *const names[BUILTIN_COUNT] = {"set", "frozenset", "bytearray"};
    if (!p->builtins[builtin])
        p->builtins[builtin] = make_dotted(p, "__builtin__", names[builtin], 0);
    return make_filled(p, OBJECT_PLAIN | OBJECT_ITEMS_ARGUMENT, p->builtins[builtin], REF_EMPTY_TUPLE, items,
                       REF_ABSENT);
}

static inline void push(struct parser *p, uint32_t ref)
{
    if (p->stack.count == MAX_PICKLE_STACK)
        pass_limit(p, "is past the limit of 16 Mi values on its stack");
    vec_push(&p->stack, ref);
}

static inline uint32_t top(struct parser *p)
{
    return p->stack.count ? p->stack.at[p->stack.count - 1] : refuse_damage(p, "is damaged: its stack is empty");
}

/* The last `count` values leave the stack; they stay readable until the next push. */
static inline const uint32_t *pop_many(struct parser *p, size_t count)
{
    static const uint32_t nothing[3];
    if (count > p->stack.count || !p->stack.at) {
        if (count)
            refuse_damage(p, "is damaged: its stack is empty");
        return nothing;
    }
    p->stack.count -= count;
    return p->stack.at + p->stack.count;
}

/* Drops the last mark, and gives the count of values above it. */
static inline size_t pop_mark(struct parser *p)
{
    if (p->marks.count == 0 || p->marks.at[p->marks.count - 1] > p->stack.count)
        return refuse_damage(p, "is damaged: a mark is missing");
    return p->stack.count - p->marks.at[--p->marks.count];
}

static uint32_t pop_tuple(struct parser *p, size_t count)
{
    return count ? make(p, VALUE_TUPLE, count, pop_many(p, count), count) : REF_EMPTY_TUPLE;
}

static void extend(struct parser *p, uint32_t target, enum value_kind kind, const uint32_t *items, size_t count)
{
    if (!p->failed && heap_kind(&p->heap, target) == VALUE_OBJECT) {
        uint32_t inner = heap_at(&p->heap, target)[OBJECT_ITEMS];
        inner = inner ? inner : make_list(p, kind);
        target = heap_at(&p->heap, target)[OBJECT_ITEMS] = inner;
    }
    if (p->failed || heap_kind(&p->heap, target) != kind || (kind == VALUE_DICT && count % 2)) {
        refuse_damage(p, "is damaged: items are added to what cannot hold them");
        return;
    }
    size_t had = heap_count(&p->heap, target), needed = had + count;
    if (needed > heap_at(&p->heap, target)[LIST_CAPACITY]) {
        size_t capacity = needed + had; /* exact for the many that are filled at once */
        uint32_t room = allocate(p, VALUE_ABSENT, needed, capacity);
        if (!room)
            return;
        uint32_t *list = heap_at(&p->heap, target);
        if (had)
            memcpy(heap_at(&p->heap, room), p->heap.words + list[LIST_PLACE], had * sizeof(uint32_t));
        list[LIST_CAPACITY] = (uint32_t)capacity;
        list[LIST_PLACE] = room >> 1;
    }
    uint32_t *list = heap_at(&p->heap, target), *end = p->heap.words + list[LIST_PLACE] + had;
    list[0] = (uint32_t)(needed << KIND_BITS | kind);
    for (size_t i = 0; i < count; i++)
        end[i] = items[i];
}

static void extend_top(struct parser *p, enum value_kind kind, size_t count)
{
    const uint32_t *items = pop_many(p, count);
    extend(p, top(p), kind, items, count);
}

static uint32_t pop_list(struct parser *p, enum value_kind kind)
{
    size_t count = pop_mark(p);
    uint32_t list = make_list(p, kind);
    extend(p, list, kind, pop_many(p, count), count);
    return list;
}

/* Python 2 gave OrderedDict its pairs as an argument. A defaultdict's argument is its factory. */
static uint32_t fold_dict(struct parser *p, uint32_t callable, uint32_t arguments, struct value first)
{
    uint32_t dict = make_list(p, VALUE_DICT);
    bool has_pairs = stored_kind(first) == VALUE_LIST;
    for (size_t i = 0; has_pairs && i < value_length(first) && !p->failed; i++) {
        struct value pair = value_at(first, i);
        extend(p, dict, VALUE_DICT, (uint32_t[]){value_at(pair, 0).ref, value_at(pair, 1).ref}, 2);
    }
    return make_filled(p, OBJECT_PLAIN, callable, has_pairs ? REF_EMPTY_TUPLE : arguments, dict, REF_ABSENT);
}

/* Protocol 2 has no bytes: it writes their Latin-1 reading as UTF-8. */
static uint32_t fold_bytes(struct parser *p, struct value text)
{
    size_t length;
    const uint8_t *bytes = (const uint8_t *)value_bytes(text, &length);
    p->line.length = 0;
    for (size_t i = 0; i < length; i++) {
        bool wide = bytes[i] >= 0xc0 && i + 1 < length;
        buffer_char(&p->line, (char)(wide ? bytes[i] << 6 | (bytes[i + 1] & 0x3f) : bytes[i]));
        i += wide;
    }
    return make_text(p, VALUE_BYTES, buffer_text(&p->line), p->line.length);
}

static uint32_t reduce(struct parser *p, uint32_t callable, uint32_t arguments)
{
    bool can_fold = heap_kind(&p->heap, callable) == VALUE_GLOBAL && heap_kind(&p->heap, arguments) == VALUE_TUPLE;
    enum fold fold = can_fold ? heap_at(&p->heap, callable)[GLOBAL_NOTE] & ((1 << FOLD_BITS) - 1) : FOLD_NOT;
    if (fold == FOLD_NOT)
        return make_object(p, 0, callable, arguments);
    uint32_t count = heap_count(&p->heap, arguments);
    struct value first = value_of(p, count > 0 ? heap_at(&p->heap, arguments)[1] : REF_ABSENT);
    enum value_kind only = count == 1 ? stored_kind(first) : VALUE_ABSENT;
    if (fold == FOLD_SIZE && (only == VALUE_TUPLE || only == VALUE_LIST))
        return make(p, VALUE_SIZE, 0, &first.ref, 1);
    struct value second = value_of(p, count > 1 ? heap_at(&p->heap, arguments)[2] : REF_ABSENT);
    if (fold == FOLD_DICT)
        return fold_dict(p, callable, arguments, first);
    if (fold == FOLD_SET && only == VALUE_LIST)
        return make_filled(p, OBJECT_PLAIN | OBJECT_ITEMS_ARGUMENT, callable, arguments, first.ref, REF_ABSENT);
    if (fold == FOLD_ITEMS && (only == VALUE_LIST || only == VALUE_DICT || only == VALUE_BYTES))
        return make_filled(p, OBJECT_ITEMS_ARGUMENT, callable, arguments, first.ref, REF_ABSENT);
    if (fold == FOLD_BYTES && stored_kind(first) == VALUE_STRING && text_is(value_string(second), "latin1"))
        return fold_bytes(p, first);
    if (fold == FOLD_ATTRIBUTE && value_global(first) && value_string(second))
        return make_dotted(p, value_global(first), value_string(second), global_module_length(first));
    if (fold == FOLD_INSTANCE)
        return make_filled(p, OBJECT_RECONSTRUCTED, first.ref, REF_EMPTY_TUPLE, REF_ABSENT, arguments);
    return make_object(p, 0, callable, arguments);
}

/* Protocols 0 and 1 call a class only if they have arguments for it. */
static uint32_t instantiate(struct parser *p, uint32_t class, uint32_t arguments)
{
    return make_object(p, arguments == REF_EMPTY_TUPLE ? OBJECT_NEW : 0, class, arguments);
}

static inline void remember(struct parser *p, uint64_t slot)
{
    if (slot > p->memo.count + 1024) {
        refuse_damage(p, "is damaged: a memo number is out of sequence");
        return;
    }
    while (slot >= p->memo.count)
        vec_push(&p->memo, REF_ABSENT);
    p->memo.at[slot] = top(p);
}

static inline uint32_t recall(struct parser *p, uint64_t slot)
{
    return slot < p->memo.count && p->memo.at[slot] ? p->memo.at[slot]
                                                    : refuse_damage(p, "is damaged: a memo is missing");
}

/* Protocols 0 and 1 spell some operands as a line of text. */
static void run_text_opcode(struct parser *p, enum opcode op)
{
    p->line.length = 0;
    const char *line = take_line(p);
    size_t length = p->line.length;
    double real = strtod(line, NULL);
    errno = 0;
    int64_t number = strtoll(line, NULL, 10);
    if (op == OP_PUT)
        remember(p, (uint64_t)number);
    else if (op == OP_GET)
        push(p, recall(p, (uint64_t)number));
    else if (op == OP_INT && (text_is(line, "00") || text_is(line, "01")))
        push(p, number ? REF_TRUE : REF_FALSE);
    else if ((op == OP_INT || op == OP_LONG) && errno == 0)
        push(p, make_int(p, number));
    else if (op == OP_FLOAT)
        push(p, make_eight_bytes(p, VALUE_FLOAT, load_le(&real, sizeof real)));
    else if (strchr(line, '\\') || op == OP_INT || op == OP_LONG || op == OP_PERSID)
        refuse(p, "uses a part of protocol 0 that is not read; save it with protocol 2 or later");
    else if (op == OP_STRING && length >= 2)
        push(p, make_text(p, VALUE_STRING, line + 1, length - 2));
    else
        push(p, make_text(p, VALUE_STRING, line, length));
}

static inline void run_opcode(struct parser *p, enum opcode op)
{
    const uint32_t *popped;
    uint32_t ref;
    // clang-format off
    switch (op) {
    case OP_PROTO:            if (take(p, 1) > 5) refuse(p, "has a protocol newer than 5"); return;
    case OP_FRAME:            take(p, 8); return;
    case OP_MARK:             if (p->marks.count == MAX_PICKLE_STACK) pass_limit(p, "is past the limit of 16 Mi marks");
                              vec_push(&p->marks, (uint32_t)p->stack.count); return;
    case OP_POP:              pop_many(p, 1); return;
    case OP_POP_MARK:         pop_many(p, pop_mark(p)); return;
    case OP_MEMOIZE:          ref = top(p); vec_push(&p->memo, ref); return;
    case OP_BINPUT:           remember(p, take(p, 1)); return;
    case OP_LONG_BINPUT:      remember(p, take(p, 4)); return;
    case OP_APPEND:           extend_top(p, VALUE_LIST, 1); return;
    case OP_APPENDS:
    case OP_ADDITEMS:         extend_top(p, VALUE_LIST, pop_mark(p)); return;
    case OP_SETITEM:          extend_top(p, VALUE_DICT, 2); return;
    case OP_SETITEMS:         extend_top(p, VALUE_DICT, pop_mark(p)); return;
    case OP_BUILD:            popped = pop_many(p, 1);
                              if (heap_kind(&p->heap, top(p)) == VALUE_OBJECT)
                                  heap_at(&p->heap, top(p))[OBJECT_STATE] = *popped;
                              return;
    case OP_INT: case OP_LONG: case OP_FLOAT: case OP_STRING: case OP_UNICODE: case OP_PERSID: case OP_GET:
    case OP_PUT:              run_text_opcode(p, op); return;

    case OP_DUP:              ref = top(p); break;
    case OP_BINGET:           ref = recall(p, take(p, 1)); break;
    case OP_LONG_BINGET:      ref = recall(p, take(p, 4)); break;
    case OP_NONE:             ref = REF_NONE; break;
    case OP_NEWTRUE:          ref = REF_TRUE; break;
    case OP_NEWFALSE:         ref = REF_FALSE; break;
    case OP_BININT1:          ref = make_int(p, (int64_t)take(p, 1)); break;
    case OP_BININT2:          ref = make_int(p, (int64_t)take(p, 2)); break;
    case OP_BININT:           ref = make_int(p, (int32_t)take(p, 4)); break;
    case OP_LONG1:            ref = make_long(p, take(p, 1)); break;
    case OP_LONG4:            ref = make_long(p, take(p, 4)); break;
    case OP_BINFLOAT:         ref = make_eight_bytes(p, VALUE_FLOAT, __builtin_bswap64(take(p, 8))); break;
    case OP_SHORT_BINSTRING:
    case OP_SHORT_BINUNICODE: ref = make_text(p, VALUE_STRING, NULL, take(p, 1)); break;
    case OP_BINSTRING:
    case OP_BINUNICODE:       ref = make_text(p, VALUE_STRING, NULL, take(p, 4)); break;
    case OP_BINUNICODE8:      ref = make_text(p, VALUE_STRING, NULL, take(p, 8)); break;
    case OP_SHORT_BINBYTES:   ref = make_text(p, VALUE_BYTES, NULL, take(p, 1)); break;
    case OP_BINBYTES:         ref = make_text(p, VALUE_BYTES, NULL, take(p, 4)); break;
    case OP_BINBYTES8:        ref = make_text(p, VALUE_BYTES, NULL, take(p, 8)); break;
    case OP_BYTEARRAY8:       ref = make_builtin(p, BUILTIN_BYTEARRAY, make_text(p, VALUE_BYTES, NULL, take(p, 8))); break;
    case OP_EMPTY_TUPLE:      ref = REF_EMPTY_TUPLE; break;
    case OP_TUPLE1: case OP_TUPLE2:
    case OP_TUPLE3:           ref = pop_tuple(p, op - OP_TUPLE1 + 1); break;
    case OP_TUPLE:            ref = pop_tuple(p, pop_mark(p)); break;
    case OP_EMPTY_LIST:       ref = make_list(p, VALUE_LIST); break;
    case OP_EMPTY_SET:        ref = make_builtin(p, BUILTIN_SET, make_list(p, VALUE_LIST)); break;
    case OP_EMPTY_DICT:       ref = make_list(p, VALUE_DICT); break;
    case OP_LIST:             ref = pop_list(p, VALUE_LIST); break;
    case OP_FROZENSET:        ref = make_builtin(p, BUILTIN_FROZENSET, pop_list(p, VALUE_LIST)); break;
    case OP_DICT:             ref = pop_list(p, VALUE_DICT); break;
    case OP_GLOBAL:           ref = take_global(p); break;
    case OP_STACK_GLOBAL:     popped = pop_many(p, 2);
                              ref = make_dotted(p, value_string(value_of(p, popped[0])),
                                                value_string(value_of(p, popped[1])), 0); break;
    case OP_REDUCE:           popped = pop_many(p, 2); ref = reduce(p, popped[0], popped[1]); break;
    case OP_NEWOBJ:           popped = pop_many(p, 2); ref = make_object(p, OBJECT_NEW, popped[0], popped[1]); break;
    case OP_NEWOBJ_EX:        popped = pop_many(p, 3);
                              ref = make_filled(p, OBJECT_KEYWORDS, popped[0], popped[1], REF_ABSENT, popped[2]); break;
    case OP_INST:             ref = take_global(p); ref = instantiate(p, ref, pop_tuple(p, pop_mark(p))); break;
    case OP_OBJ:              ref = pop_tuple(p, (size_t)max_i64((int64_t)pop_mark(p) - 1, 0));
                              ref = instantiate(p, *pop_many(p, 1), ref); break;
    case OP_BINPERSID:        popped = pop_many(p, 1); vec_push(&p->heap.persistent_ids, *popped);
                              ref = make(p, VALUE_PERSISTENT, 0, popped, 1); break;
    default:                  ref = refuse_damage(p, "is damaged, or is no pickle: unknown opcode");
    }
    // clang-format on
    push(p, ref);
}

static void run(struct parser *p)
{
    for (size_t i = 0; i < FIXED_WORDS; i++)
        allocate(p, (enum value_kind)FIXED_HEADERS[i], 0, 1);
    for (;;) {
        if (p->end - p->at < LONGEST_OPERAND)
            refill(p);
        enum opcode op = (enum opcode)take(p, 1);
        if (p->failed || op == OP_STOP)
            break;
        run_opcode(p, op);
    }
    p->heap.root = top(p);
    p->heap.length = position(p);
}

static struct pickle *parse(struct parser *p)
{
    run(p);
    free(p->block);
    vec_free(&p->stack);
    vec_free(&p->marks);
    vec_free(&p->memo);
    buffer_free(&p->line);
    struct pickle *pickle = xmalloc(sizeof *pickle);
    *pickle = p->heap;
    if (p->failed)
        pickle_free(pickle);
    return p->failed ? NULL : pickle;
}

struct pickle *pickle_parse(struct window window, struct error *err)
{
    struct parser p = {.name = window.file->name, .window = window, .err = err};
    p.at = p.end = p.block = xmalloc(min_u64(BLOCK_BYTES, window.length));
    return parse(&p);
}

struct pickle *pickle_parse_bytes(const void *bytes, size_t length, const char *name, struct error *err)
{
    struct parser p = {.name = name, .window = {.length = length}, .fetched = length, .err = err};
    p.at = p.block = memcpy(xmalloc(length), bytes, length);
    p.end = p.at + length;
    return parse(&p);
}

/* The pickle machine. The first fault sticks, and from then on every helper gives a harmless zero, so that the
 * opcodes read straight through and the loop tests once. */
#include "codec/pickle_parser.h"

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

static enum fold fold_of(const struct parser *p, uint32_t callable)
{
    if (heap_kind(&p->heap, callable) != VALUE_GLOBAL)
        return FOLD_NOT;
    return heap_at(&p->heap, callable)[GLOBAL_NOTE] & ((1 << FOLD_BITS) - 1);
}

static struct value below_top(const struct parser *p, size_t count)
{
    return value_of(p, count < p->stack.count ? p->stack.at[p->stack.count - 1 - count] : REF_ABSENT);
}

/* Whether the stack shows that the data of a NumPy array comes next; ndarray.c has the forms. */
static bool awaits_array_data(const struct parser *p, bool *is_encoded)
{
    if (global_is(below_top(p, 0), "numpy._core.numeric._frombuffer"))
        return true;
    *is_encoded = fold_of(p, below_top(p, 0).ref) == FOLD_BYTES;
    struct value type = below_top(p, *is_encoded ? 2 : 1);
    return stored_kind(below_top(p, *is_encoded ? 1 : 0)) == VALUE_BOOL && text_is(value_class(type), "numpy.dtype") &&
           dtype_from_numpy(value_string(value_at(value_arguments(type), 0)));
}

/* Passes over bytes of the input. If they are UTF-8, this returns how many characters they are. */
static uint64_t pass_over(struct parser *p, uint64_t length, bool is_encoded)
{
    uint64_t count = length;
    while (!p->failed) {
        size_t here = min_u64(length, (size_t)(p->end - p->at));
        for (size_t i = 0; is_encoded && i < here; i++)
            count -= p->at[i] >> 6 == 2;
        p->at += here;
        length -= here;
        if (length == 0 || !is_encoded)
            break;
        refill(p);
    }
    p->fetched += length;
    return count;
}

/* Takes counted text or bytes from the input. A large array's data is left there. */
static uint32_t take_text(struct parser *p, enum value_kind kind, uint64_t length)
{
    static const char left_out[] = "the data of a large NumPy array";
    if (!p->heap.has_numpy && length != 1) /* Python shares text of one character, which may thus become data later. */
        return make_text(p, kind, NULL, length);
    struct located_text text = {.span = {.offset = position(p), .length = length, .plain_length = length}};
    bool is_encoded = false;
    if (length > LARGEST_KEPT_ARRAY && length <= p->window.length - position(p) && awaits_array_data(p, &is_encoded)) {
        text.span.plain_length = pass_over(p, length, is_encoded);
        text.ref = make_text(p, VALUE_STAND_IN, left_out, strlen(left_out));
        if (text.ref)
            heap_at(&p->heap, text.ref)[GLOBAL_NOTE] = STAND_IN_OPAQUE;
    } else {
        text.ref = make_text(p, kind, NULL, length);
    }
    if (text.ref)
        vec_push(&p->heap.spans, text);
    return text.ref;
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
    p->heap.has_numpy |= text_after(buffer_text(&p->line), "numpy.") != NULL;
    enum fold fold = FOLD_NOT;
    for (size_t i = 0; i < COUNT_OF(FOLDS); i++)
        if (FOLDS[i].name[0] == *(*prefix ? prefix : rest) && text_is(text_after(FOLDS[i].name, prefix), rest))
            fold = FOLDS[i].fold;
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
    take_line(p, false);
    size_t module_length = p->line.length;
    buffer_char(&p->line, '.');
    take_line(p, false);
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
    struct located_text located = {.ref = make_text(p, VALUE_BYTES, buffer_text(&p->line), p->line.length)};
    if (located.ref && value_span(text, &located.span)) {
        located.span.plain_length = p->line.length;
        vec_push(&p->heap.spans, located);
    }
    return located.ref;
}

static uint32_t reduce(struct parser *p, uint32_t callable, uint32_t arguments)
{
    enum fold fold = heap_kind(&p->heap, arguments) == VALUE_TUPLE ? fold_of(p, callable) : FOLD_NOT;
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
    if (fold == FOLD_BYTES && stored_kind(first) == VALUE_STAND_IN)
        return first.ref;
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

static uint32_t make_persistent(struct parser *p, uint32_t id)
{
    vec_push(&p->heap.persistent_ids, id);
    return make(p, VALUE_PERSISTENT, 0, &id, 1);
}

static uint32_t make_decimal(struct parser *p, const char *line)
{
    size_t sign = *line == '-', digits = strspn(line + sign, "0123456789");
    if (digits == 0 || (line[sign + digits] && !text_is(line + sign + digits, "L")))
        return refuse_damage(p, "is damaged: an integer is not a number");
    if (digits > MOST_DIGITS)
        return pass_limit(p, "has an integer past the limit of 4,300 digits");
    struct buffer bytes = {0};
    decimal_to_bytes(&bytes, line, sign + digits);
    uint32_t ref = bytes.length > sizeof(int64_t) ? make_text(p, VALUE_BIGINT, bytes.data, bytes.length)
                                                  : make_int(p, load_le_signed(bytes.data, bytes.length));
    buffer_free(&bytes);
    return ref;
}

/* Reads a backslash, the letter and that many hexadecimal digits, and moves `*at` past them. The text ends in a NUL. */
static bool take_escape(const char **at, char letter, size_t digits, uint32_t *number)
{
    char copy[9] = "";
    if ((*at)[0] != '\\' || (*at)[1] != letter ||
        strspn(strncpy(copy, *at + 2, digits), "0123456789abcdefABCDEF") != digits)
        return false;
    *number = (uint32_t)strtoul(copy, NULL, 16);
    *at += 2 + digits;
    return true;
}

/* OP_UNICODE's line is Latin-1, with \u or \U for any other character. */
static void unescape_unicode(struct buffer *out, const char *at, const char *end)
{
    while (at < end) {
        uint32_t point;
        if (!take_escape(&at, 'u', 4, &point) && !take_escape(&at, 'U', 8, &point))
            point = (uint8_t)*at++;
        append_code_point(out, point);
    }
}

/* OP_STRING's line is what Python 2's repr() gives for bytes. */
static void unescape_string(struct buffer *out, const char *at, const char *end)
{
    static const char letters[] = "\\'\"nrt", meanings[] = "\\'\"\n\r\t";
    while (at < end) {
        const char *letter = at[0] == '\\' && at[1] ? strchr(letters, at[1]) : NULL;
        uint32_t byte = (uint8_t)(letter ? meanings[letter - letters] : *at);
        if (!take_escape(&at, 'x', 2, &byte))
            at += letter ? 2 : 1;
        buffer_char(out, (char)byte);
    }
}

static uint32_t make_unescaped(struct parser *p, enum opcode op, const char *line, size_t length)
{
    struct buffer text = {0};
    if (op == OP_UNICODE)
        unescape_unicode(&text, line, line + length);
    else if (length >= 2)
        unescape_string(&text, line + 1, line + length - 1);
    uint32_t ref = make_text(p, VALUE_STRING, buffer_text(&text), text.length);
    buffer_free(&text);
    return ref;
}

/* Protocols 0 and 1 spell some operands as a line of text. */
static void run_text_opcode(struct parser *p, enum opcode op)
{
    p->line.length = 0;
    const char *line = take_line(p, op == OP_STRING || op == OP_UNICODE);
    if (op == OP_PUT) {
        remember(p, strtoull(line, NULL, 10));
    } else if (op == OP_GET) {
        push(p, recall(p, strtoull(line, NULL, 10)));
    } else if (op == OP_INT && (text_is(line, "00") || text_is(line, "01"))) {
        push(p, line[1] == '1' ? REF_TRUE : REF_FALSE);
    } else if (op == OP_INT || op == OP_LONG) {
        push(p, make_decimal(p, line));
    } else if (op == OP_FLOAT) {
        double real = strtod(line, NULL);
        push(p, make_eight_bytes(p, VALUE_FLOAT, load_le(&real, sizeof real)));
    } else if (op == OP_PERSID) {
        push(p, make_persistent(p, make_text(p, VALUE_STRING, line, p->line.length)));
    } else {
        push(p, make_unescaped(p, op, line, p->line.length));
    }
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
    case OP_SHORT_BINUNICODE: ref = take_text(p, VALUE_STRING, take(p, 1)); break;
    case OP_BINSTRING:
    case OP_BINUNICODE:       ref = take_text(p, VALUE_STRING, take(p, 4)); break;
    case OP_BINUNICODE8:      ref = take_text(p, VALUE_STRING, take(p, 8)); break;
    case OP_SHORT_BINBYTES:   ref = take_text(p, VALUE_BYTES, take(p, 1)); break;
    case OP_BINBYTES:         ref = take_text(p, VALUE_BYTES, take(p, 4)); break;
    case OP_BINBYTES8:        ref = take_text(p, VALUE_BYTES, take(p, 8)); break;
    case OP_BYTEARRAY8:       ref = make_builtin(p, BUILTIN_BYTEARRAY, take_text(p, VALUE_BYTES, take(p, 8))); break;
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
    case OP_BINPERSID:        ref = make_persistent(p, *pop_many(p, 1)); break;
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

/* A checkpoint may have millions of tiny pickles, so the stacks start at a size that those do not outgrow. */
static struct pickle *parse(struct parser *p)
{
    enum { FIRST_CAPACITY = 32 };
    p->stack.at = xmalloc((p->stack.capacity = FIRST_CAPACITY) * sizeof *p->stack.at);
    p->memo.at = xmalloc((p->memo.capacity = FIRST_CAPACITY) * sizeof *p->memo.at);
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

/* Pickles a value. value_obstacle is the same walk with its output thrown away, so the two cannot disagree. */
#include <assert.h>

#include "base/checked.h"
#include "base/text.h"
#include "base/unicode.h"
#include "codec/pickle_heap.h"
#include "codec/pickle_write.h"
#include "codec/ref_map.h"

enum { FIRST_SLOT = 256, LONGEST_LONG1 = 255 }; /* The slots below are pickle_remember's. */

/* What torch.load(weights_only=True) may call in every release from 2.6 on, where it became the default. */
static const char *const SAFE_CALLS[] = {"__builtin__.bytearray",
                                         "__builtin__.complex",
                                         "__builtin__.set",
                                         "collections.OrderedDict",
                                         "collections.Counter",
                                         "torch.Size",
                                         "torch.device",
                                         "torch.serialization._get_layout",
                                         "torch._tensor._rebuild_from_type_v2"};

/* What else those releases let a pickle name, each after "torch.". */
static const char *const SAFE_NAMES[] = {
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "int64",
    "int32",
    "int16",
    "int8",
    "uint8",
    "bool",
    "complex128",
    "complex64",
    "complex32",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "bits8",
    "bits16",
    "bits1x8",
    "bits2x4",
    "bits4x2",
    "qint8",
    "qint32",
    "quint8",
    "quint4x2",
    "quint2x4",
    "per_tensor_affine",
    "per_tensor_symmetric",
    "per_channel_affine",
    "per_channel_symmetric",
    "per_channel_affine_float_qparams",
    "Tensor",
    "nn.parameter.Parameter",
    "_utils._rebuild_wrapper_subclass",
};

/* Importing torchao's optimizers adds these to what may be named. */
static const char *const STATE_CLASSES[] = {"torchao.optim.subclass_8bit.OptimState8bit",
                                            "torchao.optim.subclass_4bit.OptimState4bit",
                                            "torchao.optim.subclass_fp8.OptimStateFp8"};

/* A call from write_reference must not take the slots of the call that is waiting for it. */
static _Thread_local uint32_t next_slot = FIRST_SLOT;

struct dumper {
    struct buffer *out;
    enum unpickler unpickler;
    reference_visitor *write_reference;
    void *context;
    struct ref_map slots;
    const char *obstacle;
};

static void dump(struct dumper *dumper, struct value value, int depth);

static void refuse(struct dumper *dumper, const char *why)
{
    if (!dumper->obstacle)
        dumper->obstacle = why;
}

static void needs_free_unpickler(struct dumper *dumper, const char *what)
{
    if (dumper->unpickler != UNPICKLER_FREE)
        refuse(dumper, what);
}

static void op_with(struct dumper *dumper, enum opcode op, uint64_t operand, size_t size)
{
    pickle_op(dumper->out, op);
    buffer_le(dumper->out, operand, size);
}

static bool recall(struct dumper *dumper, struct value value)
{
    uint32_t slot = ref_map_get(&dumper->slots, value.ref);
    if (slot)
        op_with(dumper, OP_LONG_BINGET, slot, 4);
    return slot;
}

/* A tuple or a call that is part of a cycle is made first by the inner visit. The outer visit then drops its own copy,
 * and this returns false. */
static bool remember(struct dumper *dumper, struct value value)
{
    if (ref_map_get(&dumper->slots, value.ref)) {
        needs_free_unpickler(dumper, "a tuple or an object that holds itself");
        pickle_op(dumper->out, OP_POP);
        return !recall(dumper, value);
    }
    ref_map_put(&dumper->slots, value.ref, next_slot);
    op_with(dumper, OP_LONG_BINPUT, next_slot++, 4);
    return true;
}

/* Python also takes surrogates, which are three bytes that start with ED A0 to ED BF. */
static bool is_python_text(const char *text, size_t length)
{
    const uint8_t *bytes = (const uint8_t *)text;
    for (size_t i = 0, size; i < length; i += size) {
        bool surrogate = length - i >= 3 && bytes[i] == 0xed && bytes[i + 1] >> 5 == 5 && bytes[i + 2] >> 6 == 2;
        size = bytes[i] < 0x80 ? 1 : surrogate ? 3 : text_utf8_length(text + i, length - i);
        if (size == 0)
            return false;
    }
    return true;
}

static void dump_text(struct dumper *dumper, const char *text, size_t length)
{
    if (!is_python_text(text, length))
        refuse(dumper, "text that is not UTF-8");
    op_with(dumper, OP_BINUNICODE, length, 4);
    buffer_add(dumper->out, text, length);
}

/* Protocol 2 has no bytes: it encodes their Latin-1 reading. */
static void dump_bytes(struct dumper *dumper, const char *bytes, size_t length)
{
    struct buffer text = {0};

    for (size_t i = 0; i < length; i++)
        append_code_point(&text, (uint8_t)bytes[i]);
    pickle_global(dumper->out, "_codecs", "encode");
    dump_text(dumper, buffer_text(&text), text.length);
    pickle_string(dumper->out, "latin1");
    pickle_op(dumper->out, OP_TUPLE2);
    pickle_op(dumper->out, OP_REDUCE);
    buffer_free(&text);
}

static void dump_big_int(struct dumper *dumper, const char *bytes, size_t length)
{
    if (length > LONGEST_LONG1)
        needs_free_unpickler(dumper, "an integer of more than 255 bytes");
    op_with(dumper, length > LONGEST_LONG1 ? OP_LONG4 : OP_LONG1, length, length > LONGEST_LONG1 ? 4 : 1);
    buffer_add(dumper->out, bytes, length);
}

static void dump_number(struct dumper *dumper, struct number number)
{
    char unsigned_bytes[sizeof number.whole + 1] = {0};
    memcpy(unsigned_bytes, &number.whole, sizeof number.whole);
    if (number.kind == VALUE_INT)
        pickle_int(dumper->out, number.whole);
    else if (number.kind == VALUE_FLOAT)
        pickle_float(dumper->out, number.real);
    else if (number.kind == VALUE_BOOL)
        pickle_op(dumper->out, number.whole ? OP_NEWTRUE : OP_NEWFALSE);
    else
        dump_big_int(dumper, unsigned_bytes, sizeof unsigned_bytes);
}

static bool is_among(const char *name, const char *const *names, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (text_is(name, names[i]))
            return true;
    return false;
}

static bool is_safe_name(const char *name, enum unpickler unpickler)
{
    return is_among(name, SAFE_CALLS, COUNT_OF(SAFE_CALLS)) ||
           is_among(text_after(name, "torch."), SAFE_NAMES, COUNT_OF(SAFE_NAMES)) ||
           (unpickler == UNPICKLER_OF_OPTIMIZER && is_among(name, STATE_CLASSES, COUNT_OF(STATE_CLASSES)));
}

/* A name is the only text that goes in without a count, so a line end in it would start an opcode. */
static bool is_writable_name(const char *name, size_t length, size_t module_length)
{
    for (size_t i = 0; i < length; i++)
        if ((uint8_t)name[i] <= ' ')
            return false;
    return module_length > 0 && module_length + 1 < length && name[module_length + 1] != '.' &&
           is_python_text(name, length);
}

/* Protocol 2 reaches a nested class through getattr. */
static void dump_global(struct dumper *dumper, struct value global)
{
    const char *name = value_global(global);
    size_t module_length = global_module_length(global);
    if (!is_writable_name(name, heap_count(global.pickle, global.ref), module_length)) {
        refuse(dumper, "a class with an impossible name");
        return;
    }
    const char *outermost = name + module_length + 1, *nested = strchrnul(outermost, '.');
    if (*nested || !is_safe_name(name, dumper->unpickler))
        needs_free_unpickler(dumper, name);
    for (const char *dot = nested; *dot; dot = strchrnul(dot + 1, '.'))
        pickle_global(dumper->out, "__builtin__", "getattr");
    buffer_printf(dumper->out, "%c%.*s\n%.*s\n", OP_GLOBAL, (int)module_length, name, (int)(nested - outermost),
                  outermost);
    for (const char *dot = nested; *dot; dot = strchrnul(dot + 1, '.')) {
        dump_text(dumper, dot + 1, strcspn(dot + 1, "."));
        pickle_op(dumper->out, OP_TUPLE2);
        pickle_op(dumper->out, OP_REDUCE);
    }
}

static void dump_members(struct dumper *dumper, struct value value, enum opcode closing, int depth)
{
    bool is_dict = value_is_dict(value);
    pickle_op(dumper->out, OP_MARK);
    for (size_t i = 0, count = value_length(value); i < count && !dumper->obstacle; i++) {
        if (is_dict)
            dump(dumper, value_key(value, i), depth);
        dump(dumper, value_at(value, i), depth);
    }
    pickle_op(dumper->out, closing);
}

static void add_members(struct dumper *dumper, struct value value, int depth)
{
    if (value_length(value))
        dump_members(dumper, value, value_is_dict(value) ? OP_SETITEMS : OP_APPENDS, depth);
}

static void check_safe_object(struct dumper *dumper, struct value object)
{
    const char *class = value_class(object);
    bool is_called = !(object_flags(object) & (OBJECT_NEW | OBJECT_KEYWORDS | OBJECT_RECONSTRUCTED));
    bool takes_state = text_is(class, "collections.OrderedDict") && value_is_dict(value_state(object));
    if (!is_called || !is_among(class, SAFE_CALLS, COUNT_OF(SAFE_CALLS)) || (value_state(object).ref && !takes_state))
        needs_free_unpickler(dumper, class ? class : "an object");
}

static void dump_call(struct dumper *dumper, struct value object, int depth)
{
    uint32_t flags = object_flags(object);
    if (flags & OBJECT_RECONSTRUCTED) {
        pickle_global(dumper->out, "copy_reg", "_reconstructor");
        dump(dumper, value_word(object, OBJECT_MORE), depth);
        pickle_op(dumper->out, OP_REDUCE);
        return;
    }
    dump(dumper, value_word(object, OBJECT_CALLABLE), depth);
    dump(dumper, value_word(object, flags & OBJECT_ITEMS_ARGUMENT ? OBJECT_ITEMS : OBJECT_ARGUMENTS), depth);
    if (flags & OBJECT_ITEMS_ARGUMENT)
        pickle_op(dumper->out, OP_TUPLE1);
    if (flags & OBJECT_KEYWORDS) /* Python's unpickler takes this opcode whatever protocol a pickle declares. */
        dump(dumper, value_word(object, OBJECT_MORE), depth);
    pickle_op(dumper->out, flags & OBJECT_KEYWORDS ? OP_NEWOBJ_EX : flags & OBJECT_NEW ? OP_NEWOBJ : OP_REDUCE);
}

static void dump_object(struct dumper *dumper, struct value object, int depth)
{
    check_safe_object(dumper, object);
    dump_call(dumper, object, depth);
    if (!remember(dumper, object))
        return;
    if (!(object_flags(object) & OBJECT_ITEMS_ARGUMENT))
        add_members(dumper, object, depth);
    if (value_state(object).ref) {
        dump(dumper, value_state(object), depth);
        pickle_op(dumper->out, OP_BUILD);
    }
}

/* These are the values that Python makes in one step from their parts. */
static void dump_immutable(struct dumper *dumper, struct value value, int depth)
{
    size_t length;
    const char *bytes = value_bytes(value, &length);
    switch (stored_kind(value)) {
    case VALUE_STRING:
        return dump_text(dumper, bytes, length);
    case VALUE_BYTES:
        return dump_bytes(dumper, bytes, length);
    case VALUE_BIGINT:
        return dump_big_int(dumper, bytes, length);
    case VALUE_GLOBAL:
        return dump_global(dumper, value);
    case VALUE_TUPLE:
        return dump_members(dumper, value, OP_TUPLE, depth);
    case VALUE_SIZE:
        pickle_global(dumper->out, "torch", "Size");
        dump(dumper, value_word(value, 1), depth);
        pickle_op(dumper->out, OP_TUPLE1);
        return pickle_op(dumper->out, OP_REDUCE);
    case VALUE_STAND_IN:
        if (!value_reference(value))
            refuse(dumper, stand_in_text(value));
        else if (dumper->write_reference)
            dumper->write_reference(dumper->context, value_reference(value));
        return;
    default:
        return refuse(dumper, "a tensor's storage");
    }
}

static void dump(struct dumper *dumper, struct value value, int depth)
{
    enum value_kind kind = stored_kind(value);
    struct number number = number_of_value(value);
    if (kind == VALUE_ABSENT || depth > DEEPEST_GRAPH)
        refuse(dumper, kind == VALUE_ABSENT ? "a value that is lost" : "values nested more than 1,000 deep");
    if (dumper->obstacle)
        return;
    if (number.numpy ? dumper->unpickler != UNPICKLER_FREE : number.kind && kind != VALUE_BIGINT) {
        dump_number(dumper, number);
    } else if (value.ref == REF_NONE || value.ref == REF_EMPTY_TUPLE) {
        pickle_op(dumper->out, kind == VALUE_NONE ? OP_NONE : OP_EMPTY_TUPLE);
    } else if (recall(dumper, value)) {
        return;
    } else if (kind == VALUE_LIST || kind == VALUE_DICT) {
        pickle_op(dumper->out, kind == VALUE_LIST ? OP_EMPTY_LIST : OP_EMPTY_DICT);
        remember(dumper, value);
        add_members(dumper, value, depth + 1);
    } else if (kind == VALUE_OBJECT) {
        dump_object(dumper, value, depth + 1);
    } else {
        dump_immutable(dumper, value, depth + 1);
        remember(dumper, value);
    }
}

static const char *dump_all(struct dumper *dumper, struct value value)
{
    uint32_t first_slot = next_slot;
    dump(dumper, value, 0);
    next_slot = first_slot;
    ref_map_free(&dumper->slots);
    return dumper->obstacle;
}

const char *value_obstacle(struct value value, enum unpickler unpickler)
{
    struct buffer unwanted = {0};
    const char *obstacle = dump_all(&(struct dumper){.out = &unwanted, .unpickler = unpickler}, value);
    buffer_free(&unwanted);
    return obstacle;
}

void pickle_value(struct buffer *out, struct value value, enum unpickler unpickler, reference_visitor *write_reference,
                  void *context)
{
    struct dumper dumper = {.out = out, .unpickler = unpickler, .write_reference = write_reference, .context = context};
    dump_all(&dumper, value);
    assert(!dumper.obstacle);
}

void value_each_reference(struct value value, reference_visitor *visit, void *context)
{
    struct ref_map seen = {0};
    VEC(struct value) pending = {0};
    vec_push(&pending, value);
    while (pending.count) {
        value = pending.at[--pending.count];
        enum value_kind kind = stored_kind(value);
        if (kind < VALUE_TUPLE || ref_map_get(&seen, value.ref))
            continue;
        ref_map_put(&seen, value.ref, true);
        if (value_reference(value))
            visit(context, value_reference(value));
        for (size_t word = kind == VALUE_OBJECT ? object_words(object_flags(value)) : 0; word-- > 1;)
            vec_push(&pending, value_word(value, word));
        for (size_t i = kind == VALUE_OBJECT ? 0 : value_length(value); i-- > 0;) {
            vec_push(&pending, value_at(value, i));
            vec_push(&pending, value_key(value, i));
        }
    }
    ref_map_free(&seen);
    vec_free(&pending);
}

#include <inttypes.h>
#include <math.h>

#include "base/text.h"
#include "base/unicode.h"
#include "codec/pickle_heap.h"
#include "codec/pickle_json.h"

enum { LONGEST_REPR = 200 };

/* Every level writes at least one byte before it descends, so `end`, the length at which `out` is full, also bounds
 * the depth. */
static void repr(struct buffer *out, size_t end, struct value value);

static void repr_text(struct buffer *out, size_t end, const char *bytes, size_t length, bool is_unicode)
{
    size_t i = 0;
    for (size_t size; i < length && out->length < end; i += size) {
        uint8_t byte = (uint8_t)bytes[i];
        size = byte >= 0x80 && is_unicode ? text_utf8_length(bytes + i, length - i) : byte >= ' ' && byte < 0x7f;
        if (byte == '\'' || byte == '\\')
            buffer_char(out, '\\');
        if (size && !(byte == 0xc2 && (uint8_t)bytes[i + 1] < 0xa0)) {
            buffer_add(out, bytes + i, size);
        } else {
            size += !size;
            buffer_printf(out, "\\x%02x", (uint8_t)bytes[i + size - 1]);
        }
    }
    buffer_puts(out, i < length ? "..." : "");
}

static void repr_number(struct buffer *out, struct number number)
{
    size_t start = out->length;
    if (number.kind == VALUE_BOOL) {
        buffer_puts(out, number.whole ? "True" : "False");
    } else if (number.kind == VALUE_INT) {
        buffer_int(out, number.whole);
    } else if (number.kind == VALUE_BIGINT) {
        buffer_printf(out, "int(%.17g)", number.real);
    } else if (!isfinite(number.real)) {
        buffer_puts(out, isnan(number.real) ? "nan" : number.real > 0 ? "inf" : "-inf");
    } else {
        buffer_double(out, number.real);
        buffer_puts(out, strpbrk(buffer_text(out) + start, ".e") ? "" : ".0");
    }
}

static void repr_members(struct buffer *out, size_t end, struct value value, const char *open, const char *close)
{
    size_t i = 0, count = value_length(value);
    buffer_puts(out, open);
    for (; i < count && out->length < end; i++) {
        buffer_puts(out, i ? ", " : "");
        if (value_is_dict(value)) {
            repr(out, end, value_key(value, i));
            buffer_puts(out, ": ");
        }
        repr(out, end, value_at(value, i));
    }
    buffer_puts(out, i < count ? "..." : "");
    buffer_puts(out, close);
}

static void repr_object(struct buffer *out, size_t end, struct value object)
{
    const char *class = value_class(object) ? text_last(value_class(object), '.') : "object";
    struct value arguments = value_arguments(object), state = value_state(object);
    struct value items = value_word(object, OBJECT_ITEMS);
    repr_text(out, end, class, strlen(class), true);
    buffer_char(out, '(');
    size_t start = out->length;
    if (!(object_flags(object) & OBJECT_ITEMS_ARGUMENT))
        repr_members(out, end, arguments, "", "");
    if (items.ref) {
        buffer_puts(out, out->length > start ? ", " : "");
        repr(out, end, items);
    }
    if (value_is_set(state)) {
        buffer_puts(out, out->length > start ? ", state=" : "state=");
        repr(out, end, state);
    }
    buffer_char(out, ')');
}

static void repr(struct buffer *out, size_t end, struct value value)
{
    struct number number = number_of_value(value);
    enum value_kind kind = stored_kind(value);
    size_t length;
    const char *bytes = value_bytes(value, &length);
    if (out->length >= end) {
        buffer_puts(out, "...");
    } else if (number.numpy) {
        buffer_printf(out, "np.%s(", dtype_name(number.numpy));
        repr_number(out, number);
        buffer_char(out, ')');
    } else if (number.kind) {
        repr_number(out, number);
    } else if (kind == VALUE_STRING || kind == VALUE_BYTES) {
        buffer_puts(out, kind == VALUE_STRING ? "'" : "b'");
        repr_text(out, end, bytes, length, kind == VALUE_STRING);
        buffer_char(out, '\'');
    } else if (kind == VALUE_GLOBAL) {
        repr_text(out, end, value_global(value), strlen(value_global(value)), true);
    } else if (kind == VALUE_STAND_IN) {
        buffer_char(out, '<');
        repr_text(out, end, stand_in_text(value), strlen(stand_in_text(value)), true);
        buffer_char(out, '>');
    } else if (kind == VALUE_TUPLE) {
        repr_members(out, end, value, "(", value_length(value) == 1 ? ",)" : ")");
    } else if (kind == VALUE_LIST || kind == VALUE_SIZE) {
        repr_members(out, end, value, kind == VALUE_LIST ? "[" : "torch.Size([", kind == VALUE_LIST ? "]" : "])");
    } else if (kind == VALUE_DICT) {
        repr_members(out, end, value, "{", "}");
    } else if (kind == VALUE_OBJECT) {
        repr_object(out, end, value);
    } else {
        buffer_puts(out, kind == VALUE_PERSISTENT ? "<storage>" : kind == VALUE_NONE ? "None" : "<absent>");
    }
}

void value_repr(struct buffer *out, struct value value)
{
    repr(out, out->length + LONGEST_REPR, value);
}

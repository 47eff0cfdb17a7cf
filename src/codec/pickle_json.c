#include "codec/pickle_json.h"

#include "base/text.h"
#include "codec/pickle_heap.h"
#include "codec/ref_map.h"

enum { BYTES_PER_STEP = 16, LONGEST_BYTES = 1 << 20, DEEPEST_SHOWN = 2 * MAX_NESTING, DEEPEST_KEY = 4 };
enum { SHOWING = 1, SHOWN = 2 };

struct shower {
    struct ref_map marks;
    uint64_t budget;
    int key_depth; /* Each key inside a key doubles the backslashes. */
};

bool object_is_shown_once(struct value object)
{
    return value_is_set(value_state(object)) || value_length(value_arguments(object)) > 1;
}

uint64_t value_show_cost(struct value value)
{
    size_t length;
    const char *name = value_kind(value) == VALUE_OBJECT ? value_class(value) : value_global(value);
    value_bytes(value, &length);
    return 1 + (name ? strlen(name) : length) / BYTES_PER_STEP;
}

static json_t *tagged(const char *tag, json_t *value)
{
    return json_pack("{s:o}", tag, value);
}

static json_t *show_bytes(const char *tag, const char *bytes, size_t length)
{
    if (length > LONGEST_BYTES)
        return tagged("$bytes_left_out", json_integer((json_int_t)length));
    struct buffer hex = {0};
    for (size_t i = 0; i < 2 * length; i++)
        buffer_char(&hex, "0123456789abcdef"[(uint8_t)bytes[i / 2] >> (i % 2 ? 0 : 4) & 15]);
    json_t *shown = tagged(tag, json_string(buffer_text(&hex)));
    buffer_free(&hex);
    return shown;
}

static json_t *show(struct shower *shower, struct value value, int depth);

static void show_key(struct shower *shower, struct value key, int depth, struct buffer *out)
{
    json_t *shown = ++shower->key_depth > DEEPEST_KEY ? json_string("...") : show(shower, key, depth);
    shower->key_depth--;
    if (json_is_string(shown) && strlen(json_string_value(shown)) == json_string_length(shown))
        buffer_puts(out, json_string_value(shown));
    else
        json_write(out, shown);
    json_decref(shown);
}

static json_t *show_members(struct shower *shower, struct value value, int depth)
{
    bool is_dict = value_is_dict(value), spent = false;
    json_t *shown = is_dict ? json_object() : json_array();
    struct buffer key = {0};
    for (size_t i = 0, count = value_length(value); !spent && i < count; i++) {
        spent = shower->budget == 0; /* One more member shows that the rest is left out. */
        key.length = 0;
        if (is_dict)
            show_key(shower, value_key(value, i), depth + 1, &key);
        json_t *member = show(shower, value_at(value, i), depth + 1);
        if (is_dict)
            json_object_set_new(shown, buffer_text(&key), member);
        else
            json_array_append_new(shown, member);
    }
    buffer_free(&key);
    return shown;
}

static json_t *show_object(struct shower *shower, struct value object, bool in_full, int depth)
{
    json_t *shown = tagged("$class", json_text(value_class(object)));
    if (!in_full)
        return shown;
    struct value arguments = value_arguments(object), state = value_state(object);
    if (value_length(arguments))
        json_object_set_new(shown, "args", show(shower, arguments, depth + 1));
    if (value_is_set(state))
        json_object_set_new(shown, "state", show(shower, state, depth + 1));
    if (value_length(object) && !(object_flags(object) & OBJECT_ITEMS_ARGUMENT))
        json_object_set_new(shown, "items", show_members(shower, object, depth));
    return shown;
}

static json_t *show_container(struct shower *shower, struct value value, int depth)
{
    uint32_t mark = ref_map_get(&shower->marks, value.ref);
    if (mark & SHOWING)
        return tagged("$cycle", json_true());
    bool is_object = value_kind(value) == VALUE_OBJECT, in_full = !(mark & SHOWN) && depth <= DEEPEST_SHOWN_OBJECT;
    ref_map_put(&shower->marks, value.ref, SHOWING);
    json_t *shown = is_object ? show_object(shower, value, in_full, depth) : show_members(shower, value, depth);
    ref_map_put(&shower->marks, value.ref, is_object && in_full && object_is_shown_once(value) ? SHOWN : mark);
    return shown;
}

static json_t *show_stand_in(struct value value)
{
    static const char *const tags[] = {
        [STAND_IN_REFERENCE] = "$tensor",
        [STAND_IN_OPAQUE] = "$opaque",
        [STAND_IN_OBJECT] = "$class",
        [STAND_IN_CYCLE] = "$cycle",
    };
    enum stand_in kind = stand_in_kind(value);
    return tagged(tags[kind], kind == STAND_IN_CYCLE ? json_true() : json_text(stand_in_text(value)));
}

static json_t *show(struct shower *shower, struct value value, int depth)
{
    uint64_t cost = value_show_cost(value);
    if (cost > shower->budget)
        shower->budget = 0;
    if (shower->budget == 0 || depth > DEEPEST_SHOWN)
        return tagged("$left_out", json_true());
    shower->budget -= cost;
    struct number number = number_of_value(value);
    if (number.kind == VALUE_INT)
        return json_integer(number.whole);
    if (number.kind == VALUE_FLOAT)
        return json_number(number.real);
    if (number.kind == VALUE_BOOL)
        return json_boolean(number.whole);
    size_t length;
    const char *bytes = value_bytes(value, &length);
    switch (value_kind(value)) {
    case VALUE_STRING: {
        json_t *text = json_stringn(bytes, length);
        return text ? text : show_bytes("$bytes", bytes, length);
    }
    case VALUE_BYTES:
        return show_bytes("$bytes", bytes, length);
    case VALUE_BIGINT:
        return show_bytes("$int_little_endian", bytes, length);
    case VALUE_GLOBAL:
        return tagged("$global", json_text(value_global(value)));
    case VALUE_PERSISTENT:
        return tagged("$storage", json_true());
    case VALUE_STAND_IN:
        return show_stand_in(value);
    default:
        return kind_has_parts(value_kind(value)) ? show_container(shower, value, depth) : json_null();
    }
}

static struct shower shower_for(struct value value)
{
    return (struct shower){.budget = MAX_EXPANSION + (value.pickle ? sizeof(uint32_t) * value.pickle->used : 0)};
}

json_t *value_to_json(struct value value)
{
    struct shower shower = shower_for(value);
    json_t *shown = show(&shower, value, 0);
    ref_map_free(&shower.marks);
    return shown;
}

void value_key_text(struct buffer *out, struct value key)
{
    struct shower shower = shower_for(key);
    show_key(&shower, key, 0, out);
    ref_map_free(&shower.marks);
}

static void write_scalar(struct buffer *out, struct value value)
{
    double number;
    json_t *shown =
        value_kind(value) <= VALUE_STRING && value_kind(value) != VALUE_ABSENT ? value_to_json(value) : json_null();
    if (value_kind(value) == VALUE_BIGINT)
        value_repr(out, value);
    else if (value_kind(value) == VALUE_FLOAT && value_float(value, &number) && json_is_string(shown))
        buffer_puts(out, json_string_value(shown)); /* Python spells NaN and Infinity without quotes. */
    else
        json_write(out, shown);
    json_decref(shown);
}

static void write_indented(struct buffer *out, struct value value, size_t depth)
{
    bool is_dict = value_is_dict(value);
    if ((!is_dict && !value_is_sequence(value)) || depth > MAX_NESTING) {
        write_scalar(out, value);
        return;
    }
    buffer_char(out, is_dict ? '{' : '[');
    for (size_t i = 0; i < value_length(value); i++) {
        struct buffer key = {0};
        buffer_puts(out, i ? ",\n" : "\n");
        buffer_fill(out, ' ', 2 * depth + 2);
        if (is_dict) {
            value_key_text(&key, value_key(value, i));
            json_write_string(out, buffer_text(&key));
            buffer_puts(out, ": ");
        }
        buffer_free(&key);
        write_indented(out, value_at(value, i), depth + 1);
    }
    buffer_fill(out, '\n', value_length(value) > 0);
    buffer_fill(out, ' ', value_length(value) ? 2 * depth : 0);
    buffer_char(out, is_dict ? '}' : ']');
}

void value_write_json(struct buffer *out, struct value value)
{
    write_indented(out, value, 0);
    buffer_char(out, '\n');
}

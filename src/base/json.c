#include "base/json.h"

#include <math.h>

#include "base/checked.h"
#include "base/text.h"

static const struct {
    const char *word;
    double number;
} NON_FINITE[] = {{"NaN", NAN}, {"Infinity", INFINITY}, {"-Infinity", -INFINITY}};

static void quote_non_finite(struct buffer *out, const char *text, size_t length)
{
    bool in_string = false;
    for (size_t i = 0; i < length;) {
        size_t step = in_string && text[i] == '\\' && i + 1 < length ? 2 : 1;
        bool quoted = false;
        for (size_t k = 0; !in_string && !quoted && k < COUNT_OF(NON_FINITE); k++) {
            size_t size = strlen(NON_FINITE[k].word);
            quoted = size <= length - i && memcmp(text + i, NON_FINITE[k].word, size) == 0;
            step = quoted ? size : step;
        }
        in_string ^= text[i] == '"';
        buffer_fill(out, '"', quoted);
        buffer_add(out, text + i, step);
        buffer_fill(out, '"', quoted);
        i += step;
    }
}

json_t *json_parse(const char *text, size_t length, const char *name, struct error *err)
{
    const size_t flags = JSON_REJECT_DUPLICATES | JSON_DECODE_ANY;
    json_error_t fault;
    json_t *value = json_loadb(text, length, flags, &fault);
    if (!value && json_error_code(&fault) == json_error_invalid_syntax) {
        struct buffer quoted = {0};
        quote_non_finite(&quoted, text, length);
        value = json_loadb(buffer_text(&quoted), quoted.length, flags, &fault);
        buffer_free(&quoted);
    }
    if (!value)
        error_set_file(err, EINVAL, name, "not valid JSON at line %d, column %d: %s", fault.line, fault.column,
                       fault.text);
    return value;
}

json_t *json_from_text(const char *text)
{
    return text ? json_loads(text, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL) : NULL;
}

static void drop_json(void *value)
{
    json_decref(value);
}

json_t *json_keep(struct arena *arena, json_t *value)
{
    arena_defer(arena, drop_json, value);
    return value;
}

json_t *json_number(double number)
{
    if (isfinite(number))
        return json_real(number);
    return json_string(NON_FINITE[isnan(number) ? 0 : number > 0 ? 1 : 2].word);
}

bool json_to_number(const json_t *value, double *number)
{
    for (size_t k = 0; k < COUNT_OF(NON_FINITE); k++) {
        if (text_is(json_string_value(value), NON_FINITE[k].word)) {
            *number = NON_FINITE[k].number;
            return true;
        }
    }
    *number = json_number_value(value);
    return json_is_number(value);
}

json_t *json_text(const char *text)
{
    json_t *value = text ? json_string(text) : json_null();
    if (!value) {
        struct buffer escaped = {0};
        text_escape(&escaped, text, "");
        value = json_string(buffer_text(&escaped));
        buffer_free(&escaped);
    }
    return value;
}

json_t *json_ints(const int64_t *numbers, int count)
{
    json_t *array = json_array();
    for (int i = 0; i < count; i++)
        json_array_append_new(array, json_integer(numbers[i]));
    return array;
}

int json_to_counts(const json_t *array, int64_t *numbers, int most)
{
    size_t count = json_array_size(array);
    if (!json_is_array(array) || count > (size_t)most)
        return -1;
    for (size_t i = 0; i < count; i++) {
        const json_t *number = json_array_get(array, i);
        numbers[i] = json_integer_value(number);
        if (!json_is_integer(number) || numbers[i] < 0)
            return -1;
    }
    return (int)count;
}

const char *json_get_text(const json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key));
}

static void write_string(struct buffer *out, const char *text, size_t length)
{
    buffer_char(out, '"');
    for (const char *end = text + length; text < end;) {
        unsigned char byte = (unsigned char)*text;
        size_t size = text_plain_length(text, (size_t)(end - text), "\"\\");
        size = size ? size : text_utf8_length(text, (size_t)(end - text));
        if (size == 0)
            buffer_printf(out, "%%%02X", byte);
        else if (byte == '"' || byte == '\\')
            buffer_printf(out, "\\%c", byte);
        else if (byte < 0x20 || byte == 0x7f || (byte == 0xc2 && (unsigned char)text[1] < 0xa0))
            buffer_printf(out, "\\u%04x", (unsigned char)text[size - 1]);
        else
            buffer_add(out, text, size);
        text += size ? size : 1;
    }
    buffer_char(out, '"');
}

void json_write_string(struct buffer *out, const char *text)
{
    write_string(out, text, strlen(text));
}

static void write_real(struct buffer *out, double number)
{
    size_t start = out->length;
    buffer_double(out, number);
    if (!strpbrk(buffer_text(out) + start, ".e"))
        buffer_puts(out, ".0");
}

static bool is_short_array(const json_t *value)
{
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!json_is_number(json_array_get(value, i)))
            return false;
    return json_is_array(value);
}

/* A negative depth writes compactly. */
static void start_line(struct buffer *out, int depth)
{
    if (depth >= 0) {
        buffer_char(out, '\n');
        buffer_fill(out, ' ', 2 * (size_t)depth);
    }
}

static void write_value(struct buffer *out, const json_t *value, int depth);

static void write_members(struct buffer *out, const json_t *value, int depth)
{
    bool is_object = json_is_object(value), one_line = depth < 0 || is_short_array(value);
    size_t count = is_object ? json_object_size(value) : json_array_size(value);
    void *member = json_object_iter((json_t *)value);
    buffer_char(out, is_object ? '{' : '[');
    for (size_t i = 0; i < count; i++) {
        if (i)
            buffer_puts(out, one_line && depth >= 0 ? ", " : ",");
        start_line(out, one_line ? -1 : depth + 1);
        if (is_object) {
            json_write_string(out, json_object_iter_key(member));
            buffer_puts(out, one_line ? ":" : ": ");
        }
        write_value(out, is_object ? json_object_iter_value(member) : json_array_get(value, i),
                    one_line ? -1 : depth + 1);
        member = json_object_iter_next((json_t *)value, member);
    }
    start_line(out, one_line || count == 0 ? -1 : depth);
    buffer_char(out, is_object ? '}' : ']');
}

static void write_value(struct buffer *out, const json_t *value, int depth)
{
    if (json_is_object(value) || json_is_array(value))
        write_members(out, value, depth);
    else if (json_is_string(value))
        write_string(out, json_string_value(value), json_string_length(value));
    else if (json_is_integer(value))
        buffer_int(out, json_integer_value(value));
    else if (json_is_real(value))
        write_real(out, json_real_value(value));
    else
        buffer_puts(out, json_is_true(value) ? "true" : json_is_false(value) ? "false" : "null");
}

void json_write(struct buffer *out, const json_t *value)
{
    write_value(out, value, -1);
}

void json_write_pretty(struct buffer *out, const json_t *value)
{
    write_value(out, value, 0);
    buffer_char(out, '\n');
}

bool json_has_object(const json_t *value)
{
    const char *key;
    const json_t *member;
    size_t i;
    json_array_foreach (value, i, member)
        if (json_has_object(member))
            return true;
    json_object_foreach ((json_t *)value, key, member)
        if (*key == '$' || json_has_object(member))
            return true;
    return false;
}

#include "codec/pickle_json.h"

#include "base/checked.h"
#include "base/dtype.h"
#include "base/limits.h"
#include "base/text.h"

enum { BYTES_PER_STEP = 16, LONGEST_BYTES = 1 << 20, DEEPEST_OBJECT = MAX_NESTING / 2 };

void pickle_walk_begin(struct pickle_walk *walk, const struct pickle *pickle, const char *name)
{
    *walk = (struct pickle_walk){name, xcalloc(pickle_slots(pickle), 1), MAX_EXPANSION + pickle_length(pickle)};
}

void pickle_walk_end(struct pickle_walk *walk)
{
    free(walk->marks);
}

int pickle_walk_step(struct pickle_walk *walk, uint64_t cost, int depth, struct error *err)
{
    if (depth > MAX_NESTING)
        return fail_file(err, PAST_LIMIT, walk->name, "its values are nested past the limit of %d levels", MAX_NESTING);
    if (cost > walk->budget)
        return fail_file(err, PAST_LIMIT, walk->name, "its shared references expand past the limit of 2 Mi values");
    walk->budget -= cost;
    return 0;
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

/* Schedulers leave NumPy scalars where a float would be, as a group's lr. */
static json_t *show_numpy_scalar(struct value object)
{
    struct value arguments = value_arguments(object), type = value_at(arguments, 0);
    enum dtype dtype = dtype_from_numpy(value_string(value_at(value_arguments(type), 0)));
    size_t length;
    const char *bytes = value_bytes(value_at(arguments, 1), &length);
    if (!value_is_a(object, "scalar") || !dtype || length != dtype_size(dtype) ||
        text_is(value_string(value_at(value_state(type), 1)), ">"))
        return NULL;
    union {
        double wide;
        float narrow;
    } real;
    if (dtype == DT_FLOAT64 || dtype == DT_FLOAT32) {
        memcpy(&real, bytes, length);
        return json_number(dtype == DT_FLOAT64 ? real.wide : real.narrow);
    }
    if (DTYPES[dtype].class == CLASS_SIGNED)
        return json_integer(load_le_signed(bytes, length));
    return dtype == DT_BOOL ? json_boolean(*bytes) : NULL;
}

int pickle_key_text(struct pickle_walk *walk, struct value key, int depth, struct buffer *out, struct error *err)
{
    json_t *shown = pickle_to_json(walk, key, depth, err);
    if (!shown)
        return -1;
    if (json_is_string(shown) && strlen(json_string_value(shown)) == json_string_length(shown))
        buffer_puts(out, json_string_value(shown));
    else
        json_write(out, shown);
    json_decref(shown);
    return 0;
}

static json_t *show_members(struct pickle_walk *walk, struct value value, int depth, struct error *err)
{
    bool is_dict = value_is_dict(value);
    json_t *shown = is_dict ? json_object() : json_array();
    struct buffer key = {0};
    for (size_t i = 0; shown && i < value_length(value); i++) {
        key.length = 0;
        json_t *member = is_dict && pickle_key_text(walk, value_key(value, i), depth + 1, &key, err) < 0
                             ? NULL
                             : pickle_to_json(walk, value_at(value, i), depth + 1, err);
        if (!member) {
            json_decref(shown);
            shown = NULL;
        } else if (is_dict) {
            json_object_set_new(shown, buffer_text(&key), member);
        } else {
            json_array_append_new(shown, member);
        }
    }
    buffer_free(&key);
    return shown;
}

static bool add_member(json_t *object, const char *key, json_t *member)
{
    return member && json_object_set_new(object, key, member) == 0;
}

/* Objects form dense graphs (parents, modules, hooks), so each is spelt out only once, and only near the top. */
static json_t *show_object(struct pickle_walk *walk, struct value object, int depth, struct error *err)
{
    json_t *shown = show_numpy_scalar(object);
    if (shown)
        return shown;
    const char *class = value_class(object);
    if (pickle_walk_step(walk, class ? strlen(class) / BYTES_PER_STEP : 0, depth, err) < 0)
        return NULL;
    shown = tagged("$class", json_text(class));
    uint8_t *mark = &walk->marks[value_slot(object)];
    if (*mark & MARK_SHOWN || depth > DEEPEST_OBJECT)
        return shown;
    struct value arguments = value_arguments(object), state = value_state(object);
    *mark |= value_is_set(state) || value_length(arguments) > 1 ? MARK_SHOWN : 0;
    if ((!value_length(arguments) || add_member(shown, "args", pickle_to_json(walk, arguments, depth + 1, err))) &&
        (!value_is_set(state) || add_member(shown, "state", pickle_to_json(walk, state, depth + 1, err))) &&
        (!value_length(object) || add_member(shown, "items", show_members(walk, object, depth, err))))
        return shown;
    json_decref(shown);
    return NULL;
}

static json_t *show_container(struct pickle_walk *walk, struct value value, int depth, struct error *err)
{
    uint8_t *mark = &walk->marks[value_slot(value)];
    if (*mark & MARK_ON_PATH)
        return tagged("$cycle", json_true());
    *mark |= MARK_ON_PATH;
    json_t *shown = value_kind(value) == VALUE_OBJECT ? show_object(walk, value, depth, err)
                                                      : show_members(walk, value, depth, err);
    *mark &= (uint8_t)~MARK_ON_PATH;
    return shown;
}

json_t *pickle_to_json(struct pickle_walk *walk, struct value value, int depth, struct error *err)
{
    size_t length;
    const char *bytes = value_bytes(value, &length), *global = value_global(value);
    int64_t integer;
    double real;
    if (pickle_walk_step(walk, 1 + (global ? strlen(global) : length) / BYTES_PER_STEP, depth, err) < 0)
        return NULL;
    if (value_int(value, &integer))
        return json_integer(integer);
    if (value_float(value, &real))
        return json_number(real);
    switch (value_kind(value)) {
    case VALUE_BOOL:
        return json_boolean(value_is_true(value));
    case VALUE_STRING: {
        json_t *text = json_stringn(bytes, length);
        return text ? text : show_bytes("$bytes", bytes, length);
    }
    case VALUE_BYTES:
        return show_bytes("$bytes", bytes, length);
    case VALUE_BIGINT:
        return show_bytes("$int_little_endian", bytes, length);
    case VALUE_GLOBAL:
        return tagged("$global", json_text(global));
    case VALUE_PERSISTENT:
        return tagged("$storage", json_true());
    case VALUE_TUPLE:
    case VALUE_LIST:
    case VALUE_DICT:
    case VALUE_OBJECT:
        return show_container(walk, value, depth, err);
    default:
        return json_null();
    }
}

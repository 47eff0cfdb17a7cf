#include "base/checked.h"
#include "base/text.h"
#include "codec/pickle_heap.h"

static const struct value ABSENT;

void pickle_free(struct pickle *pickle)
{
    if (!pickle)
        return;
    free(pickle->words);
    vec_each (words, &pickle->outgrown)
        free(*words);
    vec_free(&pickle->outgrown);
    vec_free(&pickle->spans);
    vec_free(&pickle->persistent_ids);
    free(pickle);
}

struct value pickle_root(const struct pickle *pickle)
{
    return pickle ? (struct value){pickle, pickle->root} : ABSENT;
}

uint64_t pickle_length(const struct pickle *pickle)
{
    return pickle->length;
}

bool pickle_has_numpy(const struct pickle *pickle)
{
    return pickle->has_numpy;
}

size_t pickle_persistent_count(const struct pickle *pickle)
{
    return pickle->persistent_ids.count;
}

struct value pickle_persistent_id(const struct pickle *pickle, size_t index)
{
    return (struct value){pickle, pickle->persistent_ids.at[index]};
}

size_t pickle_slots(const struct pickle *pickle)
{
    return pickle->used;
}

size_t value_slot(struct value value)
{
    return value.ref & 1 ? 0 : value.ref >> 1;
}

static const uint32_t *words_of(struct value value)
{
    return heap_at(value.pickle, value.ref);
}

static struct value sibling(struct value value, uint32_t ref)
{
    return (struct value){value.pickle, ref};
}

/* Looks through a class that only spells a plain value. */
static inline struct value plain(struct value value)
{
    if (stored_kind(value) == VALUE_SIZE)
        return value_word(value, 1);
    return object_flags(value) & OBJECT_PLAIN ? value_word(value, OBJECT_ITEMS) : value;
}

enum value_kind value_kind(struct value value)
{
    return stored_kind(plain(value));
}

bool value_is_set(struct value value)
{
    return value.ref != REF_ABSENT && value.ref != REF_NONE;
}

bool value_is_true(struct value value)
{
    return value.ref == REF_TRUE;
}

bool value_int(struct value value, int64_t *number)
{
    if (stored_kind(value) != VALUE_INT)
        return false;
    *number = value.ref & 1 ? (int32_t)value.ref >> 1 : load_le_signed(words_of(value) + 1, 8);
    return true;
}

int64_t value_int_or(struct value value, int64_t otherwise)
{
    int64_t number;
    return value_int(value, &number) || value_whole_number(value, &number) ||
                   value_int(value_at(value_arguments(value), 0), &number)
               ? number
               : otherwise;
}

bool value_float(struct value value, double *number)
{
    if (stored_kind(value) != VALUE_FLOAT)
        return false;
    memcpy(number, words_of(value) + 1, sizeof *number);
    return true;
}

const char *value_bytes(struct value value, size_t *length)
{
    value = plain(value);
    enum value_kind kind = stored_kind(value);
    *length = 0;
    if (kind != VALUE_STRING && kind != VALUE_BYTES && kind != VALUE_BIGINT)
        return NULL;
    *length = heap_count(value.pickle, value.ref);
    return (const char *)(words_of(value) + 1);
}

const char *value_string(struct value value)
{
    size_t length;
    const char *text = stored_kind(value) == VALUE_STRING ? value_bytes(value, &length) : NULL;
    return text && !memchr(text, 0, length) ? text : NULL;
}

static int compare_refs(const void *wanted, const void *text)
{
    return compare_i64(*(const uint32_t *)wanted, ((const struct located_text *)text)->ref);
}

bool value_span(struct value data, struct text_span *span)
{
    data = plain(data);
    if (!data.ref || !data.pickle->spans.count)
        return false;
    const struct located_text *text =
        bsearch(&data.ref, data.pickle->spans.at, data.pickle->spans.count, sizeof *text, compare_refs);
    if (text)
        *span = text->span;
    return text;
}

const char *value_global(struct value value)
{
    return stored_kind(value) == VALUE_GLOBAL ? (const char *)(words_of(value) + GLOBAL_TEXT) : NULL;
}

const char *value_reference(struct value value)
{
    bool is_reference = stored_kind(value) == VALUE_STAND_IN && stand_in_kind(value) == STAND_IN_REFERENCE;
    return is_reference ? stand_in_text(value) : NULL;
}

const char *global_canonical(const char *name, const char **prefix)
{
    static const struct {
        const char *old, *present;
    } renamed[] = {{"__builtin__.", "builtins."}, {"copy_reg.", "copyreg."}, {"numpy.core.", "numpy._core."}};
    for (size_t i = 0; i < COUNT_OF(renamed); i++) {
        const char *rest = text_after(name, renamed[i].old);
        rest = rest ? rest : text_after(name, renamed[i].present);
        *prefix = renamed[i].present;
        if (rest)
            return rest;
    }
    *prefix = "";
    return name;
}

bool global_is(struct value value, const char *name)
{
    const char *prefix, *rest = value_global(value) ? global_canonical(value_global(value), &prefix) : NULL;
    return rest && text_is(text_after(name, prefix), rest);
}

static struct value object_word(struct value object, int word)
{
    return stored_kind(object) == VALUE_OBJECT ? sibling(object, words_of(object)[word]) : ABSENT;
}

/* The words of a container, which for a dict are twice its pairs. */
static inline const uint32_t *contents(struct value value, size_t *count, enum value_kind *kind)
{
    *kind = stored_kind(value);
    if (*kind == VALUE_OBJECT || *kind == VALUE_SIZE) {
        value = value_word(value, *kind == VALUE_SIZE ? 1 : OBJECT_ITEMS);
        *kind = stored_kind(value);
    }
    *count = 0;
    if (*kind != VALUE_TUPLE && *kind != VALUE_LIST && *kind != VALUE_DICT)
        return NULL;
    *count = heap_count(value.pickle, value.ref);
    return *kind == VALUE_TUPLE ? words_of(value) + 1 : value.pickle->words + words_of(value)[LIST_PLACE];
}

size_t value_length(struct value value)
{
    size_t count;
    enum value_kind kind;
    contents(value, &count, &kind);
    return kind == VALUE_DICT ? count / 2 : count;
}

bool value_is_dict(struct value value)
{
    size_t count;
    enum value_kind kind;
    return contents(value, &count, &kind) && kind == VALUE_DICT;
}

bool value_is_sequence(struct value value)
{
    size_t count;
    enum value_kind kind;
    return contents(value, &count, &kind) && kind != VALUE_DICT;
}

struct value value_at(struct value value, size_t index)
{
    size_t count;
    enum value_kind kind;
    const uint32_t *words = contents(value, &count, &kind);
    size_t place = kind == VALUE_DICT ? 2 * index + 1 : index;
    return index < count && place < count ? sibling(value, words[place]) : ABSENT;
}

struct value value_key(struct value value, size_t index)
{
    size_t count;
    enum value_kind kind;
    const uint32_t *words = contents(value, &count, &kind);
    return kind == VALUE_DICT && index < count / 2 ? sibling(value, words[2 * index]) : ABSENT;
}

/* The word that holds a key's value among the words of a dict, or 0. As in Python, the last pair wins. */
static size_t place_of(const struct pickle *pickle, const uint32_t *words, size_t count, const char *key)
{
    size_t length = strlen(key);
    for (size_t i = count; i >= 2; i -= 2) {
        const uint32_t *header = words[i - 2] & 1 ? NULL : heap_at(pickle, words[i - 2]);
        if (header && *header == (length << KIND_BITS | VALUE_STRING) && memcmp(header + 1, key, length) == 0)
            return i - 1;
    }
    return 0;
}

struct value value_get(struct value dict, const char *key)
{
    size_t count;
    enum value_kind kind;
    const uint32_t *words = contents(dict, &count, &kind);
    size_t place = kind == VALUE_DICT ? place_of(dict.pickle, words, count, key) : 0;
    return place ? sibling(dict, words[place]) : ABSENT;
}

struct value value_get_int(struct value dict, int64_t key)
{
    int64_t number;
    if (value_int(value_key(dict, (size_t)key), &number) && number == key) /* nearly always in order */
        return value_at(dict, (size_t)key);
    for (size_t i = value_length(dict); i-- > 0;)
        if (value_int(value_key(dict, i), &number) && number == key)
            return value_at(dict, i);
    return ABSENT;
}

int value_ints(struct value value, int64_t *numbers, int most)
{
    size_t count;
    enum value_kind kind;
    const uint32_t *words = contents(value, &count, &kind);
    if (!words || kind == VALUE_DICT || count > (size_t)most)
        return -1;
    for (size_t i = 0; i < count; i++)
        if (!value_int(sibling(value, words[i]), &numbers[i]) &&
            !value_whole_number(sibling(value, words[i]), &numbers[i]))
            return -1;
    return (int)count;
}

const char *value_class(struct value object)
{
    return value_global(object_word(object, OBJECT_CALLABLE));
}

bool value_is_a(struct value object, const char *name)
{
    const char *class = value_class(object);
    return class && text_is(text_last(class, '.'), name);
}

struct value value_arguments(struct value object)
{
    return stored_kind(object) == VALUE_PERSISTENT ? sibling(object, words_of(object)[1])
                                                   : object_word(object, OBJECT_ARGUMENTS);
}

struct value value_state(struct value object)
{
    return object_word(object, OBJECT_STATE);
}

struct value state_field(struct value state, const char *name)
{
    if (stored_kind(state) != VALUE_TUPLE)
        return value_get(state, name);
    struct value slot = value_get(value_at(state, 1), name);
    return value_kind(slot) != VALUE_ABSENT ? slot : value_get(value_at(state, 0), name);
}

static void find_places(struct field_finder *finder, const struct pickle *pickle, const uint32_t *words, size_t count)
{
    bool is_known = count == finder->words;
    for (size_t i = 0; i < count; i += 2) {
        is_known &= finder->keys[i / 2] == words[i];
        finder->keys[i / 2] = words[i];
    }
    finder->words = count;
    for (size_t i = 0; !is_known && finder->names[i]; i++)
        finder->places[i] = (uint8_t)place_of(pickle, words, count, finder->names[i]);
}

void state_fields(struct value state, struct field_finder *finder, struct value *fields)
{
    size_t count;
    enum value_kind kind;
    bool has_slots = stored_kind(state) == VALUE_TUPLE;
    const uint32_t *words = contents(has_slots ? value_at(state, 1) : state, &count, &kind);
    bool is_small = kind == VALUE_DICT && count / 2 <= MOST_FOUND_FIELDS;
    if (is_small)
        find_places(finder, state.pickle, words, count);
    for (size_t i = 0; finder->names[i]; i++) {
        fields[i] = is_small && finder->places[i] ? sibling(state, words[finder->places[i]]) : ABSENT;
        if (!fields[i].ref && (has_slots || !is_small))
            fields[i] = state_field(state, finder->names[i]);
    }
}

struct value value_field(struct value object, const char *name)
{
    return state_field(value_state(object), name);
}

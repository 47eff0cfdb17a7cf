/* JSON to values. Jansson cannot read the text for us: it takes neither a bare NaN nor an integer past 64 bits, and
 * it needs up to a hundred times the text in memory. */
#include <math.h>

#include "base/checked.h"
#include "base/text.h"
#include "base/unicode.h"
#include "codec/pickle_build.h"
#include "codec/pickle_heap.h"
#include "codec/pickle_json.h"

/* The safetensors library stops at this depth. */
enum { DEEPEST_JSON = 128 };

struct value value_from_json(struct pickle *heap, const json_t *json, bool tuples)
{
    if (json_is_string(json))
        return value_new_bytes(heap, VALUE_STRING, json_string_value(json), json_string_length(json));
    if (json_is_number(json))
        return json_is_real(json) ? value_new_float(heap, json_real_value(json))
                                  : value_new_int(heap, json_integer_value(json));
    if (!json_is_array(json) && !json_is_object(json))
        return json_is_boolean(json) ? value_new_bool(heap, json_is_true(json)) : value_new_none(heap);
    VEC(struct value) items = {0};
    const char *key;
    const json_t *member;
    size_t index;
    json_array_foreach (json, index, member)
        vec_push(&items, value_from_json(heap, member, tuples));
    json_object_foreach ((json_t *)json, key, member) {
        vec_push(&items, value_new_string(heap, key));
        vec_push(&items, value_from_json(heap, member, tuples));
    }
    struct value value = json_is_object(json) ? value_new_dict(heap, items.at, items.count)
                         : tuples             ? value_new_tuple(heap, items.at, items.count)
                                              : value_new_list(heap, items.at, items.count);
    vec_free(&items);
    return value;
}

struct scanner {
    struct pickle *heap;
    const char *at, *end;
    const char *fault;
    struct buffer text;
    VEC(uint32_t) members; /* of all the containers that are open */
};

static struct value refuse(struct scanner *scanner, const char *why)
{
    if (!scanner->fault)
        scanner->fault = scanner->at == scanner->end ? "the text ends too soon" : why;
    return (struct value){0};
}

/* Returns 0 at the end. */
static char peek(const struct scanner *scanner)
{
    return scanner->at < scanner->end ? *scanner->at : '\0';
}

static void skip_spaces(struct scanner *scanner)
{
    for (char byte; (byte = peek(scanner)) == ' ' || byte == '\n' || byte == '\r' || byte == '\t';)
        scanner->at++;
}

static bool take(struct scanner *scanner, const char *word)
{
    size_t length = strlen(word);
    bool found = length <= (size_t)(scanner->end - scanner->at) && memcmp(scanner->at, word, length) == 0;
    scanner->at += found ? length : 0;
    return found;
}

static bool take_digits(struct scanner *scanner)
{
    const char *start = scanner->at;
    while (peek(scanner) >= '0' && peek(scanner) <= '9')
        scanner->at++;
    return scanner->at > start;
}

static struct value scan_number(struct scanner *scanner)
{
    const char *start = scanner->at;
    take(scanner, "-");
    bool sound = take(scanner, "0") || take_digits(scanner);
    const char *whole_end = scanner->at;
    if (sound && take(scanner, "."))
        sound = take_digits(scanner);
    if (sound && (take(scanner, "e") || take(scanner, "E"))) {
        scanner->at += peek(scanner) == '+' || peek(scanner) == '-';
        sound = take_digits(scanner);
    }
    size_t length = (size_t)(scanner->at - start);
    if (!sound || length > MOST_DIGITS)
        return refuse(scanner, "a value is expected");
    scanner->text.length = 0;
    buffer_add(&scanner->text, start, length);
    if (scanner->at != whole_end)
        return value_new_float(scanner->heap, strtod(buffer_text(&scanner->text), NULL));
    return length <= 18 ? value_new_int(scanner->heap, strtoll(buffer_text(&scanner->text), NULL, 10))
                        : heap_new_decimal(scanner->heap, start, length);
}

/* Takes \uXXXX, or else returns -1 and takes nothing. */
static int32_t take_code_unit(struct scanner *scanner)
{
    char digits[5] = "";
    if (scanner->end - scanner->at < 6 || memcmp(scanner->at, "\\u", 2) != 0)
        return -1;
    memcpy(digits, scanner->at + 2, 4);
    if (strspn(digits, "0123456789abcdefABCDEF") != 4)
        return -1;
    scanner->at += 6;
    return (int32_t)strtol(digits, NULL, 16);
}

static bool scan_escape(struct scanner *scanner)
{
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    int32_t point = take_code_unit(scanner);
    if (point < 0) {
        scanner->at++;
        const char *letter = peek(scanner) ? strchr(letters, peek(scanner)) : NULL;
        if (letter) {
            buffer_char(&scanner->text, meanings[letter - letters]);
            scanner->at++;
        }
        return letter;
    }
    const char *next = scanner->at;
    int32_t low = point >> 10 == 0x36 ? take_code_unit(scanner) : -1;
    if (low >> 10 == 0x37)
        point = 0x10000 + ((point & 0x3ff) << 10 | (low & 0x3ff));
    else
        scanner->at = next;
    append_code_point(&scanner->text, (uint32_t)point);
    return true;
}

/* The opening quote has been taken. */
static struct value scan_string(struct scanner *scanner)
{
    scanner->text.length = 0;
    for (uint8_t byte; (byte = (uint8_t)peek(scanner)) != '"';) {
        size_t size = byte < 0x80 ? byte >= ' ' : text_utf8_length(scanner->at, (size_t)(scanner->end - scanner->at));
        if (size == 0 || (byte == '\\' && !scan_escape(scanner)))
            return refuse(scanner, "a string holds a control character, a bad escape or invalid UTF-8");
        if (byte != '\\') {
            buffer_add(&scanner->text, scanner->at, size);
            scanner->at += size;
        }
    }
    scanner->at++;
    return value_new_bytes(scanner->heap, VALUE_STRING, scanner->text.data, scanner->text.length);
}

static struct value scan_value(struct scanner *scanner, int depth);

static void scan_member(struct scanner *scanner, int depth)
{
    uint32_t ref = scan_value(scanner, depth).ref;
    vec_push(&scanner->members, ref);
}

/* The opening bracket has been taken. */
static struct value scan_container(struct scanner *scanner, enum value_kind kind, int depth)
{
    const char *close = kind == VALUE_DICT ? "}" : "]";
    size_t first = scanner->members.count;
    if (depth > DEEPEST_JSON)
        return refuse(scanner, "values are nested more than 128 deep");
    skip_spaces(scanner);
    while (!scanner->fault && !take(scanner, close)) {
        if (scanner->members.count > first && !take(scanner, ","))
            return refuse(scanner, "a comma or a closing bracket is expected");
        skip_spaces(scanner);
        if (kind == VALUE_DICT && peek(scanner) != '"')
            return refuse(scanner, "a key is expected");
        scan_member(scanner, depth);
        if (kind == VALUE_DICT && (scanner->fault || !take(scanner, ":")))
            return refuse(scanner, "a colon is expected");
        if (kind == VALUE_DICT)
            scan_member(scanner, depth);
    }
    size_t count = scanner->members.count - first;
    uint32_t ref = heap_allocate(scanner->heap, kind, count, LIST_WORDS + count), *list = heap_at(scanner->heap, ref);
    list[LIST_CAPACITY] = (uint32_t)count;
    list[LIST_PLACE] = (ref >> 1) + LIST_WORDS;
    for (size_t i = 0; i < count; i++)
        list[LIST_WORDS + i] = scanner->members.at[first + i];
    scanner->members.count = first;
    return (struct value){scanner->heap, ref};
}

static struct value scan_bare(struct scanner *scanner, int depth)
{
    static const struct {
        const char *word;
        double number;
    } reals[] = {{"NaN", NAN}, {"Infinity", INFINITY}, {"-Infinity", -INFINITY}};
    char first = peek(scanner);
    if (first >= '0' && first <= '9')
        return scan_number(scanner);
    if (first == '"' || first == '{' || first == '[') {
        scanner->at++;
        return first == '"' ? scan_string(scanner)
                            : scan_container(scanner, first == '{' ? VALUE_DICT : VALUE_LIST, depth + 1);
    }
    if (take(scanner, "null"))
        return value_new_none(scanner->heap);
    if (take(scanner, "true") || take(scanner, "false"))
        return value_new_bool(scanner->heap, first == 't');
    for (size_t i = 0; i < COUNT_OF(reals); i++)
        if (take(scanner, reals[i].word))
            return value_new_float(scanner->heap, reals[i].number);
    return scan_number(scanner);
}

static struct value scan_value(struct scanner *scanner, int depth)
{
    skip_spaces(scanner);
    struct value value = scan_bare(scanner, depth);
    if (!scanner->fault)
        skip_spaces(scanner);
    return value;
}

struct value value_parse_json(struct pickle *heap, const char *text, size_t length, const char *name, struct error *err)
{
    if (length > MAX_TEXT_BYTES) {
        error_set_file(err, PAST_LIMIT, name, "its JSON is past the limit of %d MiB", (int)(MAX_TEXT_BYTES / MiB));
        return (struct value){0};
    }
    struct scanner scanner = {.heap = heap, .at = text, .end = text + length};
    struct value value = scan_value(&scanner, 0);
    if (scanner.at != scanner.end)
        refuse(&scanner, "the end of the text is expected");
    buffer_free(&scanner.text);
    vec_free(&scanner.members);
    if (!scanner.fault)
        return value;
    size_t line = 1, column = 1;
    for (const char *at = text; at < scanner.at; at++) {
        line += *at == '\n';
        column = *at == '\n' ? 1 : column + 1;
    }
    error_set_file(err, EINVAL, name, "not valid JSON at line %zu, column %zu: %s", line, column, scanner.fault);
    return (struct value){0};
}

struct pickle *pickle_from_json(const char *text, size_t length, const char *name, struct error *err)
{
    struct pickle *heap = pickle_new();
    heap->root = value_parse_json(heap, text, length, name, err).ref;
    if (heap->root)
        return heap;
    pickle_free(heap);
    return NULL;
}

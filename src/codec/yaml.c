#include "codec/yaml.h"

#include <math.h>
#include <yaml.h>

#include "base/limits.h"
#include "base/map.h"
#include "base/text.h"

struct reader {
    yaml_parser_t parser;
    struct pickle *heap;
    const char *name;
    struct map anchors;
    struct arena arena;
};

/* Gives a scalar without quotes the type from which PyYAML would have written it. */
static struct value plain_scalar(struct pickle *heap, const char *text)
{
    const char *digits = text + (*text == '-');
    int64_t whole;
    char *end;
    if (!*text || text_is(text, "~") || strcasecmp(text, "null") == 0)
        return value_new_none(heap);
    if (strcasecmp(text, "true") == 0 || strcasecmp(text, "false") == 0)
        return value_new_bool(heap, strcasecmp(text, "true") == 0);
    if (text_to_count(digits, &whole))
        return value_new_int(heap, digits > text ? -whole : whole);
    if (text_is(digits, ".inf") || text_is(text, ".nan"))
        return value_new_float(heap, text_is(text, ".nan") ? NAN : digits > text ? -INFINITY : INFINITY);
    double real = strtod(text, &end);
    return !*end && !text[strspn(text, "0123456789+-.eE")] ? value_new_float(heap, real) : value_new_string(heap, text);
}

static int next_event(struct reader *reader, yaml_event_t *event, struct error *err)
{
    if (yaml_parser_parse(&reader->parser, event))
        return 0;
    return fail_file(err, EINVAL, reader->name, "is not YAML: line %zu: %s", reader->parser.problem_mark.line + 1,
                     reader->parser.problem ? reader->parser.problem : "out of memory");
}

static int read_node(struct reader *reader, int depth, struct value *node, struct error *err);

static int read_members(struct reader *reader, bool is_mapping, int depth, struct value *node, struct error *err)
{
    VEC(struct value) members = {0};
    struct value member;
    int rc;
    if (depth > MAX_NESTING)
        return fail_file(err, EINVAL, reader->name, "is nested more than %d deep", MAX_NESTING);
    while ((rc = read_node(reader, depth + 1, &member, err)) == 0 && member.ref)
        vec_push(&members, member);
    if (rc == 0)
        *node = (is_mapping ? value_new_dict : value_new_list)(reader->heap, members.at, members.count);
    vec_free(&members);
    return rc;
}

/* Leaves the node absent at the end of a container or of the text. */
static int read_node(struct reader *reader, int depth, struct value *node, struct error *err)
{
    yaml_event_t event;
    const yaml_char_t *anchor = NULL;
    int rc = 0;
    *node = (struct value){0};
    if (next_event(reader, &event, err) < 0)
        return -1;
    if (event.type == YAML_STREAM_START_EVENT || event.type == YAML_DOCUMENT_START_EVENT) {
        rc = read_node(reader, depth, node, err);
    } else if (event.type == YAML_SCALAR_EVENT) {
        const char *text = (const char *)event.data.scalar.value;
        anchor = event.data.scalar.anchor;
        *node =
            event.data.scalar.plain_implicit ? plain_scalar(reader->heap, text) : value_new_string(reader->heap, text);
    } else if (event.type == YAML_MAPPING_START_EVENT || event.type == YAML_SEQUENCE_START_EVENT) {
        bool is_mapping = event.type == YAML_MAPPING_START_EVENT;
        anchor = is_mapping ? event.data.mapping_start.anchor : event.data.sequence_start.anchor;
        rc = read_members(reader, is_mapping, depth, node, err);
    } else if (event.type == YAML_ALIAS_EVENT) {
        const struct value *known = map_get(&reader->anchors, (const char *)event.data.alias.anchor);
        if (known)
            *node = *known;
        else
            rc = fail_file(err, EINVAL, reader->name, "line %zu refers to nothing that ends before it",
                           event.start_mark.line + 1);
    }
    if (rc == 0 && anchor)
        map_put(&reader->anchors, arena_strdup(&reader->arena, (const char *)anchor),
                arena_copy(&reader->arena, node, sizeof *node));
    yaml_event_delete(&event);
    return rc;
}

struct value yaml_read(struct pickle *heap, const char *text, size_t length, const char *name, struct error *err)
{
    struct reader reader = {.heap = heap, .name = name};
    struct value root = {0};
    if (!yaml_parser_initialize(&reader.parser)) {
        error_set_file(err, ENOMEM, name, "there is not enough memory to read it");
        return root;
    }
    yaml_parser_set_input_string(&reader.parser, (const unsigned char *)text, length);
    if (read_node(&reader, 0, &root, err) == 0 && !root.ref)
        error_set_file(err, EINVAL, name, "is empty");
    yaml_parser_delete(&reader.parser);
    map_free(&reader.anchors);
    arena_free(&reader.arena);
    return root;
}

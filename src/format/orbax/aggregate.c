/* Up to release 0.5, a msgpack file holds the tree once more. A leaf there is the name of a zarr array, or the
 * "aggregated" value itself, as Flax's checkpoints have all of them. The file may be huge, so it is read in place. */
#include <inttypes.h>

#include "base/checked.h"
#include "codec/sniff.h"
#include "format/orbax/orbax.h"
#include "format/orbax/zarr.h"

enum { EXTENSION_ARRAY = 1, EXTENSION_SCALAR = 3, EXTENSION_TUPLE = 4 };
static const char PLACEHOLDER[] = "PLACEHOLDER://", CHUNKED[] = "__msgpack_chunked_array__";

enum kind { NIL, BOOL, UNSIGNED, SIGNED, FLOAT, STRING, BINARY, EXTENSION, LIST, MAP };

/* The first bytes from 0xc0 on: the kind, the width of the number that follows, and otherwise the number. */
static const struct {
    uint8_t kind, width, number;
} MARKS[] = {
    {NIL},
    {NIL},
    {BOOL, 0, 0},
    {BOOL, 0, 1},
    {BINARY, 1},
    {BINARY, 2},
    {BINARY, 4},
    {EXTENSION, 1},
    {EXTENSION, 2},
    {EXTENSION, 4},
    {FLOAT, 4},
    {FLOAT, 8},
    {UNSIGNED, 1},
    {UNSIGNED, 2},
    {UNSIGNED, 4},
    {UNSIGNED, 8},
    {SIGNED, 1},
    {SIGNED, 2},
    {SIGNED, 4},
    {SIGNED, 8},
    {EXTENSION, 0, 1},
    {EXTENSION, 0, 2},
    {EXTENSION, 0, 4},
    {EXTENSION, 0, 8},
    {EXTENSION, 0, 16},
    {STRING, 1},
    {STRING, 2},
    {STRING, 4},
    {LIST, 2},
    {LIST, 4},
    {MAP, 2},
    {MAP, 4},
};

struct token {
    enum kind kind;
    uint8_t width, extension;
    uint64_t number;    /* a value's bits, or a count of members or bytes */
    struct window data; /* of a string, a binary or an extension */
};

struct parser {
    struct pytree *pytree;
    bool has_whole_tree;
    struct window rest;
    struct error *err;
};

static int fail_malformed(const struct parser *parser)
{
    return fail_file(parser->err, EIO, parser->rest.file->name,
                     "is cut short or damaged near byte %" PRIu64 "; restore it from a copy", parser->rest.offset);
}

static int take_window(struct parser *parser, uint64_t length, struct window *window)
{
    if (!window_part(parser->rest, 0, length, window))
        return fail_malformed(parser);
    parser->rest.offset += length;
    parser->rest.length -= length;
    return 0;
}

static int take_bytes(struct parser *parser, void *bytes, size_t length)
{
    struct window window, rest = parser->rest;
    return take_window(parser, length, &window) < 0 ? -1 : window_read(rest, 0, bytes, length, parser->err);
}

static int take_token(struct parser *parser, struct token *token)
{
    uint8_t mark, digits[8];
    if (take_bytes(parser, &mark, 1) < 0)
        return -1;
    if (mark < 0x80 || mark >= 0xe0)
        *token = (struct token){.kind = SIGNED, .number = (uint64_t)load_le_signed(&mark, 1)};
    else if (mark < 0xc0)
        *token = (struct token){.kind = mark < 0x90   ? MAP
                                        : mark < 0xa0 ? LIST
                                                      : STRING,
                                .number = mark & (mark < 0xa0 ? 15 : 31)};
    else
        *token = (struct token){
            .kind = MARKS[mark - 0xc0].kind, .width = MARKS[mark - 0xc0].width, .number = MARKS[mark - 0xc0].number};
    if (take_bytes(parser, digits, token->width) < 0 ||
        (token->kind == EXTENSION && take_bytes(parser, &token->extension, 1) < 0))
        return -1;
    if (token->kind == SIGNED && token->width && digits[0] >= 0x80)
        token->number = UINT64_MAX;
    for (size_t i = 0; i < token->width; i++)
        token->number = token->number << 8 | digits[i];
    bool has_data = token->kind == STRING || token->kind == BINARY || token->kind == EXTENSION;
    return has_data ? take_window(parser, token->number, &token->data) : 0;
}

static int take_kind(struct parser *parser, enum kind kind, struct token *token)
{
    return take_token(parser, token) < 0 ? -1 : token->kind == kind ? 0 : fail_malformed(parser);
}

/* Takes a string or an integer. Gives NULL on failure. */
static const char *take_name(struct parser *parser, char text[MAX_KEY_BYTES + 1])
{
    struct token token;
    if (take_token(parser, &token) < 0)
        return NULL;
    if (token.kind == SIGNED || token.kind == UNSIGNED)
        return arena_format(&parser->pytree->saved->arena, "%" PRId64, (int64_t)token.number);
    if (token.kind != STRING || token.number > MAX_KEY_BYTES) {
        fail_malformed(parser);
        return NULL;
    }
    text[token.number] = '\0';
    return window_read(token.data, 0, text, token.number, parser->err) < 0 ? NULL : text;
}

/* An array is the list [shape, dtype, bytes]. */
static int read_array(struct parser parser, struct item *item)
{
    struct token triple, token;
    struct zarr zarr = {0};
    struct array array;
    char text[MAX_KEY_BYTES + 1];
    if (take_kind(&parser, LIST, &triple) < 0 || take_kind(&parser, LIST, &token) < 0)
        return -1;
    for (uint64_t ndim = token.number; (uint64_t)zarr.shape.ndim < ndim; zarr.shape.ndim++) {
        if (take_token(&parser, &token) < 0)
            return -1;
        if (ndim > MAX_AXES || (token.kind != SIGNED && token.kind != UNSIGNED))
            return fail_malformed(&parser);
        zarr.shape.dim[zarr.shape.ndim] = (int64_t)token.number;
    }
    const char *dtype = take_name(&parser, text);
    if (!dtype || take_kind(&parser, BINARY, &token) < 0)
        return -1;
    if (!zarr_set_dtype(&zarr, dtype))
        return fail_file(parser.err, EINVAL, token.data.file->name, "has the dtype '%.80s', which ckptfs cannot read",
                         dtype);
    if (!shape_is_sane(&zarr.shape) || !array_fill(&array, zarr.dtype, &zarr.shape, token.data))
        return fail_malformed(&parser);
    item->tensor = saved_tensor_of(parser.pytree->saved, &array, 0);
    item->not_dense = *zarr.odd_dtype ? arena_strdup(&parser.pytree->saved->arena, zarr.odd_dtype) : NULL;
    return 0;
}

static int read_text(struct parser *parser, const struct token *token, struct item *item)
{
    struct buffer text = {0};
    if (token->number > MAX_TEXT_BYTES)
        return fail_malformed(parser);
    int rc = window_read(token->data, 0, buffer_extend(&text, token->number), token->number, parser->err);
    const char *name = token->kind == STRING ? text_after(buffer_text(&text), PLACEHOLDER) : NULL;
    if (rc == 0 && !name)
        item->value = value_new_bytes(parser->pytree->saved->values, token->kind == STRING ? VALUE_STRING : VALUE_BYTES,
                                      buffer_text(&text), text.length);
    else if (rc == 0 && parser->has_whole_tree)
        rc = pytree_read_array(parser->pytree, name, item, parser->err);
    buffer_free(&text);
    return rc;
}

static struct value value_of(struct pickle *heap, const struct token *token)
{
    union {
        uint64_t bits;
        float single;
        double real;
    } number = {.bits = token->number};
    if (token->kind == FLOAT || (token->kind == UNSIGNED && token->number > INT64_MAX))
        return value_new_float(heap, token->kind != FLOAT ? (double)token->number
                                     : token->width == 4  ? number.single
                                                          : number.real);
    return token->kind == BOOL ? value_new_bool(heap, token->number) : value_new_int(heap, (int64_t)token->number);
}

/* msgpack limits a value to 2 GiB, so a larger array is a dict with its shape and its flat chunks. */
static int join_chunks(struct parser *parser, struct item *item)
{
    struct saved *saved = parser->pytree->saved;
    const struct item *chunks = saved_find(saved, item, "chunks");
    struct shape shape = {0};
    item_each (length, saved_find(saved, item, "shape"))
        if (shape.ndim == MAX_AXES || !value_int(length->value, &shape.dim[shape.ndim++]))
            return fail_malformed(parser);
    if (!shape_is_sane(&shape) || !item_first(chunks) || !chunks->first->tensor)
        return fail_malformed(parser);
    struct tensor *tensor = saved_new_tensor(saved, chunks->first->tensor->dtype, &shape);
    struct box box = box_whole(&shape);
    int64_t done = 0;
    item_each (chunk, chunks) {
        const struct tensor *flat = chunk->tensor;
        if (!flat || flat->dtype != tensor->dtype || flat->pieces.count != 1 || flat->pieces.at->source.strides ||
            shape_count(&flat->shape) > shape_count(&shape) - done)
            return fail_malformed(parser);
        struct piece *piece = tensor_add_piece(tensor, &saved->arena, &box, flat->pieces.at->source, 0);
        piece->flat_start = done;
        piece->flat_count = shape_count(&flat->shape);
        done += piece->flat_count;
    }
    item->tensor = tensor;
    item->not_dense = chunks->first->not_dense;
    item->first = item->last = NULL;
    return 0;
}

static int read_value(struct parser *parser, struct item *item, int depth);

static int read_members(struct parser *parser, const struct token *token, struct item *item, int depth)
{
    struct saved *saved = parser->pytree->saved;
    const char *file = parser->rest.file->name;
    char text[MAX_KEY_BYTES + 1];
    if (depth >= MAX_NESTING)
        return fail_file(parser->err, PAST_LIMIT, file, "the tree is nested past the limit of %d levels", MAX_NESTING);
    for (uint64_t i = 0; i < token->number; i++) {
        const char *name = token->kind == MAP ? take_name(parser, text) : arena_format(&saved->arena, "%" PRIu64, i);
        if (!name || saved_check_size(saved, 1, file, parser->err) < 0 ||
            read_value(parser, saved_child(saved, item, name), depth + 1) < 0)
            return -1;
    }
    return saved_find(saved, item, CHUNKED) ? join_chunks(parser, item) : 0;
}

static int read_value(struct parser *parser, struct item *item, int depth)
{
    struct token token;
    struct parser inner = *parser;
    if (take_token(parser, &token) < 0)
        return -1;
    if (token.kind == LIST || token.kind == MAP)
        return read_members(parser, &token, item, depth);
    if (depth == 0)
        return fail_malformed(parser);
    if (token.kind == STRING || token.kind == BINARY)
        return read_text(parser, &token, item);
    if (token.kind != EXTENSION) {
        item->value = token.kind == NIL ? item->value : value_of(parser->pytree->saved->values, &token);
        return 0;
    }
    inner.rest = token.data;
    if (token.extension == EXTENSION_ARRAY || token.extension == EXTENSION_SCALAR)
        return read_array(inner, item);
    if (token.extension == EXTENSION_TUPLE)
        return take_kind(&inner, LIST, &token) < 0 ? -1 : read_members(&inner, &token, item, depth);
    item->value = value_new_opaque(parser->pytree->saved->values, "a msgpack extension");
    return 0;
}

int pytree_read_aggregate(struct pytree *pytree, bool has_whole_tree, struct error *err)
{
    struct file *file = fileset_add(pytree->saved->files, pytree->folder, ORBAX_AGGREGATE);
    struct parser parser = {.pytree = pytree, .has_whole_tree = has_whole_tree, .rest = window_whole(file), .err = err};
    if (file_check(file, err) < 0)
        return -1;
    if (read_value(&parser, pytree->root, 0) == 0 && (!parser.rest.length || fail_malformed(&parser) == 0))
        return 0;
    return err->code == EIO ? sniff_explain(window_whole(file), err) : -1;
}

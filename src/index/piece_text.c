#include "index/piece_text.h"

/* The numbers that follow a piece's file, rank, start and size. */
enum {
    OFFSET,
    LENGTH,
    KIND,
    FLAT_START,
    FLAT_COUNT,
    COPY,
    SKIP,
    PACKING,
    MOST,
    FIXES,
    INNER_OFFSET,
    INNER_LENGTH,
    STRIDES,
    LONGEST = 2 + 3 * MAX_AXES + STRIDES
};

/* Each number is followed by a comma, and so is each list. */
static char *put_numbers(char *at, const int64_t *numbers, int count)
{
    for (int i = 0; i < count; i++) {
        at = put_int(at, numbers[i]);
        *at++ = ',';
    }
    return at;
}

static char *close_list(char *at)
{
    at -= at[-1] == ',';
    *at++ = ']';
    *at++ = ',';
    return at;
}

static char *put_list(char *at, const int64_t *numbers, int count)
{
    *at++ = '[';
    return close_list(put_numbers(at, numbers, count));
}

static char *put_piece(char *at, const struct piece *piece, int ndim)
{
    const struct source *source = &piece->source;
    const struct file *file = piece_file(piece);
    int64_t place[3] = {0, 0, source->kind};
    memcpy(place, file ? (const void *)(uint64_t[]){source->window.offset, source->window.length} : source->constant,
           2 * sizeof *place);
    *at++ = '[';
    at = put_numbers(at, (int64_t[]){file ? (int64_t)file->number : -1, piece->rank}, 2);
    at = put_list(at, piece->start, ndim);
    at = put_list(at, piece->size, ndim);
    at = put_numbers(at, place, 3);
    if (piece->flat_count >= 0 || piece->copy ||
        (file && (source->skip || source->packing || source->fixes || source->strides))) {
        at = put_numbers(at, (int64_t[]){piece->flat_start, piece->flat_count, piece->copy}, 3);
        if (file)
            at = put_numbers(at,
                             (int64_t[]){(int64_t)source->skip, source->packing, (int64_t)source->most, source->fixes,
                                         source->inner.offset, source->inner.length},
                             6);
        if (file && source->strides)
            at = put_list(at, source->strides, ndim);
    }
    return close_list(at);
}

void pieces_write(struct buffer *out, const struct tensor *tensor)
{
    enum { PUNCTUATION = 16, MOST_PIECE_BYTES = LONGEST * (MOST_INT_BYTES + 1) + PUNCTUATION };
    buffer_char(out, '[');
    vec_each (piece, &tensor->pieces) {
        char *end = put_piece(buffer_extend(out, MOST_PIECE_BYTES), piece, tensor->shape.ndim);
        out->length = (size_t)(end - out->data);
    }
    out->length -= tensor->pieces.count > 0;
    buffer_char(out, ']');
}

/* Reads the numbers of the next piece, nested or not, and returns how many there are. */
static size_t read_numbers(const char **text, int64_t *numbers, size_t most)
{
    size_t count = 0;
    const char *at = *text + 1; /* past the bracket or comma before it */
    for (int depth = 0; *at && (depth > 0 || count == 0);) {
        if (*at != '-' && (*at < '0' || *at > '9')) {
            depth += (*at == '[') - (*at == ']');
            at++;
            continue;
        }
        bool negative = *at == '-';
        uint64_t number = 0;
        for (at += negative; *at >= '0' && *at <= '9'; at++)
            number = number * 10 + (uint64_t)(*at - '0');
        if (count < most)
            numbers[count++] = (int64_t)(negative ? 0 - number : number);
    }
    *text = at;
    return count;
}

void pieces_read(const char *text, struct tensor *tensor, size_t expected, const struct fileset *files,
                 struct arena *arena)
{
    int ndim = tensor->shape.ndim;
    tensor->pieces.at = xrealloc(NULL, tensor->pieces.capacity = expected, sizeof(struct piece));
    int64_t numbers[LONGEST] = {0}, *rest = numbers + 2 + 2 * (size_t)ndim;
    struct box box = {.ndim = ndim};
    while (text[0] != ']' && text[1] != ']') {
        memset(rest, 0, STRIDES * sizeof *rest); /* A piece leaves out those that it has no use for. */
        ptrdiff_t fields = numbers + read_numbers(&text, numbers, LONGEST) - rest;
        struct source source = {
            .kind = (uint8_t)rest[KIND], .packing = (uint8_t)rest[PACKING], .fixes = (uint8_t)rest[FIXES]};
        if (numbers[0] < 0 || (size_t)numbers[0] >= files->files.count) {
            memcpy(source.constant, rest, sizeof source.constant);
        } else {
            source.window =
                (struct window){files->files.at[numbers[0]], (uint64_t)rest[OFFSET], (uint64_t)rest[LENGTH]};
            source.skip = (uint64_t)rest[SKIP];
            source.most = (uint64_t)rest[MOST];
            source.inner = (struct inner_range){(uint32_t)rest[INNER_OFFSET], (uint32_t)rest[INNER_LENGTH]};
            source.strides = fields > STRIDES ? arena_copy(arena, rest + STRIDES, (size_t)ndim * sizeof *rest) : NULL;
        }
        for (int axis = 0; axis < ndim; axis++) {
            box.start[axis] = numbers[2 + axis];
            box.size[axis] = numbers[2 + ndim + axis];
        }
        struct piece *piece = tensor_add_piece(tensor, arena, &box, source, (int)numbers[1]);
        piece->flat_start = rest[FLAT_START];
        piece->flat_count = fields > FLAT_COUNT ? rest[FLAT_COUNT] : -1;
        piece->copy = (uint32_t)rest[COPY];
    }
}

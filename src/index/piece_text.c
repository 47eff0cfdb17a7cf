#include "index/piece_text.h"

static void write_numbers(struct buffer *out, const int64_t *numbers, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        buffer_char(out, ',');
        buffer_int(out, numbers[i]);
    }
}

static void write_list(struct buffer *out, const int64_t *numbers, int count)
{
    buffer_char(out, ',');
    buffer_ints(out, numbers, count);
}

static void write_piece(struct buffer *out, const struct piece *piece, int ndim)
{
    const struct source *source = &piece->source;
    const struct file *file = piece_file(piece);
    int64_t place[3] = {0, 0, source->kind};
    memcpy(place, file ? (const void *)(uint64_t[]){source->window.offset, source->window.length} : source->constant,
           2 * sizeof *place);
    buffer_char(out, '[');
    buffer_int(out, file ? (int64_t)file->number : -1);
    write_numbers(out, (int64_t[]){piece->rank}, 1);
    write_list(out, piece->start, ndim);
    write_list(out, piece->size, ndim);
    write_numbers(out, place, 3);
    if (piece->flat_count >= 0 || piece->copy ||
        (file && (source->skip || source->packing || source->fixes || source->strides))) {
        write_numbers(out, (int64_t[]){piece->flat_start, piece->flat_count, piece->copy}, 3);
        if (file)
            write_numbers(out,
                          (int64_t[]){(int64_t)source->skip, source->packing, (int64_t)source->most, source->fixes,
                                      source->inner.offset, source->inner.length},
                          6);
        if (file && source->strides)
            write_list(out, source->strides, ndim);
    }
    buffer_char(out, ']');
}

void pieces_write(struct buffer *out, const struct tensor *tensor)
{
    buffer_char(out, '[');
    vec_each (piece, &tensor->pieces) {
        if (piece != tensor->pieces.at)
            buffer_char(out, ',');
        write_piece(out, piece, tensor->shape.ndim);
    }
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
    int ndim = tensor->shape.ndim;
    tensor->pieces.at = xrealloc(NULL, tensor->pieces.capacity = expected, sizeof(struct piece));
    while (text[0] != ']' && text[1] != ']') {
        int64_t numbers[LONGEST] = {0}, *rest = numbers + 2 + 2 * (size_t)ndim;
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
        struct box box = box_of(numbers + 2, numbers + 2 + ndim, ndim);
        struct piece *piece = tensor_add_piece(tensor, arena, &box, source, (int)numbers[1]);
        piece->flat_start = rest[FLAT_START];
        piece->flat_count = fields > FLAT_COUNT ? rest[FLAT_COUNT] : -1;
        piece->copy = (uint32_t)rest[COPY];
    }
}

/* A tar is a series of 512-byte headers, each followed by its data padded to that size, and then a block of zeros. A
 * pax header ('x') is data of the form "<length> <key>=<value>\n" about the next header, and carries a size of 8 GiB
 * or more; GNU tar writes such a size in binary instead.
 *
 * libarchive could give these offsets, but it would load libxml2, ICU and nettle at the start of every command. */
#include "codec/tar.h"

#include <inttypes.h>

#include "base/checked.h"
#include "base/text.h"

enum { BLOCK = 512, MOST_HEADERS = 4096, LONGEST_PAX = 16384 };
enum { NAME_BYTES = 100, SIZE_AT = 124, SIZE_BYTES = 12, SUM_AT = 148, SUM_BYTES = 8, TYPE_AT = 156, MAGIC_AT = 257 };

/* Returns -1 unless the field is octal digits between spaces and NULs, or is binary and fits. */
static int64_t read_number(const uint8_t *field, size_t length)
{
    int64_t number = 0;
    size_t i = 0;
    if (field[0] == 0x80) {
        while (++i < length)
            if (!checked_mul(number, 256, &number) || !checked_add(number, field[i], &number))
                return -1;
        return number;
    }
    while (i < length && field[i] == ' ')
        i++;
    for (; i < length && field[i] >= '0' && field[i] <= '7'; i++)
        number = 8 * number + (field[i] - '0');
    return i == length || field[i] == ' ' || field[i] == '\0' ? number : -1;
}

static bool is_header(const uint8_t block[BLOCK])
{
    int64_t sum = 0;
    for (size_t i = 0; i < BLOCK; i++)
        sum += i >= SUM_AT && i < SUM_AT + SUM_BYTES ? ' ' : block[i];
    return memcmp(block + MAGIC_AT, "ustar", 5) == 0 && sum == read_number(block + SUM_AT, SUM_BYTES);
}

bool tar_is(struct window window)
{
    uint8_t block[BLOCK];
    struct error ignored;
    return window.length >= BLOCK && window_read(window, 0, block, BLOCK, &ignored) == 0 && is_header(block);
}

struct pax {
    int64_t size; /* -1 if it gives none */
    bool is_sparse;
};

static int read_pax(struct window data, struct pax *pax, struct error *err)
{
    char text[LONGEST_PAX + 1] = "";
    if (data.length > LONGEST_PAX)
        return fail_file(err, EINVAL, data.file->name,
                         "is a tar with a header that is too long to read; unpack it first");
    if (window_read(data, 0, text, data.length, err) < 0)
        return -1;
    for (char *record = text, *key; record < text + data.length;) {
        unsigned long length = strtoul(record, &key, 10);
        if (length == 0 || length > (size_t)(text + data.length - record))
            break;
        record += length;
        record[-1] = '\0';
        pax->is_sparse |= text_after(key, " GNU.sparse.") != NULL;
        if (text_after(key, " size="))
            text_to_count(text_after(key, " size="), &pax->size);
    }
    return 0;
}

static int refuse_damage(struct window window, uint64_t at, struct error *err)
{
    return fail_file(err, EIO, window.file->name,
                     "is a tar that is cut short or damaged at byte %" PRIu64 "; restore it from a copy",
                     window.offset + at);
}

int tar_open(struct tar *tar, struct window window, struct error *err)
{
    static const uint8_t zeros[BLOCK];
    struct pax pax = {.size = -1};
    *tar = (struct tar){0};
    for (uint64_t at = 0, count = 0; count < MOST_HEADERS; count++) {
        uint8_t block[BLOCK];
        struct window data;
        if (!range_fits(at, BLOCK, window.length))
            return refuse_damage(window, at, err);
        if (window_read(window, at, block, BLOCK, err) < 0)
            return -1;
        if (memcmp(block, zeros, BLOCK) == 0)
            return 0;
        char type = (char)block[TYPE_AT];
        bool is_file = type == '0' || type == '\0' || type == '7';
        int64_t size = is_file && pax.size >= 0 ? pax.size : read_number(block + SIZE_AT, SIZE_BYTES);
        if (!is_header(block) || size < 0 || !window_part(window, at + BLOCK, (uint64_t)size, &data))
            return refuse_damage(window, at, err);
        if (type == 'S' || pax.is_sparse)
            return fail_file(err, EINVAL, window.file->name, "is a tar of sparse files; unpack it first");
        pax = (struct pax){.size = -1};
        if (type == 'x' && read_pax(data, &pax, err) < 0)
            return -1;
        if (is_file) {
            const char *path = arena_strndup(&tar->arena, (char *)block, strnlen((char *)block, NAME_BYTES));
            vec_push(&tar->members, (struct tar_member){.name = text_last(path, '/'), .window = data});
        }
        at += BLOCK + (uint64_t)divide_up(size, BLOCK) * BLOCK;
    }
    tar->has_more = true;
    return 0;
}

bool tar_is_complete(struct window window)
{
    struct tar tar;
    struct error ignored;
    bool complete = tar_open(&tar, window, &ignored) == 0;
    tar_close(&tar);
    return complete;
}

void tar_close(struct tar *tar)
{
    vec_free(&tar->members);
    arena_free(&tar->arena);
}

const struct tar_member *tar_find(const struct tar *tar, const char *name)
{
    for (size_t i = tar->members.count; i-- > 0;)
        if (text_is(tar->members.at[i].name, name))
            return &tar->members.at[i];
    return NULL;
}

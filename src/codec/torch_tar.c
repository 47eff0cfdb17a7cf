/* Until release 0.1.10, torch.save wrote a tar of these members. Each word below is a pickle of its own, but for the
 * numbers in angle brackets, which are little-endian.
 *
 *   storages   count, then for each: (key, device, class) <count: 8> <data>; then [(key, root's key, offset, count)]
 *   tensors    count, then for each: (key, storage's key, class) <ndim: 4> <unused: 4> <sizes> <strides> <offset: 8>
 *   pickle     the object, in which a tensor or a storage is a persistent id: its key as text */
#include "codec/torch_tar.h"

#include <inttypes.h>

#include "base/checked.h"
#include "base/text.h"
#include "codec/sniff.h"

struct reader {
    struct torchsave *save;
    struct window rest;
    struct pickle *pickle; /* the last that was taken */
    struct error *err;
};

static int refuse(const struct reader *reader)
{
    return fail_file(reader->err, EINVAL, reader->rest.file->name,
                     "is a tar with the members of torch's oldest format, but not their contents (at byte %" PRIu64 ")",
                     reader->rest.offset);
}

static bool skip(struct reader *reader, uint64_t length)
{
    return length <= reader->rest.length &&
           window_part(reader->rest, length, reader->rest.length - length, &reader->rest);
}

static int take_bytes(struct reader *reader, void *bytes, size_t length)
{
    struct window from = reader->rest;
    return skip(reader, length) ? window_read(from, 0, bytes, length, reader->err) : refuse(reader);
}

static int take_pickle(struct reader *reader)
{
    pickle_free(reader->pickle);
    reader->pickle = pickle_parse(reader->rest, reader->err);
    return reader->pickle && skip(reader, pickle_length(reader->pickle)) ? 0 : -1;
}

static struct value field(const struct reader *reader, size_t index)
{
    return value_at(pickle_root(reader->pickle), index);
}

/* Returns NULL unless the key is an integer. */
static const char *key_text(struct reader *reader, struct value key)
{
    int64_t number;
    return value_int(key, &number) ? arena_format(&reader->save->arena, "%" PRId64, number) : NULL;
}

static int put(struct reader *reader, struct value key, const struct array *array)
{
    const char *text = key_text(reader, key);
    if (!text)
        return refuse(reader);
    if (reader->save->tar_tensors.count >= 2 * MAX_ITEMS)
        return fail_file(reader->err, PAST_LIMIT, reader->rest.file->name,
                         "the checkpoint is past the limit of %zu keys", MAX_ITEMS);
    map_put(&reader->save->tar_tensors, text, arena_copy(&reader->save->arena, array, sizeof *array));
    return 0;
}

static const struct array *get(struct reader *reader, struct value key)
{
    const char *text = key_text(reader, key);
    return text ? map_get(&reader->save->tar_tensors, text) : NULL;
}

static int put_storage(struct reader *reader, struct value key, enum dtype dtype, struct window from, int64_t offset,
                       int64_t count)
{
    struct shape shape = {.ndim = 1, .dim = {count}};
    struct window window;
    struct array array;
    uint64_t start;
    if (!dtype || !shape_is_sane(&shape) || !checked_mul(offset, dtype_size(dtype), &start) ||
        !window_part(from, start, (uint64_t)count * dtype_size(dtype), &window) ||
        !array_fill(&array, dtype, &shape, window))
        return refuse(reader);
    return put(reader, key, &array);
}

static int read_storage(struct reader *reader)
{
    int64_t count;
    if (take_pickle(reader) < 0 || take_bytes(reader, &count, sizeof count) < 0)
        return -1;
    const char *class = value_global(field(reader, 2));
    enum dtype dtype = dtype_from_storage(class ? text_last(class, '.') : NULL);
    if (put_storage(reader, field(reader, 0), dtype, reader->rest, 0, count) < 0)
        return -1;
    skip(reader, (uint64_t)count * dtype_size(dtype));
    return 0;
}

static int read_views(struct reader *reader)
{
    if (take_pickle(reader) < 0)
        return -1;
    for (size_t i = 0; i < value_length(pickle_root(reader->pickle)); i++) {
        struct value view = field(reader, i);
        const struct array *root = get(reader, value_at(view, 1));
        if (!root)
            return refuse(reader);
        if (put_storage(reader, value_at(view, 0), root->dtype, root->storage.window,
                        value_int_or(value_at(view, 2), -1), value_int_or(value_at(view, 3), -1)) < 0)
            return -1;
    }
    return 0;
}

static int read_tensor(struct reader *reader)
{
    int32_t head[2];
    int64_t offset;
    if (take_pickle(reader) < 0 || take_bytes(reader, head, sizeof head) < 0)
        return -1;
    if (head[0] > MAX_AXES)
        return fail_file(reader->err, PAST_LIMIT, reader->rest.file->name, "a tensor is past the limit of %d axes",
                         MAX_AXES);
    const struct array *storage = get(reader, field(reader, 1));
    if (!storage || head[0] < 0)
        return refuse(reader);
    /* Torch had no scalars then: a tensor without axes was empty. */
    struct array array = {
        .dtype = storage->dtype, .shape = {.ndim = head[0] ? head[0] : 1}, .storage = storage->storage};
    size_t bytes = (size_t)head[0] * sizeof(int64_t);
    if (take_bytes(reader, array.shape.dim, bytes) < 0 || take_bytes(reader, array.strides, bytes) < 0 ||
        take_bytes(reader, &offset, sizeof offset) < 0)
        return -1;
    if (!checked_mul(offset, dtype_size(array.dtype), &array.skip))
        return refuse(reader);
    return put(reader, field(reader, 0), &array);
}

static int read_table(struct reader *reader, const struct tar_member *member, int (*read_row)(struct reader *))
{
    int64_t count;
    reader->rest = member->window;
    if (take_pickle(reader) < 0)
        return -1;
    if (!value_int(pickle_root(reader->pickle), &count))
        return refuse(reader);
    for (int64_t i = 0; i < count; i++)
        if (read_row(reader) < 0)
            return -1;
    return 0;
}

bool torch_tar_is_oldest(const struct tar *tar)
{
    return tar_find(tar, "storages") && tar_find(tar, "tensors") && tar_find(tar, "pickle");
}

int torch_tar_read_oldest(struct torchsave *save, const struct tar *tar, struct error *err)
{
    struct reader reader = {.save = save, .err = err};
    if (read_table(&reader, tar_find(tar, "storages"), read_storage) == 0 && read_views(&reader) == 0 &&
        read_table(&reader, tar_find(tar, "tensors"), read_tensor) == 0)
        save->pickle = pickle_parse(tar_find(tar, "pickle")->window, err);
    pickle_free(reader.pickle);
    return save->pickle ? 0 : -1;
}

int torch_tar_find_checkpoint(const struct tar *tar, const char *name, struct window *member, struct error *err)
{
    size_t found = 0, others = tar->has_more;
    vec_each (each, &tar->members) {
        enum content content = sniff_content(each->window);
        if (content == CONTENT_ZIP || content == CONTENT_LEGACY_TORCH) {
            *member = each->window;
            found++;
        }
        others += content == CONTENT_SAFETENSORS || content == CONTENT_TAR || text_has_suffix(each->name, ".distcp");
    }
    if (found != 1 || others)
        return fail_file(err, EINVAL, name,
                         "is a tar, and is read only if its tensors are in one torch.save; unpack it first");
    return 0;
}

bool torch_tar_needs_unpacking(struct window window)
{
    struct tar tar;
    struct window member;
    struct error ignored;
    bool needs = tar_open(&tar, window, &ignored) == 0 && !torch_tar_is_oldest(&tar) &&
                 torch_tar_find_checkpoint(&tar, window.file->name, &member, &ignored) < 0;
    tar_close(&tar);
    return needs;
}

#include "codec/safetensors.h"

#include <inttypes.h>

#include "base/checked.h"
#include "base/text.h"
#include "codec/pickle_build.h"
#include "codec/pickle_json.h"
#include "codec/sniff.h"

enum { LENGTH_SIZE = 8, ALIGNMENT = 64 };

static const struct {
    const char *dtype;
    int64_t bits;
} PACKED[] = {{"F4", 4}, {"F6_E2M3", 6}, {"F6_E3M2", 6}};

static bool read_range(struct value entry, int64_t range[2])
{
    return value_ints(value_get(entry, "data_offsets"), range, 2) == 2 && range[0] >= 0 && range[0] <= range[1] &&
           range[1] <= MAX_TENSOR_BYTES;
}

static struct value entry_of(const struct safetensors *image, const char *name)
{
    const struct value *entry = map_get(&image->entries, name);
    return entry ? *entry : (struct value){0};
}

bool safetensors_has(const struct safetensors *image, const char *name)
{
    return map_get(&image->entries, name);
}

/* As in the safetensors library, the last of two entries with one name counts. */
static int list_entries(struct safetensors *image, const char *file, struct error *err)
{
    if (value_length(image->header) > MAX_ITEMS + 1)
        return fail_file(err, PAST_LIMIT, file, "the checkpoint is past the limit of %zu keys", MAX_ITEMS);
    for (size_t i = 0; i < value_length(image->header); i++) {
        const char *name = value_string(value_key(image->header, i));
        struct value entry = value_at(image->header, i);
        if (!name)
            return fail_file(err, EINVAL, file, "the name of a tensor holds a NUL, which no path can");
        if (text_is(name, "__metadata__")) {
            image->metadata = entry;
            continue;
        }
        if (!safetensors_has(image, name))
            vec_push(&image->names, name);
        map_put(&image->entries, name, arena_copy(&image->arena, &entry, sizeof entry));
    }
    return 0;
}

static int read_header(struct safetensors *image, struct window window, uint64_t *length, struct error *err)
{
    const char *name = window.file->name;
    if (sniff_content(window) != CONTENT_SAFETENSORS)
        return fail_file(err, EINVAL, name, "is not a safetensors file");
    if (window_read(window, 0, length, LENGTH_SIZE, err) < 0)
        return -1;
    if (*length > MAX_TEXT_BYTES)
        return fail_file(err, PAST_LIMIT, name, "its header is past the limit of %" PRIu64 " MiB",
                         MAX_TEXT_BYTES / MiB);
    if (*length > window.length - LENGTH_SIZE)
        return fail_file(err, EIO, name, "is cut short inside its header; restore it from a copy");
    char *text = xmalloc(*length);
    if (window_read(window, LENGTH_SIZE, text, *length, err) == 0)
        image->header = value_parse_json(image->heap, text, *length, name, err);
    free(text);
    if (image->header.ref && !value_is_dict(image->header))
        return fail_file(err, EINVAL, name, "is not a safetensors file");
    return image->header.ref ? list_entries(image, name, err) : -1;
}

int safetensors_open(struct safetensors *image, struct window window, struct error *err)
{
    uint64_t length;
    *image = (struct safetensors){.heap = pickle_new()};
    if (read_header(image, window, &length, err) < 0)
        return sniff_explain(window, err);
    int64_t end = 0, total = 0;
    vec_each (name, &image->names) {
        int64_t range[2];
        if (!read_range(entry_of(image, *name), range) || !checked_add(total, range[1] - range[0], &total))
            return fail_file(err, EINVAL, window.file->name, "the data_offsets of %s are impossible", *name);
        end = max_i64(end, range[1]);
    }
    if (total != end) /* the format forbids gaps and overlaps, so an offset has been damaged */
        return fail_file(err, EINVAL, window.file->name, "its header is damaged: the tensors overlap or leave gaps");
    image->complete = window_part(window, LENGTH_SIZE + length, (uint64_t)end, &image->data);
    return 0;
}

void safetensors_close(struct safetensors *image)
{
    pickle_free(image->heap);
    vec_free(&image->names);
    map_free(&image->entries);
    arena_free(&image->arena);
    *image = (struct safetensors){0};
}

int safetensors_array(const struct safetensors *image, const char *name, struct array *array, struct error *err)
{
    const char *file = image->data.file->name;
    struct value entry = entry_of(image, name);
    const char *type = value_string(value_get(entry, "dtype"));
    int64_t range[2];
    struct shape shape;
    struct window window;
    if (!read_range(entry, range))
        return fail_file(err, EIO, file, "lacks the tensor %s", name);
    if (value_length(value_get(entry, "shape")) > MAX_AXES)
        return fail_file(err, PAST_LIMIT, file, "%s is past the limit of %d axes", name, MAX_AXES);
    shape.ndim = value_ints(value_get(entry, "shape"), shape.dim, MAX_AXES);
    enum dtype dtype = dtype_from_safetensors(type);
    if (dtype == DT_FLOAT4_PAIR && shape.ndim > 0 && shape.dim[shape.ndim - 1] % 2)
        return fail_file(err, EINVAL, file, "the rows of %s do not fill whole bytes", name);
    if (dtype == DT_FLOAT4_PAIR && shape.ndim > 0) /* the header counts values; torch counts the bytes that hold two */
        shape.dim[shape.ndim - 1] /= 2;
    if (!dtype)
        return fail_file(err, EINVAL, file, "%s has the unknown dtype %s", name, type ? type : "(none)");
    window_part(image->data, (uint64_t)range[0], (uint64_t)(range[1] - range[0]), &window);
    if (!array_fill(array, dtype, &shape, window))
        return fail_file(err, EINVAL, file, "the shape of %s does not match its %" PRIu64 " bytes", name,
                         window.length);
    return 0;
}

const char *safetensors_packed(const struct safetensors *image, const char *name, struct array *array)
{
    struct value entry = entry_of(image, name);
    const char *type = value_string(value_get(entry, "dtype"));
    struct shape shape;
    struct window window;
    int64_t range[2];
    for (size_t i = 0; i < COUNT_OF(PACKED); i++) {
        if (!text_is(type, PACKED[i].dtype) || !read_range(entry, range))
            continue;
        struct shape bytes = {.ndim = 1, .dim = {range[1] - range[0]}};
        shape.ndim = value_ints(value_get(entry, "shape"), shape.dim, MAX_AXES);
        window_part(image->data, (uint64_t)range[0], (uint64_t)bytes.dim[0], &window);
        if (shape_is_sane(&shape) && shape_count(&shape) * PACKED[i].bits == 8 * bytes.dim[0] &&
            array_fill(array, DT_UINT8, &bytes, window))
            return type;
    }
    return NULL;
}

bool safetensors_holds(enum dtype dtype, int ndim)
{
    return DTYPES[dtype].safetensors && (dtype != DT_FLOAT4_PAIR || ndim > 0);
}

void safetensors_write_tensor(struct safetensors_writer *writer, const char *name, enum dtype dtype,
                              const struct shape *shape)
{
    uint64_t start = writer->position;
    struct shape listed = *shape;
    if (dtype == DT_FLOAT4_PAIR)
        listed.dim[listed.ndim - 1] *= 2;
    writer->position += (uint64_t)shape_count(shape) * dtype_size(dtype);
    buffer_char(&writer->entries, ',');
    json_write_string(&writer->entries, name);
    buffer_printf(&writer->entries, ":{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}",
                  DTYPES[dtype].safetensors, shape_text(&listed).text, start, writer->position);
}

void safetensors_write_header(struct safetensors_writer *writer, const json_t *metadata, struct buffer *out)
{
    size_t start = out->length;
    json_t *all = json_pack("{s:s}", "format", "pt");
    json_object_update(all, (json_t *)metadata);
    buffer_fill(out, 0, LENGTH_SIZE);
    buffer_puts(out, "{\"__metadata__\":");
    json_write(out, all);
    json_decref(all);
    buffer_add(out, writer->entries.data, writer->entries.length);
    buffer_char(out, '}');
    buffer_fill(out, ' ', (start - out->length) % ALIGNMENT);
    uint64_t length = out->length - start - LENGTH_SIZE;
    memcpy(out->data + start, &length, LENGTH_SIZE);
    buffer_free(&writer->entries);
}

#include "codec/safetensors.h"

#include <inttypes.h>

#include "base/checked.h"
#include "base/text.h"
#include "codec/sniff.h"

enum { LENGTH_SIZE = 8, ALIGNMENT = 64 };

static bool read_range(const json_t *entry, int64_t range[2])
{
    return json_to_counts(json_object_get(entry, "data_offsets"), range, 2) == 2 && range[0] <= range[1] &&
           range[1] <= MAX_TENSOR_BYTES;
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
        image->header = json_parse(text, *length, name, err);
    free(text);
    return image->header ? 0 : -1;
}

int safetensors_open(struct safetensors *image, struct window window, struct error *err)
{
    uint64_t length;
    *image = (struct safetensors){0};
    if (read_header(image, window, &length, err) < 0)
        return sniff_explain(window, err);
    image->metadata = json_incref(json_object_get(image->header, "__metadata__"));
    json_object_del(image->header, "__metadata__");

    const char *name;
    const json_t *entry;
    int64_t end = 0, total = 0;
    json_object_foreach (image->header, name, entry) {
        int64_t range[2];
        if (!read_range(entry, range) || !checked_add(total, range[1] - range[0], &total))
            return fail_file(err, EINVAL, window.file->name, "the data_offsets of %s are impossible", name);
        end = max_i64(end, range[1]);
    }
    if (total != end) /* the format forbids gaps and overlaps, so an offset has been damaged */
        return fail_file(err, EINVAL, window.file->name, "its header is damaged: the tensors overlap or leave gaps");
    image->complete = window_part(window, LENGTH_SIZE + length, (uint64_t)end, &image->data);
    return 0;
}

void safetensors_close(struct safetensors *image)
{
    json_decref(image->header);
    json_decref(image->metadata);
    *image = (struct safetensors){0};
}

int safetensors_array(const struct safetensors *image, const char *name, struct array *array, struct error *err)
{
    const char *file = image->data.file->name;
    const json_t *entry = json_object_get(image->header, name);
    const char *type = json_get_text(entry, "dtype");
    int64_t range[2];
    struct shape shape;
    struct window window;
    if (!read_range(entry, range))
        return fail_file(err, EIO, file, "lacks the tensor %s", name);
    if (json_array_size(json_object_get(entry, "shape")) > MAX_AXES)
        return fail_file(err, PAST_LIMIT, file, "%s is past the limit of %d axes", name, MAX_AXES);
    shape.ndim = json_to_counts(json_object_get(entry, "shape"), shape.dim, MAX_AXES);
    enum dtype dtype = dtype_from_safetensors(type);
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

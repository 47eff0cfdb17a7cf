#include "samples.h"

#include <sys/mman.h>
#include <unistd.h>

#include "codec/pickle_write.h"
#include "codec/torchsave.h"

struct shape random_shape(int64_t longest)
{
    struct shape shape = {.ndim = (int)random_between(0, 5)};
    for (int axis = 0; axis < shape.ndim; axis++)
        shape.dim[axis] = one_in(60) ? 0 : random_between(1, longest);
    return shape;
}

struct box random_box(const struct shape *shape)
{
    struct box box = {.ndim = shape->ndim};
    for (int axis = 0; axis < box.ndim; axis++) {
        int64_t length = box.size[axis] = shape->dim[axis];
        if (length == 0 || one_in(3))
            continue;
        box.size[axis] = one_in(60) ? 0 : random_between(1, length);
        box.start[axis] = random_between(0, length - box.size[axis]);
    }
    return box;
}

enum dtype random_dtype(void)
{
    return (enum dtype)random_between(DT_NONE + 1, DT_COUNT - 1);
}

void plain_coordinates(const struct box *box, int64_t position, int64_t *coordinates)
{
    for (int axis = box->ndim - 1; axis > 0; axis--) {
        coordinates[axis] = position % box->size[axis];
        position /= box->size[axis];
    }
    coordinates[0] = position;
}

int64_t plain_place(const struct shape *shape, const struct box *box, int64_t position)
{
    int64_t coordinates[MAX_AXES], place = 0;
    plain_coordinates(box, position, coordinates);
    for (int axis = 0; axis < box->ndim; axis++)
        place = place * shape->dim[axis] + box->start[axis] + coordinates[axis];
    return place;
}

struct file *scratch_file(const void *bytes, size_t length)
{
    int fd = memfd_create("scratch", MFD_CLOEXEC);
    CHECK(fd >= 0);
    struct file *file = file_adopt(fd, "scratch");
    scratch_write(file, 0, bytes, length);
    return file;
}

void scratch_write(struct file *file, uint64_t offset, const void *bytes, size_t length)
{
    if (length == 0)
        return;
    CHECK_INT(pwrite(file->fd, bytes, length, (off_t)offset), length);
    file->stamp.size = max_i64(file->stamp.size, (int64_t)(offset + length));
}

void scratch_free(struct file *file)
{
    close(file->fd);
    file_free(file);
}

void write_torch_save(struct buffer *out, enum dtype dtype, const struct shape *shape, const void *data)
{
    struct buffer pickled = {0};
    struct zip_writer zip = {0};
    size_t length = (size_t)shape_count(shape) * dtype_size(dtype);
    pickle_begin(&pickled);
    torchsave_write_tensor(&pickled, dtype, shape, 0);
    pickle_op(&pickled, OP_STOP);
    zip_write_header(&zip, out, "archive/data.pkl", pickled.length);
    buffer_add(out, pickled.data, pickled.length);
    zip_write_header(&zip, out, "archive/data/0", length);
    buffer_add(out, data, length);
    zip_write_end(&zip, out);
    buffer_free(&pickled);
}

static void add_random_text(struct buffer *out)
{
    static const char *const letters[] = {"a",  "/",    "%",    "\"",       "\\",       "\n",
                                          "\t", "\x01", "\x7f", "\xc2\x85", "\xc3\xa9", "\xf0\x9f\x98\x80"};
    for (size_t left = random_below(8); left > 0; left--)
        buffer_puts(out, RANDOM_OF(letters));
}

static json_t *random_scalar(void)
{
    static const json_int_t integers[] = {0,
                                          -1,
                                          255,
                                          256,
                                          65536,
                                          (1 << 30) - 1,
                                          1 << 30,
                                          -(1 << 30),
                                          -(1 << 30) - 1,
                                          INT32_MAX,
                                          1LL << 31,
                                          INT32_MIN,
                                          INT32_MIN - 1LL,
                                          INT64_MAX,
                                          INT64_MIN};
    static const double reals[] = {0, -0.0, 1, 0.1, 1e15, 1e21, 5e-324, 1.7976931348623157e308};
    struct buffer text = {0};
    double real;
    switch (random_below(6)) {
    case 0:
        return one_in(3) ? json_null() : json_boolean(one_in(2));
    case 1:
        return json_integer(one_in(2) ? RANDOM_OF(integers) : (json_int_t)random_bits());
    case 2:
        return json_real(RANDOM_OF(reals));
    case 3:
        random_fill(&real, sizeof real);
        return json_number(real);
    default:
        add_random_text(&text);
        json_t *string = json_string(buffer_text(&text));
        buffer_free(&text);
        return string;
    }
}

json_t *random_json(int depth)
{
    if (depth == 0 || one_in(4))
        return random_scalar();
    json_t *container = one_in(2) ? json_object() : json_array();
    for (size_t left = random_below(5); left > 0; left--) {
        struct buffer key = {0};
        add_random_text(&key);
        if (json_is_object(container))
            json_object_set_new(container, buffer_text(&key), random_json(depth - 1));
        else
            json_array_append_new(container, random_json(depth - 1));
        buffer_free(&key);
    }
    return container;
}

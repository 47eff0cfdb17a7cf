#include "codec/npy.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>

#include "base/checked.h"
#include "base/text.h"

static const char MAGIC[] = "\x93NUMPY";
enum { MAGIC_SIZE = 6, PREFIX_SIZE = 10, ALIGNMENT = 64, LONGEST_HEADER = 16384, GROWTH_DIGITS = 21 };

/* The text after "'key':", or an empty one. */
static const char *field(const char *header, const char *key)
{
    const char *at = strstr(header, key);
    at = at ? strchr(at, ':') : NULL;
    return at ? at + strspn(at, ": ") : "";
}

static bool parse_shape(const char *text, struct shape *shape)
{
    shape->ndim = 0;
    if (*text++ != '(')
        return false;
    for (char *end; text += strspn(text, ", L"), isdigit((unsigned char)*text); text = end) {
        if (shape->ndim == MAX_AXES)
            return false;
        shape->dim[shape->ndim++] = strtoll(text, &end, 10);
    }
    return *text == ')' && shape_is_sane(shape);
}

/* The bytes must reach past the header's length, if only as zeros. */
static uint64_t header_end(const char *bytes, size_t *start)
{
    size_t width = bytes[MAGIC_SIZE] == 1 ? 2 : 4;
    *start = MAGIC_SIZE + 2 + width;
    return memcmp(bytes, MAGIC, MAGIC_SIZE) == 0 ? *start + load_le(bytes + MAGIC_SIZE + 2, width) : UINT64_MAX;
}

bool npy_is_header(struct window window)
{
    char bytes[16];
    size_t start;
    struct error ignored;
    return window_read(window, 0, bytes, sizeof bytes, &ignored) == 0 && header_end(bytes, &start) == window.length;
}

int npy_read(struct window window, struct array *array, struct error *err)
{
    const char *name = window.file->name;
    char bytes[LONGEST_HEADER + 1] = "";
    size_t available = min_u64(window.length, LONGEST_HEADER);
    if (window_read(window, 0, bytes, available, err) < 0)
        return -1;
    size_t start;
    uint64_t end = header_end(bytes, &start);
    if (end > available)
        return fail_file(err, EINVAL, name, "is not a .npy file, or is cut short inside its header");
    bytes[end] = '\0';

    char order = 0, type[8] = "";
    struct shape shape;
    const char *header = bytes + start, *fortran = field(header, "fortran_order");
    if (sscanf(field(header, "descr"), "%*['\"]%c%7[^'\"]", &order, type) != 2 || !strchr("<>|=", order) ||
        !dtype_from_numpy(type))
        return fail_file(err, EINVAL, name, "does not hold an array of plain numbers");
    if (!parse_shape(field(header, "shape"), &shape) || !(text_after(fortran, "True") || text_after(fortran, "False")))
        return fail_file(err, EINVAL, name, "its .npy header is damaged");
    struct window data;
    window_part(window, end, window.length - end, &data);
    if (!array_fill(array, dtype_from_numpy(type), &shape, data))
        return fail_file(err, EINVAL, name, "has %" PRIu64 " bytes of data, but its header promises %" PRIu64,
                         data.length, (uint64_t)shape_count(&shape) * dtype_size(array->dtype));
    array->fixes = order == '>' ? FIX_SWAP : 0;
    for (int axis = 0; *fortran == 'T' && axis < shape.ndim; axis++)
        array->strides[axis] = volume(shape.dim, axis);
    return 0;
}

void npy_write_header(struct buffer *out, enum dtype dtype, const struct shape *shape)
{
    size_t start = out->length;
    buffer_add(out, "\x93NUMPY\1\0\0\0", PREFIX_SIZE);
    buffer_printf(out, "{'descr': '%c%s', 'fortran_order': False, 'shape': (", dtype_size(dtype) == 1 ? '|' : '<',
                  DTYPES[dtype].numpy);
    for (int axis = 0; axis < shape->ndim; axis++)
        buffer_printf(out, "%s%" PRId64, axis ? ", " : "", shape->dim[axis]);
    buffer_puts(out, shape->ndim == 1 ? ",), }" : "), }");
    if (shape->ndim) /* NumPy leaves room for the first axis to grow; so do we, so that `cmp` agrees with np.save */
        buffer_fill(out, ' ', GROWTH_DIGITS - (size_t)snprintf(NULL, 0, "%" PRId64, shape->dim[0]));
    buffer_fill(out, ' ', ALIGNMENT - (out->length - start + 1) % ALIGNMENT);
    buffer_char(out, '\n');
    uint16_t length = (uint16_t)(out->length - start - PREFIX_SIZE);
    memcpy(out->data + start + MAGIC_SIZE + 2, &length, sizeof length);
}

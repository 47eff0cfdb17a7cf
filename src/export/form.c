#include "export/form.h"

#include <inttypes.h>

#include "codec/npy.h"
#include "codec/safetensors.h"
#include "codec/torchsave.h"
#include "export/torch_file.h"

static const char *const SUFFIXES[FORM_COUNT] = {".npy", ".bin", ".safetensors", ".pt"};

const char *form_suffix(enum form form)
{
    return SUFFIXES[form];
}

enum form form_of_name(const char *name)
{
    int form = 0;
    while (form < FORM_COUNT && !text_is(strrchr(name, '.'), SUFFIXES[form]))
        form++;
    return (enum form)form;
}

static enum dtype numpy_dtype(enum dtype dtype)
{
    return DTYPES[dtype].numpy ? dtype : DTYPES[dtype].widened;
}

bool form_holds(enum form form, const struct region *region)
{
    if (form == FORM_SAFETENSORS)
        return safetensors_holds(region->dtype, region_shape(region).ndim);
    return form != FORM_NPY || numpy_dtype(region->dtype) != DT_NONE;
}

struct vfile *form_make(enum form form, const struct region *region, const char *key, const char *path)
{
    struct vfile *file = vfile_new();
    struct shape shape = region_shape(region);
    enum dtype dtype = form == FORM_NPY ? numpy_dtype(region->dtype) : region->dtype;
    if (form == FORM_NPY) {
        npy_write_header(&file->bytes, dtype, &shape);
    } else if (form == FORM_SAFETENSORS) {
        struct safetensors_writer writer = {0};
        safetensors_write_tensor(&writer, key, dtype, &shape);
        safetensors_write_header(&writer, NULL, &file->bytes);
    }
    if (form == FORM_PT) {
        struct torch_writer writer;
        torch_writer_begin(&writer);
        torch_writer_tensor(&writer, region, path);
        torch_writer_end(&writer, file);
    } else {
        vfile_add_region(file, region, dtype, path);
    }
    vfile_finish(file);
    return file;
}

static int read_safetensors(struct window window, struct array *array, struct error *err)
{
    struct safetensors image;
    int rc = safetensors_open(&image, window, err);
    if (rc == 0 && image.names.count != 1)
        rc = fail(err, EINVAL, "%s: holds %zu tensors, not one", window.file->name, image.names.count);
    if (rc == 0 && image.data.offset + image.data.length != window.length)
        rc = fail(err, EINVAL, "%s: has %" PRIu64 " bytes, but its header promises %" PRIu64, window.file->name,
                  window.length, image.data.offset + image.data.length);
    if (rc == 0)
        rc = safetensors_array(&image, image.names.at[0], array, err);
    safetensors_close(&image);
    return rc;
}

/* 1 if it held a Python number, which is then in `constant`. */
static int read_torch(struct window window, struct array *array, struct source *constant, struct error *err)
{
    struct torchsave save;
    int64_t whole;
    double real;
    int rc = torchsave_open(&save, (struct packed){window}, false, err);
    bool is_whole = value_int(save.root, &whole);
    if (is_whole || value_float(save.root, &real)) {
        *array = (struct array){is_whole ? DT_INT64 : DT_FLOAT64};
        *constant = source_of_constant(is_whole ? (void *)&whole : &real, array->dtype);
        rc = 1;
    } else if (rc == 0) {
        rc = torchsave_array(&save, save.root, array, err);
    }
    torchsave_close(&save);
    return rc;
}

int form_read(enum form form, struct window window, const struct region *like, struct tensor *value,
              struct arena *arena, struct error *err)
{
    struct array array = {0};
    struct source source = {0};
    struct shape shape = region_shape(like);
    int rc = 0;
    if (form == FORM_NPY)
        rc = npy_read(window, &array, err);
    else if (form == FORM_SAFETENSORS)
        rc = read_safetensors(window, &array, err);
    else if (form == FORM_PT)
        rc = read_torch(window, &array, &source, err);
    else if (!array_fill(&array, like->dtype, &shape, window))
        rc = fail(err, EINVAL, "%s: has %" PRIu64 " bytes, but %s %s takes %" PRIu64, window.file->name, window.length,
                  dtype_name(like->dtype), shape_text(&shape).text, region_bytes(like));
    if (rc < 0) {
        err->code = EINVAL; /* whatever is wrong is wrong with the value */
        return -1;
    }
    struct box box = box_whole(&array.shape);
    tensor_init(value, array.dtype, &array.shape);
    tensor_add_piece(value, arena, &box, rc ? source : source_of_array(&array, arena), 0);
    return 0;
}

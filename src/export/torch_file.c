#include "export/torch_file.h"

#include <stdio.h>

#include "codec/torchsave.h"

void torch_writer_begin(struct torch_writer *writer)
{
    writer->pickle = (struct buffer){0};
    writer->storages = (__typeof__(writer->storages)){0};
    writer->failure.code = 0;
    pickle_begin(&writer->pickle);
}

void torch_writer_tensor(struct torch_writer *writer, const struct region *region, const char *name)
{
    struct shape shape = region_shape(region);
    torchsave_write_tensor(&writer->pickle, region->dtype, &shape, writer->storages.count);
    vec_push(&writer->storages, (struct torch_storage){*region, name});
}

void torch_writer_number(struct torch_writer *writer, const struct region *region, const char *name)
{
    int64_t whole = 0;
    double real = 0;
    bool is_whole = region->dtype == DT_INT64;
    if ((is_whole ? region_read(region, DT_INT64, 0, sizeof whole, &whole, &writer->failure)
                  : region_read_number(region, &real, &writer->failure)) < 0)
        error_prefix(&writer->failure, "%s", name);
    json_t *number = is_whole                        ? json_integer(whole)
                     : dtype_is_float(region->dtype) ? json_number(real)
                                                     : json_integer((json_int_t)real);
    pickle_json(&writer->pickle, number, false);
    json_decref(number);
}

bool option_is_tuple(const char *name)
{
    return !text_is(name, "params") && !text_is(name, "param_names");
}

void torch_writer_options(struct torch_writer *writer, const json_t *group)
{
    const char *name;
    const json_t *value;
    json_object_foreach ((json_t *)group, name, value) {
        if (!text_is(name, "params")) {
            pickle_string(&writer->pickle, name);
            pickle_json(&writer->pickle, value, option_is_tuple(name));
        }
    }
}

static void add_small_entry(struct zip_writer *zip, struct vfile *file, const char *name, const char *bytes,
                            size_t length)
{
    zip_write_header(zip, &file->bytes, name, length);
    buffer_add(&file->bytes, bytes, length);
}

void torch_writer_end(struct torch_writer *writer, struct vfile *file)
{
    struct zip_writer zip = {0};
    pickle_op(&writer->pickle, OP_STOP);
    add_small_entry(&zip, file, "archive/data.pkl", writer->pickle.data, writer->pickle.length);
    add_small_entry(&zip, file, "archive/byteorder", "little", strlen("little"));
    for (size_t key = 0; key < writer->storages.count; key++) {
        const struct torch_storage *storage = &writer->storages.at[key];
        char name[48];
        snprintf(name, sizeof name, "archive/data/%zu", key);
        zip_write_header(&zip, &file->bytes, name, region_bytes(&storage->region));
        vfile_add_region(file, &storage->region, storage->region.dtype, storage->name);
    }
    add_small_entry(&zip, file, "archive/version", "3\n", 2);
    zip_write_end(&zip, &file->bytes);
    if (writer->failure.code && !file->refusal)
        file->refusal = xstrdup(writer->failure.text);
    buffer_free(&writer->pickle);
    vec_free(&writer->storages);
}

#include "export/torch_file.h"

#include <assert.h>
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
    if (dtype_is_float(region->dtype))
        pickle_float(&writer->pickle, real);
    else
        pickle_int(&writer->pickle, is_whole ? whole : (int64_t)real);
}

const struct entry *referent_of(const struct model *model, const char *root_path)
{
    const struct entry *entry = model_follow(model, root_path);
    if (entry)
        return entry->origin == ORIGIN_MISSING ? NULL : entry;
    entry = model_find(model->saved, root_path);
    return entry && !entry->tensor ? entry : NULL;
}

struct value_writer {
    struct torch_writer *writer;
    const struct model *model;
    enum unpickler unpickler;
};

static void write_referent(void *context, const char *root_path)
{
    const struct value_writer *values = context;
    const struct entry *entry = referent_of(values->model, root_path);
    assert(entry);
    if (!entry->tensor) {
        pickle_value(&values->writer->pickle, entry->value, values->unpickler, NULL, NULL);
        return;
    }
    struct region region = region_whole(entry->tensor);
    (entry->is_number ? torch_writer_number : torch_writer_tensor)(values->writer, &region, entry->path);
}

void torch_writer_value(struct torch_writer *writer, const struct model *model, struct value value,
                        enum unpickler unpickler)
{
    struct value_writer values = {.writer = writer, .model = model, .unpickler = unpickler};
    const char *obstacle = value_obstacle(value, unpickler);
    if (obstacle)
        error_set(&writer->failure, EINVAL, "it would hold %s; use a view that leaves that out", obstacle);
    else
        pickle_value(&writer->pickle, value, unpickler, write_referent, &values);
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

#include "input.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/checked.h"
#include "store/disk.h"
#include "tensor/region.h"

struct window input_window(const uint8_t *data, size_t size)
{
    static struct file *file;
    struct error err;
    int fd = file ? file->fd : memfd_create("input", 0);
    if (ftruncate(fd, 0) < 0 || disk_write(fd, data, size, 0, "input", &err) < 0)
        abort();
    file_free(file);
    file = file_adopt(fd, "input");
    return window_whole(file);
}

void read_tensor(struct tensor *tensor)
{
    struct error err;
    char bytes[512];
    struct region region = region_whole(tensor);
    size_t length = min_u64(sizeof bytes, region_bytes(&region));
    region_read(&region, region.dtype, 0, length, bytes, &err);
    region_read(&region, region.dtype, region_bytes(&region) - length, length, bytes, &err);
}

void read_array(const struct array *array)
{
    struct arena arena = {0};
    struct tensor tensor;
    struct box box = box_whole(&array->shape);
    tensor_init(&tensor, array->dtype, &array->shape);
    tensor_add_piece(&tensor, &arena, &box, source_of_array(array, &arena), 0);
    read_tensor(&tensor);
    tensor_release(&tensor);
    arena_free(&arena);
}

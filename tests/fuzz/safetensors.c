#include "codec/safetensors.h"
#include "input.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct safetensors image;
    struct array array;
    struct error err;
    const char *name;
    const json_t *entry;
    if (safetensors_open(&image, input_window(data, size), &err) == 0)
        json_object_foreach (image.header, name, entry)
            if (safetensors_array(&image, name, &array, &err) == 0)
                read_array(&array);
    safetensors_close(&image);
    return 0;
}

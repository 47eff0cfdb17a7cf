#include "codec/safetensors.h"
#include "input.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct safetensors image;
    struct array array;
    struct error err;
    if (safetensors_open(&image, input_window(data, size), &err) == 0)
        vec_each (name, &image.names)
            if (safetensors_array(&image, *name, &array, &err) == 0 || safetensors_packed(&image, *name, &array))
                read_array(&array);
    safetensors_close(&image);
    return 0;
}

#include "codec/npy.h"
#include "input.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct array array;
    struct error err;
    if (npy_read(input_window(data, size), &array, &err) == 0)
        read_array(&array);
    return 0;
}

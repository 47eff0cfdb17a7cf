/* A torch.save, zipped or legacy, through to its tensors' bytes. */
#include "codec/torchsave.h"
#include "input.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct torchsave save;
    struct array array;
    struct error err;
    if (torchsave_open(&save, (struct packed){input_window(data, size)}, true, &err) == 0)
        for (size_t i = 0; i <= value_length(save.root); i++)
            if (torchsave_array(&save, i ? value_at(save.root, i - 1) : save.root, &array, &err) == 0)
                read_array(&array);
    torchsave_close(&save);
    return 0;
}

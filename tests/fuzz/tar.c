/* A tar's headers, and the tables of torch's oldest format in it, through to the tensors' bytes. */
#include <string.h>

#include "codec/torchsave.h"
#include "input.h"

enum { BLOCK = 512, SUM_AT = 148, MAGIC_AT = 257 };

/* A mutation would seldom get past a header's checksum. */
static void mend_checksums(uint8_t *bytes, size_t size)
{
    for (uint8_t *block = bytes; block + BLOCK <= bytes + size; block += BLOCK) {
        if (memcmp(block + MAGIC_AT, "ustar", 5) != 0)
            continue;
        unsigned sum = 0;
        memset(block + SUM_AT, ' ', 8);
        for (size_t i = 0; i < BLOCK; i++)
            sum += block[i];
        for (size_t i = 6; i-- > 0; sum /= 8)
            block[SUM_AT + i] = (uint8_t)('0' + sum % 8);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct torchsave save;
    struct array array;
    struct error err;
    uint8_t *bytes = memcpy(xmalloc(size), data, size);
    mend_checksums(bytes, size);
    if (torchsave_open(&save, (struct packed){.window = input_window(bytes, size)}, true, &err) == 0)
        for (size_t i = 0; i < value_length(save.root); i++)
            if (torchsave_array(&save, value_at(save.root, i), &array, &err) == 0)
                read_array(&array);
    torchsave_close(&save);
    free(bytes);
    return 0;
}

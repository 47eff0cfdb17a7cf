#include "vfs/access.h"

#include "base/checked.h"
#include "base/text.h"

enum { SMALL_BLOCK = 16 << 10, LARGE_BLOCK = 1 << 20 };

/* torch looks at both ends of a zip archive several times before it reads the data, and each look fills a buffer. */
static const struct {
    const char *suffix;
    struct access access;
} KINDS[] = {
    {".distcp", {.block_size = SMALL_BLOCK}},
    {".pt", {.block_size = SMALL_BLOCK}},
    {".pth", {.block_size = SMALL_BLOCK}},
    {".ckpt", {.block_size = SMALL_BLOCK}},
    {".safetensors", {.is_mapped = true, .block_size = LARGE_BLOCK}},
};

struct access access_of(const char *path, uint64_t size)
{
    for (size_t i = 0; i < COUNT_OF(KINDS); i++)
        if (text_has_suffix(path, KINDS[i].suffix))
            return KINDS[i].access;
    /* NumPy fills a buffer to read the header, and then reads the data again. Only in a large file is that cheap. */
    return (struct access){.block_size = size < 16 * (uint64_t)LARGE_BLOCK ? SMALL_BLOCK : LARGE_BLOCK};
}

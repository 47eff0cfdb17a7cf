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
    {".safetensors", {.is_mapped = true, .block_size = LARGE_BLOCK}},
};

struct access access_of(const char *path)
{
    for (size_t i = 0; i < COUNT_OF(KINDS); i++)
        if (text_has_suffix(path, KINDS[i].suffix))
            return KINDS[i].access;
    return (struct access){.block_size = LARGE_BLOCK};
}

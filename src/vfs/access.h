/* How the usual readers of each kind of file go about it, and so how the kernel should treat the file. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct access {
    bool is_mapped;       /* They map it, so its pages should stay in the page cache, where all ranks share them. */
    blksize_t block_size; /* Python, stdio and cp size their buffers by this. */
};

struct access access_of(const char *path, uint64_t size);

"""Keeps free memory warm while the benchmark runs.

A virtual machine may hand each free block of 2 MiB back to its host, and touching it again then costs many times as
much. Which pages a run gets would be luck. So memory is touched once, and freed but for one page in each mebibyte.
The kernel gives out such fragments before it breaks a whole block.
"""

import mmap
import os

POPULATE_READ, POPULATE_WRITE = 22, 23  # Python has no names for this advice, which Linux takes from 5.14.
MOST_BYTES = 10 << 30  # This holds the largest input, and what a peer loads and writes.
FRAGMENT = 1 << 20


def warm():
    """The memory stays warm until the mapping that this returns is closed."""
    size = min(MOST_BYTES, os.sysconf("SC_AVPHYS_PAGES") * mmap.PAGESIZE // 2) // FRAGMENT * FRAGMENT
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)  # A huge page cannot be freed in part.
    memory.madvise(POPULATE_WRITE)
    for start in range(0, size, FRAGMENT):
        memory.madvise(mmap.MADV_DONTNEED, start + mmap.PAGESIZE, FRAGMENT - mmap.PAGESIZE)
    return memory

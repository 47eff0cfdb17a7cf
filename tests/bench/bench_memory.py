"""A virtual machine may hand freed memory back to its host, and touching such a page again costs many times as much.
Which pages a run gets is then luck. So each run starts just after enough memory has been touched and freed."""

import mmap

POPULATE_READ, POPULATE_WRITE = 22, 23  # Python has no names for this advice, which Linux takes from 5.14.


def warm(size):
    with mmap.mmap(-1, max(size, 1 << 20), flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)  # Small pages would take ten times as long.
        memory.madvise(POPULATE_WRITE)

"""A virtual machine may hand freed memory back to its host, and touching such a page again costs many times as much.
Which pages a run gets is then luck. So each run starts just after enough memory has been touched and freed."""

import mmap


def warm(size):
    mmap.mmap(-1, max(size, 1 << 20), flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()

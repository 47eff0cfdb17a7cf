"""Keeps free memory warm while the benchmark runs.

A virtual machine may hand each free block of 2 MiB back to its host, and touching it again then costs many times as
much. Which pages a run gets would be luck. So memory is touched once, and freed but for one page in each mebibyte.
The kernel gives out such fragments before it breaks a whole block.
"""

import mmap
import os
import re
from pathlib import Path

POPULATE_READ, POPULATE_WRITE = 22, 23  # Python has no names for this advice, which Linux takes from 5.14.
MOST_BYTES = 7 << 30  # This holds what two mounts cache, or what a peer loads and writes.
FRAGMENT = 1 << 20


def touched(size, advice):
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory.madvise(advice)
    memory.madvise(POPULATE_WRITE)
    return memory


def warm_fragments(size):
    """The fragments stay warm for as long as the result is kept."""
    kept = touched(size // FRAGMENT * FRAGMENT, mmap.MADV_NOHUGEPAGE)  # A huge page cannot be freed in part.
    for start in range(0, len(kept), FRAGMENT):
        kept.madvise(mmap.MADV_DONTNEED, start + mmap.PAGESIZE, FRAGMENT - mmap.PAGESIZE)
    return kept


def moved_pages():
    found = re.search(r"pgmigrate_success (\d+)", Path("/proc/vmstat").read_text())
    return int(found[1]) if found else 0


class WarmMemory:
    kept = None
    moved = 0

    def renew(self):
        """Returns whether there was anything to do, as there is after the kernel has compacted memory."""
        if self.kept and moved_pages() - self.moved < len(self.kept) // FRAGMENT:
            return False
        self.kept = None
        self.kept = warm_fragments(min(MOST_BYTES, os.sysconf("SC_AVPHYS_PAGES") * mmap.PAGESIZE // 2))
        self.moved = moved_pages()
        return True


def warm_huge_pages(size):
    """Fragments are of no use to a run that takes huge pages. These stay warm for a second or two."""
    touched(size, mmap.MADV_HUGEPAGE).close()

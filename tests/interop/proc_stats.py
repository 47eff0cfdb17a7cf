"""What Linux counts for a process."""

import contextlib
import os
import threading
from pathlib import Path


def daemon_of(mount_point):
    """The id of the one process that serves a mount: its command line has `mount` and the mount point."""
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            words = file.read_bytes().split(b"\0")
            if words[1:2] == [b"mount"] and os.fsencode(mount_point) in words:
                found.append(int(file.parent.name))
    assert len(found) == 1, found
    return found[0]


def _field(pid, file, name):
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/{file}").read_text().splitlines())
    return int(fields[name].split()[0])


def bytes_read(pid):
    """By read calls of any kind, whether or not the page cache had the data."""
    return _field(pid, "io", "rchar")


def anonymous_bytes(pid):
    return 1024 * (_field(pid, "status", "RssAnon") + _field(pid, "status", "RssShmem"))


@contextlib.contextmanager
def anonymous_samples(pid):
    """Yield a list that gets a process's anonymous memory now and until the block ends: Linux keeps no peak of it."""
    samples, done = [anonymous_bytes(pid)], threading.Event()

    def watch():
        while not done.wait(0.002):
            samples.append(anonymous_bytes(pid))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
        samples.append(anonymous_bytes(pid))

"""count_listings.py FOLDER COMMAND...: runs the command, and prints how often any process opened the folder."""

import ctypes
import os
import struct
import subprocess
import sys

IN_CLOSE_NOWRITE, IN_OPEN, IN_Q_OVERFLOW = 0x10, 0x20, 0x4000
EVENT = struct.Struct("iIII")

libc = ctypes.CDLL(None)
watcher = libc.inotify_init1(os.O_NONBLOCK)
# The kernel merges equal events that follow each other, so the closes are watched too.
assert libc.inotify_add_watch(watcher, os.fsencode(sys.argv[1]), IN_OPEN | IN_CLOSE_NOWRITE) >= 0
subprocess.run(sys.argv[2:], check=True, stdout=subprocess.DEVNULL)

events, at, opens = os.read(watcher, 1 << 24), 0, 0
while at < len(events):
    _, mask, _, name_length = EVENT.unpack_from(events, at)
    assert not mask & IN_Q_OVERFLOW
    opens += bool(mask & IN_OPEN and not name_length)
    at += EVENT.size + name_length
print(opens)

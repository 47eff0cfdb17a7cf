"""Each load runs in a new process, as a job's does. That is forked from one which has only done the imports."""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

from bench_memory import POPULATE_READ, POPULATE_WRITE


def take_own_pages():
    """A forked process would otherwise copy and map its parent's pages while it is timed."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, *words = line.split()
        if not first.endswith(":"):
            start, end = (int(address, 16) for address in first.split("-"))
            mode, is_file = words[0], words[3] != "0"
        elif first == "Anonymous:" and mode == "rw-p" and words[0] != "0":
            madvise(start, end - start, POPULATE_WRITE)
        elif first == "Anonymous:" and mode == "r-xp" and is_file:
            madvise(start, end - start, POPULATE_READ)


def serve(work):
    """Each line of input has the arguments of one call, and is answered with a line that has its result."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The frameworks print freely.
    for line in sys.stdin:
        if not os.fork():
            try:
                take_own_pages()
                print(json.dumps({"result": work(*json.loads(line))}), file=answers)
            except Exception:  # noqa: BLE001
                print(json.dumps({"error": traceback.format_exc()}), file=answers)
            os._exit(0)
        if status := os.wait()[1]:
            print(json.dumps({"error": f"it ended with the wait status {status}"}), file=answers)


@contextlib.contextmanager
def server(words, env):
    """Start a script that calls serve(), and yield a function that gives its answer to some arguments."""

    def ask(*arguments):
        print(json.dumps(arguments, default=str), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline() or json.dumps({"error": "it could not start; run it by hand"}))

    pipe = subprocess.PIPE
    with subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True, env=env) as process:
        yield ask

"""64 readers that verify every byte, with 4 writers beside them.

usage: crowd.py make CKPT
       crowd.py run MNT SECONDS
"""

import json
import mmap
import multiprocessing
import os
import random
import struct
import sys
import time
from pathlib import Path

import forge

READERS, WRITERS = 64, 4
SHAPE = (301, 1031)
PATIENCE = 300


def model():
    return {f"p{n}": forge.T(SHAPE, seed=n, ways=5 + n, axis=n % 2) for n in range(WRITERS)}


def known_files(mnt):
    """(file, where the tensor starts in it, the tensor's bytes)"""
    export = mnt / "export/model.safetensors"
    with open(export, "rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
    files = []
    for name, tensor in model().items():
        files.append((export, 8 + length + header[name]["data_offsets"][0], tensor.data))
        for path in (mnt / f"model/{name}.{form}" for form in ("bin", "npy", "safetensors")):
            files.append((path, path.stat().st_size - len(tensor.data), tensor.data))
        for axis in (0, 1):
            part = tensor.box(*forge.chunk(SHAPE, axis, 3, 1))
            files.append((mnt / f"views/dim{axis}=3/rank1/model/{name}.bin", 0, part.data))
    return files


def read_in_order(fd, start, data, rng):
    step = rng.choice([4096, 65_537, 1 << 20])
    for at in range(0, len(data), step):
        assert os.pread(fd, min(step, len(data) - at), start + at) == data[at : at + step]


def read_at_random(fd, start, data, rng):
    for _ in range(20):
        at = rng.randrange(len(data))
        count = rng.randint(1, min(200_000, len(data) - at))
        assert os.pread(fd, count, start + at) == data[at : at + count]


def read_mapped(fd, start, data, rng):
    with mmap.mmap(fd, 0, rng.choice([mmap.MAP_SHARED, mmap.MAP_PRIVATE]), mmap.PROT_READ) as mapping:
        assert mapping[start : start + len(data)] == data


def read(number, rng, files):
    path, start, data = rng.choice(files)
    with open(path, "rb") as file:
        # Else the page cache would answer, and the daemon would have little to do.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        try:
            (read_in_order, read_at_random, read_mapped)[number % 3](file.fileno(), start, data, rng)
        except AssertionError:
            sys.exit(f"{path}: wrong bytes")


def write(number, rng, mnt):
    state, value = f"optim/p{number}/exp_avg", forge.T(SHAPE, seed=rng.random())
    (mnt / f"{state}.bin").write_bytes(value.data)
    if not (mnt / f"{state}.npy").read_bytes().endswith(value.data):
        sys.exit(f"{state}.npy is stale")
    if (mnt / f"views/dim1=3/rank2/{state}.bin").read_bytes() != value.box(*forge.chunk(SHAPE, 1, 3, 2)).data:
        sys.exit(f"a view of {state} is stale")


def repeat(action, number, argument, start, seconds):
    rng = random.Random(f"{action.__name__} {number}")
    start.wait()
    deadline = time.monotonic() + seconds
    action(number, rng, argument)
    while time.monotonic() < deadline:
        action(number, rng, argument)


def run(mnt, seconds):
    context, files = multiprocessing.get_context("fork"), known_files(mnt)
    jobs = [(read, n, files) for n in range(READERS)] + [(write, n, mnt) for n in range(WRITERS)]
    start = context.Barrier(len(jobs))
    workers = [context.Process(target=repeat, args=(*job, start, seconds), daemon=True) for job in jobs]
    for worker in workers:
        worker.start()
    deadline = time.monotonic() + seconds + PATIENCE
    for worker in workers:
        worker.join(max(0, deadline - time.monotonic()))
    codes = [worker.exitcode for worker in workers]
    if None in codes:
        print("deadlock: some workers never finished", flush=True)
        os._exit(1)  # A normal exit would wait for them; they end with the daemon.
    assert set(codes) == {0}, codes


if __name__ == "__main__":
    if sys.argv[1] == "make":
        forge.dcp(sys.argv[2], forge.training(model()))
    else:
        run(Path(sys.argv[2]), float(sys.argv[3]))

"""Kills the daemon during writes, again and again, and checks what each remount shows.

usage: kill_while_writing.py CKPTFS CKPT MNT KILLS
CKPT has the parameters p0 to p3, float32 of SHAPE, in an AdamW group and without state.
"""

import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

SHAPE = (256, 256)
SIZE = SHAPE[0] * SHAPE[1] * 4
PATIENCE = 120


def put(path, data):
    """Write in several calls, so that a kill can fall between them."""
    with open(path, "wb", buffering=0) as file:
        for at in range(0, len(data), SIZE // 4):
            file.write(data[at : at + SIZE // 4])


class Parameter:
    """`allowed` holds the acknowledged value of exp_avg, and the one being written. None means no state."""

    def __init__(self, mnt, name):
        self.folder = mnt / "optim" / name
        self.second_half = mnt / "views/dim0=2/rank1/optim" / name / "exp_avg.bin"
        self.allowed = [None]
        self.acknowledged = 0

    def change(self, rng):
        old, new = self.allowed[0], rng.randbytes(SIZE)
        way = rng.choice(["overwrite", "rename", "part"] + ["drop"] * (old is not None))
        if way == "part":
            new = (old or bytes(SIZE))[: SIZE // 2] + new[SIZE // 2 :]
        self.allowed.append(None if way == "drop" else new)
        if way == "overwrite":
            put(self.folder / "exp_avg.bin", new)
        elif way == "rename":
            put(self.folder / ".scratch", new)
            os.rename(self.folder / ".scratch", self.folder / "exp_avg.bin")
        elif way == "part":
            put(self.second_half, new[SIZE // 2 :])
        else:
            self.folder.rmdir()
        del self.allowed[0]
        self.acknowledged += 1

    def verify(self):
        states = sorted(path.name for path in self.folder.iterdir())
        assert states in ([], ["exp_avg.npy", "exp_avg_sq.npy", "step.npy"]), f"{self.folder} holds {states}"
        value = (self.folder / "exp_avg.bin").read_bytes() if states else None
        if value not in self.allowed:
            sys.exit(f"{self.folder}: exp_avg is neither the acknowledged value nor the one being written")
        if states and (self.folder / "exp_avg_sq.bin").read_bytes() != bytes(SIZE):
            sys.exit(f"{self.folder}: exp_avg_sq changed")
        self.allowed = [value]


def keep_writing(parameter, rng, progress, killed, faults):
    try:
        while True:
            parameter.change(rng)
            progress.release()
    except OSError as error:
        if not killed.is_set():
            faults.append(error)
            progress.release(100)


def write_and_kill(daemon, parameters, rng):
    progress, killed, faults = threading.Semaphore(0), threading.Event(), []
    writers = [
        threading.Thread(target=keep_writing, args=(each, random.Random(rng.random()), progress, killed, faults))
        for each in parameters
    ]
    for writer in writers:
        writer.start()
    alive = all(progress.acquire(timeout=PATIENCE) for _ in range(rng.randint(1, 8)))
    time.sleep(rng.random() * 0.005)  # Moves the kill about within a write.
    killed.set()
    daemon.kill()
    for writer in writers:
        writer.join()
    assert alive, "the writers hung"
    assert not faults, f"a write failed before the kill: {faults}"


def main(ckptfs, ckpt, mnt, kills):
    parameters = [Parameter(mnt, f"p{number}") for number in range(4)]
    for seed in range(kills + 1):
        print("seed", seed, flush=True)
        daemon = subprocess.Popen([ckptfs, "mount", "-f", ckpt, mnt])
        try:
            deadline = time.monotonic() + PATIENCE
            while not (mnt / "index.tsv").exists():
                assert daemon.poll() is None and time.monotonic() < deadline, "the mount did not come up"
                time.sleep(0.005)
            for parameter in parameters:
                parameter.verify()
            if seed < kills:
                write_and_kill(daemon, parameters, random.Random(seed))
        finally:
            daemon.kill()
            daemon.wait()
        subprocess.run([ckptfs, "unmount", mnt], check=True)
    assert sum(parameter.acknowledged for parameter in parameters) >= kills


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]))

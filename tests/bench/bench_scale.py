"""Contenders for checkpoints of very many tensors, pieces and readers, and the release that some are compared with."""

import ctypes
import functools
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import bench_checks as checks
import bench_runs as runs
import numpy as np

RELEASE = "ee39e8f"
RANKS = 8
MOST_FILES = 1000  # Of a larger checkpoint, each rank reads so many, evenly spread.
FILES_A_STEP = 10


@functools.cache
def release_program():
    """Build the release from the project's history, once, with its own default options."""
    program, project = runs.CACHE / f"ckptfs-{RELEASE}", runs.HERE.parents[1]
    if program.exists():
        return program
    git = ["git", "-C", project]
    if subprocess.run([*git, "cat-file", "-e", f"{RELEASE}^{{commit}}"], capture_output=True, check=False).returncode:
        raise runs.Failed(
            f"this row compares with commit {RELEASE}, which the git history of {project} does not have; "
            "use a full clone, or run `git fetch --unshallow` in a shallow one"
        )
    print(f"Building {program}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=runs.CACHE) as folder:
        runs.call([*git, "archive", "-o", f"{folder}/source.tar", RELEASE])
        for words in (["tar", "xf", "source.tar"], ["meson", "setup", "build"], ["ninja", "-C", "build", "ckptfs"]):
            runs.call(words, cwd=folder)
        Path(folder, "build", "ckptfs").rename(program)
    return program


def by_release(contender):
    return lambda run: contender(replace(run, program=release_program()))


def warm_cat(run):
    """One tensor from the middle of the checkpoint, once the index has been made."""
    path = list(run.source.truth)[len(run.source.truth) // 2]
    run = run.with_index("info")
    sample = runs.timed(run, run.ckptfs("cat", run.source.path, f"{path}.bin"), run.out)
    run.check(checks.same_bytes, path, run.out.read_bytes(), "float32")
    return sample


def daemon_seconds(point):
    """The user and system time of a mount's daemon so far, with that of the threads that have ended."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(int(os.getxattr(point, "user.ckptfs.daemon")), ctypes.byref(clock)):
        raise runs.Failed(f"{point}: its daemon's CPU time cannot be read")
    return time.clock_gettime(clock.value)


def check_ranks(source, view, paths):
    """The ranks' rows, end to end, are the tensor. Each rank has a 0-dim state whole."""
    for path in paths:
        parts = [np.load(view / f"rank{rank}/{path}.npy") for rank in range(RANKS)]
        for whole in [np.concatenate(parts)] if source.truth[path]["shape"] else parts:
            checks.same_bytes(source, path, whole.tobytes(), "float32")


def read_in_step(files, barrier):
    """The ranks wait for one another now and then, so that none is done before the others have begun."""
    try:
        for first in range(0, len(files), FILES_A_STEP):
            runs.read_files(files[first : first + FILES_A_STEP])
            barrier.wait()
    except threading.BrokenBarrierError:
        return  # Another rank has failed, and reports why.
    except OSError:
        barrier.abort()
        raise


def read_ranks(at_once):
    """The daemon's CPU time while each rank of a view reads its folder, `at_once` of them at a time, on a new mount."""

    def contender(run):
        with runs.mounted(run, run.source.path) as (point, peak):
            view, paths = point / "views" / f"dim0={RANKS}", list(run.source.truth)
            paths = paths[:: math.ceil(len(paths) / MOST_FILES)]
            folders = [[f"{view}/rank{rank}/{path}.npy" for path in paths] for rank in range(RANKS)]
            before = daemon_seconds(point)
            with ThreadPoolExecutor(at_once) as pool:
                list(pool.map(read_in_step, folders, [threading.Barrier(at_once)] * RANKS))
            sample = runs.Sample(daemon_seconds(point) - before, peak=peak())
            run.check(check_ranks, view, paths)
        return sample

    return contender


def rows(row, bounded):
    """`row` makes a row of the benchmark, and `bounded` is its usual limit on memory."""
    for name, work, source, ours, *targets in (
        ("many-ls", "ls of 100,000 tensors, from the index", "100000-tensors", runs.second_listing, 5, bounded),
        ("many-cat", "cat of one of 100,000 tensors, from the index", "100000-tensors", warm_cat, 5, bounded),
        ("many-stats", "stats of a million pieces", "million-pieces", runs.stats, 3),
    ):
        yield row(name, work, source, ours, RELEASE, by_release(ours), *targets)
    for source in ("rows", "columns", "100000-tensors"):
        work = f"the daemon's CPU for {RANKS} ranks at once ({source})"
        yield row(f"ranks-{source}", work, source, read_ranks(RANKS), "in turn", read_ranks(1), 1 / 1.2)

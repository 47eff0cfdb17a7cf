"""Makes the n-th allocation of ckptfs fail, for many n, and checks that the result is right or is an honest error.

usage: fail_allocations.py command ARGUMENT...    runs a command; the index, overlay and ./out start afresh each time
       fail_allocations.py prime CKPT             also checks that the overlay has all of the change or none
       fail_allocations.py mount CKPT STATE       reads and writes a mount, which must recover each time

CKPTFS and CKPTFS_BUILD name the build. CKPTFS_ALLOCATIONS is how many values of n to try (default 60).
"""

import errno
import mmap
import os
import random
import shutil
import struct
import subprocess
import sys
from pathlib import Path

CKPTFS = os.environ["CKPTFS"]
TRIES = int(os.environ.get("CKPTFS_ALLOCATIONS", "60"))
PATIENCE = 60
NEVER = 1 << 60

Path("control").write_bytes(bytes(32))
with open("control", "r+b") as control_file:
    control = memoryview(mmap.mmap(control_file.fileno(), 32)).cast("q")

# What the abandoned frames had allocated is lost by design.
FAILING = os.environ | {
    "LD_PRELOAD": os.environ["CKPTFS_BUILD"] + "/tests/libfailalloc.so",
    "FAILALLOC": os.path.abspath("control"),
    "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0:detect_leaks=0",
}


def run(arguments, environment=None):
    return subprocess.run([CKPTFS, *arguments], env=environment, capture_output=True, timeout=PATIENCE)


def chosen(total):
    """Half are spread over the whole run, and half over its end, where the work follows the indexing."""
    assert total > 0, "no allocation was counted"
    if total <= TRIES:
        return range(1, total + 1)
    rng = random.Random(int(os.environ.get("CKPTFS_TEST_SEED", "0")))
    end = range(max(1, total - 5 * TRIES), total + 1)
    return sorted({*rng.sample(range(1, total + 1), TRIES // 2), *rng.sample(end, TRIES // 2)})


def start_afresh():
    for folder in os.environ["XDG_CACHE_HOME"], os.environ["XDG_DATA_HOME"], "out":
        shutil.rmtree(folder, ignore_errors=True)


def written():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


def try_command(arguments, check_state):
    start_afresh()
    control[0] = NEVER
    clean = run(arguments, FAILING)
    assert clean.returncode in (0, 1), clean
    wanted, refusals = (clean.returncode, clean.stdout, written()), 0
    for n in chosen(NEVER - control[0]):
        start_afresh()
        control[0] = n
        result = run(arguments, FAILING)
        if result.returncode == 2:
            assert result.stderr.startswith(b"ckptfs: ") and b"memory" in result.stderr, (n, result)
            refusals += 1
        else:
            assert (result.returncode, result.stdout, written()) == wanted, (n, result)
        check_state(n, result.returncode != 2, clean)
    assert refusals > 0


def command(*arguments):
    def runs_again(n, _succeeded, clean):
        shutil.rmtree("out", ignore_errors=True)
        again = run(arguments)
        assert (again.returncode, again.stdout) == (clean.returncode, clean.stdout), (n, again)

    try_command(arguments, runs_again)


def prime(checkpoint):
    def sums():
        result = run(["sum", checkpoint])
        assert result.returncode == 0, result
        return result.stdout

    before = sums()
    run(["prime", checkpoint])
    after = sums()
    assert before != after

    def is_whole(n, succeeded, _clean):
        assert sums() in ((after,) if succeeded else (before, after)), n

    try_command(["prime", checkpoint], is_whole)


def mount(checkpoint, state):
    control[0], control[1] = 0, 1
    subprocess.run([CKPTFS, "mount", "--direct-io", checkpoint, "mnt"], env=FAILING, check=True, timeout=PATIENCE)
    target = Path("mnt", state)
    count = 5

    def read(number):
        """Each round has a view of its own, so that nothing comes from a cache."""
        view = Path(f"mnt/views/only=model*,skip=round{number}")
        names = sorted(os.listdir(view / "model"))
        return names, [(view / name).read_bytes() for name in (f"model/{names[0]}", "export/model.safetensors")]

    def write(number):
        with open(target, "wb", buffering=0) as file:
            file.write(struct.pack("<f", number) * count)

    def rename(number):
        temporary = target.with_name(f".tmp{number}")
        temporary.write_bytes(struct.pack("<f", number) * count)
        temporary.replace(target)

    def patch(number):
        with open(target, "r+b", buffering=0) as file:
            file.write(struct.pack("<f", number) * count)

    def stored():
        result = run(["cat", checkpoint, state])
        assert result.returncode == 0, result
        assert result.stdout == target.read_bytes()
        return result.stdout

    wanted = read(0)
    write(0)
    number = 0
    for action in read, write, rename, patch:
        number += 1
        control[0] = NEVER
        action(number)
        refusals = 0
        for n in chosen(NEVER - control[0]):
            number += 1
            control[0] = 0
            before, after = stored(), struct.pack("<f", number) * count
            control[0] = n
            try:
                assert action(number) in (wanted, None), n
                allowed = (before,) if action is read else (after,)
            except OSError as error:
                assert error.errno == errno.ENOMEM, (n, error)
                refusals += 1
                allowed = (before, after)
            control[0] = 0
            assert stored() in allowed, n
            assert read(number) == wanted, n
        assert refusals > 0
    write(-1)
    assert stored() == struct.pack("<f", -1) * count
    assert run(["unmount", "mnt"]).returncode == 0


{"command": command, "prime": prime, "mount": mount}[sys.argv[1]](*sys.argv[2:])

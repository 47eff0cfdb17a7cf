"""Deletes, empties and halves each file of a fixture in turn. usage: harm_each_file.py CASE [GLOB...]

No tensor may ever have a wrong digest. If any is lost, `check` must fail and name the file. The globs pick the files.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

HARMS = {
    "deleted": Path.unlink,
    "emptied": lambda file: os.truncate(file, 0),
    "halved": lambda file: os.truncate(file, file.stat().st_size // 2),
}


def ckptfs(*words: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([os.environ["CKPTFS"], *words], capture_output=True, text=True, check=False, timeout=60)
    assert done.returncode in (0, 1, 2), done
    return done


def digests() -> set[str]:
    return set(ckptfs("sum", "ckpt", "model", "optim").stdout.splitlines())


shutil.copytree(Path(sys.argv[1], "ckpt"), "ckpt", copy_function=shutil.copyfile)
sound, losses = digests(), 0
for file in sorted(file for glob in sys.argv[2:] or ["*"] for file in Path("ckpt").rglob(glob) if file.is_file()):
    original = file.read_bytes()
    for name, harm in HARMS.items():
        harm(file)
        found = digests()
        assert found <= sound, f"{file} {name}: wrong values: {found - sound}"
        if found != sound:
            losses += 1
            done = ckptfs("check", "ckpt")
            assert done.returncode and file.name in done.stdout + done.stderr, f"{file} {name}: {done}"
        file.write_bytes(original)
assert sound and losses, "nothing was lost, so nothing was tested"

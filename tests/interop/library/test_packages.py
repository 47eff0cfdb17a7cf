"""The wheel, the .deb and an install from git, each as a user gets it. Every one of them is a whole optimized build.

CKPTFS_DIST names a folder that `./run package` has filled already. CKPTFS_PYTHONS lists more interpreters to try.
"""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
FSDP = FIXTURES / "dcp-fsdp2-adamw" / "ckpt"
# Runs the rest of a command where /dev has nothing but null and urandom.
HIDE_FUSE = """set -e; mkdir -p dev
for name in null urandom; do touch dev/$name; mount --bind /dev/$name dev/$name; done
mount --rbind dev /dev; test ! -e /dev/fuse; exec "$@" """
WITHOUT_FUSE = ["unshare", "-m" if os.geteuid() == 0 else "-mr", "sh", "-c", HIDE_FUSE, "sh"]


def run(*words, status=0, **options):
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True, check=False, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    if "CKPTFS_DIST" in os.environ:
        return Path(os.environ["CKPTFS_DIST"]).resolve()
    folder = tmp_path_factory.mktemp("dist")
    run(ROOT / "src" / "packaging" / "build-packages", folder)
    return folder


def install(python, folder, requirement):
    """A new environment, and a function that runs a command in it with no variable of ours."""
    run(python, "-m", "venv", folder / "env")
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run(folder / "env/bin/pip", "install", requirement, env=clean, cwd=folder)
    variables = {"PATH": f"{folder}/env/bin:/usr/bin:/bin", "HOME": str(folder)}
    return lambda *words, **options: run(*words, env=variables, cwd=folder, **options)


def check_without_fuse(user, folder):
    shutil.copy(HERE / "read_fixtures.py", folder)
    count = len(list(FIXTURES.glob("*/expected*.tsv")))
    assert user(*WITHOUT_FUSE, "python", "read_fixtures.py", *FIXTURES.iterdir()) == f"{count} read\n"
    source, template = FIXTURES / "colossalai-zero2-bf16", FIXTURES / "deepspeed-zero3-subgroups"
    user(*WITHOUT_FUSE, "ckptfs", "convert", source / "ckpt", "resumed", "--like", template / "ckpt")
    names = ["--names", source / "param-names.txt"]
    moments = user("ckptfs", "sum", "resumed", "optim/*/exp_avg*")
    assert moments == user("ckptfs", "sum", *names, source / "ckpt", "optim/*/exp_avg*")
    (folder / "mnt").mkdir()
    assert "there is no /dev/fuse" in user(*WITHOUT_FUSE, "ckptfs", "mount", FSDP, "mnt", status=2)


@pytest.mark.parametrize("python", [sys.executable, *os.environ.get("CKPTFS_PYTHONS", "").split()])
def test_wheel(dist, tmp_path, python):
    (wheel,) = dist.glob("ckptfs-*-py3-none-manylinux_*.whl")
    user = install(python, tmp_path, wheel)
    installed = {line.partition("==")[0] for line in user("pip", "freeze").splitlines()}
    assert {name.split()[0] for name in installed} == {"ckptfs", "numpy"}
    check_without_fuse(user, tmp_path)
    user("ckptfs", "mount", FSDP, "mnt")
    try:
        assert (tmp_path / "mnt/index.tsv").read_text() == user("ckptfs", "ls", FSDP)
    finally:
        user("ckptfs", "unmount", "mnt")


def test_wheel_needs_only_glibc_and_has_the_notices(dist, tmp_path):
    (wheel,) = dist.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path)
    (program,), library = tmp_path.glob("*.data/scripts/ckptfs"), tmp_path / "ckptfs/libckptfs.so"
    needed = set(re.findall(r"NEEDED.*\[(\w+)", run("readelf", "-d", program, library)))
    assert "libc" in needed and needed <= {"libc", "libm", "libdl", "libpthread", "librt", "ld"}
    shown = [line.split()[-1] for line in run("nm", "-D", "--defined-only", library).splitlines()]
    assert [name for name in shown if not name.lower().startswith("ckptfs_")] == []
    notices = {file.name for file in tmp_path.glob("*.dist-info/licenses/*")}
    assert {"libfuse3-dev", "libjansson-dev", "libunistring-dev", "libzstd-dev", "LGPL-2.1", "VERSIONS"} <= notices
    assert (tmp_path / "ckptfs/py.typed").exists()


def test_deb_has_the_library(dist, tmp_path):
    run("dpkg-deb", "-x", *dist.glob("*.deb"), tmp_path)
    (folder,) = {file.parent for file in tmp_path.rglob("libckptfs.so*")}
    (tmp_path / "corner.c").write_text(re.search(r"```c\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.S)[1])
    variables = os.environ | {
        "PKG_CONFIG_SYSROOT_DIR": str(tmp_path),
        "PKG_CONFIG_PATH": str(folder / "pkgconfig"),
        "PKG_CONFIG_ALLOW_SYSTEM_CFLAGS": "1",
        "PKG_CONFIG_ALLOW_SYSTEM_LIBS": "1",
        "LD_LIBRARY_PATH": str(folder),
        "XDG_CACHE_HOME": str(tmp_path),
    }
    run("sh", "-c", "cc corner.c $(pkg-config --cflags --libs ckptfs) -o corner", cwd=tmp_path, env=variables)
    shown = run(tmp_path / "corner", FSDP, "model/layers.0.w1.weight", env=variables)
    assert len({float(word) for word in shown.split()}) == 4


def test_install_from_git(tmp_path):
    """It takes what is committed."""
    check_without_fuse(install(sys.executable, tmp_path, f"git+file://{ROOT}"), tmp_path)

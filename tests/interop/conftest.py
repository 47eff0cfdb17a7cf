"""Shared by all interop tests: runs the program named by $CKPTFS, with a fresh index and overlay for each test."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The build puts the Python package together here.
sys.path.insert(0, str(Path(os.environ.get("CKPTFS_BUILD", ROOT / "build")) / "src" / "python"))


# A user names the release of DeepSpeed that is to load a universal checkpoint.
DEEPSPEED_OPTION = [f"--deepspeed={found.version}" for found in importlib.metadata.distributions(name="deepspeed")]


class Ckptfs:
    program = os.environ.get("CKPTFS", str(ROOT / "build" / "ckptfs"))

    def __init__(self, scratch):
        self.scratch = scratch
        self.state = scratch / "state"
        self.mounts = []

    def run(self, command, *arguments, status=0):
        """Run a command, require its exit status unless that is None, and return the finished process."""
        words = [self.program, command, "--state", self.state, *DEEPSPEED_OPTION, *arguments]
        done = subprocess.run([str(word) for word in words], capture_output=True, text=True, timeout=600, check=False)
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done

    def mount(self, checkpoint, *options):
        """Return the mount point. It is unmounted when the test ends."""
        point = self.scratch / f"mnt{len(self.mounts)}"
        point.mkdir()
        self.mounts.append(point)
        self.run("mount", *options, checkpoint, point)
        return point

    def unmount_all(self):
        for point in self.mounts:
            subprocess.run(["fusermount3", "-uzq", point], check=False)


@pytest.fixture
def ckptfs(tmp_path_factory):
    tool = Ckptfs(tmp_path_factory.mktemp("ckptfs"))
    yield tool
    tool.unmount_all()


@pytest.fixture(scope="session")
def fixtures():
    return ROOT / "tests" / "fixtures"

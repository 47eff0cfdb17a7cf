"""The contenders. Each is a function of a Run that does its work once, and gives what finish() takes."""

import contextlib
import functools
import hashlib
import json
import mmap
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from dataclasses import dataclass, replace
from pathlib import Path

import bench_checks as checks
import bench_forks as forks

HERE = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("CKPTFS_BUILD", HERE.parents[1] / "build")).resolve()
CKPTFS = Path(os.environ.get("CKPTFS", BUILD / "ckptfs")).resolve()
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("CKPTFS_DEV_CACHE") or USER_CACHE / "ckptfs-dev") / "bench"
READ_SIZE = 1 << 20
PARTS = 16  # A part of 2 GB is still too large for the processor's cache to keep for the other side.
SLOW_MS = 5

# The untimed run leaves bytecode, as an installer would. Without it a peer would compile torch at every start.
os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=str(CACHE / "bytecode"))


class Failed(Exception):
    pass


@dataclass
class Sample:
    seconds: float
    peak: int | None = None  # resident bytes
    work_seconds: float | None = None  # a Python peer without its start and imports
    delivered: int | None = None  # bytes, where the rate is what counts


class Input:
    """A checkpoint and its truth. It is made on first use, and again when the script that makes it changes."""

    def __init__(self, name):
        self.folder = CACHE / name
        self.path = self.folder / "ckpt"
        self.maker = "bench_orbax.py" if name == "orbax" else "bench_inputs.py"

    @functools.cached_property
    def python(self):
        """The interpreter of the framework that writes it."""
        if self.folder.name != "orbax":
            return sys.executable
        return Path(call([HERE.parent / "tools" / "python-env", "jax"]).strip(), "bin", "python")

    @functools.cached_property
    def truth(self):
        script, stamp = HERE / self.maker, self.folder / "made-by.sha256"
        version = hashlib.sha256(script.read_bytes()).hexdigest()
        if not stamp.exists() or stamp.read_text() != version:
            print(f"Making {self.folder}", file=sys.stderr)
            path = os.pathsep.join([str(HERE.parent / "interop" / "writers"), *sys.path])
            call([self.python, script, self.folder.name, self.folder], env=os.environ | {"PYTHONPATH": path})
            os.sync()  # so that write-back runs beside no measurement, and the pages can be evicted
            stamp.write_text(version)
        return json.loads((self.folder / "truth.json").read_text())

    def files(self):
        assert self.truth
        return sorted(file for file in self.path.rglob("*") if file.is_file())

    def evict(self):
        """Drop the files from the page cache. That needs no root, but a virtual machine's host may cache them too."""
        for file in filter(Path.is_file, self.folder.rglob("*")):
            with open(file) as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@dataclass
class Run:
    """One run's surroundings: an empty state folder on disk, and a place for its output in tmpfs."""

    source: Input
    scratch: Path
    out: Path
    lasting: Path  # a folder that all runs of one side share
    checked: bool
    verbose: bool
    program: Path = CKPTFS

    def show(self, words):
        if self.verbose and self.checked:
            print("  $", shlex.join(map(str, words)), file=sys.stderr)
        return words

    def ckptfs(self, command, *arguments):
        return [self.program, command, "--state", self.scratch / "state", *arguments]

    def with_index(self, command, status=0):
        """The same run, with the state that the command has left. The run that is checked comes first, and makes it."""
        run = replace(self, scratch=self.lasting)
        if self.checked:
            call(run.ckptfs(command, self.source.path), status=status)
        return run

    def point(self, name):
        (self.scratch / name).mkdir()
        return self.scratch / name

    def check(self, function, *arguments):
        if self.checked:
            function(self.source, *(arguments or [self.out]))


@contextlib.contextmanager
def new_run(source, lasting, tmpfs, checked, verbose):
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch, tempfile.TemporaryDirectory(dir=tmpfs) as output:
        yield Run(source, Path(scratch), Path(output) / "out", lasting, checked, verbose)


def call(words, stdout=subprocess.PIPE, status=0, **options):
    done = subprocess.run(words, stdout=stdout, stderr=subprocess.PIPE, text=True, check=False, **options)
    if done.returncode != status:
        raise Failed(f"{shlex.join(map(str, words))}: status {done.returncode}\n{done.stderr[-3000:]}")
    return done.stdout


def timed(run, words, stdout=os.devnull, status=0):
    """Time a whole process. GNU time starts it, since a child of this process would inherit our peak memory."""
    report = run.out.with_name("peak")
    words = [shutil.which("time"), "-q", "-f", "%M", "-o", report, *run.show(words)]
    with open(stdout, "wb") as file:
        start = time.perf_counter()
        call(words, stdout=file, status=status)
        seconds = time.perf_counter() - start
    return Sample(seconds, peak=1024 * int(report.read_text()))


def export(path, check):
    def contender(run):
        sample = timed(run, run.ckptfs("export", run.source.path, path, run.out))
        run.check(check)
        return sample

    return contender


def export_mapped(run):
    path, assets = "views/arch=hf/export/state.pt", run.source.folder / "hf"
    sample = timed(run, run.ckptfs("export", run.source.path, path, run.out, "--hf-assets", assets))
    run.check(checks.state_pt, run.out, "hf:")
    return sample


def convert(template):
    def contender(run):
        like = Input(template)
        like.files()
        sample = timed(run, run.ckptfs("convert", run.source.path, run.out, "--like", like.path))
        if run.checked:
            with mounted(run, run.out) as (point, _):
                run.check(checks.converted, point)
        return sample

    return contender


def merge(*options, copies=1):
    def contender(run):
        sample = timed(run, run.ckptfs("merge", *[run.source.path] * copies, *options, "-o", run.out))
        run.check(checks.exact_mean)
        return sample

    return contender


def with_program(contender, program):
    """The same work, done by another build of ckptfs."""
    return lambda run: contender(replace(run, program=program))


def stats(run):
    sample = timed(run, run.ckptfs("stats", "--json", run.source.path), run.out)
    run.check(checks.statistics)
    return sample


def first_timeline(run):
    sample = timed(run, run.ckptfs("timeline", "--json", run.source.path), run.out, status=1)
    run.check(checks.accident)
    return sample


def second_timeline(run):
    return first_timeline(run.with_index("timeline", status=1))


def first_listing(run):
    sample = timed(run, run.ckptfs("ls", "--json", run.source.path), run.out)
    run.check(checks.listing)
    if run.checked:
        run.check(checks.whole_index, json.loads(call(run.ckptfs("cat", run.source.path, "info.json")))["index"])
    return sample


def second_listing(run):
    return first_listing(run.with_index("ls"))


def cp(run):
    sample = timed(run, ["cp", "-r", run.source.path, run.out])
    run.check(checks.copy)
    return sample


def cat(run):
    return timed(run, ["cat", *run.source.files()])


def python_peer(name, check):
    def contender(run):
        log = run.out.with_name("log")
        sample = timed(run, [run.source.python, HERE / "bench_peers.py", name, run.source.path, run.out], log)
        sample.work_seconds = float(log.read_text().split()[-1])
        run.check(check)
        return sample

    return contender


servers = contextlib.ExitStack()


@functools.cache
def loading_server(script):
    paths = os.pathsep.join(map(str, [BUILD / "src" / "python", HERE.parent / "interop" / "writers"]))
    one_rank = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "RANK": "0", "WORLD_SIZE": "1"}
    return servers.enter_context(
        forks.server([sys.executable, HERE / script], os.environ | one_rank | {"PYTHONPATH": paths})
    )


def call_loader(run, script, *arguments):
    """A run that is checked has the loader write its digests to the output."""
    run.show([script, *arguments])
    answer = loading_server(script)(*arguments, run.out if run.checked else None)
    if "error" in answer:
        raise Failed(f"{script}: {answer['error']}")
    return answer["result"]


def load(loader, folder=None):
    """The time of a load into existing tensors, and its memory beyond them."""

    def contender(run):
        places = folder or run.source.path, run.source.folder / "truth.json", run.scratch / "state"
        seconds, beyond = call_loader(run, "bench_loads.py", loader, *places)
        run.check(checks.digests)
        return Sample(seconds, peak=beyond)

    return contender


def finish(*works):
    """Each work is a Sample, or a generator that does a part of it at a time. Those take turns until all are done."""
    samples = list(works)
    while waiting := [number for number, work in enumerate(samples) if isinstance(work, Generator)]:
        for number in waiting:
            try:
                next(samples[number])
            except StopIteration as end:
                samples[number] = end.value
    return samples


def read_in_parts(files):
    """The one reader of every mount: a single thread, a mebibyte a call."""
    sample = Sample(0, delivered=0)
    with mmap.mmap(-1, READ_SIZE, flags=mmap.MAP_PRIVATE) as buffer:
        for part in range(PARTS):
            start = time.perf_counter()
            for name in files[part * len(files) // PARTS : (part + 1) * len(files) // PARTS]:
                with open(name, "rb", buffering=0) as file:
                    while count := file.readinto(buffer):
                        sample.delivered += count
            sample.seconds += time.perf_counter() - start
            yield
    return sample


def read_files(files):
    return finish(read_in_parts(list(files)))[0]


@contextlib.contextmanager
def daemon(run, words, point):
    """Run a daemon that stays in the foreground, and yield a function that gives its peak memory."""

    def peak():
        status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
        return 1024 * int(status["VmHWM"].split()[0])

    process = subprocess.Popen(run.show(words), stdout=subprocess.DEVNULL)
    try:
        while not point.is_mount():
            if process.poll() is not None:
                raise Failed(f"{shlex.join(map(str, words))}: status {process.returncode}")
            time.sleep(0.005)
        yield peak
    finally:
        subprocess.run(["fusermount3", "-uzq", point], check=False)
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextlib.contextmanager
def mounted(run, checkpoint, *options):
    point = run.point("mnt")
    with daemon(run, run.ckptfs("mount", "-f", *options, checkpoint, point), point) as peak:
        yield point, peak


def read_mount(*options, view=".", suffix=".npy", dtype="float32", stored=1):
    """The first read of every tensor, on a new mount with a new index. A byte that is read counts `stored` times."""

    def contender(run):
        with mounted(run, run.source.path, *options) as (point, peak):
            sample = yield from read_in_parts([point / view / (path + suffix) for path in run.source.truth])
            sample.peak, sample.delivered = peak(), stored * sample.delivered
            run.check(checks.tree, point / view, suffix, dtype)
        return sample

    return contender


def write_mount(earlier=1, count=200):
    """Time `count` durable writes of one rank's part of a tensor, after `earlier` writes that are not timed."""

    def contender(run):
        with mounted(run, run.source.path, "--allow-overwrite") as (point, peak):
            names = sorted(os.listdir(point / "model"))
            ranks = [point / "views" / "dim0=2" / f"rank{rank}" / "model" for rank in range(2)]
            files = [(rank / name).with_suffix(".bin") for name in names[:1000] for rank in ranks][: earlier + count]
            values = [number.to_bytes(4, "little") * 32 for number in range(len(files))]
            seconds = 0
            for number, (file, value) in enumerate(zip(files, values, strict=True)):
                start = time.perf_counter()
                file.write_bytes(value)
                if number >= earlier:
                    seconds += time.perf_counter() - start
                    yield
            if run.checked:
                checks.require([file.read_bytes() for file in files] == values, "a written value did not come back")
            return Sample(seconds / count, peak=peak())

    return contender


def readahead_setting(point):
    device = point.stat().st_dev
    return Path(f"/sys/class/bdi/{os.major(device)}:{os.minor(device)}/read_ahead_kb")


def read_idle(*options):
    """As many files as ckptfs has, of the same sizes, and with the kernel's readahead that ckptfs's mount has."""

    def contender(run):
        with mounted(run, run.source.path, *(options or ["--no-direct-io"])) as (point, _):
            sizes = [(point / f"{path}.npy").stat().st_size for path in run.source.truth]
            setting = readahead_setting(point)
            readahead = setting.read_text() if setting.exists() else None
        point = run.point("idle")
        with daemon(run, [BUILD / "idlefs", *options, point], point) as peak:
            if readahead and readahead_setting(point).read_text() != readahead:
                readahead_setting(point).write_text(readahead)
            sample = yield from read_in_parts([point / f"{number}.{size}" for number, size in enumerate(sizes)])
            sample.peak = peak()
        checks.require(sample.delivered == sum(sizes), "idlefs gave the wrong number of bytes")
        return sample

    return contender


def read_rank_files(run):
    return read_files(run.source.files())


@contextlib.contextmanager
def slow_storage(run):
    """Yield the checkpoint's slow path and its one tensor. The index is made first: only the read is to be timed."""
    (path,) = run.source.truth
    point = run.point("slow")
    call(run.show([BUILD / "slowfs", run.source.path, point, str(SLOW_MS)]))
    try:
        call(run.ckptfs("ls", point))
        yield point, f"{path}.bin"
    finally:
        subprocess.run(["fusermount3", "-uzq", point], check=False)


def slow_mount(*options):
    def contender(run):
        with slow_storage(run) as (checkpoint, file), mounted(run, checkpoint, *options) as (point, peak):
            sample = read_files([point / file])
            sample.peak = peak()
            run.check(checks.only_tensor, point / file)
        return sample

    return contender


def slow_cat(*options):
    def contender(run):
        with slow_storage(run) as (checkpoint, file):
            sample = timed(run, run.ckptfs("cat", *options, checkpoint, file), run.out)
        run.check(checks.only_tensor)
        return sample

    return contender

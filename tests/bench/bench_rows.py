"""The rows of the benchmark: what is compared with what, and the target."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import bench_checks as checks
import bench_resumes as resumes
import bench_runs as runs
import bench_scale as scale
from bench_peers import ONE_TENSOR

MIB = 1 << 20


@dataclass
class Row:
    name: str
    work: str
    source: str
    ours: Callable
    peer_name: str
    peer: Callable
    target: float | None = None  # the least speed, as a multiple of the peer's
    memory: Callable | None = None  # the most memory, from the peer's
    peer_source: str | None = None  # where it is not ours
    without_imports: bool = False  # the target is against the peer's work alone
    cold: bool = False


# The inputs whose large pickles ckptfs reads into huge pages. For the others it needs a few, as buffers.
HUGE_PAGE_BYTES = {"million-pieces": 768 * MIB, "tenth-of-pieces": 96 * MIB, "100000-tensors": 96 * MIB}


def bounded(_peer):
    return 64 * MIB


def a_fifth(peer):
    return peer / 5


def flat(peer):
    return peer + 8 * MIB


STATE_PT = runs.export("export/state.pt", checks.state_pt)
CACHED, DIRECT = "--no-direct-io", "--direct-io"


def sharded(source, read_target):
    def row(name, work, *rest):
        return Row(f"{name}-{source}", f"{work} ({source})", source, *rest)

    cached, direct = runs.read_mount(CACHED), runs.read_mount(DIRECT)
    yield row("read", "read through the page cache", cached, "idle daemon", runs.read_idle(), read_target, bounded)
    yield row("direct", "read with direct I/O", direct, "idle daemon", runs.read_idle(DIRECT), 0.9, bounded)
    cast = runs.read_mount(view="views/dtype=bfloat16", suffix=".bin", dtype="bfloat16", stored=2)
    yield row("cast", "read as bfloat16, in stored bytes", cast, "plain read", runs.read_mount(), 1)
    yield row("export", "export all to state.pt", STATE_PT, "cp -r", runs.cp, 1, bounded)
    yield row("stats", "stats of everything", runs.stats, "cat", runs.cat, 0.5, bounded)


def scripts():
    """Against what users would write with torch. These have no target."""
    one = runs.export("optim/{}/{}.npy".format(*ONE_TENSOR), checks.one_tensor)
    for name, work, ours, peer_name, script, check in (
        ("one", "get one tensor out", one, "dcp.load", "load_one", checks.one_tensor),
        ("torch-export", "export all to state.pt", STATE_PT, "dcp_to_torch_save", "dcp_to_torch_save", checks.state_pt),
        (
            "torch-stats",
            "stats of everything",
            runs.stats,
            "dcp.load, reductions",
            "load_and_reduce",
            checks.statistics,
        ),
    ):
        yield Row(f"{name}-rows", work, "rows", ours, peer_name, runs.python_peer(script, check))


def cold():
    for name, work, ours, peer_name, peer in (
        ("read", "read the mount", runs.read_mount(), "the rank files", runs.read_rank_files),
        ("export", "export all to state.pt", STATE_PT, "cp -r", runs.cp),
        ("stats", "stats of everything", runs.stats, "cat", runs.cat),
    ):
        yield Row(f"cold-{name}", f"cold: {work}", "rows", ours, peer_name, peer, cold=True)


def widening():
    plain = runs.read_mount(suffix=".bin", dtype="bfloat16")
    yield Row("widen", "read bfloat16 as .npy", "bfloat16", runs.read_mount(), "plain read", plain, 0.8)


def resuming():
    for name, path in (("dcp", "export/dcp"), ("resharded", "views/dim0=1/export/dcp")):
        ours, work = resumes.from_mount(resumes.dcp_load, path), f"dcp.load from {path}"
        yield Row(f"resume-{name}", work, "rows", ours, "the folder", resumes.from_folder, 0.7, bounded)
    for name, source, loader, prefix, path, options in (
        ("pretrained", "titan", "from_pretrained", "hf:model/", "views/arch=hf/export/hf", resumes.with_assets),
        ("deepspeed", "zero3", "load_checkpoint", "optim/", "export/resume", resumes.like_one_rank),
    ):
        how = resumes.trainer(loader, prefix), path, options
        ours, peer = resumes.from_mount(*how), resumes.from_copy(*how)
        yield Row(f"resume-{name}", f"{loader} from {path}", source, ours, "an exported copy", peer, 0.7, bounded)


def zero3():
    for name, path, script, check, *targets in (
        ("weights", "export/model.safetensors", "zero_to_fp32", checks.master_weights, 20, bounded),
        ("universal", "export/universal", "ds_to_universal", checks.universal, 15),
    ):
        ours, peer = runs.export(path, check), runs.python_peer(script, check)
        yield Row(f"zero3-{name}", f"ZeRO-3 to {name}", "zero3", ours, script, peer, *targets)


def conversions():
    for source, template, work in (
        ("rows", "zero3", "convert FSDP to ZeRO-3"),
        ("zero3", "rows", "convert ZeRO-3 to FSDP"),
        ("columns", "rows", "convert FSDP, columns to rows"),
    ):
        yield Row(f"convert-{source}", work, source, runs.convert(template), "cp -r", runs.cp, 1, bounded)


def loading():
    ours, torchs = runs.load("reader"), runs.load("file_system_reader")
    for source in ("rows", "columns"):
        yield Row(
            f"reader-{source}", f"dcp.load with Reader ({source})", source, ours, "FileSystemReader", torchs, 4, bounded
        )
    work, peer = "dcp.load with Reader (safetensors)", runs.load("load_file")
    yield Row("reader-safetensors", work, "safetensors", ours, "load_file, copy_", peer, 1, bounded)


def merges():
    """Each input is opened by itself, so a mean of one checkpoint 30 times over costs what one of 30 would."""
    ours, peer = runs.merge("--last", "3"), runs.python_peer("load_and_average", checks.rough_mean)
    work = "mean of three checkpoints"
    yield Row("merge", work, "three-steps", ours, "dcp.load, save_file", peer, 4, bounded, without_imports=True)
    many, few = runs.merge(copies=30), runs.merge(copies=3)
    work = "mean of 30 checkpoints"
    yield Row("merge-30", work, "tenth-of-bytes", many, "itself on 3", few, 1 / 11, lambda peak: peak + 27 * 2 * MIB)


def orbax():
    """The memory is 64 MiB, and one of the largest chunks for each thread."""
    peer, most = runs.python_peer("orbax_restore", checks.element_count), (64 + 32 * os.cpu_count()) * MIB
    work = "export all of Orbax to state.pt"
    yield Row(
        "orbax-export", work, "orbax", STATE_PT, "restore to NumPy", peer, 2, lambda _: most, without_imports=True
    )


def indexing():
    peer = runs.python_peer("read_metadata", checks.piece_count)
    for name, work, ours, *targets in (
        ("index-first", "index 1,024 ranks x 1,000 tensors", runs.first_listing, 8, a_fifth),
        ("index-again", "the same again, from the index", runs.second_listing, 200),
    ):
        yield Row(name, work, "million-pieces", ours, "read_metadata", peer, *targets, without_imports=True)


def timelines():
    first, second = runs.first_timeline, runs.second_timeline
    yield Row("timeline-first", "timeline of a run of 6 steps", "run", first, "cat", runs.cat, 0.5, bounded)
    yield Row("timeline-again", "the same again, from the index", "run", second, "the first time", first, 20, bounded)


def scaling():
    """Against itself on a tenth of the input. "About ten times the time" is taken as eleven."""
    for what, name, contender, source, memory in (
        ("bytes", "export", STATE_PT, "rows", flat),
        ("bytes", "stats", runs.stats, "rows", flat),
        ("pieces", "index", runs.first_listing, "million-pieces", None),
        ("pieces", "stats", runs.stats, "million-pieces", None),
    ):
        work, tenth = f"{name}, ten times the {what}", f"tenth-of-{what}"
        yield Row(
            f"scale-{what}-{name}", work, source, contender, "itself on a tenth", contender, 1 / 11, memory, tenth
        )


def writes():
    """Against itself. "The same cost" is taken as at most a quarter more."""
    first, last = runs.write_mount(), runs.write_mount(earlier=1800)
    work = "one write, among 100,000 tensors"
    yield Row("write-tensors", work, "100000-tensors", first, "among 1,000", first, 0.8, peer_source="1000-tensors")
    yield Row(
        "write-count", "one write, of the last 200 of 2,000", "1000-tensors", last, "of the first 200", first, 0.8
    )


def slow_storage():
    for source in ("rows", "columns"):
        for name, contender in (("mount", runs.slow_mount), ("cat", runs.slow_cat)):
            work = f"{name}: 64 files, {runs.SLOW_MS} ms a call ({source})"
            peer = contender("--no-readahead")
            yield Row(f"slow-{name}-{source}", work, f"64-{source}", contender(), "--no-readahead", peer, 8)


PAIRS = zip(sharded("rows", 0.9), sharded("columns", 0.8), strict=True)
ROWS = [
    *(row for pair in PAIRS for row in pair),
    *scripts(),
    *resuming(),
    *widening(),
    *zero3(),
    *conversions(),
    *merges(),
    Row(
        "mapped",
        "export torchtitan as Hugging Face",
        "titan",
        runs.export_mapped,
        "unmapped",
        STATE_PT,
        1 / 1.2,
        bounded,
    ),
    *loading(),
    *orbax(),
    *indexing(),
    *timelines(),
    *scaling(),
    *scale.rows(Row, bounded),
    *writes(),
    *slow_storage(),
    *cold(),
]

"""The rows that stand for users' jobs, which docs/performance.md shows, and the physical limit of each."""

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import bench_runs as runs

PIECE = 64 << 20


def on_all_cores(run, writes):
    """Read the source's files on all cores, and perhaps write them to tmpfs."""
    pieces = [(file, start) for file in run.source.files() for start in range(0, file.stat().st_size, PIECE)]

    def move(number):
        file, start = pieces[number]
        with (
            mmap.mmap(-1, 256 << 10, flags=mmap.MAP_PRIVATE) as buffer,
            open(file, "rb") as source,
            open(f"{run.out}.{number}", "wb", buffering=0) as out,
        ):
            for offset in range(start, start + PIECE, len(buffer)):
                count = os.preadv(source.fileno(), [buffer], offset)
                if writes:
                    out.write(memoryview(buffer)[:count])

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        start = time.perf_counter()
        list(pool.map(move, range(len(pieces))))
        return runs.Sample(time.perf_counter() - start)


def read(run):
    return on_all_cores(run, writes=False)


def copy(run):
    return on_all_cores(run, writes=True)


def a_third_of(limit):
    """The weights are a third of a checkpoint that has Adam's moments."""
    return lambda run: runs.Sample(limit(run).seconds / 3)


def read_three_write_one(run):
    return runs.Sample((2 * read(run).seconds + copy(run).seconds) / 3)


def start(run):
    return runs.timed(run, [run.program, "--version"])


@dataclass
class Job:
    title: str
    limit: object
    limit_name: str


READ, COPY = (read, "read"), (copy, "copy")
JOBS = {
    "convert-rows": Job("convert FSDP to ZeRO-3", *COPY),
    "torch-export-rows": Job("DCP to one `.pt`", *COPY),
    "zero3-weights": Job("ZeRO-3 to its weights", a_third_of(copy), "copy"),
    "zero3-universal": Job("ZeRO-3 to a universal checkpoint", *COPY),
    "mapped": Job("torchtitan to Hugging Face's layout", *COPY),
    "merge": Job("mean of three checkpoints", read_three_write_one, "read, copy"),
    "orbax-export": Job("Orbax to one `.pt`", *COPY),
    "resume-dcp": Job("`dcp.load` from the mount", *READ),
    "resume-deepspeed": Job("DeepSpeed resumes from the mount", *READ),
    "resume-pretrained": Job("`from_pretrained` from the mount", a_third_of(read), "read"),
    "reader-rows": Job("`dcp.load` through `Reader`", *READ),
    "one-rows": Job("get one tensor out", start, "start"),
    "torch-stats-rows": Job("statistics of every tensor", *READ),
    "timeline-first": Job("timeline of a run", *READ),
    "index-first": Job("open a million pieces", start, "start"),
}

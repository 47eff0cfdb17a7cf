"""Measure ckptfs beside its peers, on checkpoints of about 2 GB that PyTorch and DeepSpeed wrote.

docs/performance.md describes the method.

The checkpoints take 31 GB, and are kept beside the Python environments.
Exit status: 0; 1 if a target was missed; 2 if something failed or gave a wrong output.
"""

import argparse
import fnmatch
import functools
import math
import shutil
import sys
import tempfile
import time
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path

import bench_checks as checks
import bench_report as report
import bench_runs as runs
from bench_jobs import JOBS
from bench_memory import WarmMemory, warm_huge_pages
from bench_rows import HUGE_PAGE_BYTES, ROWS

FEWEST_RUNS, MOST_RUNS, SECONDS_A_ROW = 3, 61, 150
SECONDS_FOR_FEWEST = 15  # A row that is far from its target may stop after this long, with fewer runs.
source_named = functools.cache(runs.Input)
memory = WarmMemory()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="names or globs of the rows to run; all by default")
    parser.add_argument("--list", action="store_true", help="list the rows")
    parser.add_argument("--runs", type=int, help=f"timed runs of each side; else up to {MOST_RUNS}")
    parser.add_argument("--against", type=Path, metavar="PROGRAM", help="make another build the peer of each row")
    parser.add_argument("--tmpfs", default="/dev/shm", metavar="DIR", help="where output goes; it needs 4 GB")
    parser.add_argument("--markdown", action="store_true", help="end with the table of users' jobs, as Markdown")
    parser.add_argument("--chart", metavar="FILE.svg", help="draw those jobs")
    parser.add_argument("-v", "--verbose", action="store_true", help="show the commands, and each run's times")
    options = parser.parse_args()
    for pattern in options.rows:
        if not fnmatch.filter([row.name for row in ROWS], pattern):
            parser.error(f"no row matches {pattern}; --list shows the names")
    if options.runs is not None and options.runs < 1:
        parser.error("--runs must be at least 1")
    if not shutil.which("time"):
        parser.error("GNU time is needed to measure memory; install the package `time`")
    return options


def is_settled(result):
    """Whether more pairs could hardly change the verdict: all are far from the target, or a sign test says so."""
    speeds, target = result.speeds, result.row.target
    if target is None or min(speeds) > 1.5 * target or max(speeds) < target / 1.5:
        return True
    fewer = min(sum(speed >= target for speed in speeds), sum(speed < target for speed in speeds))
    return sum(math.comb(len(speeds), count) for count in range(fewer + 1)) / 2 ** len(speeds) < 0.02


def measure(row, options, folder):
    result = report.Result(row, [], [])
    sides = [
        (row.ours, source_named(row.source), result.ours),
        (row.peer, source_named(row.peer_source or row.source), result.peer),
    ]

    def work(contender, source, checked=False):
        lasting = folder / ("ours" if contender is row.ours else "peer")
        with runs.new_run(source, lasting, options.tmpfs, checked, options.verbose) as run:
            if row.cold:
                source.evict()
            warm_huge_pages(HUGE_PAGE_BYTES.get(source.folder.name, 32 << 20))
            done = contender(run)
            if row.cold or not isinstance(done, Generator):  # In turns, one side would warm the other's input.
                return runs.finish(done)[0]
            return (yield from done)

    def once(*arguments, **keywords):
        return runs.finish(work(*arguments, **keywords))[0]

    def enough(count):
        if options.runs or not count:
            return count == options.runs
        seconds = time.monotonic() - start
        if count < FEWEST_RUNS:
            return seconds > SECONDS_FOR_FEWEST and is_settled(result)
        return count == MOST_RUNS or seconds > SECONDS_A_ROW or is_settled(result)

    for stamp in runs.CACHE.glob("*/made-by.sha256"):
        if stamp.parent not in (source.folder for _, source, _ in sides):
            source_named(stamp.parent.name).evict()  # The kernel would otherwise have to make room during the runs.
    memory.renew()
    for contender, source, _ in sides:
        runs.read_files(source.files())
        once(contender, source, checked=True)
    start = time.monotonic()
    while not enough(len(result.ours)):
        before = time.monotonic()
        if memory.renew():
            start += time.monotonic() - before
            if options.verbose:
                print("  The memory was compacted, and has been warmed again.", file=sys.stderr)
        order = sides[::-1] if len(result.ours) % 2 else sides
        pair = runs.finish(*(work(contender, source) for contender, source, _ in order))
        for (*_, samples), sample in zip(order, pair, strict=True):
            samples.append(sample)
        if options.verbose:
            print("  " + " against ".join(f"{samples[-1].seconds:.3f} s" for *_, samples in sides), file=sys.stderr)
    if row.name in JOBS:
        result.limit = min(once(JOBS[row.name].limit, sides[0][1]).seconds for _ in range(FEWEST_RUNS))
    return result


def against(rows, program):
    """Each piece of work once, with the target of being at most a tenth slower than the other build."""
    changed = {
        "peer_name": "the other build",
        "target": 1 / 1.1,
        "memory": None,
        "peer_source": None,
        "without_imports": False,
    }
    first = {(row.ours, row.source, row.cold): row for row in reversed(rows)}
    return [replace(row, peer=runs.with_program(row.ours, program), **changed) for row in rows if row in first.values()]


def main():
    options = parse_arguments()
    rows = [row for row in ROWS if any(fnmatch.fnmatch(row.name, pattern) for pattern in options.rows or ["*"])]
    rows = against(rows, options.against.resolve()) if options.against else rows
    if options.list:
        print("\n".join(f"{row.name:21} {row.work}, against {row.peer_name}" for row in rows))
        return 0
    runs.CACHE.mkdir(parents=True, exist_ok=True)
    print(f"{report.machine()}\n\n{report.line(report.COLUMNS)}", flush=True)
    results = []
    for row in rows:
        try:
            with tempfile.TemporaryDirectory(dir=runs.CACHE) as folder:
                results.append(measure(row, options, Path(folder)))
            print(report.line(results[-1].cells()), flush=True)
        except (runs.Failed, checks.Wrong, OSError) as error:
            print(f"{row.name}: {type(error).__name__}: {error}", file=sys.stderr)
    jobs = [result for name in JOBS for result in results if result.row.name == name]
    if options.markdown:
        print(f"\n{report.jobs_table(jobs)}")
    if options.chart:
        report.chart(jobs, options.chart)
    verdicts = [result.met for result in results if result.met is not None]
    print(f"\n{sum(verdicts)} of {len(verdicts)} targets met; {len(rows) - len(results)} rows failed.")
    return 2 if len(results) < len(rows) else 0 if all(verdicts) else 1


if __name__ == "__main__":
    with runs.servers:
        sys.exit(main())

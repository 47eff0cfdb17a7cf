"""Measure ckptfs beside its peers, on checkpoints of about 2 GB that PyTorch and DeepSpeed wrote.

Method
  - Each side runs once untimed, and its output is checked against the tensors that were saved. Then the sides take
    turns, and swap who goes first. A figure is the median, with half the range after it; memory is the largest peak.
  - Every run of ckptfs starts without an index, and a command's time includes making it, except in index-again and
    the slow-storage rows. Output goes to tmpfs. The checkpoint is in the page cache, except in the cold rows.
  - All mounts have one reader: one thread, 1 MiB a call, every tensor once, on a new mount; mounting is not timed.
    A rate counts the bytes that reach the reader: half of those stored for a cast to bfloat16, twice for widening.
  - A Python peer is timed as a whole process, and again without its start and imports. Its memory includes mapped
    files; for ds_to_universal it is that of the largest of its processes.
  - The reader rows time both sides within their process, from opening the checkpoint to the last byte in tensors that
    exist already. Their memory is what the load adds to those.
  - Speed is the peer's time over ours, or our rate over the peer's: more is better. Targets go by the medians. The
    ratio of the two sides' best runs is shown too: where it is far from that of the medians, the row is mostly noise.

The checkpoints take 8 GB, and are kept beside the Python environments.
Exit status: 0; 1 if a target was missed; 2 if something failed or gave a wrong output.
"""

import argparse
import fnmatch
import functools
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

import bench_checks as checks
import bench_report as report
import bench_runs as runs
from bench_rows import ROWS

FEWEST_RUNS, MOST_RUNS, SECONDS_A_ROW = 3, 15, 15
source_named = functools.cache(runs.Input)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="names or globs of the rows to run; all by default")
    parser.add_argument("--list", action="store_true", help="list the rows")
    parser.add_argument("--runs", type=int, help=f"timed runs of each side; else {FEWEST_RUNS} to {MOST_RUNS}, by time")
    parser.add_argument("--against", type=Path, metavar="PROGRAM", help="make another build the peer of each row")
    parser.add_argument("--tmpfs", default="/dev/shm", metavar="DIR", help="where output goes; it needs 4 GB")
    parser.add_argument("--markdown", action="store_true", help="print the table as Markdown")
    parser.add_argument("--chart", metavar="FILE.svg", help="draw the results")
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


def measure(row, options):
    sides = [(row.ours, source_named(row.source), []), (row.peer, source_named(row.peer_source or row.source), [])]

    def once(contender, source, checked=False):
        with runs.new_run(source, options.tmpfs, checked, options.verbose) as run:
            if row.cold:
                source.evict()
            return contender(run)

    def enough(count):
        if options.runs:
            return count == options.runs
        return count == MOST_RUNS or (count >= FEWEST_RUNS and time.monotonic() - start > SECONDS_A_ROW)

    for contender, source, _ in sides:
        runs.read_files(source.files())
        once(contender, source, checked=True)
    start, count = time.monotonic(), 0
    while not enough(count):
        for contender, source, samples in reversed(sides) if count % 2 else sides:
            samples.append(once(contender, source))
        count += 1
        if options.verbose:
            print("  " + " against ".join(f"{samples[-1].seconds:.3f} s" for *_, samples in sides), file=sys.stderr)
    return report.Result(row, *(report.Figures(samples) for *_, samples in sides))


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
    print(f"{report.machine()}\n\n{report.heading(options.markdown)}", flush=True)
    results = []
    for row in rows:
        try:
            results.append(measure(row, options))
            print(report.result_line(results[-1], options.markdown), flush=True)
        except (runs.Failed, checks.Wrong, OSError) as error:
            print(f"{row.name}: {type(error).__name__}: {error}", file=sys.stderr)
    if options.chart:
        report.chart(results, options.chart)
    verdicts = [result.met for result in results if result.met is not None]
    print(f"\n{sum(verdicts)} of {len(verdicts)} targets met; {len(rows) - len(results)} rows failed.")
    return 2 if len(results) < len(rows) else 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Results as a table, plain or Markdown, and as a chart."""

import importlib.metadata
import os
import platform
import re
import statistics
from dataclasses import dataclass
from pathlib import Path

import bench_runs as runs
from bench_rows import MIB, Row

# Heading: width in the plain table.
COLUMNS = {
    "row": 20,
    "ckptfs": 16,
    "memory": 9,
    "peer": 20,
    "peer's": 16,
    "no imports": 10,
    "peer's memory": 13,
    "speed": 7,
    "speed, no imports": 17,
    "speed, best runs": 16,
    "target": 27,
    "met": 3,
}


class Figures:
    """One contender's samples: the medians of the times, and the largest peak."""

    def __init__(self, samples):
        times = [sample.seconds for sample in samples]
        first = samples[0]
        self.seconds = statistics.median(times)
        self.best = min(times)
        self.spread = (max(times) - min(times)) / 2 / self.seconds
        self.work_seconds = first.work_seconds and statistics.median(sample.work_seconds for sample in samples)
        self.peak = first.peak and max(sample.peak for sample in samples)
        self.delivered = first.delivered

    def __str__(self):
        much = (self.delivered or 0) > 100 * MIB
        figure = f"{self.delivered / self.seconds / 1e9:.2f} GB/s" if much else duration(self.seconds)
        return f"{figure} ±{self.spread:.0%}"


@dataclass
class Result:
    row: Row
    ours: Figures
    peer: Figures

    @property
    def volume(self):
        return self.ours.delivered / self.peer.delivered if self.ours.delivered else 1

    @property
    def speed(self):
        return self.volume * self.peer.seconds / self.ours.seconds

    @property
    def speed_of_best_runs(self):
        """A busy host only adds time, so this shows where noise has moved the medians. It decides no target."""
        return self.volume * self.peer.best / self.ours.best

    @property
    def speed_without_imports(self):
        return self.peer.work_seconds and self.peer.work_seconds / self.ours.seconds

    @property
    def memory_limit(self):
        return self.row.memory and self.row.memory(self.peer.peak)

    @property
    def met(self):
        """None where there is no target."""
        if self.row.target is None:
            return None
        speed = self.speed_without_imports if self.row.without_imports else self.speed
        return speed >= self.row.target and (not self.memory_limit or self.ours.peak <= self.memory_limit)

    def cells(self):
        row = self.row
        target = [times(row.target) + (" (no imports)" if row.without_imports else ""), size(self.memory_limit)]
        return [
            str(self.ours),
            size(self.ours.peak),
            row.peer_name,
            str(self.peer),
            duration(self.peer.work_seconds),
            size(self.peer.peak),
            times(self.speed),
            times(self.speed_without_imports),
            times(self.speed_of_best_runs),
            ", ".join(filter(None, target)),
            {None: "", True: "yes", False: "NO"}[self.met],
        ]


def duration(seconds):
    return "" if seconds is None else f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms"


def size(count):
    return "" if count is None else f"{count / MIB:.0f} MiB"


def times(ratio):
    return "" if ratio is None else f"{ratio:.0f}x" if ratio >= 100 else f"{ratio:.{2 if ratio < 0.1 else 3}g}x"


def line(cells, markdown):
    if markdown:
        return "| " + " | ".join(cells) + " |"
    return "  ".join(cell.ljust(width) for cell, width in zip(cells, COLUMNS.values(), strict=True)).rstrip()


def heading(markdown):
    return line(COLUMNS, markdown) + ("\n" + "|---" * len(COLUMNS) + "|" if markdown else "")


def result_line(result, markdown):
    return line([result.row.work if markdown else result.row.name, *result.cells()], markdown)


def machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else platform.machine()}"]
    parts += [f"Linux {platform.release()}", runs.call([runs.CKPTFS, "--version"]).strip().replace("\n", ", ")]
    parts += [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "deepspeed")]
    return ", ".join(parts)


def chart(results, file):
    """A bar for each row: our speed over the peer's. Rows that compare inputs of two sizes are left out."""
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    results = [result for result in results if not result.row.peer_source]
    pyplot.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "ckptfs"})
    figure, axes = pyplot.subplots(figsize=(10, 1.3 + 0.24 * len(results)), layout="constrained")
    speeds = [result.speed for result in results]
    places = range(len(results))
    axes.barh(places, [speed - 1 for speed in speeds], left=1, height=0.7, color="#7aa6d2")
    for place, speed in enumerate(speeds):
        axes.text(1.01, place, times(speed), va="center", transform=axes.get_yaxis_transform())
    for label, marker, color, values in (
        ("target", "|", "#b2182b", [result.row.target for result in results]),
        ("without the peer's imports", ".", "black", [result.speed_without_imports for result in results]),
    ):
        axes.plot([value or float("nan") for value in values], places, marker, color=color, markersize=9, label=label)
    axes.axvline(1, color="gray", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.set(xscale="log", xlabel="speed of ckptfs, as a multiple of the peer's", ylim=(len(results) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(places, [f"{result.row.work}  vs  {result.row.peer_name}" for result in results])
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(file, metadata={"Date": None})

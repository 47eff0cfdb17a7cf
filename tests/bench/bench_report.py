"""Results as a table of every row, and users' jobs as Markdown and as a chart."""

import importlib.metadata
import os
import platform
import re
import statistics
from dataclasses import dataclass
from pathlib import Path

import bench_runs as runs
from bench_jobs import JOBS
from bench_rows import MIB, Row

# Heading: width in the plain table.
COLUMNS = {
    "row": 22,
    "ckptfs": 10,
    "memory": 8,
    "peer": 22,
    "peer's": 10,
    "no imports": 10,
    "memory ": 9,
    "speed": 7,
    "middle half": 16,
    "pairs": 5,
    "target": 27,
    "met": 3,
}


def median_of(samples, field="seconds"):
    return getattr(samples[0], field) and statistics.median(getattr(sample, field) for sample in samples)


def peak_of(samples):
    return samples[0].peak and max(sample.peak for sample in samples)


def figure_of(samples):
    delivered, seconds = samples[0].delivered or 0, median_of(samples)
    return f"{delivered / seconds / 1e9:.2f} GB/s" if delivered > 100 * MIB else duration(seconds)


@dataclass
class Result:
    row: Row
    ours: list
    peer: list
    limit: float | None = None  # seconds

    @property
    def speeds(self):
        """One for each pair of runs. The two are neighbours in time, so a change in the machine's pace cancels."""
        field = "work_seconds" if self.row.without_imports else "seconds"
        return [
            (ours.delivered / peer.delivered if ours.delivered else 1) * getattr(peer, field) / ours.seconds
            for ours, peer in zip(self.ours, self.peer, strict=True)
        ]

    @property
    def speed(self):
        return statistics.median(self.speeds)

    @property
    def memory_limit(self):
        return self.row.memory and self.row.memory(peak_of(self.peer))

    @property
    def met(self):
        """None where there is no target."""
        if self.row.target is None:
            return None
        return self.speed >= self.row.target and (not self.memory_limit or peak_of(self.ours) <= self.memory_limit)

    def cells(self):
        row, speeds = self.row, sorted(self.speeds)
        target = [times(row.target) + (" (no imports)" if row.without_imports else ""), size(self.memory_limit)]
        return [
            row.name,
            figure_of(self.ours),
            size(peak_of(self.ours)),
            row.peer_name,
            figure_of(self.peer),
            duration(median_of(self.peer, "work_seconds")),
            size(peak_of(self.peer)),
            times(self.speed),
            f"{times(speeds[len(speeds) // 4])} to {times(speeds[-1 - len(speeds) // 4])}",
            str(len(speeds)),
            ", ".join(filter(None, target)),
            {None: "", True: "yes", False: "NO"}[self.met],
        ]

    def job_cells(self):
        row, job = self.row, JOBS[self.row.name]
        peer = median_of(self.peer, "work_seconds" if row.without_imports else "seconds")
        return [
            job.title,
            f"{duration(median_of(self.ours))}, {size(peak_of(self.ours))}",
            f"{row.peer_name}: {duration(peer)}",
            times(self.speed),
            {None: "", True: f"{times(row.target)}, met", False: f"{times(row.target)}, **missed**"}[self.met],
            f"{job.limit_name}: {duration(self.limit)}",
        ]


def duration(seconds):
    return "" if seconds is None else f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms"


def size(count):
    return "" if count is None else f"{count / MIB:.0f} MiB"


def times(ratio):
    return "" if ratio is None else f"{ratio:.0f}x" if ratio >= 100 else f"{ratio:.{2 if ratio < 0.1 else 3}g}x"


def line(cells):
    return "  ".join(cell.ljust(width) for cell, width in zip(cells, COLUMNS.values(), strict=True)).rstrip()


def jobs_table(results):
    heading = ["job", "ckptfs", "peer", "speed", "target", "physical limit"]
    rows = [heading, ["---"] * len(heading), *(result.job_cells() for result in results)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else platform.machine()}"]
    parts += [f"Linux {platform.release()}", runs.call([runs.CKPTFS, "--version"]).strip().replace("\n", ", ")]
    parts += [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "deepspeed")]
    return ", ".join(parts)


def chart(results, file):
    """A bar for each job: our speed over the peer's."""
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    pyplot.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "ckptfs"})
    figure, axes = pyplot.subplots(figsize=(10, 1.3 + 0.3 * len(results)), layout="constrained")
    speeds = [result.speed for result in results]
    places = range(len(results))
    axes.barh(places, [speed - 1 for speed in speeds], left=1, height=0.7, color="#7aa6d2")
    for place, speed in enumerate(speeds):
        axes.text(1.01, place, times(speed), va="center", transform=axes.get_yaxis_transform())
    for label, marker, color, values in (
        ("target", "|", "#b2182b", [result.row.target for result in results]),
        ("physical limit", ".", "black", [result.speed * median_of(result.ours) / result.limit for result in results]),
    ):
        axes.plot([value or float("nan") for value in values], places, marker, color=color, markersize=9, label=label)
    axes.axvline(1, color="gray", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.set(xscale="log", xlabel="speed of ckptfs, as a multiple of the peer's", ylim=(len(results) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(
        places, [f"{JOBS[each.row.name].title.replace('`', '')}  vs  {each.row.peer_name}" for each in results]
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(file, metadata={"Date": None})

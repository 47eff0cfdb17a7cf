"""The contenders for resuming from a mount: a real loader reads a new mount, or a folder on disk."""

import json

import bench_checks as checks
import bench_runs as runs
from bench_runs import Input, Sample


def dcp_load(run, folder):
    return runs.load("file_system_reader", folder)(run)


def trainer(loader, prefix):
    """`prefix` picks the paths of the truth that the loader must end up with."""

    def loaded(source, file):
        expected = {path: fact["digest"]["float32"] for path, fact in source.truth.items() if path.startswith(prefix)}
        checks.require(json.loads(file.read_text()) == expected, "a tensor was loaded with the wrong bytes")

    def load(run, folder):
        seconds = runs.call_loader(run, "bench_trainers.py", loader, folder)
        run.check(loaded)
        return Sample(seconds)

    return load


def no_options(_source):
    return []


def with_assets(source):
    return ["--hf-assets", source.folder / "hf"]


def like_one_rank(_source):
    template = Input("zero2-one-rank")
    template.files()
    return ["--like", template.path]


def from_mount(load, path, options=no_options):
    def contender(run):
        with runs.mounted(run, run.source.path, *options(run.source)) as (point, peak):
            return Sample(load(run, point / path).seconds, peak=peak())

    return contender


def from_folder(run):
    return Sample(dcp_load(run, run.source.path).seconds)


def from_copy(load, path, options):
    """The copy is exported once, by the run that is checked, and is in the page cache for the others."""

    def contender(run):
        copy = run.source.folder / "exported"
        if run.checked:
            runs.call(["rm", "-rf", copy])
            runs.call(run.ckptfs("export", *options(run.source), run.source.path, path, copy))
        runs.read_files(file for file in copy.rglob("*") if file.is_file())
        return load(run, copy)

    return contender

"""What the fixture writers share: the files that describe a case, and gloo ranks on this machine."""

import contextlib
import datetime
import hashlib
import importlib.metadata
import itertools
import os
import shutil
import sys
import tempfile
import textwrap
from pathlib import Path

import torch
import torch.distributed as dist


def output_folder():
    """The script's one argument: the folder that holds the cases."""
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(f"usage: {Path(sys.argv[0]).name} OUTDIR")
    return Path(sys.argv[1]).resolve()


@contextlib.contextmanager
def new_case(folder):
    """Empty a case's folder and work inside it. DCP records the path it is given, so save to a relative one."""
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    with contextlib.chdir(folder):
        yield


def digest(tensor):
    """SHA-256 of a tensor's bytes in C order."""
    flat = tensor.detach().cpu().contiguous().reshape(-1)
    return hashlib.sha256(flat.view(torch.uint8).numpy().tobytes()).hexdigest()


def write_expected(tensors, file="expected.tsv"):
    """Write a row for each item of {path in the tree: whole tensor}."""
    with open(file, "w") as out:
        for path, tensor in sorted(tensors.items()):
            dtype = str(tensor.dtype).removeprefix("torch.")
            shape = ",".join(map(str, tensor.shape))
            out.write(f"{path}\t{dtype}\t[{shape}]\t{digest(tensor)}\n")


def write_about(packages, *paragraphs):
    """Write ABOUT: the installed versions of the packages, then the paragraphs."""
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    lines = [f"{versions}; CPU. Made by tests/interop/writers/{Path(sys.argv[0]).name}."]
    lines += [textwrap.fill(" ".join(text.split()), 120, break_on_hyphens=False) for text in paragraphs]
    Path("ABOUT").write_text("\n".join(lines) + "\n")


def write_param_names(names):
    Path("param-names.txt").write_text("".join(f"{name}\n" for name in names))


def assemble(local):
    """{path: whole tensor} on every rank, from each rank's {path: [(whole shape, offsets, piece), ...]}.

    The pieces must cover their tensor, and agree where they overlap.
    """
    boxes = [(path, tuple(shape), at, piece.detach().clone()) for path in local for shape, at, piece in local[path]]
    boxes_by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(boxes_by_rank, boxes)
    tensors, filled = {}, {}
    for path, shape, offsets, piece in itertools.chain(*boxes_by_rank):
        whole = tensors.setdefault(path, torch.zeros(shape, dtype=piece.dtype))
        seen = filled.setdefault(path, torch.zeros(shape, dtype=torch.bool))
        box = tuple(slice(start, start + size) for start, size in zip(offsets, piece.shape, strict=True))
        assert torch.equal(whole[box][seen[box]], piece[seen[box]]), f"{path}: replicas differ"
        whole[box], seen[box] = piece, True
    for path, seen in filled.items():
        assert seen.all(), f"{path}: the pieces leave a gap"
    return tensors


@contextlib.contextmanager
def process_group(rank=0, world_size=1, store=None):
    """Join a gloo group over the loopback interface. Without arguments, a group of this process alone."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", store=store or dist.HashStore(), rank=rank, world_size=world_size, timeout=timeout)
    yield
    dist.barrier()
    dist.destroy_process_group()


def _run_rank(rank, world_size, store_file, function, args):
    with process_group(rank, world_size, dist.FileStore(store_file, world_size)):
        function(*args)


def run_ranks(world_size, function, *args):
    """Call function(*args) in each of world_size new processes, which form the default process group."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_run_rank, (world_size, f"{folder}/store", function, args), nprocs=world_size)

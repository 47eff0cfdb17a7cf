"""The usual ways to write a file all set a state, and every other path to that state shows it at once."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from priming_job import bits
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

SHAPE = (601, 523)  # over a mebibyte, so that a value arrives in several requests
NAME = "late.weight.exp_avg"
STATE = "optim/late.weight/exp_avg"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """AdamW with state for `early` alone. The tests must leave it as it is."""
    torch.manual_seed(0)
    layers = {"early": nn.Linear(3, 4), "late": nn.Linear(*SHAPE[::-1]), "narrow": nn.Linear(5, 6).bfloat16()}
    model = nn.ModuleDict(layers)
    optimizer = torch.optim.AdamW(model.parameters())
    model["early"](torch.ones(3)).sum().backward()
    optimizer.step()
    folder = tmp_path_factory.mktemp("checkpoint")
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)

    def contents():
        return {file.name: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.iterdir()}

    before = contents()
    yield folder
    assert contents() == before


@pytest.fixture
def mount(ckptfs, checkpoint):
    return ckptfs.mount(checkpoint)


def random(seed, shape=SHAPE, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def read(mount, path=STATE):
    return torch.load(mount / f"{path}.pt", weights_only=True)


def origins(mount):
    header, *rows = (line.split("\t") for line in (mount / "index.tsv").read_text().splitlines())
    return {row[0]: row[header.index("origin")] for row in rows}


def assert_seen_everywhere(mount, value):
    """This also leaves each of these files in the page cache, for the next write to deal with."""
    through_dcp = {f"optimizer.state.{NAME}": torch.empty(SHAPE)}
    dcp.load(through_dcp, checkpoint_id=mount / "export/dcp")
    state_pt = torch.load(mount / "export/state.pt", mmap=True, weights_only=True)
    seen = {
        "npy": torch.from_numpy(np.load(mount / f"{STATE}.npy")),
        "mapped npy": torch.tensor(np.load(mount / f"{STATE}.npy", mmap_mode="r")),
        "bin": torch.from_numpy(np.fromfile(mount / f"{STATE}.bin", np.float32).reshape(SHAPE)),
        "safetensors": safetensors.torch.load_file(mount / f"{STATE}.safetensors")[NAME],
        "pt": read(mount),
        "view": torch.cat([read(mount / f"views/dim1=3/rank{rank}") for rank in range(3)], dim=1),
        "optim.safetensors": safetensors.torch.load_file(mount / "export/optim.safetensors")[NAME],
        "state.pt": state_pt["optimizer"]["state"]["late.weight"]["exp_avg"],
        "dcp": through_dcp.popitem()[1],
    }
    assert [way for way, tensor in seen.items() if bits(tensor) != bits(value)] == []
    assert torch.equal(read(mount / "views/dtype=bfloat16"), value.bfloat16())


def copier(copy):
    """A writer that has np.save make the file elsewhere."""

    def write(value, stem, scratch):
        np.save(scratch / "value.npy", value.numpy())
        copy(scratch / "value.npy", f"{stem}.npy")

    return write


def shell(script):
    return copier(lambda source, target: subprocess.run(["bash", "-c", script, "bash", source, target], check=True))


def mapper(make):
    def write(value, stem, _):
        make(stem)[:] = value.numpy()

    return write


WRITERS = {
    "memmap": mapper(lambda stem: np.memmap(f"{stem}.bin", "f4", "w+", shape=SHAPE)),
    "open_memmap": mapper(lambda stem: np.lib.format.open_memmap(f"{stem}.npy", "w+", "f4", SHAPE)),
    "open_memmap-float64": mapper(lambda stem: np.lib.format.open_memmap(f"{stem}.npy", "w+", shape=SHAPE)),
    "np.save": lambda value, stem, _: np.save(stem, value.numpy()),
    "np.save-fortran": lambda value, stem, _: np.save(stem, np.asfortranarray(value.numpy())),
    "np.save-big-endian": lambda value, stem, _: np.save(stem, value.numpy().astype(">f4")),
    "tofile": lambda value, stem, _: value.numpy().tofile(f"{stem}.bin"),
    "torch.save": lambda value, stem, _: torch.save(value, f"{stem}.pt"),
    "torch.save-transposed": lambda value, stem, _: torch.save(value.T.contiguous().T, f"{stem}.pt"),
    "torch.save-slice": lambda value, stem, _: torch.save(torch.cat([-value, value], 1)[:, SHAPE[1] :], f"{stem}.pt"),
    "save_file": lambda value, stem, _: safetensors.torch.save_file({NAME: value}, f"{stem}.safetensors"),
    "shutil.copy": copier(shutil.copy),
    "cp": shell('cp "$1" "$2"'),
    "cp-p": shell('cp -p "$1" "$2"'),
    "mv": shell('mv "$1" "$2"'),
    "rsync": shell('rsync --ignore-times "$1" "$2"'),
    "dd": shell('dd if="$1" of="$2" bs=5000 status=none'),
    "redirect": shell('cat "$1" >"$2"'),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_writer_sets_and_replaces(mount, tmp_path, writer):
    for seed in range(2):
        WRITERS[writer](random(seed), mount / STATE, tmp_path)
        assert_seen_everywhere(mount, random(seed))
    assert sorted(os.listdir(mount / "optim/late.weight")) == ["exp_avg.npy", "exp_avg_sq.npy", "step.npy"]
    assert bits(read(mount, "optim/late.weight/exp_avg_sq")) == bits(torch.zeros(SHAPE))
    assert bits(read(mount, "optim/late.weight/step")) == bits(torch.tensor(0.0))
    found = origins(mount)
    assert [found[STATE], found[f"{STATE}_sq"], found["optim/late.bias/exp_avg"]] == ["written", "primed", "missing"]


@pytest.mark.parametrize(
    "mapping",
    [
        "np.memmap('{}.bin', 'f4', 'w+', shape={})",
        "np.memmap('{}.bin', 'f4', 'r+', shape={})",
        "np.lib.format.open_memmap('{}.npy', 'w+', 'f4', {})",
    ],
)
@pytest.mark.parametrize("meanwhile", ["pass", "os.system('true')"])
def test_a_killed_mapping_leaves_the_earlier_value(mount, mapping, meanwhile):
    np.save(mount / STATE, random(0).numpy())
    mapping = mapping.format(mount / STATE, SHAPE)
    script = f"import os, numpy as np; a = {mapping}; a[0] = 1; {meanwhile}; os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -9
    assert_seen_everywhere(mount, random(0))


def fill_row(path, row):
    mapped = np.load(path, mmap_mode="r+")
    mapped[row] = row + 1
    mapped.flush()


@pytest.mark.filterwarnings("ignore:This process.*is multi-threaded")
def test_processes_that_map_one_file_keep_each_others_rows(ckptfs, checkpoint):
    mount, path = ckptfs.mount(checkpoint, "--allow-overwrite"), "optim/early.weight/exp_avg"  # all in one page
    expected = torch.arange(1.0, 5)[:, None].expand(4, 3)
    for _ in range(40):
        np.save(mount / path, np.zeros((4, 3), "f4"))
        fork = multiprocessing.get_context("fork")
        writers = [fork.Process(target=fill_row, args=(mount / f"{path}.npy", row)) for row in range(4)]
        for writer in writers:
            writer.start()
        for writer in writers:
            writer.join()
        assert [writer.exitcode for writer in writers] == [0] * 4
        assert torch.equal(read(mount, path), expected)


def test_a_reader_brings_no_stale_page_under_a_mapping(mount):
    np.save(mount / STATE, np.zeros(SHAPE, "f4"))
    path = mount / f"{STATE}.bin"
    with open(path, "rb", buffering=0) as reader:
        mapped = np.memmap(path, "f4", "r+")
        mapped[0] = 1
        with open(path, "r+b"):  # this open has the kernel write the page back, and drop it
            reader.read(8)
            mapped[1] = 2
            mapped.flush()
    assert read(mount).flatten()[:3].tolist() == [1, 2, 0]


def test_a_header_whose_data_never_comes_is_dropped(mount):
    header = {"descr": "<f4", "fortran_order": False, "shape": SHAPE}
    script = f"import numpy as np; np.lib.format.write_array_header_1_0(open('{mount / STATE}.npy', 'w+b'), {header})"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert not (mount / f"{STATE}.npy").exists()
    assert origins(mount)[STATE] == "missing"
    np.save(mount / STATE, random(0).numpy())
    assert_seen_everywhere(mount, random(0))


@pytest.mark.parametrize("target", ["optim/late.weight", f"{STATE}.npy"])
def test_touch_primes(mount, target):
    subprocess.run(["touch", mount / target], check=True)
    assert_seen_everywhere(mount, torch.zeros(SHAPE))


@pytest.mark.parametrize("mode", ["--no-direct-io", "--direct-io"])
def test_a_file_that_is_already_open_keeps_its_value(ckptfs, checkpoint, mode):
    mount = ckptfs.mount(checkpoint, mode)
    np.save(mount / STATE, random(0).numpy())
    with open(mount / f"{STATE}.bin", "rb", buffering=0) as file:
        assert file.read() == random(0).numpy().tobytes()
        torch.save(random(1), mount / f"{STATE}.pt")
        assert (mount / f"{STATE}.bin").read_bytes() == random(1).numpy().tobytes()
        file.seek(0)
        assert file.read() == random(0).numpy().tobytes()


@pytest.mark.parametrize("given", [torch.float64, torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("path", "shape", "dtype"), [(STATE, SHAPE, torch.float32), ("optim/narrow.weight/exp_avg", (6, 5), torch.bfloat16)]
)
def test_floats_are_cast_as_torch_casts(mount, given, path, shape, dtype):
    value = random(0, shape, given)
    np.save(mount / path, value.numpy())
    assert bits(read(mount, path)) == bits(value.to(dtype))


@pytest.mark.parametrize("number", [7, 7.0, np.uint8(7)])
def test_any_number_sets_a_step(mount, number):
    np.save(mount / "optim/late.weight/step", number)
    assert bits(read(mount, "optim/late.weight/step")) == bits(torch.tensor(7.0))


@pytest.mark.parametrize("writer", ["np.save", "torch.save", "save_file"])
@pytest.mark.parametrize(
    "wrong",
    [torch.ones(SHAPE[::-1]), torch.ones(3), torch.ones(SHAPE, dtype=torch.int32)],
    ids=["transposed", "small", "integers"],
)
def test_a_refusal_reaches_the_writer(mount, tmp_path, writer, wrong):
    np.save(mount / STATE, random(0).numpy())
    with pytest.raises((OSError, RuntimeError, safetensors.SafetensorError)):
        WRITERS[writer](wrong, mount / STATE, tmp_path)
    assert STATE in (mount / "problems.txt").read_text()
    assert_seen_everywhere(mount, random(0))


def flat_parts(value):
    return nn.functional.pad(value.flatten(), (0, -value.numel() % 4)).chunk(4)


CUTS = {
    "dim0=4": lambda value: value.chunk(4, 0),
    "dim1=4": lambda value: value.chunk(4, 1),
    "dim0=2,dim1=2": lambda value: [part for rows in value.chunk(2, 0) for part in rows.chunk(2, 1)],
    "flat=4": flat_parts,
}


@pytest.mark.parametrize("spec", CUTS)
def test_ranks_write_their_parts_at_once(mount, spec):
    together = threading.Barrier(4)

    def write(rank, writer, part):
        together.wait(60)
        WRITERS[writer](
            part.clone(memory_format=torch.contiguous_format), mount / f"views/{spec}/rank{rank}/{STATE}", None
        )

    for seed in range(3):
        with ThreadPoolExecutor(4) as ranks:
            list(ranks.map(write, range(4), ["np.save", "torch.save", "save_file", "tofile"], CUTS[spec](random(seed))))
        assert_seen_everywhere(mount, random(seed))
    assert origins(mount)[STATE] == "written"


def test_one_rank_patches_only_its_part(mount):
    expected = torch.zeros(SHAPE)
    part = expected.chunk(3, 1)[1]
    part.copy_(random(0, part.shape))
    np.save(mount / "views/dim1=3/rank1" / STATE, part.numpy())
    assert_seen_everywhere(mount, expected)
    assert origins(mount)[STATE] == "partial"


def test_saved_state_needs_allow_overwrite(ckptfs, checkpoint):
    path = "optim/early.weight/exp_avg"
    saved = {"optimizer.state.early.weight.exp_avg": torch.empty(4, 3)}
    dcp.load(saved, checkpoint_id=checkpoint)
    with pytest.raises(OSError, match="denied|not permitted|Read-only"):
        np.save(ckptfs.mount(checkpoint) / path, random(0, (4, 3)).numpy())
    mount = ckptfs.mount(checkpoint, "--allow-overwrite")
    np.save(mount / path, random(0, (4, 3)).numpy())
    assert bits(read(mount, path)) == bits(random(0, (4, 3)))
    (mount / f"{path}.npy").unlink()
    assert bits(read(mount, path)) == bits(saved.popitem()[1])


def test_a_write_outlives_the_mount(ckptfs, checkpoint, mount):
    torch.save(random(0), mount / f"{STATE}.pt")
    ckptfs.unmount_all()
    (row,) = json.loads(ckptfs.run("ls", "--json", checkpoint, STATE).stdout)
    assert row["origin"] == "written"
    assert_seen_everywhere(ckptfs.mount(checkpoint), random(0))

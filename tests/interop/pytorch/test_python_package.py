"""The Python package in the build folder, and its Reader beside torch's own."""

import copy
import io
import json
import os
import pickle
import re
import shutil
from pathlib import Path

import ckptfs
import ckptfs.torch
import fsdp_jobs
import numpy as np
import proc_stats
import pytest
import small_nets
import torch
import torch.distributed.checkpoint as dcp
import tree_checks
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore::ckptfs.CheckpointWarning")

ROOT = Path(__file__).parents[3]
CASES = sorted(file.parent for file in ROOT.glob("tests/fixtures/*/expected.tsv"))
FSDP = ROOT / "tests/fixtures/dcp-fsdp2-adamw/ckpt"
Reader = ckptfs.torch.Reader


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    monkeypatch.setenv("XDG_DATA_HOME", str(folder / "data"))
    return folder


@pytest.fixture
def program(request):
    """Here the usual name of this fixture is the package's."""
    return request.getfixturevalue("ckptfs")


def names_of(case):
    return case / "param-names.txt" if (case / "param-names.txt").exists() else None


def saved(folder, state):
    dcp.save(state, checkpoint_id=folder)
    return folder


class RawPlanner(dcp.DefaultLoadPlanner):
    """Loads every key, and leaves items as bytes, since some are of classes that only their trainers have."""

    def __init__(self):
        super().__init__(flatten_state_dict=False)

    def set_up_planner(self, state, metadata, is_coordinator):
        for key, known in metadata.state_dict_metadata.items():
            is_tensor = isinstance(known, dcp.TensorStorageMetadata)
            state[key] = torch.zeros(known.size, dtype=known.properties.dtype) if is_tensor else None
        super().set_up_planner(state, metadata, is_coordinator)

    def load_bytes(self, item, value):
        self.state_dict[item.dest_index.fqn] = value.read()


def everything(reader):
    planner = RawPlanner()
    dcp.load({}, storage_reader=reader, planner=planner)
    tensors = {key: value for key, value in planner.state_dict.items() if isinstance(value, torch.Tensor)}
    return planner.state_dict | tree_checks.describe(tensors), planner.metadata.planner_data


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_fixture(program, tmp_path, case):
    """Its tensors are as its framework held them, and Reader gives what FileSystemReader gets from export/dcp."""
    expected = tree_checks.expected_rows(case)
    with ckptfs.open(case / "ckpt", names=names_of(case)) as ckpt:
        assert {path for path in ckpt if not path.startswith("extra/")} == set(expected)
        assert tree_checks.describe({path: ckpt[path].torch() for path in expected}) == expected
    options = [*tree_checks.names_option(case), "--inexact"]
    view = "views/dim0=1" if case.name == "dcp-torchao-float8" else "."  # Its own files load only with torchao.
    program.run("export", *options, case / "ckpt", f"{view}/export/dcp", tmp_path / "dcp")
    theirs = everything(dcp.FileSystemReader(tmp_path / "dcp"))
    ours = everything(Reader(case / "ckpt", names=names_of(case), inexact=True))
    if case.name.startswith("orbax"):
        assert with_optax_names(ours[0]) == theirs[0]
    else:
        assert ours == theirs


def with_optax_names(items):
    kept = {key: item for key, item in items.items() if not key.endswith(".step")}
    return {re.sub("exp_avg$", "mu", re.sub("exp_avg_sq$", "nu", key)): item for key, item in kept.items()}


def test_reader_resumes_from_orbax(program, tmp_path):
    def job(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4))
        return model, torch.optim.AdamW(model.named_parameters(), 0.1)

    def train(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            (loss := (model(torch.eye(4)) - 1).square().mean()).backward()
            optimizer.step()
        return loss.item()

    old, new = job(0), job(1)
    train(*old)
    torch.save({"model": old[0].state_dict(), "optimizer": old[1].state_dict()}, tmp_path / "old.pt")
    program.run("convert", tmp_path / "old.pt", tmp_path / "orbax", "--to", "orbax")
    state = dict(zip(["model", "optimizer"], get_state_dict(*new), strict=True))
    with pytest.warns(ckptfs.CheckpointWarning, match="as this job has set them: .*lr"):
        dcp.load(state, storage_reader=Reader(tmp_path / "orbax"))
    set_state_dict(*new, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert train(*new) == train(*old)


def test_slices(tmp_path):
    whole = torch.arange(4 * 5 * 6.0).reshape(4, 5, 6)
    lazy = ckptfs.open(saved(tmp_path, {"model": {"x": whole}}))["model/x"]
    s = np.s_
    for keys in [[s[1:, :3]], [s[-1]], [s[..., ::4]], [s[1, ..., 2]], [s[1, 2, 3]], [s[3:1]], [s[9:, -9:]], [s[()]]] + [
        [s[1:, ::2], s[::2, 1:, np.int64(-2)]],
        [s[2], s[1::3], s[1]],
    ]:
        part, expected = lazy, whole
        for key in keys:
            part, expected = part[key], expected[key]
        assert part.shape == expected.shape and part.nbytes == expected.nbytes
        assert torch.equal(part.torch(), expected) and np.array_equal(np.asarray(part), expected.numpy())
    for key, error in [(4, IndexError), (s[0, 0, 0, 0], IndexError), (s[::-1], ValueError), ([0], TypeError)] + [
        (each, TypeError) for each in (True, None, s[..., ...], np.array([1]), 0.5)
    ]:
        with pytest.raises(error, match="model/x"):
            lazy[key]
    assert repr(lazy[0]) == "<ckptfs.Tensor 'model/x', float32 [5, 6]>"
    assert (lazy[1, 2, 3].item(), int(lazy[0, 0, 5]), float(lazy[:1, 1, 0])) == (45, 5, 6)
    with pytest.raises(TypeError, match="model/x.*not one number"):
        float(lazy[0])


def test_a_slice_reads_only_its_bytes(tmp_path):
    whole = torch.randn(2048, 2048)
    lazy = ckptfs.open(saved(tmp_path, {"model": {"x": whole}}))["model/x"]
    for key in np.s_[100:300], np.s_[:, 512:768], np.s_[:]:
        before = proc_stats.bytes_read(os.getpid())
        assert torch.equal(lazy[key].torch(), whole[key])
        assert proc_stats.bytes_read(os.getpid()) - before < 1.1 * whole[key].nbytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_narrow_floats(tmp_path, dtype):
    whole = torch.randn(3, 4).to(dtype)
    lazy = ckptfs.open(saved(tmp_path, {"model": {"x": whole}}))["model/x"][1:]
    assert lazy.torch().dtype == dtype and torch.equal(lazy.torch().float(), whole[1:].float())
    assert lazy.numpy().dtype == np.float32 and np.array_equal(lazy.numpy(), whole[1:].float().numpy())


def test_flushing_denormals_changes_no_value(tmp_path):
    tiny = torch.full((64,), 1e-40, dtype=torch.float64)
    lazy, expected = ckptfs.open(saved(tmp_path, {"model": {"x": tiny}}), "dtype=float32")["model/x"], tiny.float()
    torch.set_flush_denormal(True)
    try:
        found = lazy.torch()
    finally:
        torch.set_flush_denormal(False)
    assert expected.all() and torch.equal(found, expected)


def test_files_stats_and_options(program, tmp_path):
    (tmp_path / "terms").write_text("dtype=bfloat16\n")
    with ckptfs.open(FSDP, view="@half", views={"half": tmp_path / "terms"}, no_overlay=True, names=None) as ckpt:
        assert ckpt.stats("model/*") == json.loads(
            program.run("stats", "--json", "--as", "dtype=bfloat16", FSDP, "model/*").stdout
        )
        assert "state.pt" in ckpt.listdir("export")
        assert re.fullmatch(r"<ckptfs.Checkpoint '.*ckpt', view='@half', dcp, \d+ tensors>", repr(ckpt))
        file, lazy, again = ckpt.open("export/state.pt"), ckpt["model/norm.weight"], pickle.loads(pickle.dumps(ckpt))
    with pytest.raises(ValueError, match="is closed"):
        ckpt["model/norm.weight"]
    with pytest.raises(TypeError, match="cannot be pickled"):
        copy.deepcopy(lazy)
    assert lazy.dtype == "bfloat16" and torch.equal(again["model/norm.weight"].torch(), lazy.torch())
    assert torch.equal(torch.load(file)["model"]["norm.weight"], lazy.torch())
    whole = again.open("export/state.pt").read()
    assert (file.seek(-10, io.SEEK_END), file.read(99), file.read()) == (len(whole) - 10, whole[-10:], b"")


def test_relative_paths_keep_their_meaning_in_another_folder(tmp_path, monkeypatch):
    for folder, dtype in (("first", "bfloat16"), ("second", "float16")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "terms").write_text(f"dtype={dtype}\n")
    for name in ("template", "assets"):
        shutil.copytree(FSDP, tmp_path / "first" / name)
    monkeypatch.chdir(tmp_path / "first")
    options = {"views": {"half": "terms"}, "like": "template", "hf_assets": "assets", "state": "state"}
    ckpt, reader = ckptfs.open(FSDP, "@half", **options), Reader(FSDP, like="template", state="state")
    monkeypatch.chdir(tmp_path / "second")
    assert pickle.loads(pickle.dumps(ckpt))["model/norm.weight"].dtype == "bfloat16"
    reader.reset()
    assert os.listdir() == ["terms"]


def test_errors_and_warnings(program, tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        ckptfs.open(tmp_path / "nothing")
    assert f"ckptfs: {caught.value}\n" == program.run("ls", tmp_path / "nothing", status=2).stderr
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(ckptfs.Error, match="the nearest is 'no-infer'"):
        ckptfs.open(FSDP, no_imfer=True)
    ckpt = ckptfs.open(FSDP)
    with pytest.raises(KeyError, match="the nearest is model/norm.weight"):
        ckpt["model/norm.wieght"]
    assert not any(path in ckpt for path in ("", "model", "index.tsv", "index.tsv/x", "model/norm.weight.npy", 3))

    shutil.copytree(FSDP, tmp_path / "damaged")
    (tmp_path / "damaged/__1_0.distcp").unlink()
    with pytest.warns(ckptfs.CheckpointWarning, match="__1_0.distcp"):
        ckpt = ckptfs.open(tmp_path / "damaged")
    for read in (
        ckpt["model/norm.weight"].numpy,
        ckpt.stats,
        lambda: ckpt.open("export/state.pt").read(),
        lambda: dcp.load({}, storage_reader=Reader(tmp_path / "damaged")),
    ):
        with pytest.raises(ckptfs.Error, match="__1_0.distcp"):
            read()


class Rows(torch.utils.data.Dataset):
    def __init__(self, ckpt):
        self.ckpt = ckpt

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.ckpt["model/x"][index].torch()


def test_forked_data_loader(tmp_path):
    whole = torch.randn(4, 3 << 20)  # A row is read by several threads.
    ckpt = ckptfs.open(saved(tmp_path, {"model": {"x": whole}}))
    assert torch.equal(ckpt["model/x"].torch(), whole)
    loader = torch.utils.data.DataLoader(Rows(ckpt), num_workers=2, multiprocessing_context="fork", timeout=100)
    assert torch.equal(torch.cat(list(loader)), whole) and torch.equal(ckpt["model/x"].torch(), whole)


class Counted(torch.Tensor):
    """Stands for a tensor on another device: it must be filled by copy_."""

    copied = []

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_:
            cls.copied.append(args[1].nbytes)
        return super().__torch_function__(function, types, args, kwargs)


class OneBuffer(dcp.DefaultLoadPlanner):
    buffer = torch.empty(1000)

    def resolve_tensor(self, item):
        return self.buffer[: item.lengths.numel()].view(item.lengths)

    def commit_tensor(self, item, tensor):
        super().resolve_tensor(item).copy_(tensor)


def test_reader_fills_any_target(tmp_path, monkeypatch):
    monkeypatch.setattr(ckptfs.torch, "_STAGING_BYTES", 64)
    source = {name: torch.randn(3, 5, 7) for name in ("strided", "other", "subclass", "parameter")}
    saved(tmp_path, {"model": source})
    state = {
        "strided": torch.zeros(7, 5, 6).permute(2, 1, 0)[::2],
        "other": torch.zeros(3, 5, 7, dtype=torch.bfloat16),
        "subclass": torch.zeros(3, 5, 7).as_subclass(Counted),
        "parameter": torch.nn.Parameter(torch.zeros(3, 5, 7)),
    }
    loss = state["parameter"].square().sum()
    dcp.load({"model": state}, storage_reader=Reader(tmp_path))
    assert all(torch.equal(state[name], source[name].to(state[name].dtype)) for name in source)
    assert max(Counted.copied) <= 64 and sum(Counted.copied) == source["subclass"].nbytes
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    state = {name: torch.zeros(3, 5, 7) for name in source}
    dcp.load({"model": state}, storage_reader=Reader(tmp_path), planner=OneBuffer())
    assert all(torch.equal(state[name], source[name]) for name in source)


def test_reader_follows_a_new_save(tmp_path):
    reader, state = Reader(saved(tmp_path / "a", {"x": torch.zeros(3)})), {"x": torch.full((3,), 9.0)}
    for value, folder, options in (0, None, {}), (1, "a", {}), (2, "b", {"checkpoint_id": tmp_path / "b"}):
        if folder:
            saved(tmp_path / folder, {"x": torch.full((3,), float(value))})
        dcp.load(state, storage_reader=reader, **options)
        assert state["x"].tolist() == [value] * 3


def test_the_job_keeps_options_that_the_groups_lack(tmp_path):
    def optimizer(*groups):
        return {"model": {"x": torch.ones(2)}, "optimizer": {"param_groups": [{"params": ["x"], **g} for g in groups]}}

    reader = Reader(saved(tmp_path, optimizer({"lr": 0.25, "eps": 0.5})))
    state = optimizer({"lr": 9, "eps": 9, "foreach": True})
    with pytest.warns(ckptfs.CheckpointWarning, match="as this job has set them: foreach$"):
        dcp.load(state, storage_reader=reader)
    assert state["optimizer"]["param_groups"] == [{"params": ["x"], "lr": 0.25, "eps": 0.5, "foreach": True}]
    with pytest.raises(dcp.CheckpointException, match="Missing key.*param_groups.1"):
        dcp.load(optimizer({"lr": 9}, {"lr": 9}), storage_reader=reader)


def test_primed_resume_is_the_unbroken_run(tmp_path, home):
    def start(seed, lr):
        model = small_nets.Net(small_nets.Sizes(), seed)
        return model, small_nets.adamw(model, lr)

    def train(model, optimizer, steps):
        for step in steps:
            model(small_nets.batch(step, part=(0, 1))).backward()
            if step < 2:
                model.gain.grad = model.blocks[1].up.weight.grad = None
            optimizer.step()
            optimizer.zero_grad()

    unbroken, resumed = start(0, 0.01), start(1, 0.5)
    train(*unbroken, range(2))
    saved(tmp_path, fsdp_jobs.state_dict(*unbroken))
    state = fsdp_jobs.state_dict(*resumed)
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load(state, storage_reader=Reader(tmp_path))
    dcp.load(state, storage_reader=Reader(tmp_path, prime=True))
    set_state_dict(*resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for run in unbroken, resumed:
        train(*run, range(2, 5))
    tree_checks.assert_identical(resumed[0].state_dict(), unbroken[0].state_dict(), "the weights")
    assert not (home / "data").exists()


def test_the_manual_and_the_readme(tmp_path):
    shapes = {"norm.weight": (6,), "layers.0.w1.weight": (10, 6)}
    model = small_nets.Bag({name: torch.rand(shape) for name, shape in shapes.items()}, shapes)
    optimizer = torch.optim.AdamW(model.parameters())
    path, expected = saved(tmp_path, fsdp_jobs.state_dict(model, optimizer)), model.norm.weight.clone()
    names = {"path": path, "model": model, "optimizer": optimizer}
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL)
    exec(blocks[0], names)
    assert names["corner"].dtype == torch.bfloat16 and names["rows"] and names["groups"]
    for block in [blocks[1], *re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)]:
        model.norm.weight.data.zero_()
        exec(block, names)
        assert torch.equal(model.norm.weight, expected)

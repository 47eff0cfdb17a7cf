"""`stats` and `diff` against torch in float64."""

import json
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)", "ignore:ComplexHalf")

FLOAT8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
FLOATS = ["float64", "float32", "float16", "bfloat16", *FLOAT8]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
COMPLEX = ["complex32", "complex64", "complex128"]
DTYPES = [*FLOATS, *INTEGERS, *COMPLEX, "bool"]
# Sums of a few million doubles in another order differ by less; sums in float32 differ by far more.
TOLERANCE = 1e-10


def wide(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def random(name, shape, seed):
    """Finite values, with some zeros where the dtype has a zero."""
    torch.manual_seed(seed)
    dtype = getattr(torch, name)
    if name in INTEGERS:
        values = torch.randint(-(2**63), 2**63 - 1, shape)
    else:
        values = 3 * torch.randn(shape, dtype=torch.complex128 if name in COMPLEX else torch.float64) + 1
    return (values * (torch.rand(shape) > 0.2)).to(dtype)


def samples(name):
    """Sizes on both sides of a vector's width, other strides, and all that is not finite."""
    dtype = getattr(torch, name)
    tensors = {f"length{n}": random(name, (n,), n) for n in (0, 1, 7, 8, 33, 1027)}
    tensors |= {"scalar": random(name, (), 0), "large": random(name, (523, 601), 1)}
    tensors |= {"transposed": random(name, (37, 41), 2).T, "stepped": random(name, (9, 50), 3)[1:, ::3]}
    if name != "bool" and dtype.itemsize <= 2:
        bits = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16)
        tensors["every_value"] = bits.view(dtype)
    if name in FLOATS + COMPLEX:
        spiked = wide(random(name, (1027,), 4))
        spiked[[0, 9, 500, 501, 1026]] = torch.tensor([math.nan, math.inf, -math.inf, -0.0, math.nan]).to(spiked.dtype)
        tensors |= {"spiked": spiked.to(dtype), "all_nan": torch.full((19,), math.nan).to(dtype)}
        tensors["negative"] = (-1 - torch.rand(35)).to(dtype)
    if name == "float32":
        tensors["squares_overflow"] = torch.full((99,), 3e38)
        tensors["subnormal"] = torch.arange(1, 100, dtype=torch.int32).view(dtype)
    return tensors


def table(ckptfs, command, *arguments, status=0):
    return {row["path"]: row for row in json.loads(ckptfs.run(command, "--json", *arguments, status=status).stdout)}


def assert_stats(row, tensor):
    values = wide(tensor).flatten()
    values = values.abs() if values.is_complex() else values
    finite = values[values.isfinite()]
    counts = {"nan": values.isnan(), "inf": values.isinf(), "zeros": values == 0}
    expected = {"dtype": str(tensor.dtype).removeprefix("torch."), "count": tensor.numel()}
    expected |= {column: mask.sum().item() for column, mask in counts.items()}
    if not len(finite):
        expected |= dict.fromkeys(["min", "max", "mean", "rms"])
    else:
        rms = finite.square().mean().sqrt().item()
        for column, value in {"min": finite.min().item(), "max": finite.max().item()}.items():
            expected[column] = pytest.approx(value, rel=1e-15 if tensor.is_complex() else 0, abs=0)
        expected["mean"] = pytest.approx(finite.mean().item(), rel=0, abs=TOLERANCE * rms)
        expected["rms"] = pytest.approx(rms, rel=TOLERANCE, abs=0)
    assert {column: row[column] for column in expected} == expected, row["path"]


def assert_distance(row, a, b):
    gap = (wide(b) - wide(a)).abs()
    assert row["max_abs"] == pytest.approx(gap.max().item(), rel=1e-15, abs=0), row
    assert row["rel_l2"] == pytest.approx((gap.norm() / wide(a).abs().norm()).item(), rel=TOLERANCE, abs=0), row


def save(path, weights, **rest):
    """A folder is written by DCP, and a .pt by torch.save."""
    if path.suffix:
        torch.save({"model": weights, **rest}, path)
    else:
        dcp.save({"model": weights, **rest}, checkpoint_id=path)
    return path


def statuses(rows, paths):
    """Whether unchanged tensors get a row is left to the program."""
    return {path: rows[path]["status"] if path in rows else "unchanged" for path in paths}


@pytest.mark.parametrize("name", DTYPES)
def test_stats_of_each_dtype(ckptfs, tmp_path, name):
    tensors = samples(name)
    rows = table(ckptfs, "stats", save(tmp_path / "a.pt", tensors))
    assert rows.keys() == {f"model/{key}" for key in tensors}
    for key, tensor in tensors.items():
        assert_stats(rows[f"model/{key}"], tensor)


def test_stats_do_not_depend_on_the_thread_count(ckptfs, tmp_path):
    tensors = {name: 1000 + random(name, (2053, 2051), 0) for name in ("float32", "bfloat16")}
    checkpoint = save(tmp_path / "a", tensors)
    one, *others = (table(ckptfs, "stats", "--threads", count, checkpoint) for count in (1, 2, 3, 8))
    assert others == [one] * 3
    for name, tensor in tensors.items():
        assert_stats(one[f"model/{name}"], tensor)


def load_with_torch(ckptfs, checkpoint):
    """{path in the tree: tensor}. The program gives only the names."""
    entries = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    state = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
    }
    dcp.load(state, checkpoint_id=checkpoint)
    paths = {row["saved_key"]: path for path, row in table(ckptfs, "ls", checkpoint).items()}
    return {paths[key]: tensor for key, tensor in state.items()}


@pytest.mark.parametrize("case", ["dcp-fsdp2-tp", "dcp-hsdp", "dcp-dtypes-strides"])
def test_stats_of_sharded_tensors(ckptfs, fixtures, case):
    checkpoint = fixtures / case / "ckpt"
    rows = table(ckptfs, "stats", checkpoint)
    for path, tensor in load_with_torch(ckptfs, checkpoint).items():
        assert_stats(rows[path], tensor)


@pytest.mark.parametrize("name", DTYPES)
def test_diff_of_each_dtype(ckptfs, tmp_path, name):
    shapes = {"short": (13,), "large": (523, 601)}
    a, b = ({key: random(name, shape, seed) for key, shape in shapes.items()} for seed in range(2))
    a["strides"], b["strides"] = random(name, (37, 41), 2).T, random(name, (41, 37), 3)
    same = {f"same.{key}": tensor for key, tensor in samples(name).items()}
    first, second = save(tmp_path / "a.pt", a | same), save(tmp_path / "b", b | same)
    rows = table(ckptfs, "diff", first, second, status=1)
    expected = {f"model/{key}": "changed" for key in a} | {f"model/{key}": "unchanged" for key in same}
    assert statuses(rows, expected) == expected
    for key in a:
        assert_distance(rows[f"model/{key}"], a[key], b[key])
    ckptfs.run("diff", first, second, "model/same.*")


def test_diff_across_dtypes(ckptfs, tmp_path):
    a = random("float32", (523, 601), 0)
    b = {name: a.to(getattr(torch, name)) for name in ("bfloat16", "float16", "float8_e4m3fn")}
    rows = table(ckptfs, "diff", save(tmp_path / "a.pt", dict.fromkeys(b, a)), save(tmp_path / "b.pt", b), status=1)
    for name, cast in b.items():
        assert_distance(rows[f"model/{name}"], a, cast)


def test_diff_statuses(ckptfs, tmp_path):
    x = random("float32", (4, 6), 0)
    a = {"removed": x, "reshaped": x, "nan": x, "last_bit": torch.tensor([2**62])}
    b = {
        "added": x,
        "reshaped": x.reshape(6, 4),
        "nan": x.where(x < 3, math.nan),
        "last_bit": torch.tensor([2**62 + 1]),
    }
    rows = table(ckptfs, "diff", save(tmp_path / "a.pt", a), save(tmp_path / "b.pt", b), status=1)
    expected = {f"model/{key}": key for key in ("added", "removed", "reshaped")}
    expected |= {"model/nan": "changed", "model/last_bit": "changed"}
    assert statuses(rows, expected) == expected


@pytest.mark.parametrize(("rtol", "atol"), [(1e-2, 0), (1e-4, 0), (0, 1e-1), (0, 1e-4), (1e-4, 1e-1)])
def test_tolerances_are_those_of_allclose(ckptfs, tmp_path, rtol, atol):
    x = random("float32", (99, 7), 0)
    b = {"scaled": x * 1.001, "shifted": x + 0.001, "one_off": x.where(x < x.max(), 100)}
    first, second = save(tmp_path / "a.pt", dict.fromkeys(b, x)), save(tmp_path / "b.pt", b)
    for key, tensor in b.items():
        close = torch.allclose(wide(tensor), wide(x), rtol=rtol, atol=atol)
        rows = table(
            ckptfs, "diff", "--rtol", rtol, "--atol", atol, first, second, f"model/{key}", status=int(not close)
        )
        assert rows[f"model/{key}"]["status"] == ("close" if close else "changed")


def test_diff_of_two_training_steps(ckptfs, tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Linear(9, 5)
    optimizer = torch.optim.AdamW(model.named_parameters())
    steps = []
    for name, lr in (("a.pt", 0.5), ("b.pt", 0.25)):
        optimizer.param_groups[0]["lr"] = lr
        model(torch.randn(9)).square().sum().backward()
        optimizer.step()
        save(tmp_path / name, model.state_dict(), optimizer=optimizer.state_dict())
        live = {f"optim/weight/{key}": value.clone() for key, value in optimizer.state[model.weight].items()}
        steps.append(live | {"model/weight": model.weight.detach().clone()})
    rows = table(ckptfs, "diff", tmp_path / "a.pt", tmp_path / "b.pt", status=1)
    for path in steps[0]:
        assert_distance(rows[path], steps[0][path], steps[1][path])
    expected = {"param_groups/0/lr": "changed", "param_groups/0/eps": "unchanged"}
    assert statuses(rows, expected) == expected


def test_diff_of_shards_against_whole_tensors(ckptfs, fixtures, tmp_path):
    checkpoint = fixtures / "dcp-fsdp2-tp" / "ckpt"
    tensors = load_with_torch(ckptfs, checkpoint)
    a = {path.removeprefix("model/"): tensor for path, tensor in tensors.items() if path.startswith("model/")}
    ckptfs.run("diff", checkpoint, save(tmp_path / "same.pt", a), "model/*")
    b = {name: tensor + random("float32", tensor.shape, 0).abs() + 1 for name, tensor in a.items()}
    rows = table(ckptfs, "diff", checkpoint, save(tmp_path / "b.pt", b), "model/*", status=1)
    assert len(rows) == len(a) > 0
    for name in a:
        assert_distance(rows[f"model/{name}"], a[name], b[name])

"""A `dtype=` view rounds exactly as Tensor.to does."""

import numpy as np
import pytest
import torch
import tree_checks

FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
FLOATS += ["float8_e4m3fnuz", "float8_e5m2fnuz"]


def every_value(dtype):
    bits = np.arange(256**dtype.itemsize, dtype=f"<u{dtype.itemsize}")
    return tree_checks.from_raw(bits.tobytes(), dtype, (len(bits),))


def hard_values(dtype):
    """Each value of each narrower dtype, each tie between two of them, the neighbours of those, and random bits."""
    points = []
    for narrow in (getattr(torch, name) for name in FLOATS[2:]):
        values = every_value(narrow).double()
        points += [values[~values.isfinite()]]
        values = values[values.isfinite()].unique()
        # One more step at each end, to find the tie at which a value overflows.
        values = torch.cat([2 * values[:1] - values[1:2], values, 2 * values[-1:] - values[-2:-1]])
        points += [values, (values[:-1] + values[1:]) / 2]
    points = torch.cat(points).to(dtype)
    infinity = torch.tensor(torch.inf, dtype=dtype)
    noise = tree_checks.from_raw(np.random.default_rng(0).bytes(50_000 * dtype.itemsize), dtype, (50_000,))
    return torch.cat([points, points.nextafter(infinity), points.nextafter(-infinity), noise])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    dtypes = {name: getattr(torch, name) for name in FLOATS}
    weights = {name: hard_values(dtype) if dtype.itemsize > 2 else every_value(dtype) for name, dtype in dtypes.items()}
    file = tmp_path_factory.mktemp("casts") / "model.pt"
    torch.save({"model": weights}, file)
    return file, weights


@pytest.mark.parametrize("target", FLOATS)
def test_rounding_equals_torchs(ckptfs, saved, target):
    file, weights = saved
    shown = tree_checks.read_tree(ckptfs.mount(file) / "views" / f"dtype={target}")
    for name, weight in weights.items():
        tree_checks.assert_same_floats(shown[f"model/{name}"], weight.to(getattr(torch, target)), f"from {name}")


def test_states_are_cast_but_steps_and_integers_are_not(ckptfs, tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.BatchNorm1d(7))
    optimizer = torch.optim.Adam(model.named_parameters())
    model(torch.randn(4, 5)).square().sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "state.pt")
    live = tree_checks.by_path(model.state_dict(), {name: optimizer.state[w] for name, w in model.named_parameters()})
    expected = {path: tensor.bfloat16() if tensor.ndim else tensor for path, tensor in live.items()}
    view = ckptfs.mount(tmp_path / "state.pt") / "views" / "dtype=bfloat16"
    tree_checks.assert_identical(tree_checks.read_tree(view), expected)
    state = torch.load(view / "export" / "state.pt")
    tree_checks.assert_identical(tree_checks.by_path(state["model"], state["optimizer"]["state"]), expected)

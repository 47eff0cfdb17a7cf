"""Compare a mounted tree with live tensors. Both sides are {path in the tree, without a suffix: tensor}."""

import csv
import hashlib
import json

import torch


def index(tree):
    """{path: row of index.tsv} for the tensors that have a file."""
    with open(tree / "index.tsv", newline="") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        return {row["path"]: row for row in rows if row["origin"] != "missing"}


def raw(tensor):
    """A tensor's values as bytes in C order."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()


def from_raw(data, dtype, shape):
    if not data:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).view(dtype).reshape(shape)


def read_tree(tree, folders=("model/", "optim/")):
    """The tensors in the folders, from index.tsv and the .bin files."""
    return {
        path: from_raw((tree / f"{path}.bin").read_bytes(), getattr(torch, row["dtype"]), json.loads(row["shape"]))
        for path, row in index(tree).items()
        if path.startswith(folders)
    }


def by_path(model, states):
    """Name a model's state dict and an optimizer's {fqn: {state: value}} as the tree does."""
    tensors = {f"model/{name}": tensor for name, tensor in model.items()}
    for name, state in states.items():
        tensors |= {f"optim/{name}/{key}": as_tensor(value) for key, value in state.items()}
    return tensors


def as_tensor(value):
    """A state that is a Python number shows as an int64 or a float64."""
    if isinstance(value, torch.Tensor):
        return value
    return torch.tensor(value, dtype=torch.int64 if isinstance(value, int) else torch.float64)


def under(prefix, tensors):
    return {path: tensor for path, tensor in tensors.items() if path.startswith(prefix)}


def describe(tensors):
    """{path: (dtype, shape, SHA-256)}, worded as in a fixture's expected.tsv."""
    return {
        path: (
            str(tensor.dtype).removeprefix("torch."),
            f"[{','.join(map(str, tensor.shape))}]",
            hashlib.sha256(raw(tensor)).hexdigest(),
        )
        for path, tensor in tensors.items()
    }


def expected_rows(case):
    """A fixture's tensors under model/ and optim/, as describe() gives them."""
    rows = (line.split("\t") for line in (case / "expected.tsv").read_text().splitlines())
    return {path: tuple(rest) for path, *rest in rows if not path.startswith("extra/")}


def names_option(case):
    names = case / "param-names.txt"
    return ["--names", names] if names.exists() else []


def assert_described(tensors, rows, label=""):
    """The same paths, dtypes, shapes and bits."""
    assert rows, f"{label}: nothing to compare"
    found = describe(tensors)
    paths = sorted(found.keys() | rows.keys())
    faults = [f"{path}: {found.get(path)}, not {rows.get(path)}" for path in paths if found.get(path) != rows.get(path)]
    assert not faults, "\n".join([f"{label}: {len(faults)} of {len(paths)} tensors differ", *faults[:6]])


def assert_identical(tensors, expected, label=""):
    assert_described(tensors, describe(expected), label)


def assert_same_floats(found, expected, label=""):
    """The same bits, except that any NaN stands for any other."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), label
    found, expected = found.double().flatten(), expected.double().flatten()
    wrong = (found.view(torch.int64) != expected.view(torch.int64)) & ~(found.isnan() & expected.isnan())
    at = wrong.nonzero().flatten()[:5]
    assert not wrong.any(), f"{label}: {wrong.sum()} differ; at {at}: {found[at]}, not {expected[at]}"


def assert_same_progress(resumed, unbroken, saved, tolerance):
    """A resumed run went where the unbroken one did.

    The error is measured against the distance travelled since the save: a few steps move a weight so little that a
    lost moment would pass any tolerance on the weight itself.
    """
    assert resumed.keys() == unbroken.keys()
    for path, goal in unbroken.items():
        error = (resumed[path].double() - goal.double()).norm()
        distance = (goal.double() - saved[path].double()).norm()
        assert error <= tolerance * distance, f"{path}: off by {error:.3g} after moving {distance:.3g}"

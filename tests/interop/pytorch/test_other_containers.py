"""NumPy pickles, whole modules and the older forms of torch.save, judged by their real writers and loaders."""

import io
import pickle
import struct
import tarfile
from collections import OrderedDict

import numpy as np
import pytest
import torch
import tree_checks
from torch import nn


def assert_model(ckptfs, path, state):
    tree = ckptfs.mount(path)
    tree_checks.assert_identical(tree_checks.read_tree(tree), tree_checks.by_path(state, {}))
    ckptfs.run("check", path)
    return tree


def arrays():
    values = np.random.default_rng(0).normal(size=(3, 4, 5))
    return {
        "plain": values.astype("f4"),
        "fortran": np.asfortranarray(values),
        "permuted": values.transpose(1, 0, 2),
        "big_endian": values.astype(">f4"),
        "complex": values.astype(">c8"),
        "ascii": np.arange(6, dtype="i2"),
        "one_byte": np.array([ord("a")], "u1"),
        "flags": values > 0,
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 2), "f4"),
        "large": np.random.default_rng(1).normal(size=(700, 300)),
    }


def dump(value, path, protocol):
    path.write_bytes(pickle.dumps(value, protocol))


def save(value, path, protocol):
    torch.save(value, path, pickle_protocol=protocol)


def save_legacy(value, path, protocol):
    torch.save(value, path, pickle_protocol=protocol, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
@pytest.mark.parametrize("write", [dump, save, save_legacy])
def test_numpy_arrays_in_a_state_dict_are_tensors(ckptfs, tmp_path, write, protocol):
    write({"a": "author", "model": arrays()}, tmp_path / "weights.pkl", protocol)
    native = {name: np.array(array, array.dtype.newbyteorder("="), order="C") for name, array in arrays().items()}
    assert_model(ckptfs, tmp_path / "weights.pkl", {name: torch.from_numpy(array) for name, array in native.items()})


def test_other_numpy_arrays_stay_values(ckptfs, tmp_path):
    model = {"a.weight": torch.ones(2)}
    torch.save({"model": model, "rng": np.random.get_state(), "losses": np.ones(3)}, tmp_path / "saved.pt")
    tree = assert_model(ckptfs, tmp_path / "saved.pt", model)
    assert sorted(path.name for path in (tree / "extra").iterdir()) == ["losses.json", "rng.json"]


class FromXla:
    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        widened = self.tensor.float() if self.tensor.dtype == torch.bfloat16 else self.tensor
        return torch._utils._rebuild_device_tensor_from_numpy, (widened.numpy(), self.tensor.dtype, "xla:0", False)


def test_tensors_of_an_xla_device(ckptfs, tmp_path):
    state = {"a.weight": torch.randn(3, 2), "b.weight": torch.randn(3, 2).bfloat16()}
    torch.save({name: FromXla(tensor) for name, tensor in state.items()}, tmp_path / "saved.pt")
    assert_model(ckptfs, tmp_path / "saved.pt", torch.load(tmp_path / "saved.pt", "cpu", weights_only=False))


def test_a_pickled_module_keeps_non_persistent_buffers_out_of_the_model(ckptfs, tmp_path):
    module = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    module.register_buffer("frequencies", torch.ones(2), persistent=False)
    torch.save(module, tmp_path / "saved.pt")
    tree = assert_model(ckptfs, tmp_path / "saved.pt", module.state_dict())
    assert (tree / "extra/$attributes/frequencies.bin").read_bytes() == module.frequencies.numpy().tobytes()


class OldParameter:
    def __init__(self, key):
        self.key = key

    def __reduce__(self):
        return nn.Parameter, (), (self.key, None, OrderedDict(), True, False)


class OldPickler(pickle.Pickler):
    def persistent_id(self, value):
        return str(value) if type(value) is int else None


@pytest.mark.filterwarnings("ignore")
def test_the_oldest_format_is_a_tar(ckptfs, tmp_path):
    def pickles(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    def tensor(key, storage, sizes, strides, offset):
        numbers = struct.pack(f"<ii{2 * len(sizes) + 1}q", len(sizes), 0, *sizes, *strides, offset)
        return pickles((key, storage, torch.FloatTensor)) + numbers

    top = io.BytesIO()
    OldPickler(top, 2).dump(OrderedDict([("a.weight", OldParameter(10)), ("a.running_mean", 11)]))
    members = {
        "sys_info": pickles({}),
        "pickle": top.getvalue(),
        "tensors": pickles(2) + tensor(10, 1, (2, 3), (1, 2), 1) + tensor(11, 2, (2,), (1,), 1),
        "storages": pickles(1, (1, "cpu", torch.FloatStorage))
        + struct.pack("<q8f", 8, *range(8))
        + pickles([(2, 1, 4, 4)]),
    }
    with tarfile.open(tmp_path / "resnet.pth", "w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    state = torch.load(tmp_path / "resnet.pth", weights_only=False)
    assert_model(ckptfs, tmp_path / "resnet.pth", {name: value.detach() for name, value in state.items()})

"""NumPy, safetensors and torch read every form of every dtype that the installed torch can save."""

import io
import math

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import tree_checks

pytestmark = pytest.mark.filterwarnings("ignore:.*experimental", "ignore:torch.distributed is disabled")

ALL_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
SHAPES = {"scalar": (), "empty": (3, 0), "vector": (7,), "cube": (3, 5, 2)}


def works(function, *args):
    try:
        function(*args)
    except (Exception, dcp.CheckpointException):
        return False
    return True


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def samples(dtype):
    """Random bits in several shapes and, for a narrow dtype, every value that it has."""
    generator = np.random.default_rng(0)
    limit = 2 if dtype == torch.bool else 256
    tensors = {}
    for name, shape in SHAPES.items():
        data = generator.integers(limit, size=math.prod(shape) * dtype.itemsize, dtype=np.uint8)
        tensors[name] = tree_checks.from_raw(data.tobytes(), dtype, shape)
    tensors["transposed"] = tensors["cube"].permute(2, 0, 1)
    if dtype.itemsize <= 2:
        values = np.arange(limit**dtype.itemsize, dtype=f"<u{dtype.itemsize}")
        tensors["every_value"] = tree_checks.from_raw(values.tobytes(), dtype, (len(values),))
    return tensors


def blank(dtype):
    return torch.zeros(2, 16, dtype=torch.uint8).view(dtype)


# Quantized tensors are more than their bytes, and have a test of their own.
DTYPES = [
    dtype
    for dtype in ALL_DTYPES
    if not name_of(dtype).startswith("q") and works(torch.save, blank(dtype), io.BytesIO())
]


def assert_same_bits(found, expected, label):
    tree_checks.assert_identical({label: found}, {label: expected})


def assert_same_complex(found, expected, label):
    tree_checks.assert_same_floats(torch.view_as_real(found), torch.view_as_real(expected), label)


def check_npy(file, tensor):
    if works(tensor.numpy):
        expected, compare = tensor, assert_same_bits
    elif tensor.is_complex():
        expected, compare = tensor.to(torch.complex64), assert_same_complex
    elif tensor.is_floating_point() and works(blank(tensor.dtype).float):
        expected, compare = tensor.float(), tree_checks.assert_same_floats
    else:
        assert not file.exists()
        assert file.with_suffix(".bin") in file.parent.iterdir()
        return
    assert file in file.parent.iterdir()
    for mode in (None, "r", "c"):
        compare(torch.from_numpy(np.array(np.load(file, mmap_mode=mode))), expected, f"{file.name}, mmap_mode={mode}")


def check_safetensors(file, tensor):
    # The library is the judge of what the format can hold: it has no 0-dim tensor of a packed dtype, for one.
    plain = {file.stem: tensor.contiguous()}
    if works(safetensors.torch.save, plain):
        tree_checks.assert_identical(safetensors.torch.load_file(file), plain, file.name)
    else:
        assert not file.exists()


def check_pt(file, tensor):
    for mmap in (False, True):
        found = torch.load(file, mmap=mmap, weights_only=True)
        assert_same_bits(found, tensor, f"{file.name}, mmap={mmap}")


def test_the_usual_dtypes_are_among_those_tried():
    assert {torch.bool, torch.bfloat16, torch.complex128, torch.float8_e4m3fn, torch.uint64} <= set(DTYPES)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_every_form_of_a_dtype(ckptfs, tmp_path, dtype):
    tensors = samples(dtype)
    torch.save({"model": tensors}, tmp_path / "model.pt")
    tree = ckptfs.mount(tmp_path / "model.pt")
    tree_checks.assert_identical(tree_checks.read_tree(tree), tree_checks.by_path(tensors, {}))
    for name, tensor in tensors.items():
        check_npy(tree / "model" / f"{name}.npy", tensor)
        check_safetensors(tree / "model" / f"{name}.safetensors", tensor)
        check_pt(tree / "model" / f"{name}.pt", tensor)


def write_dcp(tensors, path):
    dcp.save({"model": tensors}, checkpoint_id=path, no_dist=True)


def write_safetensors(tensors, path):
    path.mkdir()
    safetensors.torch.save_file(tensors, path / "model.safetensors")


@pytest.mark.parametrize("write", [write_dcp, write_safetensors])
def test_every_dtype_of_a_writer(ckptfs, tmp_path, write):
    tensors = {name_of(dtype): samples(dtype)["cube"] for dtype in DTYPES}
    tensors = {name: tensor for name, tensor in tensors.items() if works(write, {name: tensor}, tmp_path / name)}
    write(tensors, tmp_path / "all")
    tree_checks.assert_identical(
        tree_checks.read_tree(ckptfs.mount(tmp_path / "all")), tree_checks.by_path(tensors, {})
    )


@pytest.mark.parametrize("option", ["--direct-io", "--no-direct-io"])
def test_a_file_of_many_pages_can_be_mapped_in_either_io_mode(ckptfs, tmp_path, option):
    tensor = torch.randn(1031, 1021, generator=torch.Generator().manual_seed(0)).bfloat16().t()
    torch.save({"model": {"weight": tensor}}, tmp_path / "model.pt")
    model = ckptfs.mount(tmp_path / "model.pt", option) / "model"
    check_safetensors(model / "weight.safetensors", tensor)
    check_pt(model / "weight.pt", tensor)
    # A shared mapping needs the page cache on older releases of libfuse.
    mode = "r" if option == "--no-direct-io" else "c"
    assert np.array_equal(np.load(model / "weight.npy", mmap_mode=mode), tensor.float().numpy())


def test_a_state_in_a_safetensors_file_is_named_after_its_parameter(ckptfs, fixtures):
    case = fixtures / "dcp-fsdp2-adamw"
    tree = ckptfs.mount(case / "ckpt")
    for path, row in tree_checks.under("optim/", tree_checks.expected_rows(case)).items():
        name = path.removeprefix("optim/").replace("/", ".")
        tree_checks.assert_described(safetensors.torch.load_file(tree / f"{path}.safetensors"), {name: row})

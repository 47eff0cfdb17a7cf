"""A tensor of more than 2**32 bytes and elements, and one that lies beyond it in every file."""

import numpy as np
import pytest
import safetensors
import torch
import torch.distributed.checkpoint as dcp
import tree_checks

ROWS, COLUMNS = 65_600, 65_537
# The rows that hold the first byte, bytes 2**31 and 2**32, and the last byte, with their neighbours.
MARKED = [0, 1, 32_766, 32_767, 32_768, 65_534, 65_535, 65_536, ROWS - 2, ROWS - 1]
LATER = torch.arange(5.0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    # NumPy's zeros take no memory until they are written.
    huge = np.zeros((ROWS, COLUMNS), dtype=np.uint8)
    huge[MARKED] = np.random.default_rng(0).integers(1, 256, (len(MARKED), COLUMNS), dtype=np.uint8)
    file = tmp_path_factory.mktemp("huge") / "model.pt"
    torch.save({"model": {"huge": torch.from_numpy(huge), "later": LATER}}, file)
    yield file, huge
    file.unlink()


def assert_marked_rows(found, huge):
    for row in MARKED:
        assert np.array_equal(np.asarray(found[row]), huge[row]), f"row {row}"


def test_every_byte(ckptfs, saved):
    file, huge = saved
    tree = ckptfs.mount(file)
    with open(tree / "model" / "huge.bin", "rb") as stream:
        for row in range(0, ROWS, 64):
            assert stream.read(64 * COLUMNS) == huge[row : row + 64].tobytes(), f"from row {row}"
        assert stream.read() == b""
    assert torch.equal(torch.load(tree / "model" / "later.pt"), LATER)


def test_forms_and_views(ckptfs, saved):
    file, huge = saved
    tree = ckptfs.mount(file)
    assert_marked_rows(np.load(tree / "model" / "huge.npy", mmap_mode="r"), huge)
    assert_marked_rows(torch.load(tree / "model" / "huge.pt", mmap=True, weights_only=True), huge)
    with safetensors.safe_open(tree / "model" / "huge.safetensors", "pt") as opened:
        assert_marked_rows(opened.get_slice("huge"), huge)
    right_half = np.load(tree / "views" / "dim1=2" / "rank1" / "model" / "huge.npy", mmap_mode="r")
    assert_marked_rows(right_half, huge[:, (COLUMNS + 1) // 2 :])


def test_exports(ckptfs, saved):
    file, huge = saved
    export = ckptfs.mount(file) / "export"
    model = torch.load(export / "state.pt", mmap=True, weights_only=True)["model"]
    assert_marked_rows(model["huge"], huge)
    assert torch.equal(model["later"], LATER)
    with safetensors.safe_open(export / "model.safetensors", "pt") as opened:
        assert_marked_rows(opened.get_slice("huge"), huge)
        assert torch.equal(opened.get_tensor("later"), LATER)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_dcp_export_mounts_again(ckptfs, saved):
    """dcp.load would hold the huge chunk in memory twice, so it gets the small one, and a second mount the other."""
    file, huge = saved
    folder = ckptfs.mount(file) / "export" / "dcp"
    state = {"model": {"later": torch.zeros(5)}}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    tree_checks.assert_identical(state["model"], {"later": LATER})
    assert_marked_rows(np.load(ckptfs.mount(folder) / "model" / "huge.npy", mmap_mode="r"), huge)

"""Files that the installed torch.save writes in one process, beyond a plain state dict."""

import pytest
import small_nets
import torch
import tree_checks
from torch import nn

WRITERS = {
    "zip": {},
    "protocol-4": {"pickle_protocol": 4},
    "protocol-5": {"pickle_protocol": 5},
    "legacy": {"_use_new_zipfile_serialization": False},
}


def mount_saved(ckptfs, folder, value, **options):
    torch.save(value, folder / "saved.pt", **options)
    return ckptfs.mount(folder / "saved.pt")


@pytest.mark.parametrize("writer", WRITERS)
def test_a_trained_model_and_its_optimizer(ckptfs, tmp_path, writer):
    model = small_nets.Net(small_nets.Sizes())
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.AdamW(trainable.items())
    model(small_nets.batch(0, part=(0, 1))).backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    tree = mount_saved(ckptfs, tmp_path, state, **WRITERS[writer])
    live = tree_checks.by_path(model.state_dict(), {name: optimizer.state[each] for name, each in trainable.items()})
    tree_checks.assert_identical(tree_checks.read_tree(tree), live)
    assert (tree / "problems.txt").read_text() == ""


@pytest.mark.parametrize("writer", ["zip", "legacy"])
def test_conjugated_and_negated_views_show_their_values_and_not_their_storage(ckptfs, tmp_path, writer):
    torch.manual_seed(0)
    z = torch.randn(3, 5, dtype=torch.complex64)
    views = {
        "plain": z,
        "conj": z.conj(),
        "adjoint": z.to(torch.complex128).mH,
        "imag_of_conj": z.clone().conj().imag,
        "neg_bfloat16": torch.randn(7).bfloat16()._neg_view(),
        "neg_int": torch.arange(-3, 4)._neg_view(),
        "neg_conj": z.conj()._neg_view(),
    }
    assert views["conj"].is_conj() and views["imag_of_conj"].is_neg()
    tree = mount_saved(ckptfs, tmp_path, {"model": views}, **WRITERS[writer])
    tree_checks.assert_identical(tree_checks.read_tree(tree), tree_checks.by_path(views, {}))
    # An export must not pass the stored bytes through either.
    tree_checks.assert_identical(torch.load(tree / "export" / "state.pt")["model"], views)


@pytest.mark.parametrize("wrap", [lambda module: module, lambda module: {"model": module}], ids=["bare", "in-a-dict"])
def test_a_whole_pickled_module_shows_its_state_dict(ckptfs, tmp_path, wrap):
    model = nn.Sequential(small_nets.Net(small_nets.Sizes()), nn.BatchNorm1d(3), nn.Linear(3, 2, bias=False))
    tree = mount_saved(ckptfs, tmp_path, wrap(model))
    tree_checks.assert_identical(tree_checks.read_tree(tree), tree_checks.by_path(model.state_dict(), {}))


@pytest.mark.filterwarnings("ignore")
def test_tensors_that_are_not_plain_arrays_are_reported_or_right(ckptfs, tmp_path):
    dense = torch.eye(4) * 3
    odd = {
        "quantized": torch.quantize_per_tensor(dense, 0.5, 1, torch.qint8),
        "sparse_coo": dense.to_sparse(),
        "sparse_csr": dense.to_sparse_csr(),
        "on_meta": dense.to("meta"),
    }
    tree = mount_saved(ckptfs, tmp_path, {"model": {"dense": dense, **odd}})
    shown, problems = tree_checks.read_tree(tree), (tree / "problems.txt").read_text()
    assert torch.equal(shown["model/dense"], dense)
    right = [name for name in odd if f"model/{name}" in shown and torch.equal(shown[f"model/{name}"], dense)]
    assert [name for name in odd if name not in right and name not in problems] == []

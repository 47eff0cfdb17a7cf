"""What a state dict holds beyond flat tensors comes back from the exports in the form that it was saved in."""

import argparse
import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


class Scaled(nn.Linear):
    def get_extra_state(self):
        return {"scale": torch.arange(3.0), "history": [torch.ones(2), torch.zeros(1)], "mode": "max"}

    def set_extra_state(self, state):
        self.restored = state


def train(model, optimizer, steps):
    def closure():
        optimizer.zero_grad()
        loss = (model(torch.eye(4)) - 1).pow(4).sum()
        loss.backward()
        return loss

    return [optimizer.step(closure).item() for _ in range(steps)]


def assert_same(ours, theirs):
    assert type(ours) is type(theirs) or isinstance(ours, dict) and isinstance(theirs, dict)
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        for key in ours:
            assert_same(ours[key], theirs[key])
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    else:
        assert ours == theirs


OPTIMIZERS = {
    "lists": lambda named: torch.optim.LBFGS(named, lr=0.1, max_iter=3),
    "tensor-options": lambda named: torch.optim.Adam(
        named, lr=torch.tensor(0.01), betas=(torch.tensor(0.8), torch.tensor(0.9))
    ),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_resume_from_optimizer_pt_is_exact(ckptfs, tmp_path, kind):
    torch.manual_seed(0)
    model = nn.Linear(4, 3)
    optimizer = OPTIMIZERS[kind](model.named_parameters())
    train(model, optimizer, 2)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "saved.pt")
    exported = torch.load(ckptfs.mount(tmp_path / "saved.pt") / "export/optimizer.pt")
    assert_same(exported, optimizer.state_dict())
    twin = copy.deepcopy(model)
    resumed = OPTIMIZERS[kind](twin.named_parameters())
    resumed.load_state_dict(exported)
    assert train(twin, resumed, 3) == train(model, optimizer, 3)


@pytest.mark.parametrize("save", [torch.save, lambda state, path: dcp.save(state, checkpoint_id=path)])
def test_nested_states_and_extra_state(ckptfs, tmp_path, save):
    model = nn.Sequential(Scaled(4, 3))
    states = {"step": 3, "GG": [torch.eye(3), torch.eye(4)], "q": {"absmax": torch.ones(2), "kind": "nf4"}, "on": True}
    optimizer = {"state": {"0.weight": states}, "param_groups": [{"lr": 0.5, "params": ["0.weight"]}]}
    state = {"model": model.state_dict(), "optimizer": optimizer}
    save(state, tmp_path / "saved.pt")
    tree = ckptfs.mount(tmp_path / "saved.pt")
    assert_same(torch.load(tree / "export/state.pt"), state)
    assert (tree / "problems.txt").read_text() == ""
    renamed = nn.ModuleDict({"first": Scaled(4, 3)})
    renamed.load_state_dict(torch.load(tree / "views/rename=0:first/export/state.pt")["model"])
    assert_same(renamed["first"].restored, model[0].get_extra_state())

    blank = {"step": 0, "GG": [torch.empty(3, 3), torch.empty(4, 4)], "q": {"absmax": torch.empty(2), "kind": ""}}
    target = {"model": renamed.state_dict(), "optimizer": {"state": {"first.weight": blank | {"on": False}}}}
    target["model"]["first._extra_state"] |= {"scale": torch.empty(3), "mode": ""}
    dcp.load(target, checkpoint_id=tree / "views/rename=0:first/export/dcp")
    assert_same(target["optimizer"]["state"]["first.weight"], states)
    assert_same(target["model"]["first._extra_state"], model[0].get_extra_state())


def test_what_cannot_be_built_again_is_named(ckptfs, tmp_path):
    optimizer = {
        "state": {"w": {"by_axis": {0: torch.ones(2)}, "box": argparse.Namespace(t=torch.ones(2))}},
        "param_groups": [{"params": ["w"]}],
    }
    torch.save({"model": {"w": torch.ones(2)}, "optimizer": optimizer}, tmp_path / "saved.pt")
    assert "`box` of w" in ckptfs.run("export", tmp_path / "saved.pt", "export/state.pt", tmp_path / "out").stderr
    states = torch.load(tmp_path / "out", weights_only=True)["optimizer"]["state"]["w"]
    assert torch.equal(states["by_axis"][0], torch.ones(2))

"""TorchScript archives. They are tested here because this environment's torch is old enough to write them."""

import pytest
import torch
import tree_checks
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 3, bias=False))
        self.register_buffer("frequencies", torch.ones(2), persistent=False)
        self.offset = torch.ones(2)

    def forward(self, values):
        return self.layers(values * self.frequencies + self.offset)


@pytest.mark.parametrize("how", ["script", "trace"])
def test_an_archive_shows_its_state_dict(ckptfs, tmp_path, how):
    module = Net().eval()
    compiled = torch.jit.script(module) if how == "script" else torch.jit.trace(module, torch.ones(1, 2))
    torch.jit.save(compiled, tmp_path / "saved.pt")
    state = torch.jit.load(tmp_path / "saved.pt").state_dict()
    tree = ckptfs.mount(tmp_path / "saved.pt")
    tree_checks.assert_identical(tree_checks.read_tree(tree), tree_checks.by_path(state, {}))

"""Plain values come back from the exports as they were saved, and a file that must be safe to load stays so."""

import argparse
import math
from collections import Counter, OrderedDict

import pytest
import safetensors
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

PLAIN = {
    "counter": Counter({3: 1, 7: 2}),
    "dtype": torch.bfloat16,
    "tuple": (1, (2.0, [3])),
    "list": [0.5, 1],
    "int_keys": {1: "one", "1": "text"},
    "int64": 2**63 - 1,
    "beyond": -(2**70),
    "text": "Infinity",
    "infinity": math.inf,
    "bytes": b"\x00\xff",
    "set": {1, 2},
    "bytearray": bytearray(b"a\xff"),
    "complex": 1 + 2j,
    "size": torch.Size([2, 3]),
    "ordered": OrderedDict(b=1, a=2),
}


def assert_exact(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert list(ours) == list(theirs)
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_exact(*pair)
    else:
        assert torch.equal(ours, theirs) if isinstance(ours, torch.Tensor) else ours == theirs


class Keeper(nn.BatchNorm1d):
    extra = PLAIN

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def trained(extra=PLAIN, **options):
    model = nn.Sequential(nn.Linear(3, 4), Keeper(4))
    model[1].extra = extra
    optimizer = torch.optim.AdamW([{"params": list(model.named_parameters()), **options}])
    model(torch.randn(5, 3)).square().sum().backward()
    optimizer.step()
    optimizer.state[model[0].bias]["history"] = (torch.ones(2), {4: torch.zeros(1), "n": (1, 2)})
    return model, optimizer


def export(ckptfs, source, path):
    out = source.parent / f"out-{path.replace('/', '-')}"
    return out, ckptfs.run("export", source, path, out).stderr


def test_options_states_and_extra_state_come_back_as_saved(ckptfs, tmp_path):
    model, optimizer = trained(**PLAIN)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, source := tmp_path / "a.pt")
    state = torch.load(export(ckptfs, source, "export/state.pt")[0], weights_only=True)
    assert_exact(state["model"]["1._extra_state"], PLAIN)
    assert_exact(state["model"]._metadata, model.state_dict()._metadata)
    positional = torch.load(export(ckptfs, source, "export/optimizer.pt")[0], weights_only=True)
    assert_exact(positional["param_groups"], optimizer.state_dict()["param_groups"])
    assert_exact(positional["state"][1], optimizer.state_dict()["state"][1])


def test_module_versions_follow_wrappers_and_renaming(ckptfs, tmp_path):
    model, _ = trained()
    torch.save(nn.DataParallel(model).state_dict(), source := tmp_path / "a.pt")
    state = torch.load(export(ckptfs, source, "views/rename=1.:norm./export/state.pt")[0], weights_only=True)["model"]
    assert dict(state._metadata) == {"": {"version": 1}, "0": {"version": 1}, "norm": {"version": 2}}
    assert "norm._extra_state" in state


def test_an_unknown_class_goes_only_where_the_loader_unpickles_freely(ckptfs, tmp_path):
    settings = argparse.Namespace(mode="max", steps=(1, 2))
    model, optimizer = trained(extra=settings, settings=settings, pair=(1, 2))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, source := tmp_path / "a.pt")
    out, said = export(ckptfs, source, "export/state.pt")
    assert "argparse.Namespace" in said
    assert torch.load(out, weights_only=True)["optimizer"]["param_groups"][0]["pair"] == (1, 2)

    out, said = export(ckptfs, source, "export/dcp")
    loaded = {"model": {"1._extra_state": None}, "optimizer": {"param_groups": [{"settings": None, "pair": None}]}}
    dcp.load(loaded, checkpoint_id=out)
    assert loaded["model"]["1._extra_state"] == settings
    assert loaded["optimizer"]["param_groups"] == [{"settings": settings, "pair": (1, 2)}]
    assert "Namespace" not in said


def test_safetensors_metadata_is_kept(ckptfs, tmp_path):
    metadata = {"format": "pt", "lora_adapter_metadata": '{"lora_alpha": 32}', "empty": "", "é": "Infinity"}
    safetensors.torch.save_file({"a.weight": torch.ones(2)}, source := tmp_path / "a.safetensors", metadata)
    for path, inner in (("export/model.safetensors", ""), ("export/hf", "model-00001-of-00001.safetensors")):
        with safetensors.safe_open(export(ckptfs, source, path)[0] / inner, "pt") as file:
            assert file.metadata() == metadata

"""A primed checkpoint loads in the script that saved it, and training goes on as if it had never stopped."""

import json
from dataclasses import dataclass, field

import priming_job as job
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import optim

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


@dataclass
class Recipe:
    kind: type
    options: dict = field(default_factory=dict)
    second_group: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float32

    def build(self, seed):
        torch.manual_seed(seed)
        model = job.Net(matrices_only=self.kind is optim.Muon).to(self.dtype)
        return model, self.kind(job.two_groups(model, **self.second_group), lr=0.01, **self.options)

    def interrupt(self, folder, flattened=False):
        """Save in mid-training, and return the end of the run that went on."""
        model, optimizer = self.build(seed=0)
        job.train(model, optimizer, job.BEFORE)
        made_early = {}
        if self.kind is optim.Adagrad:
            # Its constructor makes all state, so only a checkpoint from before a layer was added can lack some.
            late = [parameter for name, parameter in model.named_parameters() if name.startswith("late")]
            made_early = {
                parameter: optimizer.state.pop(parameter) for parameter in late if parameter in optimizer.state
            }
        job.save(model, optimizer, folder, flattened)
        optimizer.state.update(made_early)
        job.train(model, optimizer, job.AFTER)
        return job.snapshot(model, optimizer)

    def resume(self, folder, flattened=False):
        model, optimizer = self.build(seed=1)
        job.load(model, optimizer, folder, flattened)
        job.train(model, optimizer, job.AFTER)
        return job.snapshot(model, optimizer)


DECAY = {"weight_decay": 0.1}
RECIPES = {
    "sgd": Recipe(optim.SGD, {"momentum": 0.9, **DECAY}),
    "sgd-nesterov": Recipe(optim.SGD, {"momentum": 0.9, "nesterov": True}),
    "adam": Recipe(optim.Adam, DECAY),
    "adam-amsgrad-in-one-group": Recipe(optim.Adam, second_group={"amsgrad": True}),
    "adamw": Recipe(optim.AdamW),
    "adamw-fused": Recipe(optim.AdamW, {"fused": True}),
    "adamw-bfloat16": Recipe(optim.AdamW, dtype=torch.bfloat16),
    "adamw-float64": Recipe(optim.AdamW, dtype=torch.float64),
    "adamax": Recipe(optim.Adamax, DECAY),
    "nadam": Recipe(optim.NAdam, DECAY),
    "radam": Recipe(optim.RAdam, DECAY),
    "adagrad": Recipe(optim.Adagrad, {"initial_accumulator_value": 0.3, "lr_decay": 0.1}),
    "adadelta": Recipe(optim.Adadelta, DECAY),
    "rmsprop": Recipe(optim.RMSprop, DECAY),
    "rmsprop-centered-in-one-group": Recipe(optim.RMSprop, second_group={"momentum": 0.5, "centered": True}),
    "rprop": Recipe(optim.Rprop),
    "rprop-bfloat16": Recipe(optim.Rprop, dtype=torch.bfloat16),
    "asgd": Recipe(optim.ASGD, {"t0": 1, **DECAY}),
    "adafactor": Recipe(optim.Adafactor, DECAY),
    "sparseadam": Recipe(optim.SparseAdam),
    "muon": Recipe(optim.Muon),
}


@pytest.mark.parametrize("flattened", [False, True], ids=["nested", "flattened"])
@pytest.mark.parametrize("name", RECIPES)
def test_resume_is_bit_identical(ckptfs, tmp_path, name, flattened):
    recipe = RECIPES[name]
    unbroken = recipe.interrupt(tmp_path, flattened)
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        recipe.resume(tmp_path, flattened)
    ckptfs.run("prime", tmp_path)
    assert recipe.resume(ckptfs.mount(tmp_path) / "export/dcp", flattened) == unbroken


def test_touch_primes_as_the_command_does(ckptfs, tmp_path):
    recipe = RECIPES["asgd"]
    unbroken = recipe.interrupt(tmp_path)
    mount = ckptfs.mount(tmp_path)
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        recipe.resume(mount / "export/dcp")
    for folder in (mount / "optim").glob("late*"):
        folder.touch()
    assert recipe.resume(mount / "export/dcp") == unbroken


def test_linked_export_resumes_and_revert_undoes(ckptfs, tmp_path):
    recipe, saved, out = RECIPES["adamw"], tmp_path / "saved", tmp_path / "out"
    unbroken = recipe.interrupt(saved)
    before = {file.name: (file.read_bytes(), file.stat().st_mtime_ns) for file in saved.iterdir()}
    ckptfs.run("prime", saved)
    ckptfs.run("export", "--link", saved, "export/dcp", out)
    ckptfs.run("revert", saved)
    assert (out / "__0_0.distcp").samefile(saved / "__0_0.distcp")
    assert recipe.resume(out) == unbroken
    assert {file.name: (file.read_bytes(), file.stat().st_mtime_ns) for file in saved.iterdir()} == before
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        recipe.resume(ckptfs.mount(saved) / "export/dcp")


def test_dampened_sgd_needs_inexact(ckptfs, tmp_path):
    recipe = Recipe(optim.SGD, {"momentum": 0.9, "dampening": 0.5})
    recipe.interrupt(tmp_path)
    assert "--inexact" in ckptfs.run("prime", tmp_path, status=2).stderr
    ckptfs.run("prime", "--inexact", tmp_path)
    model, optimizer = recipe.build(seed=1)
    job.load(model, optimizer, ckptfs.mount(tmp_path) / "export/dcp")
    assert torch.equal(optimizer.state[model.late.weight]["momentum_buffer"], torch.zeros(7, 7))


WEIGHT_WRITERS = {
    "dcp": lambda weights, path: dcp.save({"model": weights}, checkpoint_id=path),
    "model.safetensors": safetensors.torch.save_file,
    "model.pt": torch.save,
}


@pytest.mark.parametrize("file", WEIGHT_WRITERS)
def test_weights_alone_get_a_fresh_adamw(ckptfs, tmp_path, file):
    torch.manual_seed(0)
    model = job.Net()
    WEIGHT_WRITERS[file](model.state_dict(), tmp_path / file)
    optimizer = optim.AdamW(model.parameters())
    job.train(model, optimizer, job.AFTER)

    assert "--optimizer" in ckptfs.run("prime", "--all", tmp_path / file, status=2).stderr
    ckptfs.run("prime", "--optimizer", "adamw", "--all", tmp_path / file)
    loaded = job.Net()
    loaded_optimizer = optim.AdamW(loaded.parameters())
    job.load(loaded, loaded_optimizer, ckptfs.mount(tmp_path / file) / "export/dcp")
    job.train(loaded, loaded_optimizer, job.AFTER)
    assert job.snapshot(loaded, loaded_optimizer) == job.snapshot(model, optimizer)


def test_edited_group_options_reach_the_loader(ckptfs, tmp_path):
    recipe = RECIPES["rprop"]
    recipe.interrupt(tmp_path)
    mount = ckptfs.mount(tmp_path)
    groups = json.loads((mount / "param_groups.json").read_text())
    groups[1]["lr"] = 0.25
    (mount / "param_groups.json").write_text(json.dumps(groups))
    ckptfs.run("prime", tmp_path)
    model, optimizer = recipe.build(seed=1)
    job.load(model, optimizer, mount / "export/dcp")
    assert [(group["lr"], group["etas"]) for group in optimizer.param_groups] == [
        (0.01, (0.5, 1.2)),
        (0.25, (0.5, 1.2)),
    ]
    assert torch.equal(optimizer.state[model.late_mixer.bias]["step_size"], torch.full((3,), 0.25))
